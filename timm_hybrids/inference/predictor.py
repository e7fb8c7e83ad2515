"""The one forward pass: a model's output, its novelty and its flag.

`predict`, `check` and every exported file run this.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..contracts import Preprocessing
from ..data.preprocess import normalize
from ..errors import HybridsError
from ..models.branched import BranchedClassifier
from ..models.outputs import ModelOutputs
from ..weights.provenance import origin_of
from .hooked import with_named_outputs
from .shift.novelty import PIXELS, Novelty, how_to_get_a_reference, pixel_layer
from .shift.statistics import Statistics, grey_statistics
from .shift.threshold import Calibration

USUAL_RATE = 0.01


def _on_cpu(values: Tensor) -> Tensor:
    """In float32. An exported graph gets no operator for it."""
    return values if values.is_cpu and values.dtype == torch.float32 else values.float().cpu()


class Predictor(nn.Module):
    """A model in eval mode, with its reference.

    Args:
        model: It may get hooks while it runs, so pass a copy or an `eval_view`.
        preprocessing: The model's.
        reference: What its data looked like, if that is known.
        false_alarm_rate: The share of familiar images that may be flagged.
        threshold: The novelty above which an image is flagged, in place of that rate.
        explain: Whether a map is wanted even of a model that needs more work to give one.

    Attributes:
        threshold: The one that is used; None if single images cannot be judged.
        false_alarm_rate: The rate that holds at that threshold.
        output_names: Those of the tensors that `forward` gives.
    """

    def __init__(
        self,
        model: nn.Module,
        preprocessing: Preprocessing,
        reference: Mapping[str, Tensor] | None,
        false_alarm_rate: float = USUAL_RATE,
        threshold: float | None = None,
        explain: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.explain = explain and isinstance(model, BranchedClassifier) and model.can_explain
        self.tag_thresholds = origin_of(model).contract.tag_thresholds if self.explain else ()
        self.preprocessing = preprocessing
        self.reference = reference or {}
        self.scorer = Novelty.stored_in(self.reference)
        self.layers = self.scorer.model_layers() if self.scorer else []
        self.named = with_named_outputs(model, preprocessing.input_size, self.layers)
        self.calibration = Calibration.stored_in(self.reference)
        if not self.scorer and "novelty" not in self.named.extra_outputs:
            self.calibration = None
        self.threshold: float | None = None
        self.false_alarm_rate: float | None = None
        self.output_names: tuple[str, ...] = ("output",)
        if self.calibration is None:
            return
        if threshold is None:
            self.threshold = self.calibration.threshold_at(false_alarm_rate)
            self.false_alarm_rate = self.calibration.rate_that_holds(false_alarm_rate)
        else:
            self.threshold = threshold
            self.false_alarm_rate = self.calibration.rate_at(threshold)
        has_map = "map" in self.named.extra_outputs
        self.output_names = ("output", "novelty", "unfamiliar", *(("map",) if has_map else ()))

    def require_flags(self) -> None:
        if self.threshold is None:
            raise HybridsError(
                f"These weights have no reference for single images; {how_to_get_a_reference()}."
            )

    def _grey(self, x: Tensor) -> Tensor:
        """The images as they were before normalisation, in 0..1."""
        low, high = self.preprocessing.value_range
        scaling = zip(self.preprocessing.mean, self.preprocessing.std, strict=True)
        channels = [x[:, index] * std + mean for index, (mean, std) in enumerate(scaling)]
        return (sum(channels[1:], channels[0]) / len(channels) - low) / (high - low)

    def _run(self, x: Tensor) -> ModelOutputs:
        if self.explain and isinstance(self.named, BranchedClassifier):
            return self.named.forward_explained(x, self.layers, self.tag_thresholds)
        return self.named.forward_outputs(x, self.layers)

    def forward_outputs(self, x: Tensor, statistics: Statistics | None = None) -> ModelOutputs:
        """On the CPU. A caller that has the pixels' `statistics` spares working them out again."""
        outputs = self._run(x)
        novelty = None if outputs.novelty is None else _on_cpu(outputs.novelty)
        if self.scorer:
            layers = {name: _on_cpu(values) for name, values in outputs.layers.items()}
            layers[PIXELS] = pixel_layer(statistics or grey_statistics(_on_cpu(self._grey(x))))
            novelty = self.scorer(layers)
        outputs = ModelOutputs(
            output=_on_cpu(outputs.output),
            novelty=novelty,
            map=None if outputs.map is None else _on_cpu(outputs.map),
        )
        if novelty is None or self.threshold is None:
            return outputs
        return replace(outputs, unfamiliar=novelty > self.threshold)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """What `output_names` lists, with any map at the size of the input."""
        outputs = self.forward_outputs(x)
        if hasattr(self.named, "enlarged_map"):
            enlarged = self.named.enlarged_map(outputs.map, outputs.novelty, x.shape[2:])
            outputs = replace(outputs, map=enlarged)
        elif outputs.map is not None:
            enlarged = F.interpolate(outputs.map[:, None], x.shape[2:], mode="bilinear")
            outputs = replace(outputs, map=enlarged[:, 0])
        return tuple(getattr(outputs, name) for name in self.output_names)

    def input_for(self, pixels: Tensor) -> Tensor:
        """Decoded images as the model takes them, on its device."""
        return normalize(pixels, self.preprocessing).to(next(self.model.parameters()))
