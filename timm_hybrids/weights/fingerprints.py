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
    total, samples, counts = 0, [np.empty(0, np.float32)], [np.empty(0, bool)]
    for tensor in tensors:
        values = tensor.detach().to("cpu", torch.float32).numpy().ravel()
        total += int(values.view(np.uint32).sum(dtype=np.uint32))
        # An odd step meets every column.
        samples.append(values if whole else values[:: len(values) // _SAMPLED | 1].copy())
        counts.append(np.full(len(samples[-1]), not tensor.is_floating_point()))
    sample, is_count = np.concatenate(samples), np.concatenate(counts)
    hashes = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        rounded = torch.from_numpy(sample).to(dtype).float().numpy()
        rounded[is_count] = sample[is_count]
        hashes.append(hashlib.sha256(rounded.data).hexdigest()[:16])
    return Digest(total, *hashes)


def fingerprint_of(state: Mapping[str, Any], cfg: Mapping[str, Any]) -> Fingerprint | None:
    """None where the values cannot be read: on the meta device, sharded or quantised."""
    if any(
        type(value) is not Tensor or value.is_meta or value.is_quantized for value in state.values()
    ):
        return None
    head = sorted(head_keys(state, cfg))
    body = sorted(state.keys() - head)
    return Fingerprint(
        _digest([state[key] for key in body], False), _digest([state[key] for key in head], True)
    )
