"""Key maps from the published checkpoint layouts to ours."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..errors import HybridsError, some

Tensors = dict[str, Tensor]

_TENSOR_OF_MODULE = r"(?P<tensor>\.(?:weight|bias|running_mean|running_var|num_batches_tracked))?"


@dataclass(frozen=True)
class KeyLayout:
    """How one publisher names a model's tensors.

    Args:
        name: The publisher, for messages.
        marker: A key that only this layout has.
        modules: Their name of each module, and ours. In both, {s} is a stage and {b} a block. They
            count stages from 1, and we from 0.
    """

    name: str
    marker: str
    modules: Mapping[str, str]

    @cached_property
    def _patterns(self) -> dict[re.Pattern[str], str]:
        patterns = {}
        for theirs, ours in self.modules.items():
            module = theirs.replace(".", r"\.").format(s=r"(?P<stage>\d+)", b=r"(?P<block>\d+)")
            patterns[re.compile(module + _TENSOR_OF_MODULE)] = ours
        return patterns

    def our_key(self, key: str) -> str | None:
        for pattern, ours in self._patterns.items():
            match = pattern.fullmatch(key)
            if match:
                parts = match.groupdict("")
                stage = int(parts.get("stage", 1)) - 1
                return ours.format(s=stage, b=parts.get("block")) + parts["tensor"]
        return None


def _edgevit_modules(
    *, embed: str, local: str, sparse: str, spread: str, norm: str, head: str
) -> dict[str, str]:
    """The arguments are a publisher's names for these parts."""
    our_local = "stages.{s}.blocks.{b}.local"
    our_sparse = "stages.{s}.blocks.{b}.sparse"
    modules = {
        f"{embed}.proj": "stages.{s}.downsample.proj",
        f"{embed}.norm": "stages.{s}.downsample.norm",
        f"{local}.conv1": f"{our_local}.conv1",
        f"{local}.attn": f"{our_local}.conv_dw",
        f"{local}.conv2": f"{our_local}.conv2",
        f"{sparse}.attn.qkv": f"{our_sparse}.attn.qkv",
        f"{sparse}.attn.{spread}": f"{our_sparse}.spread",
        f"{sparse}.attn.norm": f"{our_sparse}.spread.norm",
        f"{sparse}.attn.proj": f"{our_sparse}.proj",
        norm: "norm",
        head: "head.fc",
    }
    for name in ("pos_embed", "norm1", "norm2", "mlp.fc1", "mlp.fc2"):
        modules[f"{local}.{name}"] = f"{our_local}.{name}"
        modules[f"{sparse}.{name}"] = f"{our_sparse}.{name}"
    return modules


def _edgevit_authors_modules(prefix: str, head: str) -> dict[str, str]:
    return _edgevit_modules(
        embed=prefix + "patch_embed{s}",
        local=prefix + "blocks{s}.{b}.LocalAgg",
        sparse=prefix + "blocks{s}.{b}.SelfAttn",
        spread="LocalProp",
        norm=prefix + "norm",
        head=head,
    )


def _ceit_modules() -> dict[str, str]:
    modules = {name: name for name in ("cls_token", "pos_embed", "pos_layer_embed", "norm", "head")}
    for name in ("backbone.conv", "backbone.bn", "proj"):
        modules[f"i2t.{name}"] = f"patch_embed.{name}"
    block = "blocks.{b}"
    for name in ("norm1", "norm2", "attn.qkv", "attn.proj"):
        modules[f"{block}.{name}"] = f"{block}.{name}"
        modules[f"lca.{name}"] = f"lca.{name}"
    for name in ("conv1", "conv2", "conv3", "bn1", "bn2", "bn3"):
        modules[f"{block}.leff.{name}"] = f"{block}.mlp.{name}"
    for name in ("fc1", "fc2"):
        modules[f"lca.feedforward.{name}"] = f"lca.mlp.{name}"
    return modules


LAYOUTS = (
    KeyLayout(
        name="EdgeViT",
        marker="patch_embed1.proj.weight",
        modules=_edgevit_authors_modules(prefix="", head="head"),
    ),
    KeyLayout(
        name="EasyCV",
        marker="backbone.patch_embed1.proj.weight",
        modules=_edgevit_authors_modules(prefix="backbone.", head="head_0.fc_cls"),
    ),
    KeyLayout(
        name="birder",
        marker="body.stage1.patch_embed.proj.weight",
        modules=_edgevit_modules(
            embed="body.stage{s}.patch_embed",
            local="body.stage{s}.blocks.{b}.local_agg",
            sparse="body.stage{s}.blocks.{b}.self_attn",
            spread="local_prop",
            norm="features.0",
            head="classifier",
        ),
    ),
    KeyLayout(name="CeiT", marker="i2t.proj.weight", modules=_ceit_modules()),
)


def find_layout(tensors: Mapping[str, Tensor]) -> KeyLayout | None:
    return next((layout for layout in LAYOUTS if layout.marker in tensors), None)


def translate(tensors: Mapping[str, Tensor], layout: KeyLayout) -> Tensors:
    """Rename every key; one that the layout lacks is an error."""
    renamed = {}
    unknown_keys = []
    for key, tensor in tensors.items():
        our_key = layout.our_key(key)
        if our_key is None:
            unknown_keys.append(key)
        else:
            renamed[our_key] = tensor
    if unknown_keys:
        raise HybridsError(
            f"The checkpoint has the {layout.name} layout, but unknown keys: {some(unknown_keys)}."
        )
    if layout.name == "birder" and "head.fc.weight" in renamed:  # Its classifier may have no bias.
        weight = renamed["head.fc.weight"]
        renamed.setdefault("head.fc.bias", weight.new_zeros(len(weight)))
    return renamed


# Parts of transformers' names and of timm's, in the order in which they are replaced.
_DINOV2_NAMES = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention.query": "attn.qkv",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


def from_transformers_dinov2(tensors: Mapping[str, Tensor]) -> Tensors:
    """The keys of transformers' Dinov2Model, as timm's VisionTransformer names them."""
    renamed = {}
    for key, tensor in tensors.items():
        if key == "embeddings.mask_token" or ".key." in key or ".value." in key:
            continue
        if ".query." in key:  # timm has one layer for all three.
            parts = [tensors[key.replace("query", part)] for part in ("query", "key", "value")]
            tensor = torch.cat(parts)
        for theirs, ours in _DINOV2_NAMES.items():
            key = key.replace(theirs, ours)
        renamed[key] = tensor
    return renamed
