"""Checks ImageNet weights, when they first arrive, on photographs that our dependencies ship."""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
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

# The package and path of each photograph, and the ImageNet classes that would be a fair answer.
_PHOTOGRAPHS = {
    ("sklearn", "datasets/images/china.jpg"): (
        *("bell cote", "castle", "palace", "monastery", "stupa", "church", "lakeside", "boathouse"),
    ),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"): (
        *("bow tie", "suit", "military uniform", "Windsor tie", "mortarboard", "academic gown"),
    ),
}


def _outcome_path(record: Record) -> Path:
    return store() / "checks" / f"{record.summary.name}.json"


def _recorded_misses(record: Record, checksum: str) -> list[str] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        outcome = json.loads(_outcome_path(record).read_bytes())
        if outcome["checksum"] == checksum:
            return list(outcome["misses"])
    return None


def verified(record: Record) -> bool | None:
    """Whether the tag's file on this machine passed; None if that file has not been checked."""
    file = local_file(record) if _outcome_path(record).is_file() else None
    misses = _recorded_misses(record, sha256(file)) if file else None
    return None if misses is None else not misses


def _misses(model: nn.Module, record: Record) -> list[str] | None:
    """What the model said of each photograph that it got wrong; None if no photograph is installed."""
    from PIL import Image

    transform = timm.data.create_transform(**record.summary.preprocessing.to_cfg())
    names = [label.partition(",")[0] for label in imagenet_labels().values()]
    answers = []
    for (package, file), expected in _PHOTOGRAPHS.items():
        spec = find_spec(package)  # Importing the package would take longer than the check.
        path = Path(spec.origin).parent / file if spec and spec.origin else None
        if path and path.is_file():
            with Image.open(path) as image:
                top = [
                    names[index]
                    for index in model(transform(image.convert("RGB"))[None])[0].topk(5).indices
                ]
            answers.append(
                "" if set(top) & set(expected) else f"{path.name} gives {top[0]}, not {expected[0]}"
            )
    return list(filter(None, answers)) if answers else None


def check_first_use(
    record: Record, checksum: str, weights_for: Callable[[nn.Module], Weights]
) -> None:
    """Warn if a tag's weights do not recognise the photographs. Each file is run once, and the outcome is kept.

    The check builds a model of its own, since the caller's may have another head, size or device.
    """
    misses = _recorded_misses(record, checksum)
    if misses is None:
        with shapes_only():  # So that the caller's random numbers are left alone.
            model = timm.create_model(record.summary.architecture).float().eval()
        with torch.device("cpu"), torch.no_grad():
            for tensor in model.to_empty(device="cpu").state_dict().values():
                tensor.zero_()
            load_into(
                model,
                weights_for(model).tensors,
                model.pretrained_cfg,
                record.summary.preprocessing.size,
            )
            misses = _misses(model, record)
        if misses is None:
            return
        outcome = {"checksum": checksum, "verified": not misses, "misses": misses}
        with (
            suppress(HybridsError),
            cache_entry(_outcome_path(record)) as draft,
        ):  # It may be read-only.
            draft.write_text(json.dumps(outcome, indent=1) + "\n", encoding="utf-8")
    if misses:
        warnings.warn(
            f"The weights of {record.summary.name} are probably wrong: they do not recognise ordinary photographs "
            f"({'; '.join(misses)}). Get the publisher's file again, and do not trust this model's outputs.",
            stacklevel=2,
        )
