"""Writes scikit-learn's handwritten digits, at 24×24 pixels, as two folders of class folders.

`digits/labelled` has ten images of each digit, and `digits/new` has 500 others.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

digits = load_digits()
order = np.random.RandomState(0).permutation(len(digits.target))
labelled = np.concatenate([order[digits.target[order] == digit][:10] for digit in range(10)])
new = order[~np.isin(order, labelled)][:500]

for name, rows in {"labelled": labelled, "new": new}.items():
    for row in rows:
        path = Path("digits", name, str(digits.target[row]), f"{row:04d}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = (digits.images[row] * 255 / 16).round().astype(np.uint8)
        Image.fromarray(pixels).resize((24, 24), Image.BICUBIC).save(path)
