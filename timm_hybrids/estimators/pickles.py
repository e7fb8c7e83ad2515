"""What a pickled estimator holds, in this release and in earlier ones."""

from dataclasses import asdict, fields, is_dataclass, replace
from typing import Any, get_args, get_origin, get_type_hints

from torch import nn

from ..api.results import FitResult
from ..contracts import Branch
from ..hub.folder import from_bytes, to_bytes
from ..hub.resolve import contract
from ..tasks.registry import task_named


def packed(result: FitResult) -> dict[str, Any]:
    """Plain values and the bytes of the model's folder, so that a pickle names no private class."""
    stored: Any = to_bytes(result.model)
    return asdict(replace(result, model=stored, _inputs=()))


def _rebuilt(kind: Any, stored: Any) -> Any:
    """A record, or a dict or tuple of records, from what `asdict` made of it."""
    if is_dataclass(kind) and isinstance(kind, type):
        hints = get_type_hints(kind)
        return kind(**{name: _rebuilt(hints[name], value) for name, value in stored.items()})
    if get_origin(kind) is dict:
        return {key: _rebuilt(get_args(kind)[1], value) for key, value in stored.items()}
    if get_origin(kind) is tuple and ... in get_args(kind):
        return tuple(_rebuilt(get_args(kind)[0], value) for value in stored)
    return stored


def unpacked(stored: Any) -> FitResult:
    """From what `packed` gave, or from the object that release 0.2.0 pickled."""
    if not isinstance(stored, dict):
        names = {field.name for field in fields(FitResult)}
        return FitResult(**{name: value for name, value in vars(stored).items() if name in names})
    result = FitResult(**stored)
    scores_type = task_named(result.task).scores_type
    return replace(
        result,
        model=from_bytes(stored["model"]),
        scores={split: _rebuilt(scores_type, scores) for split, scores in stored["scores"].items()},
        branches=_rebuilt(tuple[Branch, ...], stored["branches"]),
    )


def migrated(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """The state that releases 0.2.0 and 0.3.0 pickled, which scaled arrays by `white_` itself."""
    state = dict(state)
    black = state.pop("_black", 0.0)
    took_floats = state.pop("_floats", True)
    state["_took_rows"] = "n_features_in_" in state
    state["_row_length"] = None
    if state["white_"] is None:
        return state
    levels = (black, state["white_"])
    state["_stated_levels"] = levels
    if not contract(model).preprocessing.levels:
        took_bytes = levels == (0, 255) and not took_floats
        state["_reading"] = {"levels": levels, "pixel_type": "8-bit" if took_bytes else None}
        state["_reading_is_for_arrays"] = True
    return state
