"""Whether images come from the distribution that a model was trained on.

Each statistic gets a two-sample Kolmogorov-Smirnov test, with Bonferroni's correction: the
univariate test of "Failing Loudly" (Rabanser et al., arXiv 1810.11953), on the logits and on pixel
statistics. One more test counts the unfamiliar images, which finds a batch with a few odd ones
among many usual ones.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...contracts import Contract, Preprocessing
from ...data.dataset import Dataset
from ...data.preprocess import decode
from ...data.splits import one_per_group
from ...errors import HybridsError, option, some
from ..model_run import ModelRun
from ..run import eval_view, logits
from .causes import Findings, contract_findings, is_general, shift_findings, two_sample_test
from .novelty import how_to_get_a_reference
from .statistics import FEWEST_IMAGES, MOST_IMAGES

BATCH_NORM_LIMIT = 0.25
# The count's share of the false-alarm rate.
COUNT_SHARE = 0.25
# The rate for one image at which it counts: a strict one, so that three among 64 are evidence.
COUNT_RATE = 0.002
# The causes of findings that say only that no test could tell.
UNSURE = ("untested", "heuristic")

Method = Literal["reference", "batch-norm", "range", "none"]


@dataclass(frozen=True)
class ShiftReport:
    """What `check` found.

    Args:
        shifted: False only when a statistical test ran and found nothing; None means that none
            could tell.
        findings: Sentences, each of which starts with its cause and a colon.
        method: What the images were compared with.
        images: How many images were tested: at most 1,000, and one of each group.
        p_value: Corrected for the number of tests.
        score: That of the BatchNorm heuristic.
        unfamiliar: The names of all unfamiliar images, oddest first; None if single images cannot
            be judged.
        note: How many are unfamiliar and how many are expected by chance, or why they cannot be
            judged.
        causes: The cause of each finding, such as "noise".

    Example:
        >>> import torch
        >>> check("ceit_nano_24", 255 * torch.rand(8, 24, 24))
        <ShiftReport: shifted=True, 8 images tested, causes: range>
    """

    shifted: bool | None
    findings: tuple[str, ...]
    method: Method
    images: int
    p_value: float | None = None
    score: float | None = None
    unfamiliar: tuple[str, ...] | None = None
    note: str = ""
    causes: tuple[str, ...] = ()

    def __str__(self) -> str:
        verdict = {True: "Shift found", False: "No shift found", None: "Cannot tell"}[self.shifted]
        chance = "" if self.p_value is None else f" (p = {self.p_value:.2g})"
        lines = [f"{verdict} in {self.images} images{chance}."]
        lines += [f"- {finding}" for finding in self.findings]
        if self.note:
            lines.append(self.note)
        if self.unfamiliar:
            lines.append(f"The oddest: {some(self.unfamiliar)}.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        flagged = "" if self.unfamiliar is None else f", {len(self.unfamiliar)} unfamiliar"
        tested = f"{self.images} images tested{flagged}"
        causes = ", ".join(self.causes) or "none"
        return f"<ShiftReport: shifted={self.shifted}, {tested}, causes: {causes}>"


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What one test made of a batch."""

    shifted: bool | None
    findings: Findings
    method: Method = "none"
    p_value: float | None = None
    score: float | None = None


def _untested(reason: str) -> Verdict:
    return Verdict(shifted=None, findings={"untested": reason})


def require_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise HybridsError(f"{option('false_alarm_rate', rate)} must lie between 0 and 1.")


class _Count(NamedTuple):
    """The chance of so many plainly unfamiliar images, and the words for them."""

    p_value: float
    findings: Findings


def _count_unfamiliar(run: ModelRun, positions: np.ndarray) -> _Count | None:
    calibration = run.predictor.calibration
    if calibration is None or run.novelty is None:
        return None
    flagged = int((run.novelty[positions] > calibration.threshold_at(COUNT_RATE)).sum())
    expected = calibration.rate_that_holds(COUNT_RATE) * len(positions)
    sentence = (
        f"{flagged} of the {len(positions)} images tested are far from the reference, "
        f"where {expected:.2g} would be by chance."
    )
    p_value = calibration.chance_of(flagged, len(positions), COUNT_RATE)
    return _Count(p_value, {"unfamiliar": sentence})


def compare_batch(run: ModelRun, positions: np.ndarray, rate: float) -> Verdict:
    """Tests the images at these positions of the run against the reference."""
    reference = run.predictor.reference
    measured = {name: run.statistics[name][positions] for name in run.statistics}
    names = [name for name in measured if name in reference]
    count = _count_unfamiliar(run, positions)
    correction = len(names) / (1 - COUNT_SHARE if count else 1)
    p_values = {
        name: correction * two_sample_test(measured[name], reference[name]).p_value
        for name in names
    }
    moved = {name for name, p_value in p_values.items() if p_value < rate}
    findings = shift_findings(measured, reference, moved, run.brightest) if moved else {}
    if count:
        p_values["count"] = count.p_value / COUNT_SHARE
        if p_values["count"] < rate:
            findings |= count.findings
    p_value = float(min(1, *p_values.values()))
    return Verdict(shifted=bool(findings), findings=findings, method="reference", p_value=p_value)


