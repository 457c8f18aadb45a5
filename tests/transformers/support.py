"""Tiny models with random weights, and comparisons with eager PyTorch."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # With the usual small weights, a model only repeats its last token.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}


def tiny(kind, auto=AutoModelForCausalLM, **sizes):
    torch.manual_seed(0)
    return auto.from_config(AutoConfig.for_model(kind, **(SIZES | sizes))).eval()


def prompts(*lengths, side="left"):
    generator = torch.Generator().manual_seed(sum(lengths))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape, generator=generator) * mask, "attention_mask": mask}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4 * float(expected.abs().max()))


def assert_generates_alike(compiled, model, inputs, max_new_tokens=4, **options):
    """The tokens, and the logits that they were chosen from."""
    results = []
    for each in compiled, model:
        torch.manual_seed(1)
        with_logits = {"return_dict_in_generate": True, "output_logits": True}
        results.append(each.generate(**inputs, max_new_tokens=max_new_tokens, **with_logits, **options))
    found, expected = results
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(found.logits), torch.stack(expected.logits))
