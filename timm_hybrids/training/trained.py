"""What every way of training hands to `assess`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..contracts import Branch, Contract
from .loop import History
from .outputs import Outputs

CROSS_VALIDATION = "cross-validation"


@dataclass(frozen=True)
class HeldOut:
    """Outputs for some rows, each by a model that had not learnt it.

    `expected` is what the final model, with more labels, would give; it sets the temperature. The interval is widened
    upward by `headroom` for the same reason, and down to `floor` where these scores also chose the model.
    """

    name: str
    rows: np.ndarray
    outputs: Outputs
    expected: Outputs | None = None
    headroom: float = 0.0
    floor: float = 1.0


@dataclass(frozen=True)
class Trained:
    """`learnt` are the rows that taught the model. If more than a head learnt, `fold_models` are cross-validation's,
    each with the rows that it never saw. Only a detector comes with its `reference`."""

    model: Any
    method: str
    reason: str
    learnt: np.ndarray
    parent: Contract | None
    held_out: HeldOut | None = None
    settings: dict[str, object] = field(default_factory=dict)
    branches: tuple[Branch, ...] = ()
    history: History = field(default_factory=History)
    fold_models: Sequence[tuple[nn.Module, np.ndarray]] = ()
    reference: dict[str, Tensor] = field(default_factory=dict)
