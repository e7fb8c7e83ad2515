"""Weights that make a ResNet hybrid the exact function of its pretrained CNN.

The tokens are projected so that nothing that the CNN's classifier reads is lost, the blocks start
as the identity, and the head undoes the projection.
"""

from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

from ..errors import HybridsError
from .checkpoint import read_checkpoint
from .folders import Weights
from .key_maps import Tensors
from .registry import Record

_GRAFTABLE_PARTS = ("patch_embed.", "blocks.", "head.", "pos_embed")
# With these at zero, the tokens leave the blocks as they left the projection.
_ZEROED_PARTS = (".attn.proj.", ".mlp.fc2.", "pos_embed")


@lru_cache(2)  # It takes seconds, and the first-use check asks for it too.
def _basis(classifier: bytes, classes: int) -> Tensor:
    """An orthonormal basis whose first rows span the classifier's rows."""
    matrix = torch.frombuffer(bytearray(classifier), dtype=torch.float64).view(classes, -1)
    return torch.linalg.svd(matrix, full_matrices=True).Vh


def graft(model: nn.Module, record: Record, cnn_file: Path) -> Weights:
    cnn = read_checkpoint(cnn_file).tensors
    classifier = cnn.pop("fc.weight").double()
    classifier_bias = cnn.pop("fc.bias")
    rank = min(classifier.shape)

    state = model.state_dict()
    embed_dim = len(state["patch_embed.proj.weight"])
    if embed_dim < rank or not all(key.startswith(_GRAFTABLE_PARTS) for key in state):
        raise HybridsError(
            f"The graft of {record.graft} needs embed_dim of at least {rank}, no class token and "
            "no final norm; leave those arguments out, or pass pretrained=False."
        )

    tensors: Tensors = {f"patch_embed.backbone.{key}": tensor for key, tensor in cnn.items()}
    for key, tensor in state.items():
        if key.startswith(("blocks.", "pos_embed")):
            is_zeroed = any(part in key for part in _ZEROED_PARTS)
            tensors[key] = torch.zeros_like(tensor) if is_zeroed else tensor

    projection = _basis(classifier.numpy().tobytes(), len(classifier))[:embed_dim].clone()
    tensors["patch_embed.proj.weight"] = projection[:, :, None, None]
    tensors["patch_embed.proj.bias"] = projection.new_zeros(len(projection))
    tensors["head.weight"] = classifier @ projection.T
    tensors["head.bias"] = classifier_bias
    return Weights(tensors, record.contract)
