"""`compile_step` against the same function run by eager PyTorch."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from ranvier import InputError
from ranvier.torch import compile_step
from tests.pytorch.support import assert_same
from tests.training.models import cnn, perceptron, step_of, transformer


class Twins:
    """One model trained by a compiled step, and a copy of it trained eagerly."""

    def __init__(self, model, make_optimizer, make_step=step_of):
        self.models = model, copy.deepcopy(model)
        self.optimizers = [make_optimizer(each.parameters()) for each in self.models]
        function, self.eager = map(make_step, self.models, self.optimizers)
        self.compiled = compile_step(function, model, self.optimizers[0])

    def step(self, *batch, times=1):
        for _ in range(times):
            assert_same(self.compiled(*batch), self.eager(*batch))

    def assert_alike(self):
        assert_same(*(dict(model.state_dict()) for model in self.models))
        assert_same(*(sorted(optimizer.state_dict()["state"].items()) for optimizer in self.optimizers))


SGD = partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
ADAMW = partial(optim.AdamW, lr=0.05, weight_decay=0.1)


@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_step_trains_as_eager_does(make):
    model, batch = make()
    twins = Twins(model, SGD)
    twins.step(*batch, times=3)
    twins.assert_alike()


@pytest.mark.parametrize(
    "make_optimizer",
    [
        partial(optim.SGD, lr=0.3, maximize=True),
        partial(optim.SGD, lr=0.3, momentum=0.8, dampening=0.4),
        partial(optim.SGD, lr=0.3, momentum=0.8, nesterov=True),
        partial(optim.Adam, lr=0.1, weight_decay=0.2, amsgrad=True, betas=(0.0, 0.5), eps=1e-2),
        ADAMW,
    ],
)
def test_each_optimizer(make_optimizer):
    model, batch = perceptron()
    twins = Twins(model, make_optimizer)
    twins.step(*batch, times=4)
    twins.assert_alike()


def test_only_the_batch_and_the_loss_cross():
    model, (x, target) = perceptron()
    model.insert(1, nn.Dropout(0.2))
    model.insert(1, nn.BatchNorm1d(4))
    optimizer = ADAMW(model.parameters())
    step = compile_step(step_of(model, optimizer), model, optimizer)
    step(x, target)
    traffic = step.packages[0].traffic
    assert traffic.uploaded_bytes > 3 * sum(parameter.nbytes for parameter in model.parameters())
    traffic.reset()
    for _ in range(3):
        loss = step(x, target)
    sent = x.nbytes + target.int().nbytes + 16  # With dropout's seed.
    assert (traffic.uploaded_bytes, traffic.downloaded_bytes) == (3 * sent, 3 * loss.nbytes)


def test_a_scheduler_changes_rates_and_betas_without_compiling():
    def two_groups(parameters):
        first, *others = parameters
        return ADAMW([{"params": [first], "weight_decay": 0.0}, {"params": others}])

    model, batch = perceptron()
    twins = Twins(model, two_groups)
    schedulers = [optim.lr_scheduler.OneCycleLR(each, [0.3, 0.1], total_steps=8) for each in twins.optimizers]
    for _ in range(6):
        twins.step(*batch)
        with warnings.catch_warnings(action="error"):
            for scheduler in schedulers:
                scheduler.step()
    twins.assert_alike()
    assert len(twins.compiled.packages) == 1


def test_training_resumes_from_a_checkpoint():
    model, batch = perceptron()
    twins = Twins(model, ADAMW)
    twins.step(*batch, times=2)
    saved = copy.deepcopy((model.state_dict(), twins.optimizers[0].state_dict()))
    twins.step(*batch)
    for each, optimizer in zip(twins.models, twins.optimizers, strict=True):
        each.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
    twins.step(*batch, times=2)
    twins.assert_alike()


def test_variants_share_their_state():
    model, (x, target) = perceptron()
    model[0].requires_grad_(False)
    twins = Twins(model, ADAMW)
    twins.step(x, target)
    twins.step(x[:3], target[:3])
    twins.step(x, target)
    assert [sorted(package.weight_types) for package in twins.compiled.packages] == [["0.bias", "0.weight"]] * 2
    for trains in True, False:
        for each in twins.models:
            each[0].requires_grad_(trains)
        twins.step(x, target, times=2)
    twins.assert_alike()


def test_a_step_may_accumulate_clip_recompute_and_return_more():
    def make_step(model, optimizer):
        parameters = list(model.parameters())

        def step(x, target):
            for rows, labels in zip(x.chunk(2), target.chunk(2), strict=True):
                logits = checkpoint(model, rows, use_reentrant=False)
                loss = nn.functional.cross_entropy(logits, labels, weight=weights, label_smoothing=0.1)
                loss.backward()
            norm = nn.utils.clip_grad_norm_(parameters, 0.1)
            optimizer.step()
            model.zero_grad()
            return {"loss": loss.detach(), "norm": norm, "guess": logits.argmax(1)}

        return step

    (model, batch), weights = perceptron(), torch.tensor([0.5, 2.0])
    twins = Twins(model, SGD, make_step)
    twins.step(*batch, times=2)
    twins.assert_alike()


def test_dropout_draws_one_mask_for_each_step():
    model = nn.ParameterList([torch.ones(400)])
    optimizer = optim.SGD(model.parameters(), lr=0.0)

    def function():
        optimizer.zero_grad()
        dropped = nn.functional.dropout(model[0], 0.25)
        dropped.sum().backward()
        optimizer.step()
        return dropped, model[0].grad

    step = compile_step(function, model, optimizer)
    (first, gradient), (second, _) = step(), step()
    assert first.equal(gradient) and first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert 60 < (first == 0).sum() < 140 and 110 < (first != second).sum() < 190


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_mistakes_are_explained():
    model, batch = perceptron()
    optimizer, stranger = SGD(model.parameters()), nn.Linear(2, 2)
    whole, scheduler = step_of(model, optimizer), optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    mistakes = {
        "optimizer.zero_grad": lambda x, _: (model(x).sum().backward(), optimizer.step()),
        "scheduler.step": lambda *batch: (whole(*batch), scheduler.step()),
        r"without \.item": lambda *batch: whole(*batch).item(),
        "nn.ModuleList": lambda x, target: whole(stranger(x[:, :2]).repeat(1, 2)[:, :3], target),
        r"test_step\.py:\d+: a branch": lambda *batch: whole(*batch) > 1 or None,
    }
    before = list(model.parameters())
    for advice, function in mistakes.items():
        with pytest.raises(InputError, match=advice):
            compile_step(function, model, optimizer)(*batch)
    assert all(old is new and new.grad is None for old, new in zip(before, model.parameters(), strict=True))
    with pytest.raises(InputError, match="not RMSprop"):
        compile_step(whole, model, optim.RMSprop(model.parameters()))
    with pytest.raises(InputError, match="that the model does not"):
        compile_step(whole, stranger, optimizer)
