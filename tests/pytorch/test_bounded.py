"""Shapes that depend on data: results have their true size, and padding never reaches them."""

import copy
import os
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils import _pytree as pytree

import ranvier
import ranvier.torch
from ranvier import InputError
from tests.pytorch.support import assert_same

pytestmark = pytest.mark.filterwarnings(r"ignore:\[nki-nan\]")

ROWS = 6


def batches():
    """Some rows, none, one and all. Row 0 fills the padding, so where it is left out it is made poisonous."""
    for chosen in [1, 2, 4], [], [3], range(ROWS):
        x, mask = torch.randint(-4, 5, (ROWS, 3)).float(), torch.zeros(ROWS, dtype=torch.bool)
        mask[list(chosen)] = True
        x[0] = x[0] if mask[0] else torch.tensor([torch.nan, torch.inf, 1e30])
        yield x, mask


def compare(function, examples=None):
    examples = list(examples or batches())
    traced = ranvier.torch.trace(function, examples[0])
    for example in examples:
        try:
            with torch.no_grad():
                expected = function(*example)
        except (RuntimeError, IndexError):
            with patch.dict(os.environ, RANVIER_STRICT="0"), pytest.raises(InputError, match=r"test_bounded\.py"):
                traced(*example)
        else:
            # The strict simulator refuses to make a NaN, as padding must not.
            has_nan = any(x.isnan().any() for x in pytree.tree_leaves(expected))
            with patch.dict(os.environ, RANVIER_STRICT=str(int(not has_nan))):
                torch.testing.assert_close(traced(*example), expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    return traced


def selections(x, mask):
    return x[mask], x.t()[:, mask], (x > 0).nonzero(), torch.where(mask)[0], x.masked_select(mask[:, None])


def reductions(x, mask):
    y = x[mask]
    return (
        y.sum(),
        y.mean(0),
        y.prod(0),
        (y > 0).all(),
        y.norm(),
        y.softmax(0),
        y.cumsum(0),
        y.t() @ y,
        y.sum() / y.numel(),
    )


def statistics(x, mask):
    y = x[mask]
    return y.var(0, unbiased=False), y.logsumexp(0), y.max(0), y.t().argmin(), y.median(0).values, y[-1]


def orders(x, mask):
    y = x[mask]
    return (
        y.sort(dim=0, stable=True),
        y[y[:, 0].argsort(descending=True, stable=True)],
        y.topk(min(2, len(y)), 0).values,
    )


def movement(x, mask):
    y = x[mask]
    joined = torch.cat([y, x[1:3], x[x[:, 1] < 0]])
    return joined, y.t().flatten(), y.flip(0), y[1:], y[-2:], y[:2, 1], y.repeat(2, 1), y.view(3, -1), y[:, None] - y


def writes(x, mask):
    y, whole, front = x[mask], x.clone(), torch.zeros(ROWS, 3)
    y[:, 0] += y[:, 1]
    y[y > 2] = 9
    y.unbind(1)[2].neg_()
    whole[mask] = y * 2
    front[: len(y)] = y
    rows = mask.nonzero().squeeze(1)
    return y, whole, front, torch.ones(2, 3).index_add(0, rows % 2, y), torch.ones(ROWS).scatter(0, rows, y[:, 2])


def checked(x, mask):
    """The padding would be out of range, and would divide by zero."""
    y = x[mask].long()
    return functional.embedding(y + 4, torch.eye(9)), 7 // (x.nan_to_num(-5).clamp(-5, 5).long() + 5)[mask]


def distinct(x, mask):
    y = x[mask]
    counts = y[:, 0].long().clamp(0, 3)
    with_all = {"return_inverse": True, "return_counts": True}
    return y.unique(**with_all), y.unique_consecutive(**with_all), y.repeat_interleave(counts, 0), counts.bincount()


def distinct_rows(x, mask):
    return (x[1:] > 0).long().unique(dim=0, return_inverse=True, return_counts=True), x.unique()


def from_a_number(x, mask):
    count = mask.sum()
    return x[:count], x.narrow(0, count - 2, 2), torch.arange(count), torch.ones(count.item(), 2).sum()


def grouped(x, mask):
    """As a mixture of experts sorts its tokens, and as a speech model stretches them."""
    groups = x[1:].argmax(1)
    parts = x[1:][groups.argsort(stable=True)].split(groups.bincount(minlength=3).tolist())
    stretched = x[1:, 0].repeat_interleave(x[1:, 1].abs().clamp(max=2.5).round().long())
    return rnn.pad_sequence(parts), stretched, torch.zeros(ROWS, 3).masked_scatter(mask[:, None], x[mask])


def losses(x, mask):
    labels = torch.arange(ROWS) % 3 - 7 * ~mask
    return functional.cross_entropy(x[mask], labels[mask]), functional.mse_loss(x[mask], x.flip(1)[mask])


@pytest.mark.parametrize("function", [selections, reductions, writes, checked])
def test_a_selection_matches_eager(function):
    compare(function)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [movement, distinct, statistics, orders, distinct_rows, from_a_number, grouped, losses]
)
def test_more_selections_match_eager(function):
    compare(function)


