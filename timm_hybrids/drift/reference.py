"""Making a reference: what a model's data looked like."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from ..contracts import Preprocessing
from ..data.dataset import Dataset
from . import statistics


def make_reference(
    model: nn.Module,
    data: Dataset,
    preprocessing: Preprocessing,
    *,
    learnt: np.ndarray | None = None,
    held_out: np.ndarray | None = None,
    folds: Sequence[tuple[nn.Module, np.ndarray]] = (),
    frozen: bool = False,
) -> dict[str, Tensor]:
    """The tensors of reference.safetensors."""
    if held_out is not None and len(held_out):
        return statistics.make_reference(model, data, held_out, preprocessing)
    assert learnt is not None
    return statistics.make_reference(None, data, learnt, preprocessing)
