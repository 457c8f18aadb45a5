"""State that stays on the device, and buckets that share it."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier import InputError
from ranvier.torch import BucketModelConfig, Example
from tests.pytorch.support import assert_same


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(1000.0))
        self.loose = SimpleNamespace(calls=torch.tensor(0))

    def forward(self, x):
        self.total += x
        self.loose.calls.add_(1)
        return self.total[-2:] * self.loose.calls


class Cached(nn.Module):
    def __init__(self, length=4):
        super().__init__()
        self.cache = nn.Parameter(torch.zeros(length), requires_grad=False)

    def forward(self, x):
        updated = self.cache + x
        return updated.sum(), updated


def test_changed_buffers_stay_on_the_device(tmp_path):
    model, x = Accumulator(), torch.tensor(2.0)
    traced = ranvier.torch.trace(model, x, verify=True)
    assert (model.total[0], model.loose.calls) == (0, 0)
    assert_same(traced(x), model(x))
    traced.package.traffic.reset()
    assert_same(traced(x), model(x))
    assert (traced.package.traffic.uploaded_bytes, traced.package.traffic.downloaded_bytes) == (4, 8)
    assert set(traced.package.read_state()) == {"total", "loose.calls"}
    torch.jit.save(traced, tmp_path / "model.pt")
    loaded = torch.jit.load(tmp_path / "model.pt")
    for _ in range(3):
        assert_same(loaded(x), model(x))


def test_an_assigned_buffer_is_state_in_any_layer():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(()))

        def forward(self, x):
            previous, self.last = self.last, x
            return previous

    traced = ranvier.torch.trace(nn.Sequential(Delay(), Delay()), torch.tensor(9.0))
    assert [traced(torch.tensor(x)) for x in (1.0, 2.0, 3.0, 4.0)] == [0, 0, 1, 2]
    with pytest.raises(InputError, match="leaves a tensor in last"):
        ranvier.torch.analyze(Delay(), torch.ones(2))


def test_an_aliased_output_is_read_only_when_it_is_used():
    model, x = Cached(), torch.arange(4.0)
    traced = ranvier.torch.trace(model, x, input_output_aliases={model.cache: 1})
    assert traced(x)[0] == 6
    traced.package.traffic.reset()
    total, cache = traced(x)
    assert (total, cache.shape, traced.package.traffic.downloaded_bytes) == (12, (4,), 4)
    assert cache.tolist() == [0, 2, 4, 6]


def test_an_aliased_input_is_uploaded_only_when_it_is_new():
    state, x = torch.zeros(100), torch.tensor(1.0)
    traced = ranvier.torch.trace(lambda x, state: (state + x, state.sum()), (x, state), input_output_aliases={state: 0})
    assert traced(x, state)[1] == 0
    traced.package.traffic.reset()
    kept, total = traced(x, state)
    assert (total, traced(x, kept)[1], traced(x)[1]) == (100, 200, 300)
    assert traced.package.traffic.uploaded_bytes == 12
    assert traced(x, torch.zeros(100))[1] == 0


@pytest.mark.parametrize(
    ("key", "index", "message"), [(False, 1, "neither"), (True, 2, "2 tensors"), (True, 0, "shape")]
)
def test_a_bad_alias_is_refused(key, index, message):
    model = Cached()
    with pytest.raises(InputError, match=message):
        ranvier.torch.trace(model, torch.ones(4), input_output_aliases={model.cache if key else torch.zeros(4): index})


def pad_to_bucket(inputs: list[torch.Tensor]):
    index = int(len(inputs[0]) > 2)
    return [nn.functional.pad(inputs[0], [0, [2, 4][index] - len(inputs[0])])], torch.tensor(index)


def cut_state(shapes: list[list[list[int]]], states: list[torch.Tensor], index: torch.Tensor):
    return [states[0][: shapes[int(index)][0][0]]]


class Counted(Cached):
    def __init__(self, length):
        super().__init__(length)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def test_buckets_share_state_that_a_preprocessor_cuts(tmp_path):
    def make(length):
        model = Counted(length)
        return model, {model.cache: 1}

    config = BucketModelConfig(
        lambda: torch.jit.script(pad_to_bucket),
        shared_state_buffer=[torch.full((4,), 10.0)],
        shared_state_buffer_preprocessor=lambda: torch.jit.script(cut_state),
        func_kwargs=[{"length": 2}, {"length": 4}],
    )
    traced = ranvier.torch.bucket_model_trace(make, [torch.ones(2), torch.ones(4)], config)
    assert traced(torch.ones(1))[1].tolist() == [11, 10]
    cache = traced(torch.ones(3))[1]
    assert (cache.shape, cache.tolist()) == ((4,), [12, 11, 11, 10])
    assert (traced.calls, traced.cache.tolist()) == (2, [12, 11, 11, 10])
    torch.jit.save(traced, tmp_path / "buckets.pt")
    assert torch.jit.load(tmp_path / "buckets.pt")(torch.ones(2))[0] == 25


def test_prefill_and_decode_share_a_static_cache():
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.3, **sizes)).eval()

    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.cache = model, StaticCache(config=model.config, max_cache_len=16)
            self.cache.early_initialization(1, 2, 8, torch.float32, "cpu")

        def forward(self, tokens):
            return self.model(tokens, past_key_values=self.cache).logits

    tokens = torch.randint(50, (1, 8))
    examples = {"prefill": Example("forward", tokens[:, :5]), "decode": Example("forward", tokens[:, :1])}
    step = ranvier.torch.trace_module(Step(), examples)
    logits = [step.prefill(tokens[:, :5]), *map(step.decode, tokens[:, 5:].split(1, 1))]
    assert_same(torch.cat(logits, 1), model(tokens).logits)
    assert step.packages[1].traffic.downloaded_bytes == 3 * (50 * 4 + 4)  # The logits, and the status of the checks.
