"""The typed record of what a set of weights expects, where it came from and what may be done with it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from .errors import HybridsError

FORMAT_VERSION = 1
UNKNOWN = "unknown"
PHOTOS = "RGB photographs"

Status = Literal["trained", "untrained", "new-head", "changed", "unknown"]


def _per_channel(values: Sequence[float], channels: int) -> tuple[float, ...]:
    return tuple(values) if len(values) == channels else (round(sum(values) / len(values), 6),) * channels


@dataclass(frozen=True)
class Preprocessing:
    """Resize and crop as timm does, scale to `value_range`, subtract `mean`, divide by `std`."""

    channels: int = 3
    size: tuple[int, int] = (224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"
    crop_pct: float = 0.875
    crop_mode: str = "center"
    value_range: tuple[float, float] = (0.0, 1.0)
    background: str = "white"
    assumed: bool = False

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.std) == self.channels:
            raise HybridsError(f"mean {self.mean} and std {self.std} need {self.channels} value(s) each.")
        if not all(map(math.isfinite, (*self.mean, *self.std))) or min(self.std) <= 0:
            raise HybridsError(f"mean {self.mean} and std {self.std} must be finite, and std above 0.")

    @property
    def input_size(self) -> tuple[int, int, int]:
        return (self.channels, *self.size)

    def for_input(self, channels: int | None = None, size: Sequence[int] | None = None) -> Self:
        channels = channels or self.channels
        height, width = size or self.size
        mean, std = _per_channel(self.mean, channels), _per_channel(self.std, channels)
        return replace(self, channels=channels, size=(height, width), mean=mean, std=std)

    def to_cfg(self) -> dict[str, Any]:
        fields = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")
        return {name: getattr(self, name) for name in fields}

    @classmethod
    def from_cfg(cls, cfg: Mapping[str, Any]) -> Self:
        channels, height, width = cfg.get("input_size") or (3, 224, 224)
        return cls(
            channels=channels,
            size=(height, width),
            mean=_per_channel(cfg.get("mean") or cls.mean, channels),
            std=_per_channel(cfg.get("std") or cls.std, channels),
            **{name: cfg[name] for name in ("interpolation", "crop_pct", "crop_mode") if cfg.get(name)},
        )


@dataclass(frozen=True)
class Metric:
    """A score as a fraction: `reported` by the publisher, or `measured` by this package."""

    name: str
    value: float
    data: str
    origin: Literal["reported", "measured"]


@dataclass(frozen=True)
class Contract:
    """Text that is not known says "unknown"; labels that are not known are None."""

    architecture: str
    preprocessing: Preprocessing
    num_classes: int
    tag: str | None = None
    status: Status = "unknown"
    labels: tuple[str, ...] | None = None
    training_data: str = UNKNOWN
    domain: str = UNKNOWN
    license: str = UNKNOWN
    data_terms: str = UNKNOWN
    source: str = UNKNOWN
    parent: str | None = None
    checksum: str = UNKNOWN
    metrics: tuple[Metric, ...] = ()
    notes: tuple[str, ...] = ()
    command: str | None = None

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels) != self.num_classes:
            raise HybridsError(f"{len(self.labels)} labels were given for a head of {self.num_classes} classes.")

    @property
    def name(self) -> str:
        return f"{self.architecture}.{self.tag}" if self.tag else self.architecture

    def to_dict(self) -> dict[str, Any]:
        """The content of contract.json."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def derive(contract: Contract, **changes: Any) -> Contract:
    """The contract of other weights made from these: the licence carries over, the tag and its scores do not."""
    on_hub = contract.source.startswith("hf-hub:")
    parent = contract.source if on_hub else contract.parent or (contract.name if contract.tag else None)
    fresh = {"tag": None, "source": UNKNOWN, "checksum": UNKNOWN, "metrics": (), "notes": (), "command": None}
    return replace(contract, **{"parent": parent, **fresh, **changes})


def parent_terms(parent: Contract) -> tuple[str, ...]:
    """Terms of the pretraining data may bind whatever is trained from those weights."""
    if parent.data_terms == UNKNOWN:
        return ()
    return (f"The parent was trained on {parent.training_data}: {parent.data_terms}.",)


def cfg_fields(contract: Contract) -> dict[str, Any]:
    """The part of a contract that fits the standard fields of timm's `pretrained_cfg`."""
    return {
        **contract.preprocessing.to_cfg(),
        "num_classes": contract.num_classes,
        "label_names": contract.labels,
        "license": contract.license,
        "notes": contract.notes or None,
    }


def _tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def read_contract(path: Path) -> Contract:
    try:
        fields = _tuples(json.loads(path.read_bytes()))
        version = fields.pop("format_version")
        if version == FORMAT_VERSION:
            fields["preprocessing"] = Preprocessing(**_tuples(fields["preprocessing"]))
            fields["metrics"] = tuple(Metric(**metric) for metric in fields["metrics"])
            return Contract(**fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HybridsError(f"{path} is not a valid contract ({error!r}); restore it from its source.") from error
    raise HybridsError(
        f"{path} has format_version {version!r}, and this timm_hybrids reads {FORMAT_VERSION}; upgrade timm_hybrids."
    )
