"""Detectors: learnt from good images alone, with a verdict at a stated rate and a map of the fault."""

import numpy as np
import pytest
import torch
from helpers import write_folders
from PIL import Image
from scipy.ndimage import gaussian_filter

import timm_hybrids as th

SIZE = (24, 32)


def cloth(count, seed):
    """A smooth random texture, new in each image."""
    noise = gaussian_filter(np.random.RandomState(seed).randn(count, *SIZE), (0, 1.5, 1.5))
    return (128 + 100 * noise).clip(0, 255).astype(np.uint8)


def stained(images, top=4, left=22):
    images = images.copy()
    images[:, top : top + 5, left : left + 5] = 255
    return images


@pytest.fixture(scope="module")
def detector():
    return th.fit(cloth(100, 0), method="one-class").model


def test_faults_are_caught_and_the_stated_rate_holds(detector):
    found = th.predict(
        detector, np.concatenate([cloth(150, 1), stained(cloth(10, 2))]), false_alarm_rate=0.1
    )
    assert 0.03 < found.unfamiliar[:150].mean() < 0.2 and found.false_alarm_rate == pytest.approx(
        0.1, abs=0.01
    )
    assert found.unfamiliar[150:].all() and set(found.labels[150:]) == {"fault"}


def test_a_single_image_gets_the_verdict_that_it_gets_in_a_batch(detector):
    images = np.concatenate([cloth(3, 1), stained(cloth(1, 2))])
    together, alone = th.predict(detector, images), th.predict(detector, images[3:])
    assert alone.unfamiliar.tolist() == [True] and alone.novelty[0] == pytest.approx(
        together.novelty[3], rel=1e-3
    )
    assert (
        th.check(detector, stained(cloth(32, 3))).shifted
        and not th.check(detector, cloth(32, 3)).shifted
    )


@pytest.mark.parametrize(("top", "left"), [(4, 22), (16, 3)])
def test_a_map_peaks_at_the_fault_in_an_image_of_any_size(detector, top, left):
    image = Image.fromarray(stained(cloth(1, 2), top, left)[0])
    own, larger = th.predict(detector, [image, image.resize((96, 72))], maps=True).maps
    assert (own.shape, larger.shape) == (SIZE, (72, 96))
    for found, scale in ((own, 1), (larger, 3)):
        assert (
            np.abs(
                np.divide(np.unravel_index(found.argmax(), found.shape), scale)
                - (top + 2, left + 2)
            ).max()
            < 4
        )


def test_frames_of_one_scene_do_not_lower_the_threshold():
    frames = np.repeat(cloth(30, 0), 3, 0) + np.random.RandomState(0).randint(
        0, 2, (90, *SIZE), np.uint8
    )
    found = th.predict(th.fit(frames, method="one-class").model, cloth(50, 1))
    assert found.false_alarm_rate == pytest.approx(1 / 31) and found.unfamiliar.mean() < 0.15


def test_eight_images_of_a_single_class_give_a_detector_and_fewer_an_error():
    result = th.fit(cloth(8, 0), ["fine"] * 8)
    found = th.predict(result.model, stained(cloth(1, 1)))
    assert (result.method, found.false_alarm_rate, found.labels[0]) == (
        "one-class",
        pytest.approx(1 / 9),
        "fault",
    )
    with pytest.raises(th.HybridsError, match="needs 8 good images"):
        th.fit(cloth(7, 0), method="one-class")
    with pytest.raises(th.HybridsError, match="one-class"):
        th.fit(cloth(20, 0))


def test_only_a_detector_gives_maps():
    with pytest.raises(th.HybridsError, match="maps="):
        th.predict("hybrid_vit_nano_24", cloth(2, 0), maps=True)


def test_the_bank_is_bounded(detector):
    assert sum(bank.patches.nbytes for bank in detector.banks) <= 10**7
    small = th.fit(cloth(20, 0), method="one-class", max_parameters=100_000).model
    assert (
        sum(map(torch.numel, [*small.parameters(), *(bank.patches for bank in small.banks)]))
        <= 100_000
    )


def test_mvtecs_layout_is_scored_and_drawn(cli, tmp_path):
    write_folders(tmp_path / "parts/train", cloth(20, 0), ["good"] * 20)
    tested = np.concatenate([cloth(6, 1), stained(cloth(4, 2))])
    write_folders(tmp_path / "parts/test", tested, ["good"] * 6 + ["stain"] * 4)
    found = cli.json("fit", tmp_path / "parts", "--out", tmp_path / "detector")["detection"]
    assert (found["auroc"], found["caught"], found["images"]) == (
        1,
        {"stain": 1},
        {"good": 6, "stain": 4},
    )
    assert found["false_alarms"] < 0.5 and found["interval"][0] < 0.9

    outputs = "--maps", tmp_path / "maps", "--plot", tmp_path / "oddest.png"
    told = cli.json("predict", tmp_path / "detector", tmp_path / "parts/test", *outputs)
    assert told["detection"]["auroc"] == 1 and Image.open(tmp_path / "oddest.png").width > 100
    maps = {path.stem: np.asarray(Image.open(path)) for path in (tmp_path / "maps").rglob("*.png")}
    peaks = [own.max() for _, own in sorted(maps.items(), key=lambda item: item[0])]
    assert (
        {own.shape for own in maps.values()} == {SIZE}
        and len(peaks) == 10
        and min(peaks[6:]) > max(peaks[:6])
    )
    assert "--force" in cli.refuses(
        "predict", tmp_path / "detector", tmp_path / "parts/test", *outputs[:2]
    )
