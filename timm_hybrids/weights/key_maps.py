"""Key maps from the published checkpoint layouts to ours."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import HybridsError, some

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Layout:
    """`marker` is a key that only this layout has. In `modules`, {s} is a stage counted from 1 and {b} a block."""

    name: str
    marker: str
    modules: Mapping[str, str]


def _edgevit(
    embed: str, local: str, sparse: str, spread: str, norm: str, head: str
) -> dict[str, str]:
    block = "stages.{s}.blocks.{b}"
    shared = ("pos_embed", "norm1", "norm2", "mlp.fc1", "mlp.fc2")
    return {
        f"{embed}.proj": "stages.{s}.downsample.proj",
        f"{embed}.norm": "stages.{s}.downsample.norm",
        **{f"{local}.{name}": f"{block}.local.{name}" for name in (*shared, "conv1", "conv2")},
        f"{local}.attn": f"{block}.local.conv_dw",
        **{f"{sparse}.{name}": f"{block}.sparse.{name}" for name in (*shared, "attn.qkv")},
        f"{sparse}.attn.{spread}": f"{block}.sparse.spread",
        f"{sparse}.attn.norm": f"{block}.sparse.spread.norm",
        f"{sparse}.attn.proj": f"{block}.sparse.proj",
        norm: "norm",
        head: "head.fc",
    }


def _edgevit_authors(prefix: str, head: str) -> dict[str, str]:
    block = prefix + "blocks{s}.{b}"
    embed = prefix + "patch_embed{s}"
    return _edgevit(
        embed, f"{block}.LocalAgg", f"{block}.SelfAttn", "LocalProp", f"{prefix}norm", head
    )


_BIRDER = _edgevit(
    "body.stage{s}.patch_embed",
    "body.stage{s}.blocks.{b}.local_agg",
    "body.stage{s}.blocks.{b}.self_attn",
    "local_prop",
    "features.0",
    "classifier",
)
_ATTENTION = ("norm1", "norm2", "attn.qkv", "attn.proj")
_LEFF = ("conv1", "conv2", "conv3", "bn1", "bn2", "bn3")
_CEIT = {
    **{name: name for name in ("cls_token", "pos_embed", "pos_layer_embed", "norm", "head")},
    **{f"i2t.{name}": f"patch_embed.{name}" for name in ("backbone.conv", "backbone.bn", "proj")},
    **{f"blocks.{{b}}.{name}": f"blocks.{{b}}.{name}" for name in _ATTENTION},
    **{f"blocks.{{b}}.leff.{name}": f"blocks.{{b}}.mlp.{name}" for name in _LEFF},
    **{f"lca.{name}": f"lca.{name}" for name in _ATTENTION},
    **{f"lca.feedforward.{name}": f"lca.mlp.{name}" for name in ("fc1", "fc2")},
}
LAYOUTS = (
    Layout("EdgeViT", "patch_embed1.proj.weight", _edgevit_authors("", "head")),
    Layout(
        "EasyCV",
        "backbone.patch_embed1.proj.weight",
        _edgevit_authors("backbone.", "head_0.fc_cls"),
    ),
    Layout("birder", "body.stage1.patch_embed.proj.weight", _BIRDER),
    Layout("CeiT", "i2t.proj.weight", _CEIT),
)
_LEAF = r"(?P<leaf>\.(?:weight|bias|running_mean|running_var|num_batches_tracked))?"


def find_layout(tensors: Mapping[str, Tensor]) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.marker in tensors), None)


def translate(tensors: Mapping[str, Tensor], layout: Layout) -> Tensors:
    """Rename every key; one that the table lacks is an error."""
    rules = [
        (
            re.compile(theirs.replace(".", r"\.").format(s=r"(?P<s>\d+)", b=r"(?P<b>\d+)") + _LEAF),
            ours,
        )
        for theirs, ours in layout.modules.items()
    ]
    renamed, unknown = {}, []
    for key, tensor in tensors.items():
        for pattern, ours in rules:
            if match := pattern.fullmatch(key):
                parts = match.groupdict("")
                renamed[
                    ours.format(s=int(parts.get("s", 1)) - 1, b=parts.get("b")) + parts["leaf"]
                ] = tensor
                break
        else:
            unknown.append(key)
    if unknown:
        raise HybridsError(
            f"The checkpoint has the {layout.name} layout, but unknown keys: {some(unknown)}."
        )
    if layout.name == "birder" and "head.fc.weight" in renamed:
        weight = renamed["head.fc.weight"]
        renamed.setdefault("head.fc.bias", weight.new_zeros(len(weight)))
    return renamed


def from_transformers_dinov2(tensors: Mapping[str, Tensor]) -> Tensors:
    """The keys of transformers' Dinov2Model, as timm's VisionTransformer names them."""
    table = {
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
    renamed = {}
    for key, tensor in tensors.items():
        if key == "embeddings.mask_token" or ".key." in key or ".value." in key:
            continue
        if ".query." in key:
            tensor = torch.cat(
                [tensors[key.replace("query", part)] for part in ("query", "key", "value")]
            )
        for theirs, ours in table.items():
            key = key.replace(theirs, ours)
        renamed[key] = tensor
    return renamed
