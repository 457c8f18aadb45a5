"""Turns a nest of unrolled loops into one loop that runs on the device.

The chip has no arithmetic on a loop's register and nests such loops badly. So one flat loop advances an odometer in
SBUF, and each address that depended on the nest is computed from its digits, in exact integers. An address
reaches its DMA through a register, whole: other forms have been refused, or read too early, on real chips.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from ranvier.base.affine import ZERO, Affine, Var
from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.ir import Access, Body, Buffer, Engine, Memory, Stage, Statement, whole
from ranvier.target import PARTITIONS


def can_roll(var: Var, body: Body) -> bool:
    """Whether `var` only addresses HBM directly and starts iotas."""
    if ir.must_unroll(body):
        return False
    for instruction, _ in ir.instructions(body):
        if isinstance(instruction, ir.Matmul) and var in instruction.step.terms:
            return False
        for access in ir.accesses(instruction):
            movable = access.buffer.memory is Memory.HBM and access.shift is None
            if var in access.first_partition.terms or (var in access.offset.terms and not movable):
                return False
    return True


def device_loop(counters: Sequence[Var], body: Body) -> Body:
    return _Odometer(counters).around(body)


class _Odometer:
    def __init__(self, counters: Sequence[Var]) -> None:
        self.counters = counters
        self.before: list[Statement] = []
        self.first: list[Statement] = []
        self.numbers = itertools.count()
        self.sums: dict[Affine, Access] = {}
        self.constants: dict[int, Access] = {}
        self.digits = {var: self._column(self.before, "digit") for var in counters}
        self.before += [ir.Memset(Engine.VECTOR, digit, 0) for digit in self.digits.values()]

    def _name(self, stem: str) -> str:
        return f"{self.counters[-1].name}_{stem}{next(self.numbers)}"

    def _column(self, body: list[Statement], name: str) -> Access:
        buffer = Buffer(self._name(name), Memory.SBUF, DType.S32, PARTITIONS, 1)
        body.append(ir.Allocate(buffer))
        return whole(buffer)

    def _constant(self, value: int) -> Access:
        if value not in self.constants:
            self.constants[value] = self._column(self.before, "stride")
            self.before.append(ir.Memset(Engine.VECTOR, self.constants[value], value))
        return self.constants[value]

    def _split(self, index: Affine) -> tuple[Affine, Access | None]:
        """The part of `index` that stays in the code, and a column that holds the rest."""
        moving = Affine(0, {var: stride for var, stride in index.terms.items() if var in self.digits})
        if not moving.terms:
            return index, None
        if moving not in self.sums:
            total = None
            for var, stride in moving.terms.items():
                term = self._column(self.first, "offset")
                self.first.append(
                    ir.TensorTensor(Engine.GPSIMD, term, "multiply", self.digits[var], self._constant(stride))
                )
                if total:
                    self.first.append(ir.TensorTensor(Engine.GPSIMD, term, "add", term, total))
                total = term
            assert total is not None
            self.sums[moving] = total
        return index - moving, self.sums[moving]

    def _address(self, access: Access, steps: list[Statement]) -> Access:
        """Even an address that never changes is computed, since trn1 may refuse a static DMA in a device loop."""
        if access.buffer.memory is not Memory.HBM or access.shift:
            return access
        fixed, moving = self._split(access.offset)
        address = moving
        if address is None or fixed != ZERO:
            address = self._column(steps, "address")
            steps.append(ir.Iota(Engine.GPSIMD, address, fixed, ((1, 1),), 0))
            if moving:
                steps.append(ir.TensorTensor(Engine.GPSIMD, address, "add", address, moving))
        register = whole(Buffer(self._name("register"), Memory.REGISTER, DType.S32, 1, 1))
        steps += [ir.Allocate(register.buffer), ir.LoadRegister(Engine.SYNC, register, address._replace(partitions=1))]
        return access._replace(offset=ZERO, shift=register, shift_value=access.offset)

    def _change(self, instruction: ir.Instruction) -> list[Statement]:
        if isinstance(instruction, ir.Dma):
            steps: list[Statement] = []
            dst, src = self._address(instruction.dst, steps), self._address(instruction.src, steps)
            return [*steps, replace(instruction, dst=dst, src=src)]
        if isinstance(instruction, ir.Iota):
            start, shift = self._split(instruction.start)
            if shift:
                dst = instruction.dst
                spread = Access(shift.buffer, dst.dtype, ZERO, tuple((0, n) for _, n in dst.dims), dst.partitions)
                return [replace(instruction, start=start), ir.TensorTensor(Engine.GPSIMD, dst, "add", dst, spread)]
        return [instruction]

    def _advance(self) -> list[Statement]:
        steps: list[Statement] = []
        carry: Access | None = None
        for var in reversed(self.counters):
            digit = self.digits[var]
            if carry:
                steps.append(ir.TensorTensor(Engine.VECTOR, digit, "add", digit, carry))
            else:
                steps.append(ir.TensorScalar(Engine.VECTOR, digit, digit, (Stage("add", 1.0),)))
            if var != self.counters[0]:
                carry = self._column(steps, "carry")
                steps.append(ir.TensorScalar(Engine.VECTOR, carry, digit, (Stage("equal", float(var.extent)),)))
                goes_on = self._column(steps, "goes_on")
                steps.append(ir.TensorScalar(Engine.VECTOR, goes_on, digit, (Stage("less", float(var.extent)),)))
                steps.append(ir.TensorTensor(Engine.GPSIMD, digit, "multiply", digit, goes_on))
        return steps

    def around(self, body: Body) -> Body:
        body = ir.map_instructions(body, self._change)
        trips = Var(f"{self.counters[-1].name}_trip", math.prod(var.extent for var in self.counters))
        return (*self.before, ir.Loop(trips, (*self.first, *body, *self._advance()), on_device=True))
