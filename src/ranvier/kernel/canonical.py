"""Names a kernel's axes by its structure alone, so that kernels that do the same work compare equal."""

import itertools
from functools import lru_cache

from ranvier.base.affine import ZERO, Affine
from ranvier.kernel.ir import Axes, Axis, Kernel, Reduction


def merge_axes(kernel: Kernel) -> Kernel:
    """Joins the axes that every index walks as one, and numbers the rest."""
    groups, axes = _groups(kernel), all_axes(kernel)
    indices = [index.terms for index in kernel.indices()]
    walks = {axis: ([terms.get(axis, 0) for terms in indices], [axis in group for group in groups]) for axis in axes}
    chains = [[axis] for axis in axes]

    def chain_around(inner: list[Axis]) -> list[Axis] | None:
        (strides, membership), extent = walks[inner[0]], inner[0].extent
        wanted = [stride * extent for stride in strides], membership
        for outer in chains:
            if outer and walks[outer[-1]] == wanted and outer is not inner:
                return outer
        return None

    for inner in chains:
        while inner and inner[0] not in kernel.window_axes and (outer := chain_around(inner)):
            inner[:0] = outer
            outer.clear()
    return _numbered(kernel, [chain for chain in chains if chain])


def number_axes(kernel: Kernel) -> Kernel:
    return _numbered(kernel, [[axis] for axis in all_axes(kernel)])


def all_axes(kernel: Kernel) -> list[Axis]:
    """Those that the stores cover, and then those that are reduced."""
    return list(dict.fromkeys(itertools.chain(*_groups(kernel))))


def _groups(kernel: Kernel) -> list[Axes]:
    groups = [kernel.axes, kernel.along]
    for number in kernel.reductions:
        op = kernel.values[number].op
        assert isinstance(op, Reduction)
        groups += [op.over, op.kept]
    return groups


def _numbered(kernel: Kernel, chains: list[list[Axis]]) -> Kernel:
    if all(
        not others and axis.name == f"i{number}" and axis.extent > 1 for number, (axis, *others) in enumerate(chains)
    ):
        return kernel
    renaming: dict[Axis, Affine] = {}
    for number, chain in enumerate(chains):
        extent = 1
        for axis in chain:
            renaming[axis] = ZERO
            extent *= axis.extent
        renaming[chain[-1]] = _numbered_axis(number, extent)
    return kernel.substitute(renaming)


@lru_cache(maxsize=4096)
def _numbered_axis(number: int, extent: int) -> Affine:
    return Affine.of(Axis(f"i{number}", extent))
