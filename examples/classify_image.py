"""ImageNet classes with ResNet-50: python examples/classify_image.py [PHOTO]"""

import sys

import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import ranvier.torch

NAME = "microsoft/resnet-50"

photo = Image.open(sys.argv[1]).convert("RGB") if sys.argv[1:] else Image.fromarray(load_sample_image("flower.jpg"))
model = AutoModelForImageClassification.from_pretrained(NAME).eval()
pixels = AutoImageProcessor.from_pretrained(NAME)(photo, return_tensors="pt").pixel_values

traced = ranvier.torch.trace(model, pixels)
logits = traced(pixels).logits

for score, index in zip(*logits[0].softmax(-1).topk(3), strict=True):
    print(f"{score:6.1%} {traced.config.id2label[int(index)]}")
with torch.no_grad():
    torch.testing.assert_close(logits, model(pixels).logits, rtol=0, atol=1e-3 * float(logits.abs().max()))
print("Eager PyTorch agrees.")
