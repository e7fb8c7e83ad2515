"""Running a model over calibration images while looking at some of its layers."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ..data.preprocess import batch_size


def batches(images: Tensor) -> tuple[Tensor, ...]:
    return images.split(min(64, batch_size(images.shape[1:])))


def channels_last(layer: nn.Module, x: Tensor) -> Tensor:
    """A layer's input or output with its channels on the last axis."""
    return x.movedim(1, -1) if isinstance(layer, nn.Conv2d) else x


@torch.no_grad()
def run_watched(
    model: nn.Module, images: Tensor, layers: Iterable[nn.Module], observe: Callable[[nn.Module, Tensor, Tensor], None]
) -> Tensor:
    """A captured model's first output. `observe` gets each of the layers with its input and output, batch by batch."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_hook(lambda one, inputs, output: observe(one, inputs[0], output))
            )
        return torch.cat([model(batch)[0] for batch in batches(images)])
