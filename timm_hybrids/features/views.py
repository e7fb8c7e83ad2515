"""Blocks of features, and the timm model that computes a list of them."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import timm
from torch import nn

from .. import _timm
from ..contracts import Contract, Preprocessing
from ..models.adapter import RAW_GREY_24
from ..models.branched import Backbone, branched_classifier
from ..models.guard import InputGuard
from ..models.pooling import Pool
from ..models.seeding import seeded
from ..weights.provenance import origin_of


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
        listed = getattr(self.model, "feature_info", None)
        return listed if isinstance(listed, list) else []

    def copy(self) -> Any:
        model = deepcopy(self.model).cpu().float().eval().requires_grad_()
        for module in model.modules():
            if isinstance(module, InputGuard):
                module.watch(None)
        return model


@dataclass(frozen=True)
class Source:
    """A backbone at one size. Every view that goes through it shares its weights."""

    backbone: Pretrained
    size: tuple[int, int]
    whole: bool = False

    def settings(self, depth: int) -> dict[str, Any]:
        """The arguments of a `Backbone`, as config.json stores them."""
        known = self.backbone.contract
        return {
            "net": known.architecture,
            "args": timm.models.get_model_args(self.backbone.model),
            "mean": known.preprocessing.mean,
            "std": known.preprocessing.std,
            "size": self.size,
            "depth": None if self.whole else depth,
        }

    def cut(self, depth: int) -> Backbone:
        return Backbone(self.size, **self.settings(depth) | {"net": self.backbone.copy()}).eval()


@dataclass(frozen=True)
class Block:
    """One level of one view, pooled. The blocks of one source and view make a branch."""

    source: Source | None
    view: str
    level: int = 0
    pool: Pool = 1

    @property
    def branch(self) -> tuple[Source | None, str]:
        return self.source, self.view


def depths(blocks: Iterable[Block]) -> dict[Source, int]:
    """The last level that is read of each source."""
    deepest: dict[Source, int] = {}
    for block in blocks:
        if block.source:
            deepest[block.source] = max(block.level, deepest.get(block.source, block.level))
    return deepest


def raw_input(channels: int, size: Sequence[int]) -> Preprocessing:
    """Whole images in 0..1; each branch normalises for itself."""
    return replace(RAW_GREY_24.for_input(channels, size), assumed=False, clips=True)


def assemble(
    blocks: Sequence[Block],
    input_size: Sequence[int],
    entry: Any = branched_classifier,
    **args: Any,
) -> Any:
    """The model of these blocks, in eval mode, on copies of their backbones. `args` are its constructor's."""
    deepest, (channels, *size) = depths(blocks), input_size
    stored = [source.settings(depth) for source, depth in deepest.items()]
    live = [
        own | {"net": source.backbone.copy()} for source, own in zip(deepest, stored, strict=True)
    ]
    numbers = {source: number for number, source in enumerate(deepest)}
    reads = [
        (block.source and numbers[block.source], block.view, block.level, block.pool)
        for block in blocks
    ]
    with seeded():
        model = entry(backbones=live, blocks=reads, in_chans=channels, img_size=tuple(size), **args)
    _timm.note_model_args(model, backbones=stored, blocks=reads, **args)
    return model.eval()
