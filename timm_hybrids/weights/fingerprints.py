"""Quick digests that tell whether weights have changed, on any device and in any memory layout."""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .alterations import head_keys

_SAMPLED = 4096
Change = Literal["same", "rounded", "changed"]


class Digest(NamedTuple):
    """`total` sums the bits of every value. The others hash a spread of the values, rounded to each type."""

    total: int
    float32: str
    float16: str
    bfloat16: str

    def change_to(self, other: "Digest") -> Change:
        if other.float32 == self.float32:
            return "same" if other.total == self.total else "changed"
        return "rounded" if other.float32 in (self.float16, self.bfloat16) else "changed"


class Fingerprint(NamedTuple):
    body: Digest
    head: Digest


def _digest(tensors: list[Tensor], whole: bool) -> Digest:
    hashes = {dtype: hashlib.sha256() for dtype in (torch.float32, torch.float16, torch.bfloat16)}
    total = 0
    for tensor in tensors:
        values = tensor.detach().to("cpu", torch.float32).flatten().contiguous()
        total += int(values.numpy().view(np.uint32).sum(dtype=np.uint32))
        sample = values if whole else values[:: len(values) // _SAMPLED | 1]  # An odd step meets every column.
        for dtype, running in hashes.items():
            rounded = sample.to(dtype).float() if tensor.is_floating_point() else sample
            running.update(rounded.contiguous().numpy().data)
    return Digest(total, *(running.hexdigest()[:16] for running in hashes.values()))


def fingerprint_of(state: Mapping[str, Any], cfg: Mapping[str, Any]) -> Fingerprint | None:
    """None where the values cannot be read: on the meta device, sharded or quantised."""
    if any(type(value) is not Tensor or value.is_meta or value.is_quantized for value in state.values()):
        return None
    head = sorted(head_keys(state, cfg))
    body = sorted(state.keys() - head)
    return Fingerprint(_digest([state[key] for key in body], False), _digest([state[key] for key in head], True))