def _too_few(run: ModelRun, positions: np.ndarray, stored: int, rate: float) -> Verdict:
    """A few images cannot show that there is no shift, but plainly odd ones show that there is."""
    count = _count_unfamiliar(run, positions)
    if count and count.p_value < rate:
        return Verdict(
            shifted=True, findings=count.findings, method="reference", p_value=count.p_value
        )
    if len(positions) < stored:
        images = f"{len(positions)} independent images"
    else:
        images = f"the reference's {stored} images"
    return _untested(f"{images} are too few; a test needs {FEWEST_IMAGES}.")


def batch_norm_score(
    model: nn.Module, images: Tensor, preprocessing: Preprocessing
) -> float | None:
    """How far BatchNorm inputs lie from their running means, in standard deviations, on average."""
    model = eval_view(model)
    gaps: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def record(norm: nn.BatchNorm2d, inputs: tuple[Tensor, ...]) -> None:
        assert norm.running_mean is not None and norm.running_var is not None
        deviation = (norm.running_var + norm.eps).sqrt()
        gaps[norm].append((inputs[0].mean((2, 3)) - norm.running_mean) / deviation)

    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    norms = [norm for norm in norms if norm.running_mean is not None]
    for norm in norms:
        norm.register_forward_pre_hook(record)
    if norms:
        logits(model, images, preprocessing)
    by_layer = [torch.cat(parts).mean(0).abs().mean() for parts in gaps.values()]
    return float(torch.stack(by_layer).mean()) if by_layer else None


def _heuristic(model: nn.Module, images: Tensor, contract: Contract) -> Verdict:
    if is_general(contract):
        # Their BatchNorm statistics are of generated images, which nobody is expected to have.
        return _untested(
            "these weights are for small grey images of any subject, so no subject is a shift."
        )
    score = None
    if contract.status != "untrained":
        score = batch_norm_score(model, images, contract.preprocessing)
    if score is None:
        return _untested(
            "these weights have no reference and no trained BatchNorm statistics to compare with."
        )
    far = score > BATCH_NORM_LIMIT
    finding = (
        f"activations lie {score:.2f} standard deviations from the BatchNorm statistics, "
        f"{'over' if far else 'under'} the limit of {BATCH_NORM_LIMIT}. "
        "This is no statistical test."
    )
    return Verdict(
        shifted=far or None, findings={"heuristic": finding}, method="batch-norm", score=score
    )


def _note(run: ModelRun, contract: Contract) -> str:
    rate = run.predictor.false_alarm_rate
    calibration = run.predictor.calibration
    if run.unfamiliar is None or rate is None or calibration is None:
        if is_general(contract) and not run.predictor.reference:
            return ""
        lack = "a reference for single images" if run.predictor.reference else "a reference"
        return (
            f"Unfamiliar images cannot be flagged, since these weights lack {lack}; "
            f"{how_to_get_a_reference()}."
        )
    expected = rate * len(run.rows)
    is_lowest = rate == calibration.rate_that_holds(0)
    limit = ", the lowest that the reference's few images allow" if is_lowest else ""
    return (
        f"Unfamiliar images: {run.unfamiliar.sum()} of {len(run.rows)}. "
        f"About {expected:.{0 if expected >= 10 else 2}f} are expected by chance, "
        f"at a false-alarm rate of {100 * rate:.3g}%{limit}."
    )


def _unfamiliar_names(run: ModelRun) -> tuple[str, ...] | None:
    """Oddest first."""
    if run.novelty is None or run.unfamiliar is None:
        return None
    order = np.argsort(-run.novelty, kind="stable")
    return tuple(run.data.names[row] for row in run.rows[order[run.unfamiliar[order]]])


def tested_rows(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """The sample of `rows` on which a batch is tested."""
    return np.sort(one_per_group(data, rows, MOST_IMAGES))


def shift_report(model: nn.Module, contract: Contract, run: ModelRun, rate: float) -> ShiftReport:
    """`rate` is the chance that a batch like the training data is called shifted.

    `model` has its BatchNorm layers, which the run's copy may have folded away.
    """
    reference = run.predictor.reference
    has_reference = "brightness" in reference
    if has_reference:
        sample = tested_rows(run.data, run.rows)
        stored = len(reference["brightness"])
    else:
        sample = one_per_group(run.data, run.rows, 64)
        stored = FEWEST_IMAGES
    positions = np.searchsorted(run.rows, sample)
    if min(len(sample), stored) < FEWEST_IMAGES:
        verdict = _too_few(run, positions, stored, rate)
    elif has_reference:
        verdict = compare_batch(run, positions, rate)
    else:
        images = decode(run.data, sample, run.predictor.preprocessing, warn=False)
        verdict = _heuristic(model, images, contract)
    findings = contract_findings(contract, run.data, sample, reference) | verdict.findings
    return ShiftReport(
        shifted=verdict.shifted,
        findings=tuple(f"{cause}: {sentence}" for cause, sentence in findings.items()),
        method=verdict.method,
        images=len(sample),
        p_value=verdict.p_value,
        score=verdict.score,
        unfamiliar=_unfamiliar_names(run),
        note=_note(run, contract),
        causes=tuple(findings),
    )
