"""Whether images come from the distribution that a model was trained on.

One two-sample Kolmogorov-Smirnov test a statistic, with Bonferroni's correction: the univariate
test of "Failing Loudly" (Rabanser et al., arXiv 1810.11953), on the logits and on pixel statistics.
One more test counts the unfamiliar images, which finds a batch with a few odd ones among many usual ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ...contracts import PHOTOS, Contract, Preprocessing
from ...data.dataset import Dataset
from ...data.preprocess import decode
from ...data.splits import one_per_group
from ...errors import HybridsError, option, some
from ..run import eval_view, logits
from .novelty import how_to_get_a_reference
from .reference import SIZE
from .statistics import FEWEST_IMAGES, MOST_IMAGES
from .watch import Watch

BATCH_NORM_LIMIT = 0.25
# The count's share of the false-alarm rate, and the rate for one image at which it counts: a strict one, so that
# three odd images among 64 are evidence.
COUNT_SHARE, COUNT_RATE = 0.25, 0.002

# The causes of findings that say only that no test could tell.
UNSURE = ("untested", "heuristic")

Statistics = Mapping[str, Tensor]
# What was found, by its cause.
Findings = dict[str, str]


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
        causes: The cause of each finding, such as "noise".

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
    causes: tuple[str, ...] = ()

    def __str__(self) -> str:
        verdict = {True: "Shift found", False: "No shift found", None: "Cannot tell"}[self.shifted]
        chance = "" if self.p_value is None else f" (p = {self.p_value:.2g})"
        lines = [
            f"{verdict} in {self.images} images{chance}.",
            *(f"- {line}" for line in self.findings),
        ]
        oddest = f"The oddest: {some(self.unfamiliar)}." if self.unfamiliar else ""
        return "\n".join(filter(None, [*lines, self.note, oddest]))

    def __repr__(self) -> str:
        causes = ", ".join(self.causes)
        flagged = "" if self.unfamiliar is None else f", {len(self.unfamiliar)} unfamiliar"
        tested = f"{self.images} images tested{flagged}"
        return f"<ShiftReport: shifted={self.shifted}, {tested}, causes: {causes or 'none'}>"


def require_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise HybridsError(f"{option('false_alarm_rate', rate)} must lie between 0 and 1.")


def _is_general(contract: Contract) -> bool:
    """Whether these are features for images of any subject, as the foundation weights are."""
    return bool(contract.embedding) and not contract.num_classes


def _report(
    shifted: bool | None, findings: Findings, method: Any, images: int, **more: Any
) -> ShiftReport:
    sentences = tuple(f"{cause}: {sentence}" for cause, sentence in findings.items())
    return ShiftReport(shifted, sentences, method, images, causes=tuple(findings), **more)


def _contract_findings(
    contract: Contract, data: Dataset, rows: np.ndarray, reference: Statistics
) -> Findings:
    pictures = [data.image(int(row), "white") for row in rows[:: len(rows) // 8 + 1]]
    grey = all(
        np.ptp(np.atleast_3d(np.asarray(picture)), axis=2).max() == 0 for picture in pictures
    )
    known, (width, height) = (
        contract.preprocessing,
        np.median([picture.size for picture in pictures], axis=0),
    )
    usual = reference[SIZE].tolist() if SIZE in reference else known.size
    findings = {}
    # Shrinking a large image to the model's size is ordinary preprocessing.
    if 2 * max(height, width) <= min(max(usual), max(known.size)) and not _is_general(contract):
        findings["scale"] = (
            f"{contract.name} was trained at {usual[0]}×{usual[1]} pixels and gets {height:.0f}×{width:.0f}."
        )
    if (
        grey and known.channels == 3 and contract.domain != PHOTOS
    ):  # Three channels do not show that it saw colour.
        findings["channels"] = (
            f"these images are grey, which is a shift if {contract.name} learnt from colour."
        )
    elif grey != (known.channels == 1):
        findings["channels"] = (
            f"{contract.name} was trained on {known.channels} and gets {1 if grey else 3}."
        )
    if grey and contract.domain == PHOTOS:
        findings["domain"] = (
            f"{contract.name} knows {PHOTOS}, and these are grey; try `timm-hybrids probe`."
        )
    if contract.status in ("untrained", "new-head"):
        findings["weights"] = (
            f"{contract.name} is marked {contract.status}, so its outputs are random."
        )
    return dict(sorted(findings.items(), key=lambda finding: finding[0] != "channels"))


def _ks_test(first: Tensor, second: Tensor) -> Any:
    from scipy.stats import ks_2samp

    return ks_2samp(first.double().numpy(), second.double().numpy(), method="asymp")


def _causes(
    found: Statistics, reference: Statistics, moved: list[str], brightest: float
) -> Findings:
    def distance(statistics: Statistics) -> float:
        return sum(
            _ks_test(statistics[name], reference[name]).statistic
            for name in ("brightness", "centre")
        )

    def ratio(name: str) -> float:
        return float((found[name].median() + 1e-3) / (reference[name].median() + 1e-3))

    def figures(name: str) -> str:
        return f"median {name} {found[name].median():.3g}, against {reference[name].median():.3g} in the reference"

    causes, inverted = {}, {"brightness": 1 - found["brightness"], "centre": -found["centre"]}
    if {"brightness", "centre"} & set(moved) and distance(inverted) < distance(found) / 2:
        causes["polarity"] = f"the images look inverted ({figures('brightness')}). Try 1 - x."
    elif brightest < 16.5 / 255:
        causes["range"] = f"no pixel is above {brightest:.3g}. Were they divided by 255 twice?"
    elif "brightness" in moved:
        causes["brightness"] = f"{figures('brightness')}."
    if "noise" in moved and ratio("noise") > 1.5:
        causes["noise"] = f"the images look noisier ({figures('noise')})."
    elif "detail" in moved and ratio("detail") < 0.85:
        causes["blur"] = f"the images look blurred or enlarged ({figures('detail')})."
    if "contrast" in moved and not 0.8 < ratio("contrast") < 1.25:
        causes["contrast"] = f"{figures('contrast')}."
    if {"upright", "slant"} & set(moved):
        causes["orientation"] = (
            "edges run in other directions; the images may be rotated or of other things."
        )
    return causes or {
        "content": "the images differ in another way, such as other classes or another mix of them."
    }


def _count_test(watch: Watch, positions: np.ndarray) -> tuple[float, Findings]:
    """The chance of so many plainly unfamiliar images, and the words for them."""
    assert watch.threshold
    flagged, expected = (
        int(watch.unfamiliar(COUNT_RATE)[positions].sum()),
        watch.threshold.rate_that_holds(COUNT_RATE),
    )
    sentence = f"{flagged} of the {len(positions)} images tested are far from the reference, where "
    sentence += f"{expected * len(positions):.2g} would be by chance."
    return watch.threshold.chance_of(flagged, len(positions), COUNT_RATE), {"unfamiliar": sentence}


def compare_batch(watch: Watch, positions: np.ndarray, rate: float) -> ShiftReport:
    """Tests the images that `watch` saw at these positions against its reference."""
    found, reference = watch.statistics(positions), watch.reference
    names = [name for name in found if name in reference]
    correction = len(names) / (1 - COUNT_SHARE if watch.threshold else 1)
    chances = {name: _ks_test(found[name], reference[name]).pvalue * correction for name in names}
    moved = [name for name, chance in chances.items() if chance < rate]
    causes = _causes(found, reference, moved, watch.brightest) if moved else {}
    if watch.threshold:
        chance, finding = _count_test(watch, positions)
        chances["count"] = chance / COUNT_SHARE
        causes |= finding if chances["count"] < rate else {}
    return _report(
        bool(causes), causes, "reference", len(positions), p_value=float(min(1, *chances.values()))
    )


def _too_few(watch: Watch, positions: np.ndarray, stored: int, rate: float) -> ShiftReport:
    """A few images cannot show that there is no shift, but plainly odd ones show that there is."""
    if watch.threshold and (counted := _count_test(watch, positions))[0] < rate:
        return _report(True, counted[1], "reference", len(positions), p_value=counted[0])
    what = (
        f"{len(positions)} independent images"
        if len(positions) < stored
        else f"the reference's {stored} images"
    )
    return _report(
        None,
        {"untested": f"{what} are too few; a test needs {FEWEST_IMAGES}."},
        "none",
        len(positions),
    )


def batch_norm_score(model: nn.Module, images: Tensor, known: Preprocessing) -> float | None:
    """How far BatchNorm inputs lie from their running means, in standard deviations, over channels and layers."""
    means: dict[Any, list[Tensor]] = {}
    model = eval_view(model)
    norms = [
        part
        for part in model.modules()
        if isinstance(part, nn.BatchNorm2d) and part.running_mean is not None
    ]

    def record(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        means.setdefault(norm, []).append(inputs[0].mean((2, 3)))

    for norm in norms:
        norm.register_forward_pre_hook(record)
    if norms:
        logits(model, images, known)
    gaps = [
        (
            (torch.cat(seen).mean(0) - norm.running_mean).abs()
            / (norm.running_var + norm.eps).sqrt()
        ).mean()
        for norm, seen in means.items()
    ]
    return float(torch.stack(gaps).mean()) if gaps else None


def _heuristic(model: nn.Module, images: Tensor, contract: Contract) -> ShiftReport:
    if _is_general(
        contract
    ):  # Their BatchNorm statistics are of generated images, which nobody is expected to have.
        finding = (
            "these weights are for small grey images of any subject, so no subject is a shift."
        )
        return _report(None, {"untested": finding}, "none", len(images))
    score = (
        None
        if contract.status == "untrained"
        else batch_norm_score(model, images, contract.preprocessing)
    )
    if score is None:
        finding = (
            "these weights have no reference and no trained BatchNorm statistics to compare with."
        )
        return _report(None, {"untested": finding}, "none", len(images))
    far = score > BATCH_NORM_LIMIT
    finding = (
        f"activations lie {score:.2f} standard deviations from the BatchNorm statistics, "
        f"{'over' if far else 'under'} the limit of {BATCH_NORM_LIMIT}. This is no statistical test."
    )
    return _report(far or None, {"heuristic": finding}, "batch-norm", len(images), score=score)


def _note(watch: Watch, flagged: int, images: int, rate: float) -> str:
    if watch.threshold:
        holds = watch.threshold.rate_that_holds(rate)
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
    model: nn.Module,
    contract: Contract,
    data: Dataset,
    rows: np.ndarray,
    watch: Watch,
    rate: float,
    batch_rate: float,
) -> ShiftReport:
    """The report on these ascending rows, which `watch` has seen if there is a reference. `rate` is for one image."""
    tested = "brightness" in watch.reference
    sample = tested_rows(data, rows) if tested else one_per_group(data, rows, 64)
    stored = len(watch.reference["brightness"]) if tested else FEWEST_IMAGES
    if min(len(sample), stored) < FEWEST_IMAGES:
        report = _too_few(watch, np.searchsorted(rows, sample), stored, batch_rate)
    elif tested:
        report = compare_batch(watch, np.searchsorted(rows, sample), batch_rate)
    else:
        report = _heuristic(model, decode(data, sample, watch.preprocessing, warn=False), contract)
    unfamiliar = None
    if watch.threshold:
        order = watch.novelty().argsort(descending=True, stable=True)
        unfamiliar = tuple(
            data.names[row] for row in rows[order[watch.unfamiliar(rate)[order]].numpy()]
        )
    first = _report(None, _contract_findings(contract, data, sample, watch.reference), "none", 0)
    return replace(
        report,
        findings=(*first.findings, *report.findings),
        causes=(*first.causes, *report.causes),
        unfamiliar=unfamiliar,
        note=""
        if _is_general(contract) and not tested
        else _note(watch, len(unfamiliar or ()), len(rows), rate),
    )
