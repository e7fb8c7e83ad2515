"""Whether images come from the distribution that a model was trained on.

One two-sample Kolmogorov-Smirnov test a statistic, with Bonferroni's correction: the univariate
test of "Failing Loudly" (Rabanser et al., arXiv 1810.11953), on the logits and on pixel statistics.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from scipy.stats import ks_2samp
from torch import Tensor, nn

from ..contracts import PHOTOS, Contract, Preprocessing
from ..data.arrays import Part, from_arrays
from ..data.dataset import Dataset
from ..data.preprocess import decode, is_grey
from ..data.splits import one_per_group
from ..errors import HybridsError
from ..hub.resolve import Spec, open_model
from ..inference.run import logits
from ..models.guard import contract_mismatches, range_problem
from ..weights.provenance import bare, origin_of
from .statistics import MOST_IMAGES, output_statistics, pixel_statistics

FEWEST_IMAGES = 16
BATCH_NORM_LIMIT = 0.25

Statistics = Mapping[str, Tensor]


@dataclass(frozen=True)
class ShiftReport:
    """`shifted` is False only when a statistical test ran and found nothing; None means that none could tell.

    Each finding starts with its cause and a colon. `p_value` is corrected for the number of statistics.
    """

    shifted: bool | None
    findings: tuple[str, ...]
    method: Literal["reference", "batch-norm", "range", "none"]
    images: int
    p_value: float | None = None
    score: float | None = None

    def __str__(self) -> str:
        verdict = {True: "Shift found", False: "No shift found", None: "Cannot tell"}[self.shifted]
        chance = "" if self.p_value is None else f" (p = {self.p_value:.2g})"
        return "\n".join([f"{verdict} in {self.images} images{chance}.", *(f"- {line}" for line in self.findings)])


def _contract_findings(contract: Contract, data: Dataset, rows: np.ndarray) -> list[str]:
    grey = is_grey(data, rows)
    width, height = np.median([data.image(int(row), "white").size for row in rows[:8]], axis=0).astype(int)
    # Shrinking a large image to the model's size is ordinary preprocessing.
    size = (height, width) if max(height, width) < max(contract.preprocessing.size) else contract.preprocessing.size
    # Three input channels do not show that the training images had colour.
    unsure = grey and contract.preprocessing.channels == 3 and contract.domain != PHOTOS
    findings = contract_mismatches(contract, (1 if grey and not unsure else 3, *size))
    if unsure:
        findings.append(f"channels: these images are grey, which is a shift if {contract.name} learnt from colour.")
    if grey and contract.domain == PHOTOS:
        findings.append(f"domain: {contract.name} knows {PHOTOS}, and these are grey; try `timm-hybrids probe`.")
    if contract.status in ("untrained", "new-head"):
        findings.append(f"weights: {contract.name} is marked {contract.status}, so its outputs are random.")
    return findings


def _causes(images: Tensor, found: Statistics, reference: Statistics, moved: list[str]) -> list[str]:
    def distance(statistics: Statistics) -> float:
        return sum(ks_2samp(statistics[name], reference[name]).statistic for name in ("brightness", "centre"))

    def ratio(name: str) -> float:
        return float((found[name].median() + 1e-3) / (reference[name].median() + 1e-3))

    def figures(name: str) -> str:
        return f"median {name} {found[name].median():.3g}, against {reference[name].median():.3g} in the reference"

    causes = []
    if {"brightness", "centre"} & set(moved) and distance(pixel_statistics(255 - images)) < distance(found) / 2:
        causes.append(f"polarity: the images look inverted ({figures('brightness')}). Try 1 - x.")
    elif images.max() <= 16:
        causes.append(f"range: no pixel is above {images.max() / 255:.3g}. Were they divided by 255 twice?")
    elif "brightness" in moved:
        causes.append(f"brightness: {figures('brightness')}.")
    if "noise" in moved and ratio("noise") > 1.5:
        causes.append(f"noise: the images look noisier ({figures('noise')}).")
    elif "detail" in moved and ratio("detail") < 0.85:
        causes.append(f"blur: the images look blurred or enlarged ({figures('detail')}).")
    if "contrast" in moved and not 0.8 < ratio("contrast") < 1.25:
        causes.append(f"contrast: {figures('contrast')}.")
    if {"upright", "slant"} & set(moved):
        causes.append("orientation: edges run in other directions; the images may be rotated or of other things.")
    return causes or ["content: the images differ in another way, such as other classes or another mix of them."]


def _test(model: nn.Module, images: Tensor, known: Preprocessing, reference: Statistics, rate: float) -> ShiftReport:
    found = pixel_statistics(images) | (output_statistics(model, images, known) if "output 0" in reference else {})
    names = [name for name in found if name in reference]
    with warnings.catch_warnings(action="ignore"):  # SciPy announces its switch to the asymptotic p-value.
        chances = {name: min(1.0, ks_2samp(found[name], reference[name]).pvalue * len(names)) for name in names}
        moved = [name for name, chance in chances.items() if chance < rate]
        causes = _causes(images, found, reference, moved) if moved else []
    return ShiftReport(bool(moved), tuple(causes), "reference", len(images), float(min(chances.values())))


def batch_norm_score(model: nn.Module, images: Tensor, known: Preprocessing) -> float | None:
    """How far BatchNorm inputs lie from their running means, in standard deviations, over channels and layers."""
    means: dict[Any, list[Tensor]] = {}
    norms = [part for part in model.modules() if isinstance(part, nn.BatchNorm2d) and part.running_mean is not None]

    def record(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        means.setdefault(norm, []).append(inputs[0].mean((2, 3)))

    hooks = [norm.register_forward_pre_hook(record) for norm in norms]
    try:
        if norms:
            logits(model, images, known)
    finally:
        for hook in hooks:
            hook.remove()
    gaps = [
        ((torch.cat(seen).mean(0) - norm.running_mean).abs() / (norm.running_var + norm.eps).sqrt()).mean()
        for norm, seen in means.items()
    ]
    return float(torch.stack(gaps).mean()) if gaps else None


def _heuristic(model: nn.Module, images: Tensor, contract: Contract) -> ShiftReport:
    score = None if contract.status == "untrained" else batch_norm_score(model, images, contract.preprocessing)
    if score is None:
        finding = "untested: these weights have no reference and no trained BatchNorm statistics to compare with."
        return ShiftReport(None, (finding,), "none", len(images))
    far = score > BATCH_NORM_LIMIT
    finding = (
        f"heuristic: activations lie {score:.2f} standard deviations from the BatchNorm statistics, "
        f"{'over' if far else 'under'} the limit of {BATCH_NORM_LIMIT}. This is no statistical test."
    )
    return ShiftReport(far or None, (finding,), "batch-norm", len(images), score=score)


def check_data(
    model: nn.Module, data: Dataset, rows: np.ndarray, rate: float = 0.01, background: str | None = None
) -> ShiftReport:
    if not 0 < rate < 1:
        raise HybridsError(f"The false-alarm rate must lie between 0 and 1, got {rate}.")
    model, origin = bare(model), origin_of(model)
    known, reference = origin.contract.preprocessing, origin.reference
    known = replace(known, background=background or known.background)
    rows = one_per_group(data, rows, MOST_IMAGES if reference else 64)
    findings = _contract_findings(origin.contract, data, rows)
    stored = len(reference["brightness"]) if reference else FEWEST_IMAGES
    if min(len(rows), stored) < FEWEST_IMAGES:
        what = f"{len(rows)} independent images" if len(rows) < stored else f"the reference's {stored} images"
        report = ShiftReport(None, (f"untested: {what} are too few; a test needs {FEWEST_IMAGES}.",), "none", len(rows))
    elif reference:
        report = _test(model, decode(data, rows, known), known, reference, rate)
    else:
        report = _heuristic(model, decode(data, rows, known), origin.contract)
    return replace(report, findings=(*findings, *report.findings))


def check(model: Spec | nn.Module, images: Tensor | np.ndarray, *, false_alarm_rate: float = 0.01) -> ShiftReport:
    """Compare N×C×H×W images in 0..1 (or bytes) with the model's contract and its training distribution."""
    net = model if isinstance(model, nn.Module) else open_model(model)
    batch = torch.as_tensor(images).detach().cpu()
    if batch.ndim != 4 or not batch.numel() or batch.shape[1] not in (1, 3):
        raise HybridsError(f"check takes N×C×H×W images with 1 or 3 channels, got shape {tuple(batch.shape)}.")
    if batch.dtype != torch.uint8:
        batch = batch.float()
        if not batch.isfinite().all():
            raise HybridsError("The images hold NaN or infinite values.")
        if problem := range_problem(float(batch.min()), float(batch.max())):
            return ShiftReport(True, (problem,), "range", len(batch))
        batch = batch.clamp(0, 1)
    return check_data(net, from_arrays("the batch", [Part(batch.numpy())]), np.arange(len(batch)), false_alarm_rate)
