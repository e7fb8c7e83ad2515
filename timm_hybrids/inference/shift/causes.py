"""Words for how some images differ from what a model knows."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...contracts import PHOTOS, Contract
from ...data.dataset import Dataset
from .reference import SIZE
from .statistics import Statistics

# A sentence for each cause.
Findings = dict[str, str]


class TwoSampleTest(NamedTuple):
    distance: float
    p_value: float


def two_sample_test(first: Tensor, second: Tensor) -> TwoSampleTest:
    """Kolmogorov and Smirnov's."""
    from scipy.stats import ks_2samp

    result = ks_2samp(first.double().numpy(), second.double().numpy(), method="asymp")
    return TwoSampleTest(float(result.statistic), float(result.pvalue))


def is_general(contract: Contract) -> bool:
    """Whether these are features for images of any subject, as the foundation weights are."""
    return bool(contract.embedding) and not contract.num_classes


def contract_findings(
    contract: Contract, data: Dataset, rows: np.ndarray, reference: Statistics
) -> Findings:
    """What a few of the images show at once, beside the contract."""
    pictures = [data.image(int(row), "white") for row in rows[:: len(rows) // 8 + 1]]
    grey = all(np.ptp(np.atleast_3d(np.asarray(one)), axis=2).max() == 0 for one in pictures)
    width, height = np.median([picture.size for picture in pictures], axis=0)
    name = contract.name
    channels = contract.preprocessing.channels
    trained_size = reference[SIZE].tolist() if SIZE in reference else contract.preprocessing.size
    findings = {}
    if grey and channels == 3 and contract.domain != PHOTOS:
        # Three channels do not show that it saw colour.
        findings["channels"] = (
            f"these images are grey, which is a shift if {name} learnt from colour."
        )
    elif grey != (channels == 1):
        findings["channels"] = f"{name} was trained on {channels} and gets {1 if grey else 3}."
    # Shrinking a large image to the model's size is ordinary preprocessing.
    detail_side = min(max(trained_size), max(contract.preprocessing.size))
    if 2 * max(height, width) <= detail_side and not is_general(contract):
        findings["scale"] = (
            f"{name} was trained at {trained_size[0]}×{trained_size[1]} pixels "
            f"and gets {height:.0f}×{width:.0f}."
        )
    if grey and contract.domain == PHOTOS:
        findings["domain"] = f"{name} knows {PHOTOS}, and these are grey; try `timm-hybrids probe`."
    if contract.status in ("untrained", "new-head"):
        findings["weights"] = f"{name} is marked {contract.status}, so its outputs are random."
    return findings


def _look_inverted(measured: Statistics, reference: Statistics) -> bool:
    inverted = {"brightness": 1 - measured["brightness"], "centre": -measured["centre"]}

    def distance(statistics: Statistics) -> float:
        return sum(two_sample_test(statistics[name], reference[name]).distance for name in inverted)

    return distance(inverted) < distance(measured) / 2


def shift_findings(
    measured: Statistics, reference: Statistics, moved: set[str], brightest: float
) -> Findings:
    """The likely causes of a shift in the statistics that have `moved`."""

    def ratio(name: str) -> float:
        return float((measured[name].median() + 1e-3) / (reference[name].median() + 1e-3))

    def figures(name: str) -> str:
        here = f"median {name} {measured[name].median():.3g}"
        return f"{here}, against {reference[name].median():.3g} in the reference"

    findings = {}
    if {"brightness", "centre"} & moved and _look_inverted(measured, reference):
        findings["polarity"] = f"the images look inverted ({figures('brightness')}). Try 1 - x."
    elif brightest < 16.5 / 255:
        findings["range"] = f"no pixel is above {brightest:.3g}. Were they divided by 255 twice?"
    elif "brightness" in moved:
        findings["brightness"] = f"{figures('brightness')}."
    if "noise" in moved and ratio("noise") > 1.5:
        findings["noise"] = f"the images look noisier ({figures('noise')})."
    elif "detail" in moved and ratio("detail") < 0.85:
        findings["blur"] = f"the images look blurred or enlarged ({figures('detail')})."
    if "contrast" in moved and not 0.8 < ratio("contrast") < 1.25:
        findings["contrast"] = f"{figures('contrast')}."
    if {"upright", "slant"} & moved:
        findings["orientation"] = (
            "edges run in other directions; the images may be rotated or of other things."
        )
    if not findings:
        findings["content"] = (
            "the images differ in another way, such as other classes or another mix of them."
        )
    return findings
