"""Quick digests that tell whether weights have changed, on any device and in any memory layout."""

import hashlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .alterations import head_keys
from .timm_types import PretrainedCfg

_SAMPLES_PER_TENSOR = 4096
Change = Literal["same", "rounded", "changed"]


class Digest(NamedTuple):
    """`total` sums the bits of every value. The others hash a sample, rounded to each type."""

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


def _hash_as(dtype: torch.dtype, sample: np.ndarray, is_integer: np.ndarray) -> str:
    """The hash that the sample would have after `model.to(dtype)`, which leaves integers alone."""
    rounded = torch.from_numpy(sample).to(dtype).float().numpy()
    rounded[is_integer] = sample[is_integer]
    return hashlib.sha256(rounded.data).hexdigest()[:16]


def _digest(tensors: list[Tensor], every_value: bool) -> Digest:
    total = 0
    samples = [np.empty(0, np.float32)]
    integer_flags = [np.empty(0, bool)]
    for tensor in tensors:
        values = tensor.detach().to("cpu", torch.float32).numpy().ravel()
        total += int(values.view(np.uint32).sum(dtype=np.uint32))
        if not every_value:
            odd_step = (len(values) // _SAMPLES_PER_TENSOR) | 1  # So that it meets every column.
            values = values[::odd_step].copy()
        samples.append(values)
        integer_flags.append(np.full(len(values), not tensor.is_floating_point()))

    sample = np.concatenate(samples)
    is_integer = np.concatenate(integer_flags)
    return Digest(
        total=total,
        float32=_hash_as(torch.float32, sample, is_integer),
        float16=_hash_as(torch.float16, sample, is_integer),
        bfloat16=_hash_as(torch.bfloat16, sample, is_integer),
    )


def _is_readable(value: object) -> bool:
    return type(value) is Tensor and not value.is_meta and not value.is_quantized


def fingerprint_of(state: Mapping[str, Tensor], cfg: PretrainedCfg) -> Fingerprint | None:
    """None where the values cannot be read: on the meta device, sharded or quantised."""
    if not all(_is_readable(value) for value in state.values()):
        return None
    head = sorted(head_keys(state, cfg))
    body = sorted(state.keys() - head)
    return Fingerprint(
        body=_digest([state[key] for key in body], every_value=False),
        head=_digest([state[key] for key in head], every_value=True),
    )
