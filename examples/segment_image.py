"""Draws SAM's mask for the object at the centre of a photo: python examples/segment_image.py [PHOTO]"""

import sys

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from transformers import SamModel, SamProcessor

import ranvier.torch

NAME = "facebook/sam-vit-base"

photo = Image.open(sys.argv[1]).convert("RGB") if sys.argv[1:] else Image.fromarray(load_sample_image("flower.jpg"))
model, processor = SamModel.from_pretrained(NAME).eval(), SamProcessor.from_pretrained(NAME)
prepared = processor(photo, input_points=[[[photo.width / 2, photo.height / 2]]], return_tensors="pt")
inputs = {"pixel_values": prepared.pixel_values, "input_points": prepared.input_points.float()}

traced = ranvier.torch.trace(model, example_kwargs=inputs, compiler_args="--model-type=transformer")
output = traced(**inputs)

masks = processor.post_process_masks(output.pred_masks, prepared.original_sizes, prepared.reshaped_input_sizes)
mask = max(masks[0][0], key=torch.sum).numpy()  # SAM offers the whole object, a part of it and a smaller part.
Image.fromarray(np.where(mask[..., None], photo, np.asarray(photo) // 4)).save("mask.png")
print(f"The mask covers {mask.mean():.0%} of the photo, and is drawn in mask.png.")
with torch.no_grad():
    expected = model(**inputs).pred_masks
torch.testing.assert_close(output.pred_masks, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
print("Eager PyTorch agrees.")