@pytest.mark.slow
def test_layers_take_a_selection_as_their_batch_or_their_sequence():
    image = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ).eval()
    norm = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU())

    def model(x, mask):
        y = norm(x[mask])[None, None]
        attended = functional.scaled_dot_product_attention(y, y, y, is_causal=True)
        return image(x[mask][..., None, None].expand(-1, -1, 2, 2)), attended

    compare(model)


def skipping_a_write(x, mask):
    total = torch.zeros_like(x)
    for chosen in mask, x[:, 1] == 0, x[:, 2] == 1, mask & (x[:, 0] > 0):
        if chosen.any():
            total[chosen] += (x[chosen] + 5).log()
    return total


def returning_early(x, mask):
    y = x[mask]
    if y.numel() == 0:
        return torch.empty(0, 3)
    return y - y.max()


def joining_what_is_there(x, mask):
    return torch.cat([x[1:2], *(x[chosen] for chosen in (mask, x[:, 1] == 0) if chosen.sum().item() > 0)])


@pytest.mark.parametrize(
    "function", [pytest.param(skipping_a_write, marks=pytest.mark.slow), returning_early, joining_what_is_there]
)
def test_a_test_for_an_empty_selection_that_only_skips_work_compiles(function):
    compare(function)


def stopping_at_the_first(x, mask):
    total = x.clone()
    for column in range(3):
        if not (chosen := x[:, column] > 0).any():
            break
        total[chosen] = x[chosen] + column
    return total


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x[mask].mean() if mask.any() else torch.zeros(()),
        lambda x, mask: x * 2 if len(x[mask]) else x * 3,
        lambda x, mask: x[mask] if len(x[mask]) > 1 else x[mask] * 2,
        stopping_at_the_first,
    ],
)
def test_a_test_that_changes_the_result_is_refused(function):
    with pytest.raises(InputError, match=r"data-dependent.*test_bounded\.py"):
        ranvier.torch.trace(function, next(batches()))


def test_a_long_mask_is_compacted_by_a_scatter():
    compare(lambda x: x[x > 0], [(torch.randn(40, 30),), (torch.ones(40, 30),)])


def test_a_stated_bound_is_used_and_checked():
    def stretch(x, counts):
        y = x.repeat_interleave(counts)
        torch._check(y.shape[0] <= 8)
        return y

    x, counts = torch.randn(3), torch.tensor([2, 0, 5])
    with pytest.raises(InputError, match=r"(?s)test_bounded.py.*torch\._check\(y.shape\[0\] <="):
        ranvier.torch.trace(lambda x, counts: x.repeat_interleave(counts), (x, counts))
    traced = ranvier.torch.trace(stretch, (x, counts))
    assert traced.package.outputs[0].shape == (8,)
    assert_same(traced(x, counts), stretch(x, counts))
    with pytest.raises(InputError, match="more than 8"):
        traced(x, counts + 1)


def test_sizes_that_must_agree_are_checked():
    examples = [(torch.tensor(x),) for x in ([1.0, -2, 3, -4], [1.0, 2, -3, -4], [1.0, 2, 0, 0])]
    compare(lambda x: x[x > 0] + x[x < 0], examples)
    compare(lambda x: x[:2] + x[x < 0], examples)


def test_a_package_trims_its_outputs_also_when_saved(tmp_path):
    x = torch.tensor([1, -2, 3])
    traced = ranvier.torch.trace(lambda x: (x[x > 0] << 40, x.sum()), x)
    traced.package.save(tmp_path / "model.rvr")
    package = ranvier.load(tmp_path / "model.rvr")
    assert [y.tolist() for y in package.run(x.numpy())] == [[1 << 40, 3 << 40], 2]
    assert package.execute(-x.numpy())[0].shape == (1,)
    with pytest.raises(ValueError, match="no batch axis"):
        ranvier.torch.dynamic_batch(traced)(torch.ones(5, dtype=torch.int64))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(3, 3), nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            if not self.training and len(rows) == 0:
                continue
            total.index_add_(0, rows, expert(x[rows]).tanh() * shares[rows, slots, None])
        return total


@pytest.mark.slow
def test_routed_experts():
    compare(Experts().eval(), [(torch.randn(5, 3),), (torch.ones(5, 3),)])


