"""Checks ImageNet weights, when they first arrive, on photographs that our dependencies ship."""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import timm
import torch
from torch import nn

from ..errors import HybridsError
from ..weights.checkpoint import sha256
from ..weights.fetch import cache_entry, local_file, store
from ..weights.folders import Weights
from ..weights.load_state import load_into
from ..weights.registry import Record, imagenet_labels
from .skeleton import shapes_only


@dataclass(frozen=True)
class _Photograph:
    """A file inside a package, and the ImageNet classes that would be a fair answer to it."""

    package: str
    file: str
    fair_answers: tuple[str, ...]

    def path(self) -> Path | None:
        spec = find_spec(self.package)  # Importing the package would take longer than the check.
        if spec is None or spec.origin is None:
            return None
        path = Path(spec.origin).parent / self.file
        return path if path.is_file() else None


_PHOTOGRAPHS = (
    _Photograph(
        package="sklearn",
        file="datasets/images/china.jpg",
        fair_answers=(
            "bell cote",
            "castle",
            "palace",
            "monastery",
            "stupa",
            "church",
            "lakeside",
            "boathouse",
        ),
    ),
    _Photograph(
        package="matplotlib",
        file="mpl-data/sample_data/grace_hopper.jpg",
        fair_answers=(
            "bow tie",
            "suit",
            "military uniform",
            "Windsor tie",
            "mortarboard",
            "academic gown",
        ),
    ),
)


def _outcome_path(record: Record) -> Path:
    return store() / "checks" / f"{record.summary.name}.json"


def _recorded_misses(record: Record, checksum: str) -> list[str] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        outcome = json.loads(_outcome_path(record).read_bytes())
        if outcome["checksum"] == checksum:
            return list(outcome["misses"])
    return None


def _record_misses(record: Record, checksum: str, misses: list[str]) -> None:
    outcome = {"checksum": checksum, "verified": not misses, "misses": misses}
    # A store that cannot be written only means that the check runs again.
    with suppress(HybridsError), cache_entry(_outcome_path(record)) as draft:
        draft.write_text(json.dumps(outcome, indent=1) + "\n", encoding="utf-8")


def verified(record: Record) -> bool | None:
    """Whether the tag's file on this machine passed; None if that file has not been checked."""
    if not _outcome_path(record).is_file():
        return None
    file = local_file(record)
    if file is None:
        return None
    misses = _recorded_misses(record, sha256(file))
    return None if misses is None else not misses


def _top_five(model: nn.Module, record: Record, photograph: Path) -> list[str]:
    from PIL import Image

    transform = timm.data.create_transform(**record.summary.preprocessing.to_cfg())
    with Image.open(photograph) as image:
        batch = transform(image.convert("RGB"))[None]
    logits = model(batch)[0]
    labels = list(imagenet_labels().values())
    return [labels[index].partition(",")[0] for index in logits.topk(5).indices]


def _misses(model: nn.Module, record: Record) -> list[str] | None:
    """What the model said of each photograph that it got wrong; None if none is installed."""
    misses = []
    any_was_shown = False
    for photograph in _PHOTOGRAPHS:
        path = photograph.path()
        if path is None:
            continue
        any_was_shown = True
        answers = _top_five(model, record, path)
        if set(answers).isdisjoint(photograph.fair_answers):
            misses.append(f"{path.name} gives {answers[0]}, not {photograph.fair_answers[0]}")
    return misses if any_was_shown else None


def _run_check(record: Record, weights_for: Callable[[nn.Module], Weights]) -> list[str] | None:
    """Builds a model of its own, since the caller's may have another head, size or device."""
    with shapes_only():  # So that the caller's random numbers are left alone.
        model = timm.create_model(record.summary.architecture).float().eval()
    with torch.device("cpu"), torch.no_grad():
        model.to_empty(device="cpu")
        for tensor in model.state_dict().values():
            tensor.zero_()
        tensors = weights_for(model).tensors
        load_into(model, tensors, model.pretrained_cfg, record.summary.preprocessing.size)
        return _misses(model, record)


def check_first_use(
    record: Record, checksum: str, weights_for: Callable[[nn.Module], Weights]
) -> None:
    """Warn if a tag's weights do not recognise the photographs. Each file is run only once."""
    misses = _recorded_misses(record, checksum)
    if misses is None:
        misses = _run_check(record, weights_for)
        if misses is not None:
            _record_misses(record, checksum, misses)
    if misses:
        warnings.warn(
            f"The weights of {record.summary.name} are probably wrong: they do not recognise "
            f"ordinary photographs ({'; '.join(misses)}). Get the publisher's file again, and do "
            "not trust this model's outputs.",
            stacklevel=2,
        )
