"""Kernels as users write them, with helpers, constants and classes around them."""

import math
from dataclasses import dataclass
from enum import Enum

from ranvier import sim

with sim.simulating():
    import nki
    import nki.isa as isa
    import nki.language as language
    from nki.language import multiply

HALF = math.sqrt(0.25)


def loaded(x):
    tile = language.ndarray((128, x.shape[1]), x.dtype, buffer=language.sbuf)[: x.shape[0]]
    isa.dma_copy(dst=tile, src=x)
    return tile


def stored(tile):
    result = language.ndarray(tile.shape, tile.dtype, buffer=language.shared_hbm)
    isa.dma_copy(dst=result, src=tile)
    return result


@nki.jit
def combined(x, y, op=multiply):
    tile = loaded(x)
    isa.tensor_tensor(dst=tile, data1=tile, data2=loaded(y), op=op)
    return stored(tile)


class Sign(Enum):
    PLUS = 1
    MINUS = -1


@dataclass
class Scaling(language.NKIObject):
    factor: float
    sign: Sign = Sign.PLUS

    def total(self):
        return self.factor * self.sign.value * HALF


def adding(offset):
    @nki.jit
    def scaled_and_shifted(x, scaling):
        scaled, shifted = loaded(x), loaded(x)
        isa.tensor_scalar(dst=scaled, data=scaled, op0=multiply, operand0=scaling.total())
        isa.tensor_scalar(dst=shifted, data=shifted, op0=language.add, operand0=offset)
        return stored(scaled), stored(shifted)

    return scaled_and_shifted


@nki.jit
def accumulate(total, more):
    """Each core takes its share of the columns."""
    width = total.shape[1] // language.num_programs()
    first = language.program_id(0) * width
    tile = loaded(total[:, first : first + width])
    isa.tensor_tensor(dst=tile, data1=tile, data2=loaded(more[:, first : first + width]), op=language.add)
    isa.dma_copy(dst=total[:, first : first + width], src=tile)
    return total


@nki.jit
def first_row(x):
    return stored(loaded(x))[:1]


@nki.jit
def too_tall(x):
    return stored(language.ndarray((129, 4), x.dtype, buffer=language.sbuf))


@nki.jit
def guarded(x):
    try:
        return stored(loaded(x))
    except ValueError:
        return x


@nki.jit
def forgetful(x):
    return stored(language.ndarray(x.shape, x.dtype, buffer=language.sbuf))