@pytest.mark.slow
def test_routed_experts_train():
    def training(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

        def step(x):
            optimizer.zero_grad()
            loss = model(x)[x > 0].square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, model, optimizer

    model = Experts()
    eager, twin, _ = training(copy.deepcopy(model))
    step = ranvier.torch.compile_step(*training(model))
    for x in torch.randn(2, 5, 3):
        assert_same(step(x), eager(x))
    assert_same(dict(model.state_dict()), dict(twin.state_dict()))


@pytest.mark.parametrize(
    ("kind", "options", "steps"),
    [
        (nn.GRU, {"bidirectional": True}, 3),
        pytest.param(nn.LSTM, {"num_layers": 2, "proj_size": 2}, 20, marks=pytest.mark.slow),
        pytest.param(nn.RNN, {"bias": False}, 5, marks=pytest.mark.slow),
    ],
)
def test_packed_sequences(kind, options, steps):
    layer = kind(3, 4, **options)

    def encode(x, lengths):
        outputs, last = layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(outputs, padding_value=-1), last

    x = torch.randn(3, steps, 3)
    x[1, 2:] = torch.nan
    compare(encode, [(x, torch.tensor(lengths)) for lengths in ([1, 2, steps], [2, 1, 2], [0, 1, 1])])


def greedy_suppression(boxes, scores, threshold):
    kept = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        box, others = boxes[index], boxes[kept]
        shared = (box[2:].minimum(others[:, 2:]) - box[:2].maximum(others[:, :2])).clamp(min=0).prod(1)
        areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
        kept += [] if (shared / (areas - shared) > threshold).any() else [index]
    return torch.tensor(kept, dtype=torch.int64)


@pytest.fixture
def nms():
    """The op of torchvision, or where that is not loaded a stand-in with its schema."""
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        if not hasattr(torch.ops.torchvision, "nms"):
            library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
            library.impl("nms", greedy_suppression, "CPU")
            torch.library.register_fake(
                "torchvision::nms",
                lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64),
                lib=library,
            )
        yield torch.ops.torchvision.nms


def test_suppression_after_a_threshold(nms):
    def detect(corners, scores):
        boxes, scores = torch.cat([corners, corners + 1], 1)[scores > 0], scores[scores > 0]
        return boxes[nms(boxes, scores, 0.3)[:5]]

    compare(detect, [(torch.rand(20, 2) * spread, torch.randn(20) - bias) for spread, bias in ((1, 0), (4, 0), (1, 9))])


@pytest.mark.parametrize("divide", [lambda x, _: x % 0, torch.floor_divide, torch.fmod], ids=["by 0", "//", "fmod"])
def test_an_empty_selection_may_be_divided_by_zero(divide):
    x, zero = torch.tensor([3, -1, 5], dtype=torch.int32), torch.tensor(0)
    traced = ranvier.torch.trace(lambda x, by: divide(x[x > 0], by), (-x.abs(), zero))
    assert_same(traced(-x.abs(), zero), divide(x[:0], zero))
    with pytest.raises(ranvier.Error, match="divided by zero"):
        traced(x, zero)


def test_a_failure_after_squeezing_a_selection_names_the_squeeze():
    def spread(x):
        return x[x == x.max()].squeeze().expand(())

    with pytest.raises(ranvier.InputError, match=r"squeeze\(\) at .*test_bounded.py") as caught:
        ranvier.torch.trace(spread, torch.arange(3.0))
    assert caught.value.code == "dynamic-shape"


def test_out_takes_a_selection_only_of_its_own_size():
    def doubled(x):
        chosen = x[x > 0]
        return torch.add(chosen, chosen, out=torch.empty_like(chosen))

    def resized(x):
        chosen = x[x > 0]
        return torch.add(x, x, out=chosen)

    x = torch.tensor([1.0, -1.0, 2.0])
    assert ranvier.torch.trace(doubled, x)(x).tolist() == [2, 4]
    with pytest.raises(ranvier.InputError, match="would resize its `out`"):
        ranvier.torch.trace(resized, x[:1])


def test_a_selection_that_could_fit_only_with_one_element_is_refused():
    with pytest.raises(ranvier.UnsupportedError, match="aten::copy"):
        ranvier.torch.trace(lambda x, y: x.clone().copy_(y[y > 0]), (torch.zeros(2, 1), torch.tensor([0.0, 1.0])))


def test_selections_from_a_selection_with_no_columns():
    def nested(x):
        none = (x > 0).nonzero()
        return none.unique(), torch.where(none != -1)[0]

    x = torch.tensor(1.0)
    torch.testing.assert_close(ranvier.torch.trace(nested, x)(x), nested(x))
