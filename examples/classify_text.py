"""Sentiment with DistilBERT: python examples/classify_text.py ["A sentence." ...]"""

import sys

from transformers import pipeline

import ranvier.transformers

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

sentences = sys.argv[1:] or ["It compiled on the first try.", "I waited all night, and it crashed."]
classify = pipeline("text-classification", ranvier.transformers.load(NAME), tokenizer=NAME)
guesses = classify(sentences, truncation=True)

expected = pipeline("text-classification", NAME)(sentences, truncation=True)
for sentence, guess, eager in zip(sentences, guesses, expected, strict=True):
    print(f"{guess['label']} ({guess['score']:.1%}): {sentence}")
    assert guess["label"] == eager["label"] and abs(guess["score"] - eager["score"]) < 1e-3
print("Eager PyTorch agrees.")
