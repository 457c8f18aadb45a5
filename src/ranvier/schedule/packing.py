"""The form in which a weight is stored: an image of the tile that would hold all of it.

The form depends on which axes lie across the partitions, and on nothing else of a plan. A matmul's weight always has
its summed axis there, so every batch size and length shares one copy.
"""

from functools import lru_cache
from typing import NamedTuple

from ranvier.base.affine import Affine, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axes, Axis, Kernel, Operand, Reference
from ranvier.machine.code import Packing
from ranvier.machine.ir import CORE
from ranvier.schedule.tiles import Lanes, Pairs, Sizes, extents, strides_in, tile_count, volume
from ranvier.target import PARTITIONS


class Image(NamedTuple):
    packing: Packing
    order: tuple[Axis, ...]
    """The axes along a partition, outermost first. A lane axis here walks over its tiles."""
    strides: Sizes
    core_step: int
    partition_strides: Sizes
    size: int
    columns: int
    """The elements that one core loads into each partition."""

    def in_pairs(self) -> "Image":
        """With two elements in each byte, by halving each run of the innermost axis."""
        *outer, features = self.order
        pairs = Axis("pairs", features.extent // 2)
        return self._replace(
            packing=self.packing._replace(paired=features.extent),
            order=(*outer, pairs),
            strides={axis: stride // 2 for axis, stride in self.strides.items() if axis != features} | {pairs: 1},
            core_step=self.core_step // 2,
            partition_strides={axis: stride // 2 for axis, stride in self.partition_strides.items()},
            size=self.size // 2,
            columns=self.columns // 2,
        )

    def run(self, sizes: Sizes, lanes: Lanes) -> int:
        """How many elements of a block of these sizes are contiguous."""
        run = 1
        for axis in reversed(self.order):
            if self.strides[axis] == run:
                run *= ceil_div(sizes[axis], lanes.get(axis, 1))
        return run


def image_of(kernel: Kernel, load: Reference, lanes: Lanes, streamed: Axes = ()) -> Image:
    """Strips of features are outermost, then what is summed, then the features of one strip.

    Those are the innermost in the weight, unless instructions will run along another axis, the last of `streamed`.
    """
    terms = tuple(load.index.terms.items())
    return image_at(load.index.constant, terms, load.core_step, kernel.axes, tuple(lanes.items()), streamed)


@lru_cache(maxsize=4096)
def image_at(offset: int, terms: Pairs, core_step: int, axes: Axes, lanes: Pairs, streamed: Axes) -> Image:
    """`image_of`, from no more than it depends on."""
    steps = (Affine(0, dict(terms)) + Affine.of(CORE, core_step)).terms
    held = {axis: tile for axis, tile in lanes if axis in steps}
    free = sorted((axis for axis in steps if axis not in held), key=lambda axis: -abs(steps[axis]))
    strips = [axis for axis in free if axis in axes or axis == CORE]
    summed = [axis for axis in free if axis not in strips]
    features: list[Axis] = []
    while strips and strips[-1] != CORE and (not features or volume(extents([*features, strips[-1]])) <= PARTITIONS):
        features.insert(0, strips.pop())
    if streamed and streamed[-1] in strips:
        strips, features = [*(axis for axis in strips if axis != streamed[-1]), *features], [streamed[-1]]
    spanning = [axis for axis, tile in held.items() if tile < axis.extent]
    order = [*strips, *spanning, *summed, *features]
    strides, length = strides_in(order, extents(order), held)

    partition_strides, size = {}, length
    for axis in reversed(held):
        partition_strides[axis] = size
        size *= held[axis]
    across = [(steps[axis], tile) for axis, tile in held.items()]
    along = [(steps[axis] * held.get(axis, 1), ceil_div(axis.extent, held.get(axis, 1))) for axis in order]
    if spanning and spanning[0].extent % held[spanning[0]]:
        place = len(across) + len(strips)
        dims = [(steps[spanning[0]], spanning[0].extent), *across[1:], *along[: len(strips)], *along[len(strips) + 1 :]]
        packing = Packing(offset, tuple(dims), held[spanning[0]], place)
    else:
        packing = Packing(offset, tuple(coalesce(across + along)))
    mine = tuple(axis for axis in order if axis != CORE)
    second_core = strides.pop(CORE, 0)
    return Image(packing, mine, strides, second_core, partition_strides, size, tile_count(extents(mine), held))


def is_paired(operand: Operand, image: Image, sizes: Sizes, lanes: Lanes) -> bool:
    """Whether a block of a weight of four bits takes whole runs, which part into words of 32."""
    if not operand.nibbles or not image.order or image.order[-1] in lanes:
        return False
    features = image.order[-1]
    return sizes[features] == features.extent and features.extent % (2 * DType.U32.bytes) == 0
