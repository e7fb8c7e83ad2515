"""Shapes and costs of one forward pass on one image."""

import math
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import HybridsError
from ..inference.run import evaluating, require_input
from ..models.macs import count_parameters, macs_of
from ..output.plots import figure


class Stage(TypedDict):
    name: str
    shape: list[int]


class Sheet(TypedDict):
    """One row of the sheet command."""

    model: str
    input: list[int]
    parameters: int
    macs: int
    tokens: int
    attention_pairs: int
    activation_bytes: int | None
    latency_ms: float | None
    stages: list[Stage]
    values_per_patch: NotRequired[int]


def count_macs(model: nn.Module, input_size: Sequence[int]) -> int:
    with evaluating(model) as ready:
        return macs_of(lambda: ready(next(model.parameters()).new_zeros(1, *input_size)))


class _AttentionShapes(TorchFunctionMode):
    """Notes the queries and keys of every attention, fused or written out."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[tuple[int, int]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self.shapes.append((args[0].shape[-2], args[1].shape[-2]))
        elif func in (Tensor.softmax, F.softmax, torch.softmax):
            axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
            if args[0].ndim == 4 and axis in (-1, 3):
                self.shapes.append(tuple(args[0].shape[-2:]))
        return func(*args, **kwargs)


def _activation_bytes(model: nn.Module, image: Tensor) -> int:
    """What autograd keeps for the backward pass, weights aside."""
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    kept = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(image)
    return sum(size for address, size in kept.items() if address not in weights)


def _stages(model: Any, image: Tensor) -> list[Stage]:
    levels = list(getattr(model, "feature_info", ()))
    if not hasattr(model, "forward_intermediates"):
        return [{"name": "features", "shape": list(model.forward_features(image).shape[1:])}]
    maps = model.forward_intermediates(image, intermediates_only=True)
    names = [level["module"] for level in levels] if len(levels) == len(maps) else range(len(maps))
    return [
        {"name": str(name), "shape": list(grid.shape[1:])}
        for name, grid in zip(names, maps, strict=True)
    ]


def _latency(model: nn.Module, image: Tensor) -> float:
    """In milliseconds, after three runs to warm up."""
    return 1000 * statistics.median(timeit.repeat(lambda: model(image), repeat=23, number=1)[3:])


def model_sheet(
    name: str, model: nn.Module, input_size: Sequence[int], latency: bool = False
) -> Sheet:
    if math.prod(input_size) > 2**22:
        raise HybridsError(
            f"An input of {'×'.join(map(str, input_size))} is over the limit of {2**22:,} values."
        )
    image = torch.zeros(1, *input_size)
    require_input(name, model, input_size)
    with evaluating(model) as model:
        with _AttentionShapes() as attention:
            model(image)
        queries, keys = max(attention.shapes, default=(0, 0))
        prefix = max(getattr(part, "num_prefix_tokens", 0) for part in model.modules())
        return {
            "model": name,
            "input": list(input_size),
            "parameters": count_parameters(model),
            "macs": count_macs(model, input_size),
            "tokens": max(0, queries - prefix),
            "attention_pairs": queries * keys,
            "activation_bytes": _activation_bytes(model, image),
            "latency_ms": _latency(model, image) if latency else None,
            "stages": _stages(model, image),
        }


def patch_sheet(input_size: Sequence[int], kernel: int, stride: int, width: int) -> Sheet:
    """A bare patch embedding, with the pairs that attention over its tokens and a class token would have."""
    channels, *sides = input_size
    if kernel > min(sides):
        raise HybridsError(f"A kernel of {kernel} does not fit an image of {sides[0]}×{sides[1]}.")
    grid = [(side - kernel) // stride + 1 for side in sides]
    tokens, values = math.prod(grid), channels * kernel**2
    return {
        "model": f"patch embedding (kernel {kernel}, stride {stride}, width {width})",
        "input": list(input_size),
        "parameters": width * (values + 1),
        "macs": tokens * values * width,
        "tokens": tokens,
        "attention_pairs": (tokens + 1) ** 2,
        "activation_bytes": None,
        "latency_ms": None,
        "stages": [{"name": "patch_embed", "shape": [width, *grid]}],
        "values_per_patch": values,
    }


def patch_plot(input_size: Sequence[int]) -> Figure:
    side = min(input_size[1:])
    patches = [patch for patch in range(1, side + 1) if side % patch == 0]
    rows = [patch_sheet(input_size, patch, patch, 1) for patch in patches]
    canvas, (axes,) = figure(size=(6, 4))
    axes.loglog(
        patches, [row["attention_pairs"] for row in rows], "o-", label="attention pairs per head"
    )
    axes.loglog(patches, [row["tokens"] for row in rows], "o-", label="tokens")
    axes.minorticks_off()
    axes.set_xticks(patches, map(str, patches))
    axes.set(xlabel="patch size (pixels)", title="{1}×{2} input".format(*input_size))
    axes.legend()
    return canvas
