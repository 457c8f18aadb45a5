"""Layers that the compiler computes in another way than they are written."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ranvier.torch
from ranvier import timing
from ranvier.graph import build
from ranvier.graph.ops import Fn
from tests.backend.cases import check

CHANNELS = 96


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1))


def depthwise():
    return nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS)


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(CHANNELS, 8, 1), nn.SiLU(), nn.Conv2d(8, CHANNELS, 1), nn.Sigmoid())

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdim=True))


class Tokens(nn.Module):
    def forward(self, x):
        return x.flatten(2).mT


class Both(nn.Conv2d):
    def forward(self, x):
        return torch.cat([super().forward(x), x], 1)


def pointwise(groups=1):
    return nn.Conv2d(CHANNELS, 8, 1, groups=groups)


def batch_norm():
    layer = nn.BatchNorm2d(CHANNELS)
    nn.init.normal_(layer.weight)
    return layer


MODELS = {
    "before a layer norm": (lambda: [depthwise(), ChannelNorm(CHANNELS)], True),
    "between clamps": (lambda: [nn.ReLU6(), depthwise(), nn.ReLU6(), pointwise()], True),
    "open to infinities": (lambda: [depthwise(), nn.ReLU6(), pointwise()], True),
    "before a batch norm": (lambda: [depthwise(), batch_norm(), nn.ReLU(), pointwise()], True),
    "excited": (lambda: [depthwise(), batch_norm(), nn.SiLU(), Excited(), pointwise()], True),
    "among tokens": (lambda: [depthwise(), Tokens(), nn.Tanh(), nn.Linear(CHANNELS, 8)], True),
    "twice": (lambda: [depthwise(), nn.Sigmoid(), depthwise(), pointwise()], True),
    "as the last layer": (lambda: [nn.ReLU6(), depthwise()], False),
    "before groups": (lambda: [depthwise(), pointwise(groups=2)], False),
    "before a sum along rows": (lambda: [depthwise(), nn.Linear(13, 8)], False),
    "also given out": (lambda: [depthwise(), Both(CHANNELS, 8, 1)], False),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_depthwise_convolution_takes_the_tensor_engine_only_where_its_nans_are_eagers(name, monkeypatch):
    torch.manual_seed(0)
    layers, on_diagonals = MODELS[name]
    model, x = nn.Sequential(*layers()).bfloat16().eval(), torch.randn(4, CHANNELS, 12, 13).bfloat16()
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    assert (timing.profile(traced.package).work.flops >= 2 * 9 * CHANNELS * x.numel()) == on_diagonals
    x[0, 3, 2, 2], x[1, 70, 8, 9], x[2, 5, 4, 3:6] = torch.nan, -torch.inf, torch.inf
    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    with torch.no_grad():
        torch.testing.assert_close(traced(x), model(x), rtol=0.05, atol=0.1, equal_nan=True)


@pytest.mark.parametrize("chip", ["--target trn1", "--lnc 2"])
@pytest.mark.parametrize(
    ("channels", "taps", "side"), [(32, 3, 40), (32, 5, 70), (40, 3, 12), (64, 7, 56), (200, 5, 9), (32, 13, 14)]
)
def test_infinities_of_either_sign_stay_in_their_own_channels(chip, channels, taps, side, monkeypatch):
    torch.manual_seed(0)
    spatial = nn.Conv2d(channels, channels, taps, padding="same", groups=channels)
    model = nn.Sequential(spatial, nn.Hardtanh(), nn.Conv2d(channels, 8, 1)).bfloat16().eval()
    x = torch.randn(3, channels, side, side).bfloat16()
    traced = ranvier.torch.trace(model, x, compiler_args=chip)
    x[0, :, 4, 4], x[1, 7, 2:4, 2:4] = torch.inf, -torch.inf
    x[2] *= 1e28
    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    with torch.no_grad():
        expected = model.float()(x.float())
    torch.testing.assert_close(traced(x).float(), expected, rtol=0.05, atol=0.1, equal_nan=True)


def joined_groups(width, dtype):
    torch.manual_seed(0)
    grouped = nn.Conv2d(128, 128, 3, padding=1, groups=128 // width, bias=False)
    model = nn.Sequential(grouped, nn.ReLU(), nn.Conv2d(128, 8, 1, bias=False)).to(dtype).eval()
    return model, torch.randn(2, 128, 9, 10).to(dtype)


JOINED = [(1, torch.bfloat16), (4, torch.bfloat16), (4, torch.float32)]


@pytest.mark.parametrize("scale", [1e-31, 1e33, 1e37])
@pytest.mark.parametrize(("width", "dtype"), JOINED)
def test_joined_groups_take_numbers_of_any_size(width, dtype, scale):
    model, x = joined_groups(width, dtype)
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    expected = model.double()(x.double()).detach()
    torch.testing.assert_close(traced(x * scale).double() / scale, expected, rtol=0.02, atol=0.02)


@pytest.mark.filterwarnings("ignore:.*nki-nan")
@pytest.mark.parametrize("weight", [0, 1e-30, 1e-12])
@pytest.mark.parametrize(("width", "dtype"), JOINED)
def test_no_small_weight_hides_an_infinity(width, dtype, weight, monkeypatch):
    model, x = joined_groups(width, dtype)
    with torch.no_grad():
        model[0].weight[:4] = weight
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    x[1, 2, 4, 4] = torch.inf
    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    assert torch.equal(traced(x).isfinite(), model(x).isfinite())


@pytest.mark.parametrize("weight", [1e-8, -1e-18, 1e35])
def test_an_infinity_times_a_weight_of_nearly_any_size_is_clamped_as_in_eager(weight):
    model, x = joined_groups(1, torch.bfloat16)
    model[1] = nn.ReLU6()
    with torch.no_grad():
        model[0].weight[2, 0, 1, 1] = weight
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    x[1, 2, 4, 4] = torch.inf
    torch.testing.assert_close(traced(x), model(x), rtol=0.05, atol=0.05)


GROUPS = {
    "of four": (128, 128, 32),
    "that widen": (48, 96, 24),
    "of one that widen": (64, 192, 64),
    "odd": (45, 30, 15),
}


@pytest.mark.filterwarnings("ignore:.*nki-nan")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("after", [nn.ReLU, nn.Hardtanh])
@pytest.mark.parametrize("name", GROUPS)
def test_small_groups_keep_what_is_not_finite_to_themselves(name, after, dtype, monkeypatch):
    torch.manual_seed(0)
    channels, features, groups = GROUPS[name]
    grouped = nn.Conv2d(channels, features, 3, padding=1, groups=groups)
    model = nn.Sequential(grouped, after(), nn.Conv2d(features, 8, 1)).to(dtype).eval()
    x = torch.randn(4, channels, 11, 14).to(dtype)
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    x[0, 3, 2, 2], x[1, 40, 8, 9], x[2, 5, 4, 3] = torch.nan, -torch.inf, torch.inf
    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    margin = 1e-4 if dtype is torch.float32 else 0.03
    with torch.no_grad():
        torch.testing.assert_close(traced(x).float(), model.float()(x.float()), rtol=0, atol=margin, equal_nan=True)


def test_small_groups_share_their_matmuls():
    def instructions(groups):
        model = nn.Sequential(nn.Conv2d(128, 128, 3, groups=groups), nn.ReLU(), nn.Conv2d(128, 8, 1)).bfloat16()
        traced = ranvier.torch.trace(model, torch.randn(2, 128, 14, 14).bfloat16(), compiler_args="--lnc 1")
        return timing.profile(traced.package).work.instructions

    assert instructions(32) < 2 * instructions(1)


def test_a_quantised_weight_is_widened_on_the_chip():
    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randint(-128, 128, (1500, 700), dtype=torch.int8))
            self.register_buffer("scale", torch.rand(1500, 1) / 1000)

        def forward(self, x):
            return F.linear(x, self.weight.to(x.dtype) * self.scale)

    torch.manual_seed(0)
    model, x = Quantised().eval(), torch.randn(3, 700)
    traced = ranvier.torch.trace(model, x)
    torch.testing.assert_close(traced(x), model(x), rtol=1e-4, atol=1e-4)
    assert timing.profile(traced.package).hbm_bytes < 1.2 * model.weight.numel()


@pytest.mark.parametrize("options", [{"target": "trn1"}, {"lnc": 2}])
def test_a_large_rotary_embedding_goes_half_by_half(options):
    def rotated(x, cos, sin):
        exchanged = [build.apply(Fn.NEGATE, build.slice_axis(x, 2, 48, 96)), build.slice_axis(x, 2, 0, 48)]
        cos, sin = (build.broadcast_to(each, x.shape) for each in (cos, sin))
        return build.add(build.multiply(x, cos), build.multiply(build.concatenate(exchanged, 2), sin))

    def reference(x, cos, sin):
        return x * cos + torch.cat([-x[..., 48:], x[..., :48]], 2) * sin

    package = check(rotated, reference, [11, 1025, 96], [1025, 96], [1025, 96], **options)
    assert package.program.kernels == 2


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_a_wide_depthwise_window_with_its_taps_stacked(target):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(64, 64, 7, padding=3, groups=64), ChannelNorm(64)).bfloat16().eval()
    x = torch.randn(2, 64, 23, 27).bfloat16()
    traced = ranvier.torch.trace(model, x, compiler_args=f"--target {target} --lnc 1")
    with torch.no_grad():
        torch.testing.assert_close(traced(x).float(), model.float()(x.float()), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("classes", [10, 3001])
def test_a_class_loss_and_its_gradient_ignore_what_eager_ignores(classes):
    def loss_and_gradient(logits, labels):
        return torch.func.grad_and_value(lambda x: F.cross_entropy(x.float(), labels, ignore_index=-100))(logits)

    torch.manual_seed(0)
    logits, labels = torch.randn(37, classes).bfloat16(), torch.randint(classes, (37,))
    labels[:3] = torch.tensor([-100, 0, classes - 1])
    traced = ranvier.torch.trace(loss_and_gradient, (logits, labels))
    torch.testing.assert_close(traced(logits, labels), loss_and_gradient(logits, labels), rtol=0.01, atol=1e-7)


def test_a_product_of_widened_halves_is_exact_and_as_quick_as_a_narrow_one():
    torch.manual_seed(0)
    a, b = torch.randn(512, 1024).bfloat16(), torch.randn(1024, 1024).bfloat16()
    widened = ranvier.torch.trace(lambda a, b: a.float() @ b.float().T, (a, b))
    wide = ranvier.torch.trace(lambda a, b: a @ b.T, (a.float(), b.float()))
    torch.testing.assert_close(widened(a, b), (a.double() @ b.double().T).float(), rtol=1e-5, atol=1e-4)
    assert timing.profile(widened.package).latency_ns < 0.6 * timing.profile(wide.package).latency_ns


@pytest.mark.parametrize("tokens", [7, 49, 81])
def test_many_short_heads_of_an_odd_length(tokens):
    torch.manual_seed(0)
    operands = (*tuple(torch.randn(3, 11, 6, tokens, 32).bfloat16()), torch.randn(6, tokens, tokens).bfloat16())
    traced = ranvier.torch.trace(lambda *x: F.scaled_dot_product_attention(*x), operands, compiler_args="--lnc 1")
    expected = F.scaled_dot_product_attention(*(x.float() for x in operands))
    torch.testing.assert_close(traced(*operands).float(), expected, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_a_depthwise_convolution_on_vector_sums_its_taps_in_psum(target):
    torch.manual_seed(0)
    model, x = nn.Conv2d(150, 150, 5, padding=2, groups=150), torch.randn(2, 150, 27, 29)
    traced = ranvier.torch.trace(model, x, compiler_args=f"--target {target} --lnc 1")
    torch.testing.assert_close(traced(x), model(x).detach(), rtol=1e-5, atol=1e-5)
    assert "nl.psum" in traced.package.source and "nc_matmul" not in traced.package.source


def test_a_spelled_out_gelu_in_16_bits_is_one_activation():
    def gelu(x):
        return 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * torch.pow(x, 3.0))))

    x = torch.linspace(-9, 9, 1001).bfloat16()
    traced = ranvier.torch.trace(gelu, x)
    torch.testing.assert_close(traced(x).float(), gelu(x.float()), rtol=2**-7, atol=1e-4)
    assert "nl.tanh" not in traced.package.source


def test_a_norm_of_patches_that_lie_in_many_pieces_across_the_partitions():
    from transformers import MobileViTConfig
    from transformers.models.mobilevit.modeling_mobilevit import MobileViTLayer

    torch.manual_seed(0)
    model, x = (
        MobileViTLayer(MobileViTConfig(), 128, 160, 2, 240, 1).bfloat16().eval(),
        torch.randn(4, 128, 16, 16).bfloat16(),
    )
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    with torch.no_grad():
        torch.testing.assert_close(traced(x).float(), model.float()(x.float()), rtol=0.05, atol=0.01)


def test_a_sum_down_the_partitions_with_a_factor_that_only_some_of_its_axes_change():
    from transformers import MobileViTV2Config
    from transformers.models.mobilevitv2.modeling_mobilevitv2 import MobileViTV2LinearSelfAttention

    torch.manual_seed(0)
    model, x = (
        MobileViTV2LinearSelfAttention(MobileViTV2Config(), 128).bfloat16().eval(),
        torch.randn(4, 128, 4, 256).bfloat16(),
    )
    traced = ranvier.torch.trace(model, x, compiler_args="--target inf2")
    with torch.no_grad():
        torch.testing.assert_close(traced(x).float(), model.float()(x.float()), rtol=0.05, atol=0.01)


@pytest.mark.parametrize("options", ["--target trn1", "--lnc 1", "--lnc 2"])
def test_interleaved_projections_that_start_on_no_quadrant(options):
    def scores(x, weight):
        query, keys, _ = F.linear(x, weight).view(4, 200, 8, 3, 8).permute(3, 0, 2, 1, 4)
        return (query @ keys.mT).relu().sum(1)

    torch.manual_seed(0)
    inputs = torch.randn(4, 200, 64), torch.randn(192, 64) / 8
    torch.testing.assert_close(
        ranvier.torch.trace(scores, inputs, compiler_args=options)(*inputs), scores(*inputs), rtol=1e-4, atol=1e-4
    )


class Cropped(nn.Module):
    def __init__(self, crop):
        super().__init__()
        self.layer, self.crop = nn.Linear(130, 70), crop

    def forward(self, x):
        return self.crop(self.layer(x))


def from_windows(y):
    return y.view(3, 3, 10, 10, -1).transpose(1, 2).reshape(30, 30, -1)[:21, :23]


CROPS = {
    "padded windows": (from_windows, 21 * 23),
    "the last token": (lambda y: y.tanh()[:, -1], 9),
    "every third token": (lambda y: (2 - y)[1:, 2::3], 8 * 33),
    "one sequence": (lambda y: y[4], 100),
    "columns too": (lambda y: y[:, :50, :50], None),
    "features turned to the front": (lambda y: y[:, :70].mT[:, :9], None),
    "rows that are also used whole": (lambda y: y[:, :3] + y.sum(1, keepdim=True), None),
    "a scale for each row": (lambda y: (y * torch.arange(100.0)[:, None])[:, :5], None),
}


@pytest.mark.parametrize("name", CROPS)
def test_rows_that_are_cropped_away_are_not_multiplied(name):
    torch.manual_seed(0)
    crop, rows = CROPS[name]
    model, x = Cropped(crop).eval(), torch.randn(9, 100, 130)
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    torch.testing.assert_close(traced(x), model(x), rtol=1e-4, atol=1e-4)
    if rows:
        whole = ranvier.torch.trace(model.layer, x, compiler_args="--lnc 1")
        assert timing.profile(traced.package).work.flops < 1.2 * rows / 900 * timing.profile(whole.package).work.flops


class RelativeScores(nn.Module):
    def __init__(self, column_of, keys):
        super().__init__()
        self.table, self.column_of, self.keys = nn.Parameter(torch.randn(3, 24, 21)), column_of, keys

    def forward(self, queries):
        batch, heads, tokens, _ = queries.shape
        columns = self.column_of(torch.arange(tokens)[:, None], torch.arange(self.keys))
        scores = torch.bmm(queries.flatten(0, 1), self.table.repeat(batch, 1, 1))
        return scores.gather(-1, columns.expand(batch * heads, -1, -1))


COLUMNS = {
    "clipped": (lambda query, key: (query - key).clamp(-10, 10) + 10, True),
    "in buckets": (lambda query, key: (key - query).abs().float().sqrt().long(), True),
    "not by distance": (lambda query, key: (query * key) % 21, False),
    "by distance but for one place": (lambda query, key: (query - key).abs().clamp(max=9) + (query + key == 0), False),
}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize(("queries", "keys"), [(131, 131), (37, 150)])
def test_scores_by_distance_need_no_gather(name, queries, keys):
    torch.manual_seed(0)
    column_of, is_shifted = COLUMNS[name]
    model, x = RelativeScores(column_of, keys).eval(), torch.randn(2, 3, queries, 24)
    traced = ranvier.torch.trace(model, x)
    torch.testing.assert_close(traced(x), model(x), rtol=1e-4, atol=1e-4)
    assert ("def gather" not in traced.package.source) == is_shifted


@pytest.mark.parametrize("options", ["--target inf2", "--lnc 1"])
def test_known_columns_of_an_input_whose_last_block_is_short(options):
    torch.manual_seed(0)
    inputs = torch.randn(2, 2, 7, 65), torch.randn(2, 2, 65)

    def scores(queries, table):
        columns = (torch.arange(150) - torch.arange(7)[:, None] + 3).clamp(0, 1)
        return (queries @ table.mT).gather(-1, columns.expand(2, 2, -1, -1))

    traced = ranvier.torch.trace(scores, inputs, compiler_args=options)
    torch.testing.assert_close(traced(*inputs), scores(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*nki-nan")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("factor", [2, 3, 4, 8, (2, 5)])
@pytest.mark.parametrize("image", [(2, 2), (9, 13)])
def test_enlarging_by_a_whole_factor_needs_no_gather(image, factor, dtype, monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Upsample(scale_factor=factor, mode="bilinear"), torch.randn(3, 5, *image).to(dtype)
    traced = ranvier.torch.trace(model, x)
    assert "def gather" not in traced.package.source
    if factor in (2, 4, 8):  # An odd factor gives weights of zero or nearly so, as eager's rounding falls.
        x[0, 0, 0, 0], x[1, 1, -1, -1], x[2, 2, 1, 1] = torch.inf, -torch.inf, torch.nan
    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    margin = 1e-5 if dtype is torch.float32 else 0.03
    torch.testing.assert_close(traced(x).float(), model(x.float()), rtol=0, atol=margin, equal_nan=True)


@pytest.mark.parametrize(
    "model",
    [nn.MaxPool2d(5, 1, 2), nn.MaxPool2d((9, 7), (1, 2), (4, 3)), nn.AvgPool2d(7, 1, 3), nn.MaxPool3d(5, 1, 2)],
    ids=repr,
)
def test_wide_windows_are_pooled_one_axis_at_a_time(model):
    torch.manual_seed(0)
    x = torch.randn(6, 50, 21, 26)
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    torch.testing.assert_close(traced(x), model(x), rtol=1e-5, atol=1e-5)
    assert traced.package.program.kernels > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mish_is_one_activation(dtype):
    x = torch.cat([torch.linspace(-30, 30, 1001), torch.tensor([1e30, -1e30, torch.inf, torch.nan])]).to(dtype)
    traced = ranvier.torch.trace(F.mish, x)
    torch.testing.assert_close(traced(x), F.mish(x), equal_nan=True)
    assert "nl.mish" in traced.package.source and "nl.exp" not in traced.package.source


UPSAMPLERS = {
    "to an image": (lambda: [nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh()], (5, 64, 32, 31)),
    "with a batch norm": (
        lambda: [nn.ConvTranspose2d(64, CHANNELS, 4, 2, 1), batch_norm(), nn.ReLU()],
        (1, 64, 37, 40),
    ),
    "to few channels": (lambda: [nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.ReLU()], (1, 64, 64, 64)),
    "of sound": (lambda: [nn.ConvTranspose1d(128, 64, 4, 2, 1), nn.LeakyReLU()], (1, 128, 4099)),
    "of a volume": (lambda: [nn.ConvTranspose3d(64, 32, 2, 2)], (1, 64, 5, 24, 32)),
    "by shuffling": (lambda: [nn.Conv2d(32, 9, 3, padding=1), nn.PixelShuffle(3)], (1, 32, 90, 101)),
}


@pytest.mark.parametrize("name", UPSAMPLERS)
def test_an_upsampled_result_is_stored_in_long_runs(name):
    torch.manual_seed(0)
    layers, shape = UPSAMPLERS[name]
    model, x = nn.Sequential(*layers()).bfloat16().eval(), torch.randn(shape).bfloat16()
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    expected = model.float()(x.float()).detach()
    torch.testing.assert_close(traced(x).float(), expected, rtol=0.03, atol=0.03)
    issuing_ns = timing.profile(traced.package).work.engine_busy_ns["gpsimd"]
    assert issuing_ns < 0.2 * expected.numel()


def test_a_widely_dilated_depthwise_convolution_is_not_a_product_for_each_channel():
    torch.manual_seed(0)
    model, x = nn.Conv2d(128, 128, 3, padding=12, dilation=12, groups=128), torch.randn(2, 128, 33, 33)
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    torch.testing.assert_close(traced(x), model(x).detach(), rtol=1e-5, atol=1e-5)
    assert "nc_matmul" not in traced.package.source
