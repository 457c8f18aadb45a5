"""Speech to text with Whisper: python examples/transcribe_speech.py [RECORDING]

transformers reads a recording with ffmpeg. Without one, Whisper hears a rising tone, and makes of that what it can.
"""

import sys

import numpy as np
from transformers import AutoFeatureExtractor, pipeline

import ranvier.transformers

NAME, TASK = "openai/whisper-tiny", "automatic-speech-recognition"
RATE = 16_000
OPTIONS = {"max_new_tokens": 100, "num_beams": 1}

seconds = np.arange(3 * RATE, dtype=np.float32) / RATE
sound = sys.argv[1] if sys.argv[1:] else np.sin(2 * np.pi * (200 + 100 * seconds) * seconds)
model = ranvier.transformers.load(NAME, max_length=128)
transcribe = pipeline(TASK, model, tokenizer=NAME, feature_extractor=AutoFeatureExtractor.from_pretrained(NAME))
text = transcribe(sound, generate_kwargs=OPTIONS)["text"]

print(text)
assert text == pipeline(TASK, NAME)(sound, generate_kwargs=OPTIONS)["text"]
print("Eager PyTorch agrees.")
