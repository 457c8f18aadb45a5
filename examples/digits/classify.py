"""Reads ten drawn digits with a compiled package: python classify.py PACKAGE"""

import sys
from pathlib import Path

import numpy as np

import ranvier

HERE = Path(__file__).parent

(probabilities,) = ranvier.load(sys.argv[1]).run(np.load(HERE / "inputs.npz")["images"])
print((HERE / "drawings.txt").read_text())
print(" ".join(f"{row.argmax()} {row.max():4.0%}".center(8) for row in probabilities))
