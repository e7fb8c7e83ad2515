"""The parts of timm's records and models that we rely on, as types."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypedDict, TypeGuard

import torch
from torch import Tensor, nn

from ..contracts import DataConfig


class PretrainedCfg(DataConfig, total=False):
    """A model's `pretrained_cfg`, as a dict. timm's further fields are passed on unread."""

    architecture: str
    tag: str
    license: str
    notes: str | Sequence[str] | None

    # Where the weights are. `source` is "hf-hub" or "local-dir" for a Hub folder.
    source: str
    url: str | None
    file: str | Path | None
    hf_hub_id: str | None
    hf_hub_filename: str
    state_dict: Mapping[str, object]
    custom_load: bool

    fixed_input_size: bool
    test_input_size: tuple[int, int, int]
    test_crop_pct: float

    num_classes: int
    label_names: Sequence[str] | Mapping[str, str] | None
    label_descriptions: Mapping[str, str]
    label_offset: int

    # The names of layers.
    first_conv: str | Sequence[str] | None
    classifier: str | Sequence[str] | None


class FeatureLevel(TypedDict):
    """One entry of a model's `feature_info`."""

    module: str
    num_chs: int
    reduction: int


class DeviceDtype(TypedDict):
    """Where a layer's parameters are made, and their type. timm calls the pair `dd`."""

    device: torch.device | str | None
    dtype: torch.dtype | None


class PatchEmbedding(nn.Module):
    """Describes the layer that cuts tokens. Like `TimmModel`, it is for annotations alone."""

    grid_size: tuple[int, int]
    num_patches: int
    feat_ratio: Callable[[], int]
    dynamic_feat_size: Callable[[tuple[int, int]], tuple[int, int]]


class TimmModel(nn.Module):
    """Describes what `timm.create_model` returns.

    It is for annotations alone: timm's models share no base class, so none is an instance of it.
    """

    pretrained_cfg: PretrainedCfg
    default_cfg: PretrainedCfg
    in_chans: int
    feature_info: list[FeatureLevel]
    to: Callable[..., Self]  # torch's overloads leave out a `memory_format` beside a device.

    # A `features_only` model lacks these.
    num_classes: int
    num_features: int
    reset_classifier: Callable[[int], None]
    forward_features: Callable[[Tensor], Tensor]

    # Only transformers with one grid of tokens have these.
    patch_embed: PatchEmbedding
    pos_embed: Tensor


def is_timm_model(model: object) -> TypeGuard[TimmModel]:
    return hasattr(model, "pretrained_cfg")
