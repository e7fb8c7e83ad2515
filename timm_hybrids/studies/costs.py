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

_MOST_INPUT_VALUES = 2**22
_WARM_UP_CALLS = 3
_TIMED_CALLS = 20


class Stage(TypedDict):
    name: str
    shape: list[int]


class Costs(TypedDict):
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
    image = next(model.parameters()).new_zeros(1, *input_size)
    with evaluating(model) as ready:
        return macs_of(lambda: ready(image))


class _AttentionShapes(TorchFunctionMode):
    """Notes the queries and keys of every attention, fused or written out."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[tuple[int, int]] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            queries, keys = args[:2]
            self.shapes.append((queries.shape[-2], keys.shape[-2]))
        elif func in (Tensor.softmax, F.softmax, torch.softmax):
            scores = args[0]
            axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
            if scores.ndim == 4 and axis in (-1, 3):
                self.shapes.append(tuple(scores.shape[-2:]))
        return func(*args, **kwargs)


def _activation_bytes(model: nn.Module, image: Tensor) -> int:
    """What autograd keeps for the backward pass, weights aside."""
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    bytes_by_address = {}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(image)
    return sum(size for address, size in bytes_by_address.items() if address not in weights)


def _stages(model: Any, image: Tensor) -> list[Stage]:
    if not hasattr(model, "forward_intermediates"):
        features = model.forward_features(image)
        return [Stage(name="features", shape=list(features.shape[1:]))]
    maps = model.forward_intermediates(image, intermediates_only=True)
    names = [info["module"] for info in getattr(model, "feature_info", ())]
    if len(names) != len(maps):
        names = list(range(len(maps)))
    return [
        Stage(name=str(name), shape=list(feature_map.shape[1:]))
        for name, feature_map in zip(names, maps, strict=True)
    ]


def _latency_ms(model: nn.Module, image: Tensor) -> float:
    seconds = timeit.repeat(lambda: model(image), repeat=_WARM_UP_CALLS + _TIMED_CALLS, number=1)
    return 1000 * statistics.median(seconds[_WARM_UP_CALLS:])


def model_costs(
    name: str, model: nn.Module, input_size: Sequence[int], latency: bool = False
) -> Costs:
    if math.prod(input_size) > _MOST_INPUT_VALUES:
        shape = "×".join(map(str, input_size))
        raise HybridsError(
            f"An input of {shape} is over the limit of {_MOST_INPUT_VALUES:,} values."
        )
    require_input(name, model, input_size)
    image = torch.zeros(1, *input_size)
    with evaluating(model) as ready:
        with _AttentionShapes() as attention:
            ready(image)
        queries, keys = max(attention.shapes, default=(0, 0))
        prefix_tokens = max(getattr(module, "num_prefix_tokens", 0) for module in ready.modules())
        return Costs(
            model=name,
            input=list(input_size),
            parameters=count_parameters(ready),
            macs=count_macs(ready, input_size),
            tokens=max(0, queries - prefix_tokens),
            attention_pairs=queries * keys,
            activation_bytes=_activation_bytes(ready, image),
            latency_ms=_latency_ms(ready, image) if latency else None,
            stages=_stages(ready, image),
        )


def patch_costs(input_size: Sequence[int], kernel: int, stride: int, width: int) -> Costs:
    """A bare patch embedding, with the pairs of attention over its tokens and a class token."""
    channels, *sides = input_size
    if kernel > min(sides):
        raise HybridsError(f"A kernel of {kernel} does not fit an image of {sides[0]}×{sides[1]}.")
    grid = [(side - kernel) // stride + 1 for side in sides]
    tokens = math.prod(grid)
    values_per_patch = channels * kernel**2
    return Costs(
        model=f"patch embedding (kernel {kernel}, stride {stride}, width {width})",
        input=list(input_size),
        parameters=width * (values_per_patch + 1),
        macs=tokens * values_per_patch * width,
        tokens=tokens,
        attention_pairs=(tokens + 1) ** 2,
        activation_bytes=None,
        latency_ms=None,
        stages=[Stage(name="patch_embed", shape=[width, *grid])],
        values_per_patch=values_per_patch,
    )


def patch_plot(input_size: Sequence[int]) -> Figure:
    """Tokens and attention pairs for each patch size that divides the shorter side."""
    _, height, width = input_size
    side = min(height, width)
    patches = [patch for patch in range(1, side + 1) if side % patch == 0]
    costs = [patch_costs(input_size, kernel=patch, stride=patch, width=1) for patch in patches]
    pairs = [row["attention_pairs"] for row in costs]
    tokens = [row["tokens"] for row in costs]
    canvas, (axes,) = figure(size=(6, 4))
    axes.loglog(patches, pairs, "o-", label="attention pairs per head")
    axes.loglog(patches, tokens, "o-", label="tokens")
    axes.minorticks_off()
    axes.set_xticks(patches, map(str, patches))
    axes.set(xlabel="patch size (pixels)", title=f"{height}×{width} input")
    axes.legend()
    return canvas
