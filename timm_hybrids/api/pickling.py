"""A result as plain values and the bytes of its Hub folder, so that a pickle names no private class."""

from dataclasses import asdict, fields, replace
from typing import Any

from ..contracts import Branch
from ..hub.folder import from_bytes, to_bytes
from ..inference.scores import ClassScores, Scores
from .results import FitResult


def packed(result: FitResult) -> dict[str, Any]:
    return asdict(replace(result, model=to_bytes(result.model), _inputs=()))  # type: ignore[arg-type]


def unpacked(stored: Any) -> FitResult:
    """From what `packed` gave, or from the object that release 0.2.0 pickled."""
    if not isinstance(stored, dict):
        return FitResult(**{own.name: vars(stored)[own.name] for own in fields(FitResult) if own.name in vars(stored)})
    scores = {
        split: Scores(**own | {"per_class": {name: ClassScores(**one) for name, one in own["per_class"].items()}})
        for split, own in stored["scores"].items()
    }
    branches = tuple(Branch(**branch) for branch in stored["branches"])
    return replace(FitResult(**stored), model=from_bytes(stored["model"]), scores=scores, branches=branches)
