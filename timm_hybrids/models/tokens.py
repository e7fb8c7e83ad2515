"""What CeiT and the hybrid ViT share: timm's VisionTransformer on the output grid of a CNN."""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from timm.layers import HybridEmbed, to_2tuple
from timm.models import VisionTransformer, checkpoint, register_notrace_function
from torch import Tensor, nn

from .. import _timm
from ..errors import HybridsError
from .builder import Loadable
from .folding import fold_cnn, mark_fused
from .guard import InputGuard
from .sizes import pad_for_patches


@register_notrace_function
def require_size(x: Tensor, height: int, width: int) -> Tensor:
    if x.shape[2] != height or x.shape[3] != width:
        raise ValueError(
            f"The model is built for an input size of {height}×{width}, "
            f"got {x.shape[2]}×{x.shape[3]}; "
            "pass img_size or dynamic_img_size=True, or call set_input_size."
        )
    return x


torch.fx.wrap("require_size")
torch.fx.wrap("pad_for_patches")


def refuse(given: Mapping[str, object], reason: str, **usual: object) -> None:
    """Raise for the first argument that is given with another value than its usual one."""
    for name, value in usual.items():
        if given.get(name) not in (None, value):
            raise HybridsError(f"{name} cannot be set: {reason}.")


def _in_timms_form(
    maps: list[Tensor], prefixes: list[Tensor] | None, features: Tensor | None, as_dict: bool
) -> Any:
    """What `forward_intermediates` of timm's ViT returns. A part that is None was not asked for."""
    if as_dict:
        parts = {
            "image_intermediates": maps,
            "image_intermediates_prefix": prefixes,
            "image_features": features,
        }
        return {name: part for name, part in parts.items() if part is not None}
    intermediates = maps if prefixes is None else list(zip(maps, prefixes, strict=True))
    return intermediates if features is None else (features, intermediates)


class GridEmbed(HybridEmbed):
    """A HybridEmbed that measures its grid, and pads a map that the patch does not divide."""

    def __init__(self, backbone: nn.Module, stride: int, **kwargs: Any) -> None:
        self.stride = stride
        self.min_size = min(24, stride * max(to_2tuple(kwargs["patch_size"])))
        self._require_room(kwargs["img_size"])
        super().__init__(backbone, **(kwargs | {"dynamic_img_pad": True}))
        self.guard = InputGuard(self.in_chans, self.min_size)
        self._measure()

    def _require_room(self, img_size: int | tuple[int, int]) -> None:
        if min(to_2tuple(img_size)) < self.min_size:
            raise HybridsError(
                f"img_size {img_size} is too small; each side needs {self.min_size} pixels."
            )

    def _measure(self) -> None:
        self.feature_ratio = (self.stride, self.stride)
        self.grid_size = self._grid_of(self.feature_size)
        self.num_patches = self.grid_size[0] * self.grid_size[1]

    def _grid_of(self, feature_size: tuple[int, int]) -> tuple[int, int]:
        rows = math.ceil(feature_size[0] / self.patch_size[0])
        columns = math.ceil(feature_size[1] / self.patch_size[1])
        return rows, columns

    def set_input_size(
        self,
        img_size: int | tuple[int, int] | None = None,
        patch_size: int | tuple[int, int] | None = None,
    ) -> None:
        img_size = img_size or self.img_size
        self._require_room(img_size)
        super().set_input_size(img_size, patch_size)
        self._measure()

    @torch.jit.unused
    def dynamic_feat_size(self, img_size: tuple[int, int]) -> tuple[int, int]:
        if tuple(img_size) == tuple(self.img_size):
            return self.grid_size
        weight = self.proj.weight
        _, _, feature_size, *_ = self._init_backbone(
            img_size, self.patch_size, device=weight.device, dtype=weight.dtype
        )
        return self._grid_of(feature_size)

    def checked(self, x: Tensor) -> Tensor:
        """The images as the backbone takes them."""
        x = self.guard(x)
        if self.strict_img_size:
            x = require_size(x, self.img_size[0], self.img_size[1])
        return x.contiguous(memory_format=torch.channels_last)

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        super().set_grad_checkpointing(enable)
        if enable:  # A layer that is run again must find its input as it was.
            for layer in self.backbone.modules():
                if getattr(layer, "inplace", False):
                    layer.inplace = False

    def project(self, x: Tensor) -> Tensor:
        """From the backbone's map to tokens: N×L×D, or N×H×W×D where the size is dynamic."""
        x = pad_for_patches(x, self.patch_size[0], self.patch_size[1])
        x = self.proj(x).permute(0, 2, 3, 1)
        return x.flatten(1, 2) if self.flatten else x

    def forward(self, x: Tensor) -> Tensor:
        maps = self.backbone(self.checked(x))
        return self.project(maps[-1] if isinstance(maps, list) else maps)

    def fuse(self) -> Self:
        if mark_fused(self) and hasattr(self.backbone, "feature_info"):
            fold_cnn(self.backbone)
        return self


