"""Sentiment with DistilBERT: python examples/classify_text.py ["A sentence." ...]"""

import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ranvier.torch

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

sentences = sys.argv[1:] or ["It compiled on the first try.", "I waited all night, and it crashed."]
model = AutoModelForSequenceClassification.from_pretrained(NAME).eval()
tokens = AutoTokenizer.from_pretrained(NAME)(sentences, padding=True, truncation=True, return_tensors="pt")
inputs = {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}

traced = ranvier.torch.trace(model, example_kwargs=inputs)
logits = traced(**inputs).logits

for sentence, scores in zip(sentences, logits.softmax(-1), strict=True):
    print(f"{traced.config.id2label[int(scores.argmax())]} ({scores.max():.1%}): {sentence}")
with torch.no_grad():
    torch.testing.assert_close(logits, model(**inputs).logits, rtol=0, atol=1e-3 * float(logits.abs().max()))
print("Eager PyTorch agrees.")
