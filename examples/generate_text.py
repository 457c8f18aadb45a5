"""Greedy decoding with SmolLM2: python examples/generate_text.py ["A question?"]

Prefill and decode are two methods of one module. They share the weights, and a KV cache that stays on the device.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import ranvier.torch
from ranvier.torch import Example

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 20


class Step(torch.nn.Module):
    """Appends tokens to the cache, and picks the next one. The tensors that it changes become device state."""

    def __init__(self, model, length):
        super().__init__()
        self.model, self.cache = model, StaticCache(config=model.config, max_cache_len=length)
        self.cache.early_initialization(1, model.config.num_key_value_heads, model.config.head_dim, model.dtype, "cpu")

    def forward(self, tokens):
        return self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits.argmax(-1)


question = sys.argv[1] if sys.argv[1:] else "What is a compiler?"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
tokenizer = AutoTokenizer.from_pretrained(NAME)
chat = [{"role": "user", "content": question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids

step = ranvier.torch.trace_module(
    Step(model, prompt.shape[1] + NEW_TOKENS),
    {"prefill": Example("forward", prompt), "decode": Example("forward", prompt[:, -1:])},
)
answer = [step.prefill(prompt)]
while len(answer) < NEW_TOKENS and answer[-1] != tokenizer.eos_token_id:
    answer.append(step.decode(answer[-1]))
tokens = torch.cat(answer, 1)

print(tokenizer.decode(tokens[0], skip_special_tokens=True))
expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, do_sample=False)
torch.testing.assert_close(tokens, expected[:, prompt.shape[1] :])
print("Eager PyTorch agrees.")
