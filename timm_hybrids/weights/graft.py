"""Weights that make a ResNet hybrid the exact function of its pretrained CNN."""

from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

from ..errors import HybridsError
from .checkpoint import read_checkpoint
from .folders import Weights
from .key_maps import Tensors
from .registry import Record


@lru_cache(2)  # It takes seconds, and the first-use check asks for it too.
def _basis(classifier: bytes, classes: int) -> Tensor:
    """The first rows span the classifier's row space, so projecting the tokens loses nothing that it reads."""
    matrix = torch.frombuffer(bytearray(classifier), dtype=torch.float64).view(classes, -1)
    return torch.linalg.svd(matrix, full_matrices=True).Vh


def graft(model: nn.Module, record: Record, file: Path) -> Weights:
    cnn = read_checkpoint(file).tensors
    classifier, bias = cnn.pop("fc.weight").double(), cnn.pop("fc.bias")
    own = model.state_dict()
    width = len(own["patch_embed.proj.weight"])
    plain = ("patch_embed.", "blocks.", "head.", "pos_embed")
    if width < min(classifier.shape) or not all(key.startswith(plain) for key in own):
        raise HybridsError(
            f"The graft of {record.graft} needs embed_dim of at least {min(classifier.shape)}, "
            "no class token and no final norm; leave those arguments out, or pass pretrained=False."
        )

    projection = _basis(classifier.numpy().tobytes(), len(classifier))[:width].clone()
    silent = (".attn.proj.", ".mlp.fc2.", "pos_embed")
    tensors: Tensors = {
        key: torch.zeros_like(value) if any(part in key for part in silent) else value
        for key, value in own.items()
        if key.startswith(("blocks.", "pos_embed"))
    }
    tensors |= {f"patch_embed.backbone.{key}": value for key, value in cnn.items()}
    tensors["patch_embed.proj.weight"] = projection[:, :, None, None]
    tensors["patch_embed.proj.bias"] = projection.new_zeros(len(projection))
    tensors["head.weight"], tensors["head.bias"] = classifier @ projection.T, bias
    return Weights(tensors, record.contract)
