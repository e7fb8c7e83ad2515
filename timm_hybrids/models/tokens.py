"""What CeiT and the hybrid ViT share: timm's VisionTransformer on the real output grid of a CNN."""

from functools import partial
from typing import TYPE_CHECKING, Any, Self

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
            f"The model is built for an input size of {height}×{width}, got {x.shape[2]}×{x.shape[3]}; "
            "pass img_size or dynamic_img_size=True, or call set_input_size."
        )
    return x


torch.fx.wrap("require_size")
torch.fx.wrap("pad_for_patches")


def _with_prefixes(maps: list[Tensor], tokens: list[Tensor], count: int) -> Any:
    return [(grid, whole[:, :count]) for grid, whole in zip(maps, tokens, strict=True)]


class GridEmbed(HybridEmbed):
    """A HybridEmbed that measures its grid, and pads a feature map that the patch does not divide."""

    def __init__(self, backbone: nn.Module, stride: int, **kwargs: Any) -> None:
        self.stride = stride
        self.min_size = min(24, stride * max(to_2tuple(kwargs["patch_size"])))
        self._require_room(kwargs["img_size"])
        super().__init__(backbone, **(kwargs | {"dynamic_img_pad": True}))
        self.guard = InputGuard(self.in_chans, self.min_size)
        self._measure()

    def _require_room(self, img_size: Any) -> None:
        if min(to_2tuple(img_size)) < self.min_size:
            raise HybridsError(f"img_size {img_size} is too small; each side needs {self.min_size} pixels.")

    def _measure(self) -> None:
        self.feature_ratio = (self.stride, self.stride)
        self.grid_size = self._grid_of(self.feature_size)
        self.num_patches = self.grid_size[0] * self.grid_size[1]

    def _grid_of(self, feature_size: Any) -> tuple[int, int]:
        return -(-feature_size[0] // self.patch_size[0]), -(-feature_size[1] // self.patch_size[1])

    def set_input_size(self, img_size: Any = None, patch_size: Any = None) -> None:
        self._require_room(img_size or self.img_size)
        super().set_input_size(img_size or self.img_size, patch_size)
        self._measure()

    @torch.jit.unused
    def dynamic_feat_size(self, img_size: tuple[int, int]) -> tuple[int, int]:
        if tuple(img_size) == tuple(self.img_size):
            return self.grid_size
        like = self.proj.weight
        return self._grid_of(self._init_backbone(img_size, self.patch_size, device=like.device, dtype=like.dtype)[2])

    def checked(self, x: Tensor) -> Tensor:
        """The images as the backbone takes them."""
        x = self.guard(x)
        if self.strict_img_size:
            x = require_size(x, self.img_size[0], self.img_size[1])
        return x.contiguous(memory_format=torch.channels_last)

    def project(self, x: Tensor) -> Tensor:
        """From the backbone's map to the tokens as N×H×W×D."""
        return self.proj(pad_for_patches(x, self.patch_size[0], self.patch_size[1])).permute(0, 2, 3, 1)

    def grid(self, x: Tensor) -> Tensor:
        maps = self.backbone(self.checked(x))
        return self.project(maps[-1] if isinstance(maps, list) else maps)

    def forward(self, x: Tensor) -> Tensor:
        x = self.grid(x)
        return x.flatten(1, 2) if self.flatten else x

    def fuse(self) -> Self:
        if mark_fused(self) and hasattr(self.backbone, "feature_info"):
            fold_cnn(self.backbone)
        return self


class TokenModel(Loadable, VisionTransformer):
    if TYPE_CHECKING:  # The attributes come from timm, whose types mypy does not follow.

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, backbone: nn.Module, stride: int, **kwargs: Any) -> None:
        embed = partial(GridEmbed, backbone, stride)
        VisionTransformer.__init__(self, embed_layer=embed, **({"fc_norm": False} | kwargs))
        self.in_chans = self.patch_embed.in_chans

    def enter(self, grid: Tensor) -> Tensor:
        """From the N×H×W×D grid to the tokens that enter the first block."""
        return self.norm_pre(self._pos_embed(grid if self.dynamic_img_size else grid.flatten(1, 2)))

    def tokenize(self, x: Tensor) -> tuple[Tensor, int, int]:
        """The tokens that enter the first block, and the height and width of their grid."""
        grid = self.patch_embed.grid(x)
        return self.enter(grid), grid.shape[1], grid.shape[2]

    def run_blocks(self, x: Tensor, height: int, width: int, count: int) -> list[Tensor]:
        """The output of each of the first `count` blocks."""
        outputs = []
        for index, block in enumerate(self.blocks):
            if index < count:
                if self.grad_checkpointing and not torch.jit.is_scripting():  # noqa: SIM108
                    x = checkpoint(block, x)
                else:
                    x = block(x)
                outputs.append(x)
        return outputs

    def finish(self, outputs: list[Tensor]) -> Tensor:
        return self.norm(outputs[-1])

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        return_prefix_tokens: bool = False,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        if output_fmt not in ("NCHW", "NLC"):
            raise ValueError("output_fmt must be NCHW or NLC.")
        take, last = _timm.feature_take_indices(len(self.blocks), indices)
        x, height, width = self.tokenize(x)
        outputs = self.run_blocks(x, height, width, last + 1 if stop_early else len(self.blocks))
        taken = [self.norm(outputs[index]) if norm else outputs[index] for index in sorted(take)]
        maps = [tokens[:, self.num_prefix_tokens :] for tokens in taken]
        if output_fmt == "NCHW":
            maps = [tokens.transpose(1, 2).unflatten(2, (height, width)).contiguous() for tokens in maps]
        if not torch.jit.is_scripting():  # noqa: SIM102
            if return_prefix_tokens and self.num_prefix_tokens:
                maps = _with_prefixes(maps, taken, self.num_prefix_tokens)
        if intermediates_only:
            return maps
        return self.finish(outputs), maps


def last_blocks(args: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments, with the blocks that `features_only` gives by default."""
    return {"out_indices": min(3, args["depth"]), **args}
