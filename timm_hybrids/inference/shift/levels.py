"""Feature levels, taken by hooks from the forward pass that also gives the prediction.

A level is the output of a whole stage or block, or the classifier's input. Folding and packing leave those as they are.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...contracts import Preprocessing
from ...data.preprocess import normalize
from ...models.pooling import average_to
from ..run import eval_view, sample_images

HEAD = "head input"
MOST_MAPS, WIDEST_GRID = 4, 1024


def _pool(output: Tensor) -> Tensor:
    """N×D: a map or a row of tokens averaged to 2×2, or to 1×1 if that would be very wide."""
    if (
        output.ndim == 3
    ):  # The grid comes after any class tokens. If it is no square, these cells are still fixed.
        side = math.isqrt(output.shape[1])
        output = output[:, -side * side :].unflatten(1, (side, side)).movedim(3, 1)
    elif output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]:
        output = output.movedim(3, 1)
    if output.ndim == 4:
        output = average_to(
            output, min(2 if 4 * output.shape[1] <= WIDEST_GRID else 1, *output.shape[2:])
        )
    return output.flatten(1).to(torch.float32, copy=True)  # A later layer may work in place.


def _candidates(model: nn.Module) -> Iterator[str]:
    modules = dict(model.named_modules())
    for owner, module in modules.items():
        listed = getattr(module, "feature_info", ())
        names = (
            [] if callable(listed) else [info.get("module", "") for info in listed]
        )  # A method, on timm's blocks.
        names += [name.replace(".", "_") for name in names]  # As `features_only` flattens them.
        if owner.endswith(
            "patch_embed.backbone"
        ):  # A hybrid's CNN, which timm's ViT does not list.
            names += (
                [name for name, _ in module.named_children()]
                if isinstance(module, nn.Sequential)
                else [""]
            )
        for name in names:
            path = f"{owner}.{name}".strip(".")
            # A norm may be folded into a bare convolution, which changes its output.
            if path and path in modules and not isinstance(modules[path], nn.Conv2d | nn.Linear):
                yield path


@contextmanager
def taking_levels(model: Any, names: Iterable[str]) -> Iterator[dict[str, Tensor]]:
    """Yields a dict that the next forward pass fills with the named levels, pooled, in the order of computing.

    Of a module that runs several times, the first output is taken. No other thread may use the model meanwhile.
    """
    taken: dict[str, Tensor] = {}

    def take(name: str, value: Any) -> None:
        if isinstance(value, Tensor) and name not in taken:
            taken[name] = _pool(value)

    modules, head = (
        dict(model.named_modules()),
        model.get_classifier() if hasattr(model, "get_classifier") else None,
    )
    with ExitStack() as stack:
        for name in names:
            if name in modules:
                stack.enter_context(
                    modules[name].register_forward_hook(lambda _, __, y, name=name: take(name, y))
                )
            elif name == HEAD and isinstance(head, nn.Module):
                stack.enter_context(
                    head.register_forward_pre_hook(lambda _, inputs: take(HEAD, inputs[0]))
                )
        yield taken


def forward_levels(
    model: nn.Module, images: Tensor, preprocessing: Preprocessing, names: Iterable[str]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The logits of one batch, and those of the named levels that have a row for each image. Pass an `eval_view`."""
    with torch.no_grad(), taking_levels(model, names) as taken:
        outputs = model(normalize(images, preprocessing).to(next(model.parameters())))
    return outputs.float().cpu(), {
        name: level.cpu() for name, level in taken.items() if len(level) == len(images)
    }


def choose_levels(model: nn.Module, preprocessing: Preprocessing) -> list[str]:
    """A few maps at even steps from the first to the last, and the classifier's input."""
    names = dict.fromkeys([*_candidates(model), HEAD])
    found = forward_levels(eval_view(model), sample_images(preprocessing), preprocessing, names)[1]
    maps = [name for name in found if name != HEAD]
    wide = (
        HEAD in found and found[HEAD].shape[1] > 4 * WIDEST_GRID
    )  # Then it is only those maps joined.
    steps = torch.linspace(0, len(maps) - 1, min(len(maps), MOST_MAPS)).round().long()
    return [maps[step] for step in steps] + [
        name for name in found if name == HEAD and not (maps and wide)
    ]
