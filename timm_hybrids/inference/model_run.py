"""One pass of a model over some images, and all that is noted on the way."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..data.feed import batches
from ..data.preprocess import to_floats
from ..errors import HybridsError
from ..features.copies import can_be_copies, copy_numbers, copy_radius_of, sketch, with_groups
from .learnt import seen_in_training
from .predictor import Predictor
from .shift.statistics import output_statistics, pixel_statistics

# From a batch of the model's outputs to the tensors that are worth keeping of them.
Keep = Callable[[Tensor], tuple[Tensor, ...]]


@dataclass(frozen=True, kw_only=True)
class ModelRun:
    """Each array runs parallel to `rows`.

    Args:
        data: The images.
        rows: Those that the model was given, in ascending order.
        predictor: The model.
        kept: What was kept of its outputs.
        novelty: None unless single images can be judged.
        maps: Each image's coarse map, from a model that gives one.
        statistics: Those that the reference has too.
        brightest: The brightest pixel, from 0 to 1.
        seen: Which images the model is known to have learnt from. Only for scored images.
        groups: A number that copies, and the images of a group, share. Likewise.
    """

    data: Dataset
    rows: np.ndarray
    predictor: Predictor
    kept: tuple[np.ndarray, ...] = ()
    novelty: np.ndarray | None = None
    maps: list[Tensor] = field(default_factory=list)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    brightest: float = 0.0
    seen: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    groups: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def names(self) -> list[str]:
        return [self.data.names[row] for row in self.rows]

    @property
    def unfamiliar(self) -> np.ndarray | None:
        if self.novelty is None or self.predictor.threshold is None:
            return None
        return self.novelty > self.predictor.threshold


def _independent_groups(data: Dataset, rows: np.ndarray, sketches: Tensor) -> np.ndarray:
    copies = np.arange(len(rows))
    if can_be_copies(data, rows):
        copies = copy_numbers(sketches, copy_radius_of(data, rows, sketches))
    return with_groups(copies, data, rows)


@torch.no_grad()
def run_model(
    predictor: Predictor,
    data: Dataset,
    rows: np.ndarray,
    *,
    title: str,
    keep: Keep | None = None,
    scored: bool = False,
    refuse_clipped: bool = False,
) -> ModelRun:
    """Only images that are `scored` are sought among the training images, and among each other."""
    reference = predictor.reference
    kept = []
    novelty = []
    maps: list[Tensor] = []
    statistics: dict[str, list[Tensor]] = defaultdict(list)
    brightest = 0.0
    seen = np.zeros(len(rows), bool)
    sketches = []
    with batches(title, data, rows, predictor.preprocessing, refuse_clipped) as decoded:
        for place, pixels in decoded:
            measured = pixel_statistics(pixels) if "brightness" in reference else {}
            outputs = predictor.forward_outputs(predictor.input_for(pixels), measured)
            if not outputs.output.isfinite().all():
                raise HybridsError("The model's outputs are not finite; its weights are damaged.")
            if keep:
                kept.append(keep(outputs.output))
            if outputs.novelty is not None and outputs.unfamiliar is not None:
                novelty.append(outputs.novelty)
            if outputs.map is not None:
                maps.extend(outputs.map)
            if "output 0" in reference:
                measured |= output_statistics(outputs.output)
            for name, values in measured.items():
                statistics[name].append(values)
            brightest = max(brightest, float(to_floats(pixels.max())))
            if scored:
                sketches.append(sketch(pixels))
                seen[place] = seen_in_training(reference, pixels, data, rows[place])
    groups = np.arange(len(rows))
    if scored:
        groups = _independent_groups(data, rows, torch.cat(sketches))
    return ModelRun(
        data=data,
        rows=rows,
        predictor=predictor,
        kept=tuple(torch.cat(column).numpy() for column in zip(*kept, strict=True)),
        novelty=torch.cat(novelty).numpy() if novelty else None,
        maps=maps,
        statistics={name: torch.cat(parts) for name, parts in statistics.items()},
        brightest=brightest,
        seen=seen,
        groups=groups,
    )
