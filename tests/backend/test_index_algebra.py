"""Index maps and tile runs, against brute force."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from ranvier.base.affine import Affine
from ranvier.kernel.space import Space
from ranvier.schedule.builder import runs


def value(index, point):
    return index.constant + sum(stride * point[axis] for axis, stride in index.terms.items())


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(-30, 30)), max_size=3), st.integers(0, 50), st.integers(1, 24)
)
def test_divmod_is_exact_whenever_it_succeeds(terms, constant, size):
    space = Space()
    index = Affine.combine([(space.fresh(extent), stride) for extent, stride in terms], constant)
    parts = space.divmod(index, size)
    if parts:
        index = space.resolve(index)
        for places in itertools.product(*(range(axis.extent) for axis in index.terms)):
            point = dict(zip(index.terms, places, strict=True))
            assert tuple(value(part, point) for part in parts) == divmod(value(index, point), size)


def test_divmod_splits_an_axis_that_the_divisor_divides_and_no_other():
    space = Space()
    high, low = space.divmod(space.fresh(24), 6)
    assert [[axis.extent for axis in part.terms] for part in (high, low)] == [[4], [6]]
    assert space.divmod(space.fresh(24), 7) is None


@given(st.integers(1, 200), st.integers(1, 8), st.integers(1, 8), st.integers(0, 30), st.integers(0, 30))
def test_runs_cover_an_axis_once_and_keep_edge_tiles_apart(extent, units, unit, head, tail):
    found = runs(extent, units * unit, head=head, tail=tail, unit=unit)
    assert [run.start + step for run in found for step in range(run.count * run.size)] == list(range(extent))
    for run in found:
        assert run.count == 1 or head <= run.start <= run.start + run.count * run.size <= extent - tail
        assert run.size < unit or run.size % unit == 0
