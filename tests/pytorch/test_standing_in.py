"""A traced module in the place of its model, among code that was written for the model."""

import gc
import io

import pytest
import torch
from torch.testing import assert_close

import ranvier
import ranvier.torch


def test_a_module_outlives_a_collection():
    x = torch.ones(2, 4)
    traced = ranvier.torch.trace(lambda x: x * 2, x)
    gc.collect()
    torch.jit.save(traced, saved := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(saved.getvalue()))
    gc.collect()
    assert_close([traced(x), loaded(x)], [x * 2] * 2)
    assert "ranvier.call" in traced.code


def test_anything_will_do_for_an_argument_that_is_never_looked_at():
    x = torch.ones(2, 4)
    traced = ranvier.torch.trace(lambda x, ignored: x * 2, (x, x + 1))
    for placeholder in None, torch.ones(1):
        assert_close(traced(x, placeholder), x * 2)


@pytest.mark.parametrize("model", [lambda x, y: x * len(y), lambda x, y: x * (2 if y is None else 3)])
def test_an_argument_whose_shape_or_presence_counts_is_still_checked(model):
    x = torch.ones(2, 4)
    traced = ranvier.torch.trace(model, (x, x + 1))
    for placeholder in None, torch.ones(1):
        with pytest.raises(ranvier.InputError, match="argument y"):
            traced(x, placeholder)


def test_an_argument_that_is_only_written_is_no_placeholder():
    x, out = torch.ones(2, 4), torch.zeros(2, 4)
    traced = ranvier.torch.trace(lambda x, out: [out.copy_(x + 1), x][1:], (x, out.clone()))
    traced(x, out)
    assert_close(out, x + 1)


def test_an_argument_that_only_gives_a_length_needs_no_width():
    x, memory = torch.ones(2, 4), torch.ones(3, 5)
    traced = ranvier.torch.trace(lambda x, memory, ignored: x * len(memory), (x, memory, x + 1))
    assert_close(traced(x, torch.ones(3, 1), None), x * 3)
    with pytest.raises(ranvier.InputError, match="argument memory"):
        traced(x, torch.ones(2, 1), None)
    with pytest.raises(ranvier.InputError, match="argument memory"):
        ranvier.torch.trace(lambda x, memory: x * memory.numel(), (x, memory))(x, torch.ones(3, 1))


@pytest.mark.slow
def test_a_returned_cache_lets_the_eager_model_go_on():
    transformers = pytest.importorskip("transformers")
    config = transformers.BloomConfig(vocab_size=32, hidden_size=16, n_layer=1, n_head=2, initializer_range=0.5)
    model, ids = transformers.BloomForCausalLM(config).eval(), torch.arange(6)[None]
    traced = ranvier.torch.trace(model, ids[:, :5])
    torch.jit.save(traced, saved := io.BytesIO())
    for module in traced, ranvier.torch.load(io.BytesIO(saved.getvalue())):
        cache = module(ids[:, :5]).past_key_values
        assert_close(model(ids[:, 5:], past_key_values=cache).logits, model(ids).logits[:, 5:], atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_generate_takes_a_traced_encoder():
    transformers = pytest.importorskip("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    stacks = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sizes.items()}
    config = transformers.WhisperConfig(d_model=16, max_source_positions=8, **stacks)
    model, sound = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(1, 80, 16)
    expected = model.generate(sound, max_new_tokens=2)
    traced = model.model.encoder = ranvier.torch.trace(model.model.encoder, sound)
    assert model.generate(sound, max_new_tokens=2).equal(expected)
    assert traced.package.traffic.launches and traced.main_input_name == "input_features"
    with pytest.raises(ranvier.InputError, match="output_hidden_states"):
        traced(sound, output_hidden_states=True)
