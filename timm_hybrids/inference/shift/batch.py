"""Whether images come from the distribution that a model was trained on.

One two-sample Kolmogorov-Smirnov test a statistic, with Bonferroni's correction: the univariate
test of "Failing Loudly" (Rabanser et al., arXiv 1810.11953), on the logits and on pixel statistics.
One more test counts the unfamiliar images, which finds a batch with a few odd ones among many usual ones.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ...contracts import PHOTOS, Contract, Preprocessing
from ...data.dataset import Dataset
from ...data.preprocess import decode, is_grey
from ...data.splits import one_per_group
from ...errors import HybridsError, option, some
from ...models.guard import contract_mismatches
from ..run import logits
from .novelty import how_to_get_a_reference
from .statistics import FEWEST_IMAGES, MOST_IMAGES
from .watch import Watch

BATCH_NORM_LIMIT = 0.25
# The count's share of the false-alarm rate, and the rate for one image at which it counts: a strict one, so that
# three odd images among 64 are evidence.
COUNT_SHARE, COUNT_RATE = 0.25, 0.002

Statistics = Mapping[str, Tensor]


@dataclass(frozen=True)
class ShiftReport:
    """What `check` found.

    Args:
        shifted: False only when a statistical test ran and found nothing; None means that none could tell.
        findings: Sentences, each of which starts with its cause and a colon.
        method: What the images were compared with.
        images: How many images were tested: at most 1,000, and one of each group.
        p_value: Corrected for the number of tests.
        score: That of the BatchNorm heuristic.
        unfamiliar: The names of all unfamiliar images, oddest first; None if single images cannot be judged.
        note: How many are unfamiliar and how many are expected by chance, or why they cannot be judged.

    Example:
        >>> import torch
        >>> check("ceit_nano_24", 255 * torch.rand(8, 24, 24))
        <ShiftReport: shifted=True, 8 images tested, causes: range>
    """

    shifted: bool | None
    findings: tuple[str, ...]
    method: Literal["reference", "batch-norm", "range", "none"]
    images: int
    p_value: float | None = None
    score: float | None = None
    unfamiliar: tuple[str, ...] | None = None
    note: str = ""

    def __str__(self) -> str:
        verdict = {True: "Shift found", False: "No shift found", None: "Cannot tell"}[self.shifted]
        chance = "" if self.p_value is None else f" (p = {self.p_value:.2g})"
        lines = [f"{verdict} in {self.images} images{chance}.", *(f"- {line}" for line in self.findings)]
        oddest = f"The oddest: {some(self.unfamiliar)}." if self.unfamiliar else ""
        return "\n".join(filter(None, [*lines, self.note, oddest]))

    def __repr__(self) -> str:
        causes = ", ".join(finding.partition(":")[0] for finding in self.findings)
        flagged = "" if self.unfamiliar is None else f", {len(self.unfamiliar)} unfamiliar"
        return (
            f"<ShiftReport: shifted={self.shifted}, {self.images} images tested{flagged}, causes: {causes or 'none'}>"
        )


def require_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise HybridsError(f"{option('false_alarm_rate', rate)} must lie between 0 and 1.")


def _is_general(contract: Contract) -> bool:
    """Whether these are features for images of any subject, as the foundation weights are."""
    return bool(contract.embedding) and not contract.num_classes


def _contract_findings(contract: Contract, data: Dataset, rows: np.ndarray) -> list[str]:
    grey = is_grey(data, rows)
    width, height = np.median([data.image(int(row), "white").size for row in rows[:8]], axis=0).astype(int)
    # Shrinking a large image to the model's size is ordinary preprocessing.
    size = (height, width) if max(height, width) < max(contract.preprocessing.size) else contract.preprocessing.size
    if _is_general(contract):
        size = contract.preprocessing.size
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


def _causes(found: Statistics, reference: Statistics, moved: list[str], brightest: int) -> list[str]:
    from scipy.stats import ks_2samp

    def distance(statistics: Statistics) -> float:
        return sum(ks_2samp(statistics[name], reference[name]).statistic for name in ("brightness", "centre"))

    def ratio(name: str) -> float:
        return float((found[name].median() + 1e-3) / (reference[name].median() + 1e-3))

    def figures(name: str) -> str:
        return f"median {name} {found[name].median():.3g}, against {reference[name].median():.3g} in the reference"

    causes, inverted = [], {"brightness": 1 - found["brightness"], "centre": -found["centre"]}
    if {"brightness", "centre"} & set(moved) and distance(inverted) < distance(found) / 2:
        causes.append(f"polarity: the images look inverted ({figures('brightness')}). Try 1 - x.")
    elif brightest <= 16:
        causes.append(f"range: no pixel is above {brightest / 255:.3g}. Were they divided by 255 twice?")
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


def compare_batch(watch: Watch, positions: np.ndarray, rate: float) -> ShiftReport:
    """Tests the images that `watch` saw at these positions against its reference."""
    from scipy.stats import ks_2samp

    found, reference, detector = watch.statistics(positions), watch.reference, watch.detector
    names = [name for name in found if name in reference]
    correction = len(names) / (1 - COUNT_SHARE if detector else 1)
    with warnings.catch_warnings(action="ignore"):  # SciPy announces its switch to the asymptotic p-value.
        chances = {name: ks_2samp(found[name], reference[name]).pvalue * correction for name in names}
        moved = [name for name, chance in chances.items() if chance < rate]
        causes = _causes(found, reference, moved, watch.brightest) if moved else []
    if detector:
        flagged = int(detector.unfamiliar(watch.novelty()[positions], COUNT_RATE).sum())
        chances["count"] = detector.chance_of(flagged, len(positions), COUNT_RATE) / COUNT_SHARE
        if chances["count"] < rate:
            causes.append(
                f"unfamiliar: {flagged} of the {len(positions)} images tested are far from the reference, where "
                f"{detector.rate_that_holds(COUNT_RATE) * len(positions):.2g} would be by chance."
            )
    return ShiftReport(bool(causes), tuple(causes), "reference", len(positions), float(min(1, *chances.values())))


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
    if _is_general(contract):  # Their BatchNorm statistics are of generated images, which nobody is expected to have.
        finding = "untested: these weights are for small grey images of any subject, so no subject is a shift."
        return ShiftReport(None, (finding,), "none", len(images))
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


def _note(watch: Watch, flagged: int, images: int, rate: float) -> str:
    if watch.detector:
        holds = watch.detector.rate_that_holds(rate)
        expected = f"{holds * images:.{0 if holds * images >= 10 else 2}f}"
        limit = ", the lowest that the reference's few images allow" if holds > rate else ""
        return (
            f"Unfamiliar images: {flagged} of {images}. About {expected} are expected by chance, at a "
            f"false-alarm rate of {100 * holds:.3g}%{limit}."
        )
    lack = "a reference for single images" if watch.reference else "a reference"
    return f"Unfamiliar images cannot be flagged, since these weights lack {lack}; {how_to_get_a_reference()}."


def tested_rows(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """The sample of `rows` on which a batch is tested."""
    return np.sort(one_per_group(data, rows, MOST_IMAGES))


def judge(
    model: nn.Module, contract: Contract, data: Dataset, rows: np.ndarray, watch: Watch, rate: float, batch_rate: float
) -> ShiftReport:
    """The report on these ascending rows, which `watch` has seen if there is a reference. `rate` is for one image."""
    sample = tested_rows(data, rows) if watch.reference else one_per_group(data, rows, 64)
    stored = len(watch.reference["brightness"]) if watch.reference else FEWEST_IMAGES
    if min(len(sample), stored) < FEWEST_IMAGES:
        what = f"{len(sample)} independent images" if len(sample) < stored else f"the reference's {stored} images"
        finding = f"untested: {what} are too few; a test needs {FEWEST_IMAGES}."
        report = ShiftReport(None, (finding,), "none", len(sample))
    elif watch.reference:
        report = compare_batch(watch, np.searchsorted(rows, sample), batch_rate)
    else:
        report = _heuristic(model, decode(data, sample, watch.preprocessing, warn=False), contract)
    unfamiliar = None
    if watch.detector:
        novelty, order = watch.novelty().sort(descending=True, stable=True)
        unfamiliar = tuple(data.names[row] for row in rows[order[watch.detector.unfamiliar(novelty, rate)].numpy()])
    note = _note(watch, len(unfamiliar or ()), len(rows), rate)
    return replace(
        report,
        findings=(*_contract_findings(contract, data, sample), *report.findings),
        unfamiliar=unfamiliar,
        note="" if _is_general(contract) and not watch.reference else note,
    )
