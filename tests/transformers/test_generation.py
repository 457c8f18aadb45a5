"""`generate()` on compiled language models, against the same call in eager PyTorch."""

import copy
import json

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    StaticCache,
    pipeline,
)

import ranvier
from ranvier.transformers import CompiledModel, decoding, load
from tests.support.ranks import torchrun
from tests.transformers.support import GROUPED, SIZES, assert_close, assert_generates_alike, prompts, tiny

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
FAMILIES = {
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": GROUPED | {"sliding_window": 6},
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 4},
    "gpt2": {},
    "phi3": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gpt_neox": {},
    "bloom": {},
    "falcon": {},
    "gpt_oss": GROUPED | {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT
    | EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
}
DELTA = {f"linear_{part}_head_dim": 8 for part in ("key", "value")} | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
RECURRENT = {
    "mamba2": {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2},
    "qwen3_5_text": GROUPED | DELTA | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32},
}


@pytest.fixture(scope="module")
def llama():
    """Its chunks and spans are short, so that a few tokens reach every entry point."""
    model = tiny("llama", **GROUPED, num_hidden_layers=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "CHUNK", 8)
        patch.setattr(decoding, "_SPANS", (12,))
        return load(model, max_length=28, batch_size=2), model


def test_it_stands_in_for_the_model(llama):
    compiled, model = llama
    assert isinstance(compiled, CompiledModel) and isinstance(compiled, type(model))
    assert set(compiled.packages) == {"prefill_8", "extend", "forget", "decode_12", "decode_28", "reorder"}
    assert compiled.to("cpu").eval() is compiled


@pytest.mark.parametrize("lengths", [(25,), (3,), (11, 4), (1,)])
def test_greedy_tokens_equal_eagers(llama, lengths):
    assert_generates_alike(*llama, prompts(*lengths))


@pytest.mark.parametrize("options", [{"do_sample": True, "top_k": 9}, {"num_beams": 2}, {"use_cache": False}], ids=str)
def test_other_ways_to_generate(llama, options):
    assert_generates_alike(*llama, prompts(5), **options)


def test_more_rows_than_the_cache_holds(llama):
    with pytest.warns(ranvier.Notice, match="batch_size=3"):
        assert_generates_alike(*llama, prompts(5, 2, 3), max_new_tokens=2)


def test_a_cache_still_holds_after_another_prompt(llama):
    compiled, model = llama
    tokens = prompts(6).get("input_ids")
    cache = compiled(tokens[:, :4], logits_to_keep=1).cache
    compiled(tokens.flip(1), logits_to_keep=1)
    assert_close(compiled(tokens[:, 4:], cache=copy.deepcopy(cache)).logits, model(tokens).logits[:, 4:].detach())


