import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from ranvier.timing.regions import overlaps

steps = st.lists(st.tuples(st.sampled_from([-8, -1, 0, 1, 2, 3, 8, 24, 64]), st.integers(1, 4)), min_size=1, max_size=3)
regions = st.tuples(st.integers(100, 180), steps, st.sampled_from(["uint8", "float32"]))


def key(offset, pattern, dtype):
    strides, shape = zip(*pattern, strict=True)
    return offset, shape, strides, dtype, 0, None


def bytes_of(offset, pattern, dtype):
    width = 4 if dtype == "float32" else 1
    moves = itertools.product(*([stride * index for index in range(count)] for stride, count in pattern))
    return {(offset + sum(move)) * width + byte for move in moves for byte in range(width)}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(regions, min_size=2, max_size=6))
def test_no_real_overlap_is_missed(drawn):
    found = overlaps(tuple(key(*region) for region in drawn), tuple(range(len(drawn))))
    for one, other in itertools.permutations(range(len(drawn)), 2):
        if bytes_of(*drawn[one]) & bytes_of(*drawn[other]):
            assert other in found[one]


def test_the_blocks_of_a_matrix_are_told_apart():
    blocks = [key(100 * row + column, [(100, 10), (1, 20)], "float32") for row in (0, 10) for column in (0, 20, 40)]
    whole_rows = key(0, [(100, 10), (1, 100)], "float32")
    assert overlaps((*blocks, whole_rows), tuple(range(6))) == [[6], [6], [6], [], [], []]
