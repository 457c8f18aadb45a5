"""What eager PyTorch raises an error for, a compiled model raises one for too."""

import pytest
import torch
from torch import nn, tensor
from torch.nn import functional as F

import ranvier.torch
from ranvier import InputError
from tests.pytorch.support import assert_same

TABLE = torch.arange(20.0).view(10, 2)
ROW = torch.arange(10.0)


def traced(model, *inputs):
    return ranvier.torch.trace(model, inputs, compiler_args="--no_cache")


def assert_raises_as_eager(model, good, bad, match):
    compiled = traced(model, good)
    for each in bad.view(-1, *good.shape):
        with pytest.raises((IndexError, RuntimeError, ZeroDivisionError)):
            model(each)
        with pytest.raises(InputError, match=match) as raised:
            compiled(each)
        assert "test_checks.py:" in str(raised.value)
    assert_same(compiled(good), model(good))


INDEXING = {
    "embedding": lambda i: F.embedding(i, TABLE),
    "index_select": lambda i: TABLE.index_select(0, i),
    "gather": lambda i: ROW.gather(0, i),
    "index_add": lambda i: ROW.index_add(0, i, torch.ones(3), alpha=2),
    "index_copy": lambda i: ROW.index_copy(0, i, torch.ones(3)),
    "scatter": lambda i: ROW.scatter(0, i, 1.0),
    "one_hot": lambda i: F.one_hot(i, 10),
    "bag": lambda i: F.embedding_bag(i[None], TABLE, mode="max"),
    "label": lambda i: F.cross_entropy(ROW.expand(3, 10), i),
    "unpool": lambda i: F.max_unpool1d(torch.ones(1, 1, 3), i.view(1, 1, 3), 6, 2),
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_computed_index_out_of_range(name):
    assert_raises_as_eager(
        lambda i: INDEXING[name](i + 1), tensor([-1, 3, 8]), tensor([[0, 9, 2], [0, -2, 2]]), "range|outside"
    )


@pytest.mark.parametrize("model", [lambda i: ROW[i * 1 + 0], lambda i: ROW.index_put([i], tensor(1.0))])
def test_a_negative_index_counts_from_the_end_once(model):
    assert_raises_as_eager(model, tensor([-10, 9, -2]), tensor([[0, 10, 2], [0, -11, 2]]), "-10 to 9")


def test_only_the_elements_that_index_are_checked():
    def next_token_loss(labels):
        return F.cross_entropy(ROW.expand(6, 10), F.pad(labels, (0, 1), value=-100)[:, 1:].flatten())

    assert_raises_as_eager(
        next_token_loss, tensor([[50, 1, -100], [-7, 9, 0]]), tensor([[0, 1, 2], [3, 4, 10]]), "-100"
    )


@pytest.mark.parametrize(
    "model",
    [
        lambda x: 7 // x,
        lambda x: 7 % x,
        lambda x: tensor(7).fmod(x),
        lambda x: torch.div(x + 1, x, rounding_mode="trunc"),
        lambda x: x * (1 / x[1].item()),
    ],
)
def test_division_by_zero(model):
    assert_raises_as_eager(model, tensor([2, -3]), tensor([2, 0]), "divided by zero")


def asserting(x):
    torch._assert_async((x > 0).all(), "must be positive")
    return x + 1


def checking(x):
    torch._check(x[1].item() > 0, lambda: "must be positive")
    return x + 1


@pytest.mark.filterwarnings("ignore::ranvier.sim.KernelWarning")
@pytest.mark.parametrize(
    ("model", "match"),
    [
        (asserting, "must be positive"),
        (checking, "assertion"),
        (lambda x: F.binary_cross_entropy(x, torch.ones(2)), "between 0 and 1"),
        (lambda x: torch.linalg.cholesky(x.diag()), "positive definite"),
        (lambda x: torch.linalg.inv((x + 1).diag()), "singular"),
        (lambda x: torch.normal(x, x) * 0, "std"),
        (lambda x: torch.multinomial(x, 1) * 0, "negative"),
        (lambda x: x.masked_scatter(x < 0.3, torch.ones(1)), "fewer elements"),
    ],
)
def test_assertions_of_the_model_and_of_ops(model, match, monkeypatch):
    monkeypatch.setenv("RANVIER_STRICT", "0")  # What follows a failed check may make a NaN.
    assert_raises_as_eager(model, tensor([0.25, 0.5]), tensor([0.25, -1]), match)


def test_the_first_failure_is_the_one_reported():
    compiled = traced(lambda x: ROW[6 // x + 10], tensor([-1]))
    with pytest.raises(InputError, match="divided by zero"):
        compiled(tensor([0]))
    with pytest.raises(InputError, match="out of range"):
        compiled(tensor([1]))


def test_a_branch_that_is_not_taken_is_not_checked():
    compiled = traced(lambda i: torch.cond(i[0] < 20, lambda i: ROW[i], lambda i: i.float(), (i,)), tensor([1]))
    assert compiled(tensor([25])) == 25
    with pytest.raises(InputError, match="out of range"):
        compiled(tensor([15]))


def test_a_loop_ends_at_a_failed_check():
    def first_large(start):
        return torch.while_loop(lambda i: (ROW[i] != 5).all(), lambda i: (i + 1,), (start,))[0]

    compiled = traced(first_large, tensor([3]))
    assert compiled(tensor([3])) == 5
    with pytest.raises(InputError, match="out of range"):
        compiled(tensor([8]))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(4, 2))
        self.register_buffer("total", torch.zeros(2))

    def forward(self, position, row, divisor):
        scale = 6 // divisor
        self.rows.index_copy_(0, position + 1, row)
        self.total += row[0] * scale
        return self.rows + self.total


def test_a_call_that_raises_leaves_the_state_as_it_was():
    eager, row = Cache(), torch.ones(1, 2)
    compiled = traced(Cache(), tensor([0]), row, tensor(1))
    assert_same(compiled(tensor([0]), row, tensor(1)), eager(tensor([0]), row, tensor(1)))
    for position, divisor in (3, 1), (2, 0):
        with pytest.raises(InputError):
            compiled(tensor([position]), 5 * row, tensor(divisor))
    assert_same(compiled(tensor([1]), row, tensor(2)), eager(tensor([1]), row, tensor(2)))
