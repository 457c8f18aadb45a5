"""The verifier of kernels is handed a broken one for each of its rules."""

from dataclasses import replace

import pytest

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Axis, Kernel, Kind, Load, Operand, Store, Value
from ranvier.kernel.verify import verify_kernel

ROW, COLUMN = Axis("row", 4), Axis("column", 8)
EACH = Affine.of(ROW, 8) + Affine.of(COLUMN)
TENSOR = Operand(32, DType.F32, packable=False)
LOAD, EXP = Value(Load(0, EACH), (), DType.F32), Value(Apply(Chip.EXP), (0,), DType.F32)
SOUND = Kernel(Kind.ELEMENTWISE, (ROW, COLUMN), (TENSOR, TENSOR), (LOAD, EXP), (Store(1, EACH, 1),))
TURNED = Affine.of(ROW) + Affine.of(COLUMN, 4)

BROKEN = {
    "an argument that comes later": ("order", {"values": (EXP._replace(args=(1,)), LOAD)}),
    "a store that misses an axis": ("axes", {"stores": (Store(1, Affine.of(ROW), 1),)}),
    "a load past the end": ("bounds", {"values": (LOAD._replace(op=Load(0, EACH + 1)), EXP)}),
    "the second core past the end": ("bounds", {"values": (LOAD._replace(op=Load(0, EACH, core_step=8)), EXP)}),
    "a store of another type": ("type", {"values": (LOAD, EXP._replace(dtype=DType.BF16))}),
    "an element written twice": ("stores", {"stores": (Store(1, Affine.of(ROW, 4) + Affine.of(COLUMN), 1),)}),
    "a transposition in place": ("stores", {"stores": (Store(0, TURNED, 1),)}),
    "an update by both cores": ("stores", {"stores": (Store(0, EACH, 1),), "replicated": True}),
    "a matmul with no product": ("centre", {"kind": Kind.MATMUL}),
    "a home of broken rows": ("home", {"operands": (TENSOR._replace(home=5), TENSOR)}),
}


@pytest.mark.parametrize("kernel", [SOUND, replace(SOUND, stores=(Store(0, EACH, 1),))])
def test_a_sound_kernel_passes(kernel):
    assert not list(verify_kernel(kernel))


@pytest.mark.parametrize("name", BROKEN)
def test_each_fault_is_found_under_its_own_rule(name):
    rule, changes = BROKEN[name]
    assert {found for found, _ in verify_kernel(replace(SOUND, **changes))} == {rule}
