"""ImageNet classes with ResNet-50: python examples/classify_image.py [PHOTO]"""

import sys

from PIL import Image
from sklearn.datasets import load_sample_image
from transformers import pipeline

import ranvier.transformers

NAME = "microsoft/resnet-50"

photo = Image.open(sys.argv[1]) if sys.argv[1:] else Image.fromarray(load_sample_image("flower.jpg"))
classify = pipeline("image-classification", ranvier.transformers.load(NAME), image_processor=NAME)
guesses = classify(photo, top_k=3)

for guess, eager in zip(guesses, pipeline("image-classification", NAME)(photo, top_k=3), strict=True):
    print(f"{guess['score']:6.1%} {guess['label']}")
    assert guess["label"] == eager["label"] and abs(guess["score"] - eager["score"]) < 1e-3
print("Eager PyTorch agrees.")
