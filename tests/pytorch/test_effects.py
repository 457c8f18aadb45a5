"""Whatever a model changes is reproduced, or refused with its line and name. The model itself is left as it was."""

import copy
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier import Error, InputError
from tests.pytorch.support import assert_same


class Holder(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("cache", torch.arange(6.0).view(2, 3))
        self.row, self.plain = self.cache[1], torch.ones(3)
        self.calls, self.history, self.ticks = 0, [], itertools.count()
        self.step = step

    def forward(self, x):
        return self.step(self, x)


def through_data(self, x):
    self.cache.data[0] += x
    self.plain.data = self.plain * 2
    return self.cache + self.plain


def through_two_views(self, x):
    self.row.add_(x)
    self.cache.t()[1].neg_()
    return self.cache * self.row


def through_inactive_dropout(self, x):
    nn.functional.dropout(x, training=False).mul_(2)
    self.cache.copy_(x)
    return self.cache.sum()


def by_lists(self, x):
    torch._foreach_add_([self.cache, self.plain], [x, x], alpha=2)
    return torch.stack(torch._foreach_norm([self.cache, self.plain], 1))


def reshaping_the_argument(self, x):
    return x.unsqueeze_(0).t_().add_(1) * 2


def deriving_an_attribute(self, x):
    self.plain = torch.full((3,), 2.0)
    return x * self.plain


def selecting_by_state(self, x):
    self.plain[self.plain < 3] += x.abs().sum()
    return self.plain * 2


def seeding(self, x):
    return x + torch.rand(3, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    "step",
    [
        through_data,
        through_two_views,
        through_inactive_dropout,
        by_lists,
        reshaping_the_argument,
        deriving_an_attribute,
        selecting_by_state,
        seeding,
    ],
)
def test_an_effect_is_reproduced(step):
    model, example = Holder(step), torch.ones(3)
    traced = ranvier.torch.trace(model, example)
    assert_same([model.cache, model.plain, example], [Holder(step).cache, torch.ones(3), torch.ones(3)], 0)
    for _ in range(3):
        ours = torch.randn(3)
        theirs = ours.clone()
        assert_same([traced(ours), ours], [model(theirs), theirs])


def counting(self, x):
    self.calls += 1
    return x * self.calls


def growing(self, x):
    self.cache = torch.cat([self.cache, x[None]])
    return self.cache.sum(0)


def appending(self, x):
    self.history.append(x)
    return sum(self.history)


def parting_two_views(self, x):
    self.row = self.row + x
    return self.cache + self.row


def parting_a_view_from_its_unused_base(self, x):
    self.row = self.row + x
    return x


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (parting_a_view_from_its_unused_base, "row"),
        (counting, "calls"),
        (growing, "cache"),
        (appending, "history"),
        (parting_two_views, "row"),
    ],
)
def test_another_effect_is_refused_with_its_line_and_name(step, name):
    model = Holder(step)
    cache, row = model.cache, model.row
    with pytest.raises(InputError, match=rf"test_effects.py:{step.__code__.co_firstlineno + 1}: .*\b{name}\b"):
        ranvier.torch.trace(model, torch.ones(3))
    assert (model.calls, model.history, model.cache is cache, model.row is row) == (0, [], True, True)


@pytest.mark.parametrize("step", [lambda self, x: x * next(self.ticks), lambda self, x: x * random.random()])
def test_state_that_no_audit_reaches_is_refused(step):
    with pytest.raises(InputError, match="next call does other work"):
        ranvier.torch.trace(Holder(step), torch.ones(3))


def test_a_hook_that_keeps_results_is_refused():
    model, seen = nn.Linear(3, 3), {}
    model.register_forward_hook(lambda layer, args, output: seen.update(output=output))
    with pytest.raises(InputError, match=r"seen\.output"):
        ranvier.torch.trace(model, torch.ones(3))
    assert not seen


def test_another_path_while_compiling_is_refused_only_if_it_differs():
    def choosing(factor):
        return lambda x: x * factor if torch.compiler.is_compiling() or x.sum() < 0 else x + x

    assert_same(ranvier.torch.trace(choosing(2), torch.ones(3))(torch.ones(3)), torch.full((3,), 2.0))
    with pytest.raises(InputError, match="other-path"):
        ranvier.torch.trace(choosing(3), torch.ones(3))


def test_a_trained_model_is_current_whenever_it_is_looked_at():
    def training(model):
        optimizer, average = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros(3)

        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
            average.lerp_(model.bias.detach(), 0.5)

        return step, optimizer, average

    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    twin = copy.deepcopy(model)
    (step, optimizer, average), (eager, _, expected) = training(model), training(twin)
    compiled = ranvier.torch.compile_step(step, model, optimizer)
    for _ in range(2):
        compiled(x), eager(x)
        assert_same([dict(copy.deepcopy(model).state_dict()), average], [dict(twin.state_dict()), expected])
        model.bias.data.zero_(), twin.bias.data.zero_()


@pytest.mark.parametrize("same", [torch.Tensor.contiguous, torch.flatten, torch.Tensor.float])
def test_an_op_that_returns_its_operand_shares_a_later_change_of_shape(same):
    def reshaped(x):
        first, second = x + 1, x + 2
        first_again, second_again = same(first), same(second)
        first.unsqueeze_(0)
        second_again.unsqueeze_(1)
        return first_again * second

    x = torch.arange(4.0)
    torch.testing.assert_close(ranvier.torch.trace(reshaped, x)(x), reshaped(x))


class Doubled(torch.Tensor):
    """Stands for twice its `half`, and says so only when an op reaches it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, half):
        tensor = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype)
        tensor.half_of_it = half
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*(2 * x.half_of_it if isinstance(x, cls) else x for x in args), **kwargs or {})


def test_an_input_that_meets_a_tensor_subclass_stays_an_input():
    half, x = torch.randn(3), torch.randn(3)
    traced = ranvier.torch.trace(lambda x: x * Doubled(half), torch.zeros(3))
    assert_same(traced(x), 2 * x * half)


def test_work_in_another_thread_is_refused():
    def threaded(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sin, x).result() + 1

    with pytest.raises(Error, match="another thread"):
        ranvier.torch.trace(threaded, torch.zeros(3))
