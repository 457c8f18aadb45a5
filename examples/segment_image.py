"""Draws SAM's mask for the object at the centre of a photo: python examples/segment_image.py [PHOTO]"""

import sys

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from transformers import SamModel, SamProcessor

import ranvier.transformers

NAME = "facebook/sam-vit-base"

photo = Image.open(sys.argv[1]).convert("RGB") if sys.argv[1:] else Image.fromarray(load_sample_image("flower.jpg"))
model, processor = ranvier.transformers.load(NAME), SamProcessor.from_pretrained(NAME)
inputs = processor(photo, input_points=[[[photo.width / 2, photo.height / 2]]], return_tensors="pt").to(model.dtype)
output = model(**inputs)

masks = processor.post_process_masks(output.pred_masks, inputs.original_sizes, inputs.reshaped_input_sizes)
mask = max(masks[0][0], key=torch.sum).numpy()  # SAM offers the whole object, a part of it and a smaller part.
Image.fromarray(np.where(mask[..., None], photo, np.asarray(photo) // 4)).save("mask.png")
print(f"The mask covers {mask.mean():.0%} of the photo, and is drawn in mask.png.")
with torch.no_grad():
    expected = SamModel.from_pretrained(NAME)(**inputs).pred_masks
torch.testing.assert_close(output.pred_masks, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
print("Eager PyTorch agrees.")
