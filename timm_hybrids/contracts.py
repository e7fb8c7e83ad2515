"""The typed record of what a set of weights expects, where it came from, and its terms."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self, TypedDict

from .errors import HybridsError

FORMAT_VERSION = 4
UNKNOWN = "unknown"
PHOTOS = "RGB photographs"
RECALL = "recall of "
BALANCED = "balanced accuracy"
CLASSES = "classes"
ONE_CLASS = "one-class"

Status = Literal["trained", "untrained", "new-head", "changed", "unknown"]
LabelType = Literal["text", "integer"]
PixelType = Literal["8-bit", "integer", "float"]


class DataConfig(TypedDict, total=False):
    """The fields in which timm states preprocessing. Read from JSON, the tuples are lists."""

    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str
    crop_pct: float
    crop_mode: str


CFG_FIELDS = tuple(DataConfig.__annotations__)


def _per_channel(values: Sequence[float], channels: int) -> tuple[float, ...]:
    if len(values) == channels:
        return tuple(values)
    return (round(sum(values) / len(values), 6),) * channels


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input.

    It is resized and cropped as timm does, and scaled. Then `mean` is subtracted, and the result
    is divided by `std`.

    Args:
        channels: 1 for grey, 3 for RGB.
        size: Height and width in pixels.
        mean: One value for each channel.
        std: One value for each channel.
        interpolation: The resampling filter, by timm's name for it.
        crop_pct: The share of the resized image's side that is kept.
        crop_mode: "center" crops the longer side, "border" pads the shorter one, "squash"
            stretches.
        value_range: What black and white are scaled to, before `mean` and `std` apply.
        background: The colour behind transparent pixels.
        assumed: Whether this is a guess, because the weights' source does not state it.
        levels: The pixel values that stand for black and white, where the training images had a
            range of their own. None is the whole range of each image's type.
        pixel_type: What the training images' values were, and so what `levels` counts in: "8-bit",
            wider "integer" or "float". None if that is not known.
        levels_last: Whether the levels apply after resizing, as part of timm's `mean` and `std`.
            So it is for 8-bit images, which timm's own transform then prepares exactly.
        clips: Whether the model itself clips its input to black and white.

    Example:
        >>> contract("ceit_nano_24").preprocessing.input_size
        (1, 24, 24)
    """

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
    levels: tuple[float, float] | None = None
    pixel_type: PixelType | None = None
    levels_last: bool = False
    clips: bool = False

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.std) == self.channels:
            raise HybridsError(
                f"mean {self.mean} and std {self.std} need {self.channels} value(s) each."
            )
        if not all(map(math.isfinite, (*self.mean, *self.std))) or min(self.std) <= 0:
            raise HybridsError(
                f"mean {self.mean} and std {self.std} must be finite, and std above 0."
            )
        if self.levels and not -math.inf < self.levels[0] < self.levels[1] < math.inf:
            raise HybridsError(f"levels {self.levels} must be finite, with black below white.")

    @property
    def input_size(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        return (self.channels, *self.size)

    def for_input(self, channels: int | None = None, size: Sequence[int] | None = None) -> Self:
        """The same steps for other channels or another size."""
        return self.with_cfg({"input_size": (channels or self.channels, *(size or self.size))})

    def to_cfg(self) -> DataConfig:
        """The fields that timm's `pretrained_cfg` and `create_transform` know."""
        cfg = DataConfig(
            input_size=self.input_size,
            mean=self.mean,
            std=self.std,
            interpolation=self.interpolation,
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
        )
        if self.levels and self.levels_last:
            black, white = (level / 255 for level in self.levels)
            cfg["mean"] = tuple(black + (white - black) * mean for mean in self.mean)
            cfg["std"] = tuple((white - black) * std for std in self.std)
        return cfg

    def _without_levels(
        self, name: Literal["mean", "std"], values: Sequence[float]
    ) -> tuple[float, ...]:
        """timm's "mean" or "std", less the levels that `to_cfg` puts into them."""
        if not (self.levels and self.levels_last):
            return tuple(values)
        if tuple(values) == self.to_cfg()[name]:  # Exactly, so that rounding is no change.
            return getattr(self, name)
        black, white = (level / 255 for level in self.levels)
        offset = black if name == "mean" else 0.0
        return tuple((value - offset) / (white - black) for value in values)

    @classmethod
    def from_cfg(cls, cfg: DataConfig) -> Self:
        """From timm's fields, with timm's defaults for those that are absent."""
        return cls().with_cfg(cfg)

    def with_cfg(self, cfg: Mapping[str, Any]) -> Self:
        """With those of timm's fields that `cfg` gives. With mean and std, it is no guess."""
        given = {name: cfg[name] for name in CFG_FIELDS if cfg.get(name)}
        assumed = self.assumed and not {"mean", "std"} <= given.keys()
        channels, height, width = given.pop("input_size", self.input_size)
        for name in ("mean", "std"):
            stated = given.get(name)
            values = self._without_levels(name, stated) if stated else getattr(self, name)
            given[name] = _per_channel(values, channels)
        return replace(self, channels=channels, size=(height, width), assumed=assumed, **given)


@dataclass(frozen=True)
class Metric:
    """One score of a set of weights.

    Args:
        name: What was scored, such as "accuracy".
        value: The score.
        data: The images that it was scored on.
        origin: "reported" by the publisher, or "measured" by this package.
        interval: Its 95% confidence interval, where one is known.
        details: Scores on the same images that put this one in context, such as the balanced
            accuracy.
        images: How many images were scored, where that is known.
        is_fraction: Whether the score is a fraction, and not in the units of the labels.

    Example:
        >>> contract("edgevit_xs").metrics[0].name
        'top-1 accuracy'
    """

    name: str
    value: float
    data: str
    origin: Literal["reported", "measured"]
    interval: tuple[float, float] | None = None
    details: tuple["Metric", ...] = ()
    images: int | None = None
    is_fraction: bool = True


@dataclass(frozen=True)
class Tap:
    """One part of an embedding: a feature map, averaged to a grid and scaled to a fixed length.

    Args:
        level: The map's index in the model's `forward_intermediates`.
        pool: The side of the grid.
        weight: The part's Euclidean length.

    Example:
        >>> Tap(level=1, pool=2)
        Tap(level=1, pool=2, weight=1.0)
    """

    level: int
    pool: int
    weight: float = 1.0

    def __post_init__(self) -> None:
        if self.pool < 1 or not 0 < self.weight < math.inf:
            raise HybridsError(f"{self} needs a pool of at least 1, and a finite weight above 0.")


@dataclass(frozen=True)
class Branch:
    """One view of the image that a fitted model reads.

    Args:
        backbone: The weights that it runs, or "statistics" or "pixels" where it has none.
        view: What it is given: the "image", its "brightness" or its "colour differences".
        size: The height and width that it is given.
        levels: The backbone's feature maps that are read, from 0.
        parameters: Its share of the model's parameters. Branches of one backbone share its weights.
        macs: Its multiply-accumulates for one image.
        license: The licence of the backbone's weights.
        training_data: What the backbone learnt from.
        data_terms: The terms of that data.
        revision: The commit of the Hub's repository that the weights came from, if it is known.

    Example:
        >>> Branch("pixels", "image", (8, 8)).parameters
        0
    """

    backbone: str
    view: str
    size: tuple[int, int]
    levels: tuple[int, ...] = ()
    parameters: int = 0
    macs: int = 0
    license: str = UNKNOWN
    training_data: str = UNKNOWN
    data_terms: str = UNKNOWN
    revision: str | None = None


@dataclass(frozen=True)
class Contract:
    """What a set of weights expects, where it came from and what may be done with it.

    Text that is not known says "unknown".

    Args:
        architecture: The model's name in timm's registry.
        preprocessing: How an image becomes the model's input.
        num_classes: The number of outputs; 0 without a classifier.
        tag: The name of these weights in the registry, if they have one.
        status: "trained", "untrained", "new-head" (a random classifier), "changed" (since loading)
            or "unknown".
        labels: The classes' names in the order of the outputs, or None if they are not known.
        training_data: The name of the data that the weights learnt from.
        domain: The images that they are meant for.
        license: The licence of the weights. Weights that you train or change have none until you
            choose one.
        data_terms: The terms of the training data.
        source: Where the weights came from.
        parent: The weights that training started from.
        checksum: The SHA-256 of the weights' file.
        metrics: The scores of exactly these weights under this preprocessing.
        notes: Remarks for the model card.
        command: The command that trained the weights.
        label_type: "integer" if the labels stand for whole numbers, which `predict` then returns.
        embedding: The feature maps that `embed` joins; empty for the pre-logits.
        parent_license: The licence of the weights that training started from, and of any before
            those.
        settings: How the weights were trained, as pairs of a name and a value.
        branches: What a model from `fit` or `probe` reads, with each backbone's terms.
        task: What the outputs stand for: "classes", "numbers", "tags", or "one-class" for a
            detector's novelty score.
        tag_thresholds: For each tag, the probability from which an image is given it.
        error_bound: For numbers, the error that 90% of held-out predictions stayed within.

    Example:
        >>> shipped = contract("ceit_nano_24")
        >>> shipped.name, shipped.labels[1]
        ('ceit_nano_24.fashion_mnist', 'Trouser')
    """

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
    label_type: LabelType = "text"
    embedding: tuple[Tap, ...] = ()
    parent_license: str = UNKNOWN
    settings: tuple[tuple[str, str], ...] = ()
    branches: tuple[Branch, ...] = ()
    task: str = CLASSES
    tag_thresholds: tuple[float, ...] = ()
    error_bound: float | None = None

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels) != self.num_classes:
            raise HybridsError(
                f"{len(self.labels)} labels were given for a head of {self.num_classes} classes."
            )
        if self.tag_thresholds and len(self.tag_thresholds) != self.num_classes:
            raise HybridsError(f"tag_thresholds needs {self.num_classes} values, one for each tag.")
        if not self.labels:
            object.__setattr__(self, "label_type", "text")
        elif self.label_type == "integer" and not all(
            re.fullmatch(r"-?[0-9]+", label) for label in self.labels
        ):
            raise HybridsError("label_type is integer, but some labels are no whole numbers.")

    @property
    def name(self) -> str:
        """The architecture, with the tag if there is one."""
        return f"{self.architecture}.{self.tag}" if self.tag else self.architecture

    @property
    def detector(self) -> bool:
        """Whether the model learnt from good images alone, and gives a novelty score."""
        return self.task == ONE_CLASS

    @property
    def revision(self) -> str | None:
        """The commit of the Hub's repository that these weights came from, if one was named."""
        if not self.source.startswith("hf-hub:"):
            return None
        return self.source.partition("@")[2] or None

    def to_dict(self) -> dict[str, object]:
        """The content of contract.json."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def share_of_images(
    name: str, value: float, data: str, origin: Literal["reported", "measured"], images: int | None
) -> Metric:
    """A share of independent images, with Wilson's interval if their number is known."""
    if not images:
        return Metric(name, value, data, origin)
    extra = 1.959964**2 / images
    centre = (value + extra / 2) / (1 + extra)
    reach = math.sqrt(extra * value * (1 - value) + extra**2 / 4) / (1 + extra)
    interval = (round(centre - reach, 6), round(centre + reach, 6))
    return Metric(name, value, data, origin, interval=interval, images=images)
