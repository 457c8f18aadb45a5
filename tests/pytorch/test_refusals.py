"""Bad input names the user's own line or argument, and says what to do."""

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier import InputError, Notice


def eigenvalues(x):
    return torch.linalg.eigvals(x)


def positive_elements(x):
    return torch.fft.fft(x[x > 0])


def branch(x):
    return x if x.sum() > 0 else -x


def wrong_width(x):
    return x @ torch.ones(5, 2)


@pytest.mark.parametrize(
    ("function", "code", "advice"),
    [
        (eigenvalues, "unsupported-op", "PartitionerConfig"),
        (positive_elements, "dynamic-shape", "torch.where"),
        (branch, "data-dependent", "torch.cond"),
        (wrong_width, "trace-failed", "example inputs"),
    ],
)
def test_a_model_that_cannot_compile_is_refused_at_its_line(function, code, advice, capfd):
    with pytest.raises(InputError) as refusal:
        ranvier.torch.trace(function, torch.randn(3, 3))
    assert refusal.value.code == code
    assert f"{__file__}:{function.__code__.co_firstlineno + 1}" in str(refusal.value)
    assert advice in str(refusal.value)
    assert capfd.readouterr() == ("", "")


@pytest.fixture(scope="module")
def lookup():
    table = nn.Embedding(10, 4)
    return ranvier.torch.trace(lambda ids, twice=False: table(ids) * (1 + twice), torch.tensor([1, 2, 3]))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([torch.tensor([1, 2])], {}, r"ids is int64\[2\], but was traced as int64\[3\].*bucket_model_trace"),
        ([torch.ones(3)], {}, r"ids is float32\[3\].*\.to\(torch.int64\)"),
        ([torch.tensor([1, 2, 10])], {}, r"ids holds 10, outside 0 to 9.*aten::embedding"),
        ([torch.tensor([1, 2, 3])], {"twice": True}, "twice is True, but it was False"),
        ([torch.tensor([1, 2, 3])], {"mask": torch.ones(3)}, "mask is a tensor, but it was left out"),
        ([torch.tensor([1, 2, 3]).numpy()], {}, "ids is a NumPy array"),
        ([], {}, "ids is missing"),
        ([torch.ones(3)] * 3, {}, "takes 2 positional arguments"),
    ],
)
def test_a_call_unlike_the_example_names_the_argument(lookup, args, kwargs, message):
    with pytest.raises(InputError, match=message):
        lookup(*args, **kwargs)


def test_integers_beyond_32_bits_are_refused():
    traced = ranvier.torch.trace(lambda count: count + 1, torch.tensor([1]))
    with pytest.raises(InputError, match=r"count.*4294967299.*32-bit"):
        traced(torch.tensor([2**32 + 3]))


def test_a_cache_that_is_state_cannot_be_returned():
    from transformers import GPT2Config, StaticCache

    cache = StaticCache(GPT2Config(n_layer=1), max_cache_len=4)
    with pytest.raises(InputError, match=r"output\[1\] is a StaticCache"):
        ranvier.torch.trace(lambda x: (x + 1, cache), torch.ones(2))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(3)])
def test_training_mode_draws_a_warning(layer):
    with pytest.warns(Notice, match=r"training mode.*model\.eval\(\)"):
        ranvier.torch.analyze(nn.Sequential(layer), torch.randn(4, 3))


def test_layers_that_training_mode_does_not_change_draw_none(recwarn):
    ranvier.torch.analyze(nn.Sequential(nn.Linear(3, 3), nn.Dropout(0), nn.InstanceNorm1d(4)), torch.randn(2, 4, 3))
    assert not [warning for warning in recwarn if warning.category is Notice]


def test_files_that_are_not_traced_modules_are_refused(tmp_path):
    (tmp_path / "text.pt").write_text("not a module")
    torch.jit.save(torch.jit.script(nn.ReLU()), tmp_path / "other.pt")
    for name, code in ("text.pt", "damaged-package"), ("other.pt", "not-traced"), ("absent.pt", "unreadable-file"):
        with pytest.raises(InputError) as refusal:
            ranvier.torch.load(tmp_path / name)
        assert refusal.value.code == code


def test_a_product_of_two_float_types_is_refused_as_in_eager():
    with pytest.raises(ranvier.InputError, match=r"torch\.bfloat16 and torch\.float32"):
        ranvier.torch.trace(torch.nn.Linear(4, 4).bfloat16(), torch.ones(2, 4))