class TokenModel(Loadable, VisionTransformer):
    """timm's ViT with its pass cut into steps that a family may change.

    The steps are `embed`, `enter`, `run_blocks` and `finish`.
    """

    if TYPE_CHECKING:  # The attributes come from timm, whose types mypy does not follow.

        def __getattr__(self, name: str) -> Any: ...

    embed_class: ClassVar[type[GridEmbed]] = GridEmbed

    def __init__(self, backbone: nn.Module, stride: int, **kwargs: Any) -> None:
        refuse(
            kwargs,
            "this model makes its own tokens; leave it out",
            embed_layer=None,
            embed_norm_layer=None,
        )
        kwargs.setdefault("fc_norm", False)
        kwargs["embed_layer"] = partial(self.embed_class, backbone, stride)
        VisionTransformer.__init__(self, **kwargs)
        self.in_chans = self.patch_embed.in_chans

    def embed(self, x: Tensor, stages: list[Tensor]) -> Tensor:
        """Calls `patch_embed`, and adds to `stages` the feature levels that lie inside it."""
        return self.patch_embed(x)

    def enter(self, x: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """From the output of `patch_embed` to the first block's input, and the tokens' grid."""
        grid = (x.shape[1], x.shape[2]) if self.dynamic_img_size else self.patch_embed.grid_size
        x = self._pos_embed(x)
        x = self.patch_drop(x)
        return self.norm_pre(x), grid

    def run_blocks(
        self,
        x: Tensor,
        grid: tuple[int, int],
        count: int,
        attn_mask: Tensor | None,
        is_causal: bool,
    ) -> list[Tensor]:
        """The output of each of the first `count` blocks."""
        outputs = []
        for index, block in enumerate(self.blocks):
            if index < count:
                if attn_mask is not None or is_causal:
                    x = block(x, attn_mask=attn_mask, is_causal=is_causal)
                elif self.grad_checkpointing and not torch.jit.is_scripting():
                    x = checkpoint(block, x)
                else:
                    x = block(x)
                outputs.append(x)
        return outputs

    def finish(self, x: Tensor, outputs: list[Tensor]) -> Tensor:
        """The features, from the first block's input and the output of each block that ran."""
        return self.norm(outputs[-1] if outputs else x)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        return_prefix_tokens: bool = False,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        output_dict: bool = False,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]] | dict[str, Any]:
        """As on timm's ViT, but on the real grid, and with a CNN's stages ahead of the blocks.

        A stage has no prefix tokens, and `norm` is for the blocks alone.
        """
        if output_fmt not in ("NCHW", "NLC"):
            raise ValueError("output_fmt must be NCHW or NLC.")
        as_maps = output_fmt == "NCHW"
        stages: list[Tensor] = []
        x, grid = self.enter(self.embed(x, stages))
        take, last = _timm.feature_take_indices(len(stages) + len(self.blocks), indices)
        count = last + 1 - len(stages) if stop_early else len(self.blocks)
        outputs = self.run_blocks(x, grid, count, attn_mask, is_causal)

        maps = []
        prefixes = []
        for index in sorted(take):
            if index < len(stages):
                cells = stages[index].flatten(2).transpose(1, 2)
                maps.append(stages[index] if as_maps else cells)
                prefixes.append(cells[:, :0])
            else:
                tokens = outputs[index - len(stages)]
                if norm:
                    tokens = self.norm(tokens)
                cells = tokens[:, self.num_prefix_tokens :]
                if as_maps:
                    cells = cells.transpose(1, 2).unflatten(2, grid).contiguous()
                maps.append(cells)
                prefixes.append(tokens[:, : self.num_prefix_tokens])

        if not torch.jit.is_scripting():  # TorchScript cannot return the other forms.
            wants_prefixes = return_prefix_tokens and self.num_prefix_tokens
            features = None if intermediates_only else self.finish(x, outputs)
            return _in_timms_form(maps, prefixes if wants_prefixes else None, features, output_dict)
        if intermediates_only:
            return maps
        return self.finish(x, outputs), maps


def with_default_levels(args: dict[str, object], count: int) -> dict[str, object]:
    """Arguments under which `features_only` gives the last `count` levels by default."""
    if args.get("features_only"):
        return {"out_indices": count, **args}
    return args
