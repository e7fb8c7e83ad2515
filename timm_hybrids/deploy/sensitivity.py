"""Which layers can go to int8: all that are worth it, less the noisiest until few predictions would change."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..data.preprocess import batch_size

Range = tuple[float, float]
# The rounded weights multiply the variance that the rounded activations cause by about this much.
_WEIGHT_NOISE = 2.2


@contextmanager
def watching(layers: Iterable[nn.Module], hook: Callable[..., Any], *, before: bool = False) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(hook) if before else layer.register_forward_hook(hook))
        yield


def candidates(model: nn.Module) -> list[nn.Module]:
    """Every convolution and linear layer but the first and the last."""
    layers: list[nn.Module] = [part for part in model.modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    return layers[1:-1]


def _to_bytes(x: Tensor, limits: Range) -> Tensor:
    step = max(limits[1] - limits[0], 1e-12) / 255
    return (x / step).round() * step


@torch.no_grad()
def choose_layers(model: nn.Module, images: Tensor, max_disagreement: float) -> list[nn.Module]:
    layers = candidates(model)
    ranges: dict[tuple[nn.Module, str], Range] = {}
    work: dict[nn.Module, float] = {}

    def observe(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        work[layer] = output.numel() / len(output) * layer.weight[0].numel()
        for side, values in (("in", inputs[0]), ("out", output)):
            low, high = ranges.get((layer, side), (0.0, 0.0))
            ranges[layer, side] = min(low, float(values.min())), max(high, float(values.max()))

    batches = images.split(min(64, batch_size(images.shape[1:])))
    with watching(layers, observe):
        scores = torch.cat([model(batch) for batch in batches])
    if scores.ndim != 2 or scores.shape[1] < 2:
        return layers
    best = scores.topk(2)
    rivals = scores.topk(min(10, scores.shape[1])).indices[: len(batches[0])]

    def round_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return _to_bytes(inputs[0], ranges[layer, "in"])

    def round_output(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        return _to_bytes(output, ranges[layer, "out"]) if isinstance(layer, nn.Conv2d) else output

    def noise(rounded: list[nn.Module]) -> float:
        """The variance that rounding these layers adds to each leading logit."""
        with watching(rounded, round_input, before=True), watching(rounded, round_output):
            errors = model(batches[0]) - scores[: len(batches[0])]
        return _WEIGHT_NOISE * float(errors.gather(1, rivals).var(1).mean())

    def acceptable(variance: float) -> bool:
        margins = best.values[:, 0] - best.values[:, 1]
        return float(torch.special.ndtr(-margins / (2 * variance + 1e-20) ** 0.5).mean()) <= max_disagreement

    layers = [layer for layer in layers if layer in work]
    if acceptable(noise(layers)):
        return layers
    own = {layer: noise([layer]) for layer in layers}
    layers.sort(key=lambda layer: own[layer] / work[layer])
    while layers and not acceptable(sum(own[layer] for layer in layers)):
        layers.pop()
    return layers
