"""Batches of bytes for a model, decoded one step ahead of it."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context

import numpy as np
from torch import Tensor

from ..contracts import Preprocessing
from ..data.dataset import DamagedImageError, Dataset
from ..data.preprocess import decode, stream
from ..errors import HybridsError, some
from ..output.progress import progress


@contextmanager
def batches(
    title: str, data: Dataset, rows: np.ndarray, preprocessing: Preprocessing
) -> Iterator[Iterator[Tensor]]:
    """Yields the batches, under a progress bar. The decoding thread ends with the block, however that ends."""
    source, context = stream(data, rows, preprocessing), copy_context()

    def fetch() -> Tensor | None:
        return context.run(lambda: next(source, None))

    def ahead() -> Iterator[Tensor]:
        batch = fetch()
        while batch is not None:
            coming = decoder.submit(fetch)
            yield batch
            advance(len(batch))
            batch = coming.result()

    with progress(title, len(rows)) as advance, ThreadPoolExecutor(1) as decoder:
        yield ahead()


def without_damaged(
    data: Dataset, rows: np.ndarray, preprocessing: Preprocessing
) -> tuple[np.ndarray, list[str]]:
    """The rows whose images can be decoded, and the names of the others."""
    errors = {}
    with progress("looking for damaged images", len(rows)) as advance:
        for row in rows:
            try:
                decode(data, [row], preprocessing, warn=False)
            except DamagedImageError as error:
                errors[row] = error
            advance(1)
    names = [data.names[row] for row in errors]
    if len(errors) == len(rows):
        raise HybridsError(f"Every image of {data.title} is damaged. The first: {errors[rows[0]]}")
    if errors:
        warnings.warn(f"Skipped {len(names)} damaged image(s): {some(names, 20)}.", stacklevel=3)
    return np.setdiff1d(rows, list(errors)).astype(int), names
