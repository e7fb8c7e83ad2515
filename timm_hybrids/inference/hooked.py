"""Named outputs for a model that does not give them itself.

timm's models, the shipped classifiers and folders of formats 2 and 3 have references that name
modules: whole stages or blocks, whose outputs folding and packing leave as they are.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..models.outputs import HEAD_INPUT, ModelOutputs, NamesItsOutputs, spread_layers
from ..models.pooling import summarise


def _summary(output: Tensor) -> Tensor:
    """N×D, from a map in either layout, a row of tokens, or a vector."""
    if output.ndim == 3:
        # The grid comes after any class tokens. If it is no square, these cells are still fixed.
        side = math.isqrt(output.shape[1])
        output = output[:, -side * side :].unflatten(1, (side, side)).movedim(3, 1)
    elif output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]:
        output = output.movedim(3, 1)
    if output.ndim == 4:
        output = summarise(output)
    return output.flatten(1).to(torch.float32, copy=True)  # A later layer may work in place.


def _stage_names(owner: str, module: nn.Module) -> list[str]:
    feature_info = getattr(module, "feature_info", ())
    # It is a method on some of timm's blocks.
    names = [] if callable(feature_info) else [info.get("module", "") for info in feature_info]
    names += [name.replace(".", "_") for name in names]  # As `features_only` flattens them.
    if owner.endswith("patch_embed.backbone"):  # A hybrid's CNN, which timm's ViT does not list.
        is_sequence = isinstance(module, nn.Sequential)
        names += [name for name, _ in module.named_children()] if is_sequence else [""]
    return names


def _stages(model: nn.Module) -> Iterator[str]:
    modules = dict(model.named_modules())
    for owner, module in modules.items():
        for name in _stage_names(owner, module):
            path = f"{owner}.{name}".strip(".")
            # A norm may be folded into a bare convolution, which changes its output.
            if path and path in modules and not isinstance(modules[path], nn.Conv2d | nn.Linear):
                yield path


class Hooked(nn.Module):
    """Reads layers by name while the model runs. No other thread may use the model meanwhile."""

    extra_outputs: tuple[str, ...] = ()

    def __init__(self, model: Any, input_size: Sequence[int]) -> None:
        super().__init__()
        self.model = model
        self.input_size = input_size

    @torch.no_grad()
    def novelty_layers(self) -> list[str]:
        images = next(self.model.parameters()).new_zeros(2, *self.input_size)
        taken = self.forward_outputs(images, [*dict.fromkeys(_stages(self.model)), HEAD_INPUT])
        # Some layers mix the images with other axes, such as windows.
        widths = {name: one.shape[1] for name, one in taken.layers.items() if len(one) == 2}
        head_width = widths.pop(HEAD_INPUT, None)
        return spread_layers(list(widths), head_width)

    def forward_outputs(self, x: Tensor, layers: Sequence[str] = ()) -> ModelOutputs:
        """The layers come in the order of computing. Of one that runs twice, the first counts."""
        taken: dict[str, Tensor] = {}

        def take(name: str, _: nn.Module, inputs: tuple[Any, ...], output: Any = None) -> None:
            value = inputs[0] if name == HEAD_INPUT else output
            if isinstance(value, Tensor) and name not in taken:
                taken[name] = _summary(value)

        modules = dict(self.model.named_modules()) if layers else {}
        with ExitStack() as hooks:
            for name in layers:
                if name in modules:
                    hooks.enter_context(modules[name].register_forward_hook(partial(take, name)))
            if HEAD_INPUT in layers and hasattr(self.model, "get_classifier"):
                head = self.model.get_classifier()
                if isinstance(head, nn.Module):
                    hooks.enter_context(head.register_forward_pre_hook(partial(take, HEAD_INPUT)))
            output = self.model(x)
        return ModelOutputs(output=output, layers=taken)


def with_named_outputs(
    model: nn.Module, input_size: Sequence[int], layers: Sequence[str] = ()
) -> NamesItsOutputs:
    """The model itself if it gives these layers, and otherwise the model wrapped."""
    if isinstance(model, NamesItsOutputs) and set(layers) <= set(model.novelty_layers()):
        return model
    return Hooked(model, input_size)
