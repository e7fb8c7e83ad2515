"""Reading a data set in a test: what came out, and what was said about it."""

import warnings

import numpy as np
import pytest
from layouts import IMAGES, LABELS

from timm_hybrids import HybridsError
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.data.splits import given_splits

RIGHT = {image.tobytes(): str(label) for image, label in zip(IMAGES, LABELS, strict=True)}


def pixels(data):
    return [np.asarray(data.image(row, "white")) for row in range(len(data))]


def labelled(data):
    return {image.tobytes(): label for image, label in zip(pixels(data), data.labels, strict=True)}


def warned(source, text, **options):
    with pytest.warns(UserWarning, match=text):
        return as_dataset(source, **options)


def refused(source, text, **options):
    with pytest.raises(HybridsError, match=text):
        as_dataset(source, **options)


def not_learnt(source, text, **options):
    """The images are read, so that a model can be run on them, but fit refuses their labels."""
    data = as_dataset(source, **options)
    with pytest.raises(HybridsError, match=text):
        given_splits(data)


def quietly(source, **options):
    with warnings.catch_warnings(action="error"):
        return as_dataset(source, **options)
