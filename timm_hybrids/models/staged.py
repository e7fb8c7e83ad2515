"""timm's interface for a model that is a row of stages over feature maps."""

from collections.abc import Sequence
from typing import Unpack

import torch
from timm.layers import ClassifierHead
from timm.models import checkpoint, checkpoint_seq
from torch import Tensor, nn

from .. import _timm
from ..weights.timm_types import DeviceDtype, FeatureLevel
from .builder import Loadable
from .guard import InputGuard


class StagedModel(Loadable):
    """A guard, the stages, a norm and a head. `widths` and `strides` describe the stages.

    As in timm, `dd` stands for the device and the dtype, here and in the other families.
    """

    def __init__(
        self,
        stages: Sequence[nn.Module],
        widths: Sequence[int],
        strides: Sequence[int],
        norm: nn.Module,
        *,
        in_chans: int,
        num_classes: int,
        global_pool: str,
        drop_rate: float,
        min_size: int,
        **dd: Unpack[DeviceDtype],
    ) -> None:
        super().__init__()
        self.in_chans = in_chans
        self.num_classes = num_classes
        self.num_features = widths[-1]
        self.grad_checkpointing = False
        self.guard = InputGuard(in_chans, min_size)
        self.stages = nn.Sequential(*stages)
        self.norm = norm
        self.head = ClassifierHead(self.num_features, num_classes, global_pool, drop_rate, **dd)
        self.head_hidden_size = self.num_features * self.head.global_pool.feat_mult()
        self.feature_info: list[FeatureLevel] = []
        reduction = 1
        for index, (width, stride) in enumerate(zip(widths, strides, strict=True)):
            reduction *= stride
            self.feature_info.append(
                FeatureLevel(num_chs=width, reduction=reduction, module=f"stages.{index}")
            )

    def init_weights(self, needs_reset: bool = True) -> None:
        """Fresh weights and statistics, as after `to_empty`. New layers need no reset."""
        if not needs_reset:
            return
        for module in self.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        return set()

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, object]:
        blocks: list[tuple[str, tuple[int] | None]] = []
        if not coarse:
            blocks.append((r"^stages\.(\d+)\.downsample", (0,)))
            blocks.append((r"^stages\.(\d+)\.blocks\.(\d+)", None))
        blocks.append((r"^stages\.(\d+)", None))
        blocks.append((r"^norm", (99999,)))
        return {"stem": r"^stages\.0\.downsample", "blocks": blocks}

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(
        self, num_classes: int, global_pool: str | None = None, reset_other: bool = False
    ) -> None:
        """`reset_other` changes nothing, since the head has no other layer."""
        weight = next(self.parameters())
        self.num_classes = num_classes
        self.head.in_features = self.num_features
        self.head.reset(num_classes, global_pool)
        self.head.to(weight.device, weight.dtype).train(self.training)
        self.head_hidden_size = self.num_features * self.head.global_pool.feat_mult()

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        if output_fmt != "NCHW":
            raise ValueError("output_fmt must be NCHW.")
        take, last = _timm.feature_take_indices(len(self.stages), indices)
        final_stage = len(self.stages) - 1
        x = self.guard(x).contiguous(memory_format=torch.channels_last)
        maps = []
        for index, stage in enumerate(self.stages):
            if index <= last or not stop_early:
                if self.grad_checkpointing and not torch.jit.is_scripting():  # noqa: SIM108
                    x = checkpoint(stage, x)
                else:
                    x = stage(x)
                if index in take:
                    maps.append(self.norm(x) if norm and index == final_stage else x)
        if intermediates_only:
            return maps
        if stop_early and last < final_stage:  # The norm is for the final stage's channels.
            return x, maps
        return self.norm(x), maps

    def prune_intermediate_layers(
        self, indices: int | list[int] | None = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        take, last = _timm.feature_take_indices(len(self.stages), indices)
        shortened = last < len(self.stages) - 1
        self.stages = nn.Sequential(*list(self.stages)[: last + 1])
        self.num_features = self.feature_info[last]["num_chs"]
        if prune_norm or shortened:
            self.norm = nn.Identity()
        if prune_head or shortened:
            self.reset_classifier(0, "")
        return take

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.guard(x).contiguous(memory_format=torch.channels_last)
        if self.grad_checkpointing and not torch.jit.is_scripting():
            return self.norm(checkpoint_seq(self.stages, x))
        return self.norm(self.stages(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=True) if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))
