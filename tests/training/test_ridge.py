"""The closed forms behind every head, against scikit-learn and against refitting."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import linear_model
from torch.testing import assert_close

from timm_hybrids.heads.ridge import Ridge, left_out_errors
from timm_hybrids.tasks.classes.targets import ClassTargets

TARGETS, PENALTY = torch.tensor([0] * 24 + [1] * 10 + [2] * 6), 0.3


def labels_of(units=None, balanced=True):
    return ClassTargets(
        values=TARGETS,
        groups=np.arange(40) if units is None else units,
        sample_weights=torch.rand(40) + 0.5,
        classes=3,
        balanced=balanced,
    )


def refitted(features, labels, kept):
    """scikit-learn's scores, less the classes' shares. A column of ones stands for the bias."""
    inputs = F.pad(features, (0, 1), value=1).double().numpy()
    theirs = linear_model.Ridge(PENALTY, fit_intercept=False)
    theirs.fit(inputs[kept], labels.matrix().numpy()[kept], labels.weights().numpy()[kept])
    return torch.from_numpy(theirs.predict(inputs)).float()


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("width", [5, 200], ids=["tall", "wide"])
def test_ridge_is_scikit_learns_on_all_rows_and_on_some(width, balanced):
    features, labels = torch.randn(40, width) / width**0.5, labels_of(balanced=balanced)
    ridge = Ridge(features.clone(), labels.matrix(), labels.weights(), PENALTY)
    for left_out in (np.zeros(40, bool), np.arange(40) % 5 == 0):
        scores = ridge.solve(left_out)(features)
        assert_close(scores, refitted(features, labels, ~left_out), atol=1e-4, rtol=0)


@pytest.mark.parametrize("units", [np.arange(40), np.arange(40) // 3], ids=["images", "groups"])
def test_left_out_errors_are_those_of_a_refit_without_the_unit(units):
    features, labels = torch.randn(40, 30) / 30**0.5, labels_of(units)
    scores = torch.stack(
        [refitted(features, labels, units != unit)[row] for row, unit in enumerate(units)]
    )
    assert_close(
        left_out_errors(features @ features.T, labels.matrix(), labels.weights(), units, PENALTY),
        labels.matrix() - scores,
        atol=1e-4,
        rtol=0,
    )


def test_balanced_classes_weigh_the_same():
    assert labels_of().shares().tolist() == pytest.approx([1 / 3] * 3)
    assert labels_of(balanced=False).shares()[0] > 0.5
