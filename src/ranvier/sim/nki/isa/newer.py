"""The instructions of NeuronCore-v4. No simulated target has them, so each says so."""

from typing import Any

from ranvier.sim import rules
from ranvier.sim.nki.isa.constants import engine, reduce_cmd


def nc_matmul_mx(
    dst: Any,
    stationary: Any,
    moving: Any,
    stationary_scale: Any,
    moving_scale: Any,
    tile_position: Any = None,
    tile_size: Any = None,
    accumulate: Any = None,
    name: Any = None,
) -> None:
    rules.needs_generation(4)


def quantize_mx(dst: Any, src: Any, dst_scale: Any, name: Any = None) -> None:
    rules.needs_generation(4)


def activate2(
    dst: Any,
    op: Any,
    data: Any,
    imm0: Any,
    imm1: Any,
    op0: Any,
    op1: Any,
    relu_param: Any = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: Any = None,
    reduce_res: Any = None,
    reduce_cmd: Any = reduce_cmd.idle,
    name: Any = None,
    *,
    engine: Any = engine.scalar,
) -> None:
    rules.needs_generation(4)


def exponential(
    dst: Any,
    src: Any,
    max_value: Any = 0.0,
    reduce_res: Any = None,
    reduce_cmd: Any = reduce_cmd.idle,
    reduce_init: Any = 0.0,
    name: Any = None,
) -> None:
    rules.needs_generation(4)


def rand2(dst: Any, min: Any, max: Any, name: Any = None) -> None:
    rules.needs_generation(4)