@pytest.mark.filterwarnings("ignore:.*makes a NaN")
def test_a_prompt_that_overflows_leaves_nothing_for_the_next(monkeypatch):
    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    monkeypatch.setattr(decoding, "CHUNK", 8)
    model = tiny("llama", **GROUPED, num_hidden_layers=1, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[96] = torch.nan
    compiled = load(model, max_length=28)
    for length in 27, 9:
        assert compiled(torch.full((1, length), 96), logits_to_keep=1).logits.isnan().all()
        assert_generates_alike(compiled, model, {"input_ids": torch.tensor([[5, 6, 7]])}, suppress_tokens=[96])


def test_decoding_moves_neither_weights_nor_cache(llama):
    compiled, _ = llama
    cache = compiled(**prompts(4), logits_to_keep=1).cache
    package = compiled.packages["decode_12"]
    compiled(torch.tensor([[5]]), cache=cache)
    package.traffic.reset()
    compiled(torch.tensor([[5]]), cache=cache)
    assert 0 < package.traffic.uploaded_bytes < 512
    assert package.traffic.downloaded_bytes < 2 * 97 * 4 + 64


def test_a_saved_model_needs_no_more_arguments_and_holds_no_prompt(llama, tmp_path):
    compiled, model = llama
    compiled.generate(**prompts(7), max_new_tokens=1)
    compiled.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    state = loaded.packages["extend"].read_state()
    assert state and not any(array.any() for array in state.values())
    assert_generates_alike(loaded, model, prompts(10, 3))
    with pytest.raises(ranvier.InputError, match="not with max_length=64"):
        load(tmp_path, max_length=64)
    manifest = json.loads((tmp_path / "ranvier.json").read_text())
    for change, code in ({"format": 99}, "newer-package"), ({"decoder": {}}, "damaged-package"):
        (tmp_path / "ranvier.json").write_text(json.dumps(manifest | change))
        with pytest.raises(ranvier.InputError, match=code):
            load(tmp_path)


def test_what_does_not_fit_is_refused(llama):
    compiled, model = llama
    with pytest.raises(ValueError, match=r"the prompt has 29 tokens.*max_length=28"):
        compiled.generate(**prompts(29), max_new_tokens=1)
    with pytest.raises(ValueError, match="Lower max_new_tokens"):
        compiled.generate(**prompts(28), max_new_tokens=2)
    with pytest.raises(ValueError, match="does not take inputs_embeds"):
        compiled(inputs_embeds=torch.zeros(1, 2, 32))
    with pytest.raises(ValueError, match="cannot use a StaticCache"):
        compiled(**prompts(2), cache=StaticCache(model.config, 8))
    with pytest.raises(ranvier.InputError):
        compiled(torch.tensor([[97]]))
    with pytest.raises(RuntimeError, match="cannot run by itself"):
        compiled.lm_head(torch.zeros(32))
    with pytest.raises(RuntimeError, match=r"compiled for torch\.float32"):
        compiled.half()
    for lose_the_weights in CompiledModel.state_dict, copy.deepcopy:
        with pytest.raises(ranvier.InputError, match="Use save_pretrained"):
            lose_the_weights(compiled)
    assert_generates_alike(compiled, model, prompts(2), max_new_tokens=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "needs a max_length"), ({"max_length": 0}, "positive integer"), ({"max_length": 17}, "has 16 positions")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        load(tiny("gpt2", n_positions=16), **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_families(kind, tmp_path):
    model = tiny(kind, **FAMILIES[kind])
    compiled = load(model, max_length=24, batch_size=1)
    assert_generates_alike(compiled, model, prompts(13))
    assert_generates_alike(compiled, model, prompts(3), max_new_tokens=6)
    compiled.save_pretrained(tmp_path)
    padded = {name: x[1:] for name, x in prompts(9, 5).items()}
    assert_generates_alike(load(tmp_path), model, padded)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_a_long_prompt_by_itself_needs_no_mask_unless_it_is_padded(kind, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK", 8)
    model = tiny(kind, **FAMILIES[kind])
    compiled = load(model, max_length=40)
    assert [len(compiled.packages[name].inputs) for name in ("prefill_8", "prefill_32")] == [4, 3]
    for inputs in prompts(35), prompts(27), {name: x[1:] for name, x in prompts(35, 24).items()}:
        assert_generates_alike(compiled, model, inputs, max_new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_families(kind, tmp_path):
    model = tiny(kind, **RECURRENT[kind])
    load(model, max_length=16, batch_size=2).save_pretrained(tmp_path)
    compiled = load(tmp_path)
    assert_generates_alike(compiled, model, prompts(11, 1))
    assert_generates_alike(compiled, model, prompts(3), num_beams=2)
    with pytest.raises(ValueError, match="padded on the left"):
        compiled(**prompts(3, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes", "drawback"),
    [
        ("mamba", {"state_size": 4}, "one token at a time"),
        ("mpt", {}, "needs the number of tokens"),
        # Its window is longer than the tokens that are tried, and lies at the end of whatever cache it is given.
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 12}, "whole sequence again"),
    ],
)
def test_a_model_that_chunks_would_change_goes_a_slower_way(kind, sizes, drawback, tmp_path):
    model = tiny(kind, **sizes)
    with pytest.warns(ranvier.Notice, match=drawback):
        load(model, max_length=24, batch_size=2).save_pretrained(tmp_path)
    assert_generates_alike(load(tmp_path), model, prompts(11, 2))


def test_a_model_that_sees_later_tokens_is_refused():
    model = tiny("llama", **GROUPED)
    model.model.norm.register_forward_hook(lambda layer, inputs, states: states + states.mean(1, keepdim=True))
    with pytest.raises(ranvier.UnsupportedError, match="its logits change"):
        load(model, max_length=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        (
            "gemma3",
            GROUPED,
            {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8},
        ),
        (
            "qwen2_vl",
            {"num_key_value_heads": 2, "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}},
            {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
        ),
    ],
)
def test_a_model_that_also_sees_images_generates_from_text(kind, text, vision):
    config = AutoConfig.for_model(kind, text_config=SIZES | text | {"num_hidden_layers": 1}, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).eval()
    assert_generates_alike(load(model, max_length=16, batch_size=2), model, prompts(6, 3))


@pytest.mark.slow
def test_a_16_bit_model_stays_near_its_float32_self():
    model = tiny("llama", **GROUPED).bfloat16()
    found = load(model, max_length=8)(**prompts(6)).logits
    own, exact = model(**prompts(6)).logits, model.float()(**prompts(6)).logits
    assert found.dtype is torch.bfloat16 and (found - exact).norm() < 2 * (own - exact).norm()


@pytest.mark.slow
def test_two_ranks_give_the_tokens_of_one(tmp_path):
    pytest.importorskip("accelerate")
    tiny("llama", **GROUPED, vocab_size=98).save_pretrained(tmp_path)
    done = torchrun(2, "tests.transformers.ranks", tmp_path, timeout=600)
    assert done.stdout.count("passed") == 2, done.stderr
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        load(tmp_path / "compiled")


@pytest.mark.slow
def test_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    compiled = load(name, max_length=64, dtype="float32")
    for text in "The capital of France is", "A compiler is a program that turns source code into":
        assert_generates_alike(compiled, model, tokenizer(text, return_tensors="pt"), max_new_tokens=3)
    compiled.save_pretrained(tmp_path)
    chat, options = [{"role": "user", "content": "Name a colour."}], {"max_new_tokens": 3, "do_sample": False}
    found, expected = (
        pipeline("text-generation", x, tokenizer=tokenizer)(chat, **options) for x in (load(tmp_path), model)
    )
    assert found == expected
