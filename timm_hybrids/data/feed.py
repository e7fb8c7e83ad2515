"""Batches of images for a model, decoded one step ahead of it."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..contracts import Preprocessing
from ..errors import HybridsError, some
from ..output.progress import progress
from .dataset import DamagedImageError, Dataset
from .preprocess import decode, stream


class Batch(NamedTuple):
    """`place` is where these images stand among the rows that were asked for."""

    place: slice
    pixels: Tensor


@contextmanager
def batches(
    title: str,
    data: Dataset,
    rows: np.ndarray,
    preprocessing: Preprocessing,
    refuse_clipped: bool = False,
) -> Iterator[Iterator[Batch]]:
    """Yields the batches, under a progress bar. The decoding thread ends with the block."""
    source = stream(data, rows, preprocessing, refuse_clipped=refuse_clipped)
    context = copy_context()

    def fetch() -> Tensor | None:
        return context.run(lambda: next(source, None))

    def ahead() -> Iterator[Batch]:
        start = 0
        pixels = fetch()
        while pixels is not None:
            coming = decoder.submit(fetch)
            yield Batch(slice(start, start + len(pixels)), pixels)
            advance(len(pixels))
            start += len(pixels)
            pixels = coming.result()

    with progress(title, len(rows)) as advance, ThreadPoolExecutor(1) as decoder:
        yield ahead()


def without_damaged(
    data: Dataset, rows: np.ndarray, preprocessing: Preprocessing, refuse_clipped: bool
) -> tuple[np.ndarray, list[str]]:
    """The rows whose images can be decoded, and the names of the others."""
    errors = {}
    with progress("looking for damaged images", len(rows)) as advance:
        for row in rows:
            try:
                decode(data, [row], preprocessing, warn=False, refuse_clipped=refuse_clipped)
            except DamagedImageError as error:
                errors[row] = error
            advance(1)
    if len(errors) == len(rows):
        raise HybridsError(f"Every image of {data.title} is damaged. The first: {errors[rows[0]]}")
    names = [data.names[row] for row in errors]
    if errors:
        warnings.warn(f"Skipped {len(names)} damaged image(s): {some(names, 20)}.", stacklevel=3)
    return np.setdiff1d(rows, list(errors)).astype(int), names
