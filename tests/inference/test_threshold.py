"""The threshold for a rate, from the few rounded ranks that a reference keeps."""

import numpy as np
import pytest
import torch

from timm_hybrids.inference.shift.threshold import Calibration


def calibrated(novelty):
    return Calibration.of(torch.from_numpy(novelty), independent=len(novelty))


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.5])
def test_rounding_leaves_the_rate_as_it_is_on_average(rate):
    draws = np.random.RandomState(0).uniform(1, 2, (2000, 40))
    flagged = [2 - calibrated(draw).threshold_at(rate) for draw in draws]
    assert np.mean(flagged) == pytest.approx(rate, abs=0.006)


def test_equal_images_stay_under_the_threshold():
    random = np.random.RandomState(0)
    for _ in range(50):
        blank = random.uniform(2, 3)
        calibration = calibrated(np.concatenate([random.uniform(1, 2, 90), np.full(10, blank)]))
        assert calibration.threshold_at(0.01) > blank
        assert (np.diff(calibration.novelty) <= 0).all()
