"""Chats with SmolLM2: python examples/generate_text.py ["A question?"]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import ranvier.transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 20

tokenizer = AutoTokenizer.from_pretrained(NAME)
chat = [{"role": "user", "content": sys.argv[1] if sys.argv[1:] else "What is a compiler?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

model = ranvier.transformers.load(NAME, max_length=128, dtype="float32")
tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS, streamer=TextStreamer(tokenizer, skip_prompt=True))

eager = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
assert tokens.equal(eager.generate(**prompt, max_new_tokens=NEW_TOKENS))
print("Eager PyTorch agrees.")
