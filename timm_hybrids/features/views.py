"""Views: which features to take of an image, as data. And the timm model that computes some."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

from .. import _timm
from ..contracts import Contract, Preprocessing
from ..models.adapter import RAW_GREY_24
from ..models.backbone import Backbone
from ..models.branched import StoredView, branched_classifier
from ..models.detector import patch_detector
from ..models.guard import InputGuard
from ..models.pooling import SUMMARY, Pool
from ..models.seeding import seeded
from ..models.tiles import backbone_of
from ..weights.provenance import origin_of

# The version of each of these says what its layers do.
_VERSIONED_PACKAGES = ("torch", "torchvision", "timm", "timm_hybrids")


@dataclass(frozen=True, eq=False)
class Pretrained:
    """A backbone as it was opened. It is copied for each use, and never changed."""

    model: Any = field(repr=False)
    contract: Contract = field(repr=False)

    @classmethod
    def of(cls, model: nn.Module) -> "Pretrained":
        return cls(model, origin_of(model).contract)

    @property
    def levels(self) -> list[dict[str, Any]]:
        """Its feature maps; none if it gives only a vector, as a fitted model does."""
        feature_info = getattr(self.model, "feature_info", None)
        return feature_info if isinstance(feature_info, list) else []

    @cached_property
    def digest(self) -> str | None:
        """Changes with any weight, layer or setting. None if the model runs code of the user's."""
        digest = hashlib.sha256()
        for name, module in self.model.named_modules():
            if _runs_other_code(module):
                return None
            settings = sorted(
                (key, repr(value))
                for key, value in vars(module).items()
                if key != "training" and isinstance(value, bool | int | float | str | tuple)
            )
            digest.update(repr((name, type(module).__qualname__, settings)).encode())
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            digest.update(repr((name, tensor.shape)).encode())
            digest.update(_as_bytes(tensor))
        return digest.hexdigest()

    def copy(self) -> Any:
        model = deepcopy(self.model).cpu().float().eval().requires_grad_()
        for module in model.modules():
            if isinstance(module, InputGuard):
                module.watch(None)
        return model


def _runs_other_code(module: nn.Module) -> bool:
    package = type(module).__module__.partition(".")[0]
    hooked = bool(module._forward_hooks or module._forward_pre_hooks)
    patched = any(callable(getattr(type(module), name, None)) for name in vars(module))
    return hooked or patched or package not in _VERSIONED_PACKAGES


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().to("cpu", torch.float32).contiguous().flatten().numpy().data


@dataclass(frozen=True)
class SizedBackbone:
    """A backbone at one size. Every view that goes through it shares its weights.

    With `whole`, it is not cut at a level, and gives its classifier's input. With a `tile` and a
    `cell`, which only views of patches take, it is a `TiledBackbone`.
    """

    pretrained: Pretrained
    size: tuple[int, int]
    whole: bool = False
    tile: tuple[int, int] | None = None
    cell: int | None = None

    def settings(self, depth: int) -> dict[str, Any]:
        """The arguments of a `Backbone`, as config.json stores them."""
        contract = self.pretrained.contract
        low, high = contract.preprocessing.value_range
        tiling = {"tile": self.tile, "cell": self.cell} if self.tile else {}
        return {
            "net": contract.architecture,
            "args": timm.models.get_model_args(self.pretrained.model),
            "mean": tuple((mean - low) / (high - low) for mean in contract.preprocessing.mean),
            "std": tuple(std / (high - low) for std in contract.preprocessing.std),
            "size": self.size,
            "depth": None if self.whole else depth,
            **tiling,
        }

    def cut(self, depth: int) -> Backbone:
        settings = self.settings(depth) | {"net": self.pretrained.copy()}
        return backbone_of(self.size, **settings).eval()


class BranchKey(NamedTuple):
    """One pass through a backbone: the views of a branch differ in level and pooling alone."""

    backbone: SizedBackbone | None
    channels: str
    patches: bool


@dataclass(frozen=True)
class View:
    """One way to see an image.

    Args:
        backbone: None for plain pixels, or their statistics.
        channels: What the backbone is shown: the image, its brightness or its colour differences.
        level: Which of its feature maps is read.
        pool: How that map becomes a vector; with `patches`, the side of a patch, in cells.
        patches: Whether the features are a D×H×W grid of patches, and not a vector.
    """

    backbone: SizedBackbone | None
    channels: str
    level: int = 0
    pool: Pool = 1
    patches: bool = False

    @property
    def branch(self) -> BranchKey:
        return BranchKey(self.backbone, self.channels, self.patches)


def by_branch(views: Iterable[View]) -> dict[BranchKey, list[View]]:
    branches: dict[BranchKey, list[View]] = {}
    for view in views:
        branches.setdefault(view.branch, []).append(view)
    return branches


def with_summaries(views: Sequence[View]) -> list[View]:
    """These views, and a summary of each map that they read, by which novelty is judged."""
    summaries = [replace(view, pool=SUMMARY) for view in views if view.backbone]
    return list(dict.fromkeys([*views, *summaries]))


def depths(views: Iterable[View]) -> dict[SizedBackbone, int]:
    """The last level that is read of each backbone."""
    deepest: dict[SizedBackbone, int] = {}
    for view in views:
        if view.backbone:
            deepest[view.backbone] = max(view.level, deepest.get(view.backbone, view.level))
    return deepest


def stored_views(views: Sequence[View]) -> dict[StoredView, View]:
    """Each view under the name that a model of these views has for it."""
    numbers = {backbone: number for number, backbone in enumerate(depths(views))}
    return {
        StoredView(
            backbone=numbers[view.backbone] if view.backbone else None,
            channels=view.channels,
            level=view.level,
            pool=view.pool,
        ): view
        for view in views
    }


def raw_input(channels: int, size: Sequence[int]) -> Preprocessing:
    """Whole images in 0..1; each backbone normalises for itself."""
    return replace(RAW_GREY_24.for_input(channels, size), assumed=False, clips=True)


def assemble(views: Sequence[View], input_size: Sequence[int], **args: Any) -> Any:
    """The model of these views, in eval mode, on copies of their backbones.

    `args` are its constructor's.
    """
    architecture: Callable[..., Any] = patch_detector if views[0].patches else branched_classifier
    channels, height, width = input_size
    stored = []
    live = []
    for backbone, depth in depths(views).items():
        stored.append(backbone.settings(depth))
        live.append(backbone.settings(depth) | {"net": backbone.pretrained.copy()})
    blocks = [tuple(view) for view in stored_views(views)]
    with seeded():
        model = architecture(
            backbones=live, blocks=blocks, in_chans=channels, img_size=(height, width), **args
        )
    _timm.note_model_args(model, backbones=stored, blocks=blocks, **args)
    return model.eval()
