"""Whisper's encoder on a rising tone: python examples/encode_speech.py"""

import numpy as np
import torch
from transformers import AutoFeatureExtractor, WhisperModel

import ranvier.torch

NAME = "openai/whisper-tiny"
RATE = 16_000

seconds = np.arange(3 * RATE) / RATE
sound = np.sin(2 * np.pi * (200 + 100 * seconds) * seconds)
encoder = WhisperModel.from_pretrained(NAME).encoder.eval()
features = AutoFeatureExtractor.from_pretrained(NAME)(sound, sampling_rate=RATE, return_tensors="pt").input_features

traced = ranvier.torch.trace(encoder, features)
states = traced(features).last_hidden_state

print(f"{states.shape[1]} frames of {states.shape[2]} features")
with torch.no_grad():
    torch.testing.assert_close(
        states, encoder(features).last_hidden_state, rtol=0, atol=1e-3 * float(states.abs().max())
    )
print("Eager PyTorch agrees.")
