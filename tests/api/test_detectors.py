"""Detectors: learnt from good images alone, with a verdict at a stated rate and a map of the fault."""

import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import write_folders
from PIL import Image
from scipy.ndimage import gaussian_filter

import timm_hybrids as th
from timm_hybrids.api import running
from timm_hybrids.hub.backbones import FOUNDATION
from timm_hybrids.models.tiles import Tiling, tile_side
from timm_hybrids.tasks.good_only import banks, views

SIZE = (24, 32)
REAL_MOST_PATCHES = banks.MOST_PATCHES


def cloth(count, seed, size=SIZE):
    """A smooth random texture, new in each image."""
    noise = gaussian_filter(np.random.RandomState(seed).randn(count, *size), (0, 1.5, 1.5))
    return (128 + 100 * noise).clip(0, 255).astype(np.uint8)


def stained(images, top=4, left=22):
    images = images.copy()
    images[:, top : top + 5, left : left + 5] = 255
    return images


@pytest.fixture(scope="module", autouse=True)
def small_banks():
    """These textures need few patches, and the time of a search grows with their number."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(banks, "MOST_PATCHES", 3000)
        yield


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


def test_an_image_that_is_held_out_of_a_thinned_bank_looks_like_a_new_one():
    """Each image has a few of many rare kinds of patch, of which the bank keeps about one each."""
    generator = torch.Generator().manual_seed(0)
    kinds = torch.randn(400, 32, generator=generator) / 6

    def grids(count):
        patches = kinds[torch.randint(400, (count, 8, 8), generator=generator)]
        patches += 0.01 * torch.randn(patches.shape, generator=generator)
        return patches.permute(0, 3, 1, 2)

    images = np.arange(40)
    [drawn] = banks.draw_banks([grids(40)], images, most_values=32 * 600, seed=0)
    [held_out] = banks.held_out_distances([drawn], images, groups=images)
    new = drawn.bank(grids(200))
    unmatched = [np.mean(distances.numpy() > 0.1) for distances in (held_out, new)]
    assert unmatched[0] == pytest.approx(unmatched[1], abs=0.02)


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


def test_the_bank_is_bounded(detector, monkeypatch):
    assert [len(bank.patches) for bank in detector.banks] == [banks.MOST_PATCHES]
    monkeypatch.setattr(banks, "MOST_PATCHES", REAL_MOST_PATCHES)
    full = th.fit(cloth(100, 0), method="one-class").model
    assert sum(bank.patches.nbytes for bank in full.banks) <= 10**7
    small = th.fit(cloth(20, 0), method="one-class", max_parameters=100_000).model
    assert (
        sum(map(torch.numel, [*small.parameters(), *(bank.patches for bank in small.banks)]))
        <= 100_000
    )


def test_mvtecs_layout_is_scored_and_drawn(cli, tmp_path):
    write_folders(tmp_path / "parts/train", cloth(40, 0), ["good"] * 40)
    tested = np.concatenate([cloth(6, 1), stained(cloth(4, 2))])
    write_folders(tmp_path / "parts/test", tested, ["good"] * 6 + ["stain"] * 4)
    found = cli.json("fit", tmp_path / "parts", "--out", tmp_path / "detector")["detection"]
    assert (found["auroc"], found["caught"], found["images"]) == (
        1,
        {"stain": 1},
        {"good": 6, "stain": 4},
    )
    points = found["thresholds"]
    assert len(points) >= 3 and points[0]["threshold"] > points[-1]["threshold"]
    assert points[-1]["caught"] == 1 and points[0]["false_alarms"] <= points[-1]["false_alarms"]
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


def offline(images, **options):
    return th.fit(images, method="one-class", backbones=[FOUNDATION], **options)


def covers(region, row, column):
    left, top, right, bottom = region.box
    return left <= column < right and top <= row < bottom


def test_map_regions_and_verdict_agree_at_any_threshold(detector, tmp_path):
    images = [*cloth(20, 1), *stained(cloth(2, 2)), *cloth(2, 3, (50, 61))]
    novelty = th.predict(detector, images).novelty
    for number, threshold in enumerate(map(float, np.sort(novelty)[[5, 20]])):
        found = th.predict(detector, images, maps=True, threshold=threshold)
        assert found.threshold == threshold and 0 < found.unfamiliar.sum() < len(images)
        assert [values.max() for values in found.maps] == found.novelty.tolist()
        assert [bool(regions) for regions in found.regions] == found.unfamiliar.tolist()
        for values, regions in zip(found.maps, found.regions, strict=True):
            for row, column in np.argwhere(values > threshold):
                assert any(covers(region, row, column) for region in regions)
        th.predict(detector, images, maps=tmp_path / str(number), threshold=threshold)
        files = sorted(tmp_path.glob(f"{number}/*.png"))
        brightest = np.array([np.asarray(Image.open(path)).max() for path in files])
        assert np.array_equal(brightest > 128, found.unfamiliar) and 128 not in brightest


def test_two_faults_get_two_boxes(detector):
    [regions] = th.predict(detector, stained(stained(cloth(1, 2)), 16, 3)).regions
    assert len(regions) == 2 and regions[0].novelty >= regions[1].novelty
    for place in ((6, 24), (18, 5)):
        assert sum(covers(region, *place) for region in regions) == 1


def test_strays_are_left_out_and_do_not_set_the_threshold():
    good = cloth(40, 0)
    clean = offline(good)
    good[7] = np.indices(SIZE).sum(0) // 4 % 2 * 255
    good[30] = stained(good[30:31])[0]
    result = offline(good)
    assert (clean.strays, result.strays) == ([], [7, 30])
    assert result.threshold == pytest.approx(clean.threshold, rel=0.2)
    assert th.predict(result.model, stained(cloth(10, 2))).unfamiliar.all()


def retaken(count, seed, times):
    """Each piece several times, in a light that falls off in another way."""
    pieces = np.repeat(cloth(count, seed), times, 0).astype(float)
    slopes = np.random.RandomState(seed).uniform(-1, 1, (2, len(pieces), 1, 1))
    rows, columns = np.indices(SIZE)
    light = slopes[0] * (rows - 12) + slopes[1] * (columns - 16)
    return (pieces + 1.5 * light).clip(0, 255).astype(np.uint8)


def test_the_rate_holds_when_parts_were_taken_several_times():
    good = retaken(24, 0, times=2)
    new = retaken(40, 1, times=1)
    found = th.predict(offline(good).model, new, false_alarm_rate=0.1)
    told_apart = offline(good, groups=np.arange(len(good))).model
    assert found.unfamiliar.mean() < 0.25
    assert th.predict(told_apart, new, false_alarm_rate=0.1).unfamiliar.mean() > 0.5


def test_parts_that_lie_in_one_pose_are_no_copies():
    def parts(count, seed):
        poses = np.resize(cloth(10, 9, (8, 8)), (count, 8, 8)).repeat(6, 1).repeat(6, 2)
        surfaces = np.random.RandomState(seed).normal(0, 7, poses.shape)
        return (gaussian_filter(poses + 0.0, (0, 3, 3)) + surfaces).astype(np.uint8)

    found = th.predict(offline(parts(30, 0)).model, parts(20, 1), ["good"] * 20)
    assert found.false_alarm_rate == pytest.approx(1 / 31) and found.detection.images["good"] >= 18


def test_two_kinds_of_product_are_not_taken_for_two_parts():
    def two_kinds(count, seed):
        patterns = np.tile(cloth(2, 9).astype(int), (count // 2, 1, 1))
        return (patterns + (cloth(count, seed).astype(int) - 128) // 4).astype(np.uint8)

    result = offline(two_kinds(24, 0))
    assert not result.strays and th.predict(result.model, stained(two_kinds(6, 1))).unfamiliar.all()


TURNED = "turned copies of each image"


def washers(count, seed, mark_at=None):
    """Bright rings with a dark mark, at a random angle or at this one."""
    random = np.random.RandomState(seed)
    angles = random.uniform(0, 2 * np.pi, count) if mark_at is None else np.full(count, mark_at)
    rows, columns = np.indices((32, 32)) - 15.5
    places = columns + 1j * rows
    ring = np.exp(-((np.abs(places) - 10) ** 2) / 12)
    marks = np.exp(-(np.abs(places - 10 * np.exp(1j * angles)[:, None, None]) ** 2) / 8)
    return (30 + 190 * ring * (1 - marks) + random.normal(0, 2, marks.shape)).astype(np.uint8)


def test_turned_copies_are_learnt_of_parts_that_lie_at_any_angle():
    good = washers(8, 0)
    model = offline(good).model
    assert int(dict(th.contract(model).settings)[TURNED]) == 3
    as_given = th.predict(model, good).novelty
    turned = th.predict(model, np.rot90(good, axes=(1, 2))).novelty
    new = th.predict(model, washers(60, 1))
    assert turned.mean() < (as_given.mean() + new.novelty.mean()) / 2
    assert new.unfamiliar.mean() < 0.35


def test_a_part_that_always_lies_one_way_is_a_fault_the_other_way_round():
    model = offline(washers(8, 0, mark_at=0), groups=np.arange(8)).model
    assert TURNED not in dict(th.contract(model).settings)
    assert th.predict(model, washers(4, 1, mark_at=np.pi)).unfamiliar.all()


@pytest.mark.parametrize("shade", [0, 20, 255])
def test_an_empty_or_blinded_frame_is_flagged(shade):
    dim = cloth(20, 0) // 6
    dim[:, :, :16] = 20  # So each patch of a plain frame is familiar.
    with pytest.warns(UserWarning):
        found = th.predict(offline(dim).model, np.full((1, *SIZE), shade, np.uint8))
    assert found.unfamiliar[0] and found.regions[0]


def test_what_is_ignored_has_no_effect_and_the_mask_is_stored(tmp_path):
    mask = np.zeros(SIZE, np.uint8)
    mask[2:11, 20:29] = 255
    Image.fromarray(mask).save(tmp_path / "clamp.png")
    offline(cloth(30, 0), ignore=tmp_path / "clamp.png", out=tmp_path / "model")
    (tmp_path / "clamp.png").unlink()
    images = cloth(20, 1)
    plain = th.predict(tmp_path / "model", images)
    hidden = th.predict(tmp_path / "model", stained(images), maps=True)
    assert np.array_equal(plain.novelty, hidden.novelty) and plain.unfamiliar.mean() < 0.3
    assert not hidden.maps[:, mask > 0].any()
    assert th.predict(tmp_path / "model", stained(images, 16, 3)).unfamiliar.all()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.ones(SIZE, bool), "nothing to inspect"),
        (np.zeros(SIZE), "all black"),
        (np.eye(24), "24×24 pixels, but the images are 24×32"),
        (cloth(1, 0)[0], "no black and white mask"),
        ("missing.png", "must name an image"),
        (np.zeros(5), "H×W array"),
    ],
)
def test_a_mask_that_cannot_be_meant_is_refused(mask, message):
    with pytest.raises(th.HybridsError, match=message):
        offline(cloth(8, 0), ignore=mask)


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        ((8, 8), (24, 24)),
        ((300, 400), (300, 400)),
        ((1024, 1024), (512, 512)),
        ((1260, 500), (816, 320)),
        ((3000, 4000), (1504, 2000)),
        ((256, 16384), (64, 4096)),
    ],
)
def test_the_input_follows_the_frames(frame, expected):
    assert views.input_size(frame) == expected


def test_tiles_join_to_the_whole():
    random = np.random.RandomState(0)
    for _ in range(50):
        cells = random.randint(1, 60, 2).tolist()
        tile = [tile_side(count, random.randint(6, 30)) for count in cells]
        tiling = Tiling([2 * count for count in cells], [2 * side for side in tile], cell=2)
        image = torch.rand(1, 1, 2 * cells[0], 2 * cells[1])
        grids = [part[..., ::2, ::2] for part in tiling.cut(image)]
        assert {grid.shape[2:] for grid in grids} == {tuple(tile)}
        assert torch.equal(tiling.join(grids), image[..., ::2, ::2])


STRIP = (48, 640)


def specked(images):
    images = images.copy()
    images[:, 20:23, 590:593] = 0
    return images


@pytest.fixture(scope="module")
def tiled():
    return offline(cloth(8, 0, STRIP))


def test_a_speck_is_found_in_a_long_frame(tiled):
    assert tiled.input_size == (1, *STRIP) and len(tiled.model.backbones[0].tiling.columns) > 1
    for regions in th.predict(tiled.model, specked(cloth(3, 1, STRIP))).regions:
        left, _, right, _ = regions[0].box
        assert covers(regions[0], 21, 591) and right - left < 64


@pytest.mark.slow
def test_the_onnx_file_holds_the_tiles(tiled, tmp_path):
    images = np.concatenate([cloth(2, 1, STRIP), specked(cloth(1, 2, STRIP))])
    session = onnxruntime.InferenceSession(th.export(tiled.model, tmp_path / "a.onnx").out)
    stated = json.loads(session.get_modelmeta().custom_metadata_map["input"])
    x = (images[:, None] / stated["divisor"] - stated["mean"][0]) / stated["std"][0]
    flags, maps = session.run(["unfamiliar", "map"], {"images": x.astype(np.float32)})
    expected = th.predict(tiled.model, images, maps=True)
    assert np.array_equal(flags, expected.unfamiliar) and flags[2]
    np.testing.assert_allclose(maps, expected.maps, atol=2e-3, rtol=2e-3)


def test_a_cnn_and_a_transformer_obey_img_size(tmp_path):
    backbones = [timm.create_model(name) for name in ("test_vit", "test_resnet")]
    result = th.fit(
        cloth(8, 0),
        method="one-class",
        backbones=backbones,
        img_size=(64, 1120),
        out=tmp_path / "a",
    )
    assert [branch.size for branch in result.branches] == [(64, 1120)] * 2
    live = th.predict(result.model, cloth(2, 1)).novelty
    assert th.predict(tmp_path / "a", cloth(2, 1)).novelty == pytest.approx(live, rel=1e-4)


def test_only_as_many_frames_are_held_as_there_is_room_for(monkeypatch):
    monkeypatch.setattr(banks, "MOST_BYTES_HELD", 10 * 64 * 24 * 24 * 2)
    result = offline(cloth(30, 0))
    assert "room for 10 of the 30" in result.reason and not result.strays


def test_a_live_detector_is_set_up_once(monkeypatch):
    model = offline(cloth(8, 0)).model
    optimized = []
    monkeypatch.setattr(running, "optimize", lambda net: optimized.append(net) or net)
    th.predict(model, cloth(1, 1))
    assert not optimized
    model.banks[0].patches.data.mul_(2)
    running.fast_for(model, 1)
    running.fast_for(model, 1)
    assert len(optimized) == 1


def test_too_many_maps_are_refused_before_the_work(detector, tmp_path):
    Image.new("L", (4000, 3000)).save(tmp_path / "frame.png")
    with pytest.raises(th.HybridsError, match="maps would take 3.8 GiB.* a folder"):
        th.predict(detector, [tmp_path / "frame.png"] * 85, maps=True)
