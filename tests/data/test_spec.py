from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, ImageSequence

from timm_hybrids import HybridsError
from timm_hybrids.contracts import Preprocessing
from timm_hybrids.data.preprocess import decode, stream, to_floats
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.data.spec import ImageSpec, measure_spec, usual_size
from timm_hybrids.weights.registry import GREY_24

BYTES = np.random.RandomState(0).randint(0, 256, (12, 24, 24), np.uint8)
UNIT = BYTES / 255
THERMAL = (29450 + UNIT * 150).astype(np.uint16)


def spec(images, **options):
    data = as_dataset(images)
    return measure_spec(data, np.arange(len(data)), **options)


def read(images, how=GREY_24):
    data = as_dataset(images)
    return decode(data, range(len(data)), how, warn=False)


def saved(folder, images, suffix="tif"):
    paths = [folder / f"{index}.{suffix}" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    return paths


@pytest.mark.parametrize(
    ("images", "pixel_type"),
    [(BYTES, "8-bit"), (BYTES.astype(int), "8-bit"), (UNIT, "float"), (BYTES > 99, "8-bit")],
)
def test_ordinary_images_need_no_levels(images, pixel_type):
    assert spec(images) == ImageSpec(1, (24, 24), None, pixel_type, "white")
    assert torch.equal(read(images, spec(images).onto(GREY_24)), read(images))


@pytest.mark.parametrize(
    ("images", "levels"),
    [
        (BYTES * np.uint16(257), (0, 65535)),
        ((UNIT * 4095).astype(np.uint16), (0, 4095)),
        (THERMAL, (29435, 29615)),
        (BYTES % 17, (0, 16)),
        (BYTES % 2, (0, 1)),
        (BYTES.astype(np.float32), (0, 255)),
        (np.float32(0.5 + UNIT / 100), (0.499, 0.511)),
        (np.float32(UNIT * 50 - 10), (-15, 45)),
        ((UNIT * 2000 - 1000).astype(np.int32), (-1200, 1200)),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_deep_and_narrow_images_keep_every_level(images, levels, tmp_path):
    found = spec(images)
    assert found.levels == pytest.approx(levels) and spec(saved(tmp_path, images)) == found
    pixels = read(images, found.onto(GREY_24))
    assert pixels.dtype == torch.float32 and torch.equal(
        pixels, read(saved(tmp_path, images), found.onto(GREY_24))
    )
    np.testing.assert_allclose(
        pixels[:, 0], (images.astype(float) - levels[0]) / np.ptp(levels), atol=1e-4
    )


def test_hot_pixels_and_a_dropped_frame_do_not_set_the_levels():
    frames = THERMAL.copy()
    frames[:, 0, :3], frames[:, 5, 5] = 65535, 0
    frames[:, 1, :3], frames[:, :, 9] = 50000, 65535
    frames[4] = 0
    assert spec(frames).levels == spec(THERMAL).levels


def test_one_image_among_many_decides_for_colour_and_the_size_is_the_median():
    images = [np.dstack([image[:, :20]] * 3) for image in BYTES] + [np.zeros((90, 90, 3), np.uint8)]
    assert (spec(images).channels, spec(images).size) == (1, (24, 20))
    images[5][0, 0, 1] ^= 1
    assert spec(images).channels == 3


@pytest.mark.parametrize(
    "how", [GREY_24, GREY_24.for_input(3, (16, 32)), Preprocessing(size=(32, 32))]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_floats_are_resized_as_bytes_are(how, channels):
    images = 64 + BYTES.reshape(-1, channels, 24, 24)[..., :18] // 2
    deep = read(images * np.uint16(257), replace(how, levels=(0, 65535), pixel_type="integer"))
    np.testing.assert_allclose(deep, to_floats(read(images, how)), atol=2 / 255)


@pytest.mark.parametrize(
    "how", [GREY_24, spec(BYTES).onto(GREY_24), spec(BYTES % 17).onto(GREY_24)]
)
def test_an_image_is_read_the_same_in_any_batch(how):
    images = np.stack([BYTES[0] % 2, BYTES[1] % 17, BYTES[2]])
    assert torch.equal(read(images, how), torch.cat([read(image[None], how) for image in images]))


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (BYTES, UNIT),
        (BYTES, BYTES / 1),
        (UNIT, BYTES),
        (BYTES, BYTES * np.uint16(257)),
        (BYTES * np.uint16(257), BYTES),
        (BYTES % 17, BYTES % 17 / 1),
        (BYTES % 17, BYTES % 17 / 255),
        (BYTES % 17 / 1, BYTES % 17),
        (THERMAL, THERMAL / 1),
    ],
)
def test_another_type_is_converted_where_it_can_mean_one_thing(trained, given):
    how = spec(trained).onto(GREY_24)
    torch.testing.assert_close(read(given, how), read(trained, how))


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (BYTES, THERMAL),
        (BYTES, BYTES / 2),
        (THERMAL, BYTES),
        (THERMAL, UNIT),
        (BYTES % 17, BYTES % 17 / 16),
        (BYTES / 1, UNIT),
        (UNIT * 30 - 5, BYTES),
    ],
)
def test_another_type_is_otherwise_refused(trained, given):
    with pytest.raises(HybridsError, match="ambiguous"):
        read(given, spec(trained).onto(GREY_24))


def test_training_images_that_cannot_share_levels_are_refused():
    assert spec([BYTES[0], BYTES[1] * np.uint16(257)]).levels is None
    with pytest.raises(HybridsError, match="mixes pixel types"):
        spec([BYTES[0], THERMAL[1]])
    with pytest.raises(HybridsError, match=r"NaN.*\(1\)"):
        spec([UNIT[0], np.where(BYTES[1] == 7, np.nan, UNIT[1])])


def test_images_far_outside_the_levels_are_named():
    with pytest.warns(UserWarning, match="1 image.*range: 1"):
        list(
            stream(as_dataset([BYTES[0] % 17, BYTES[1]]), range(2), spec(BYTES % 17).onto(GREY_24))
        )


@pytest.mark.parametrize(
    ("inks", "background"), [([0], "white"), ([255], "black"), ([0, 255], "#808080")]
)
def test_the_background_erases_no_image(inks, background):
    icons = [
        Image.merge("LA", [Image.new("L", (24, 24), ink), Image.fromarray(BYTES[0])])
        for ink in inks
    ]
    assert (
        spec(icons).background == background and spec(icons, background="red").background == "red"
    )
    assert read(icons, spec(icons).onto(GREY_24)).flatten(1).float().std(1).min() > 30


def test_a_further_band_is_no_transparency():
    colour = BYTES.reshape(4, 24, 24, 3)
    assert torch.equal(read(np.insert(colour, 3, 255, axis=3)), read(colour))
    for bands in (2, 4):
        with pytest.raises(HybridsError, match=f"{bands} bands"):
            as_dataset(BYTES.reshape(-1, 24, 24, bands))


def test_pages_are_read_one_by_one_or_refused(tmp_path):
    first, *rest = map(Image.fromarray, BYTES)
    first.save(tmp_path / "stack.tif", save_all=True, append_images=rest)
    with pytest.raises(HybridsError, match="several pages"):
        read(tmp_path / "stack.tif")
    with Image.open(tmp_path / "stack.tif") as stack:
        assert torch.equal(read(ImageSequence.Iterator(stack)), read(BYTES))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, Image.fromarray])
def test_a_buffer_that_is_filled_again_gives_each_frame(wrap):
    def camera(buffer):
        for buffer[:] in BYTES:
            yield wrap(buffer)

    assert torch.equal(read(camera(np.empty((24, 24), np.uint8))), read(BYTES))


def test_a_tensor_of_three_planes_needs_three_labels():
    assert len(as_dataset(torch.from_numpy(BYTES[:3]), [0, 1, 2])) == 3
    with pytest.raises(HybridsError, match="one colour image or three"):
        as_dataset(torch.from_numpy(BYTES[:3]))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_orientation_is_turned_as_pillow_turns_it(orientation, suffix, tmp_path):
    image = Image.fromarray(BYTES[0, :10])
    image.getexif()[274] = orientation
    image.save(tmp_path / f"turned.{suffix}", exif=image.getexif())
    assert np.array_equal(as_dataset(tmp_path).image(0, "white"), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "gif"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_the_usual_size_is_that_of_the_decoded_images(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    for width in (8, 10, 20):
        Image.fromarray(BYTES[0, :, :width]).save(tmp_path / f"{width}.{suffix}", exif=exif)
    data = as_dataset(tmp_path)
    assert usual_size(data, np.arange(3)) == spec(tmp_path).size
    assert sorted(spec(tmp_path).size) == [10, 24]


def test_images_that_cannot_change_the_spec_are_not_decoded(tmp_path, monkeypatch):
    photos = saved(tmp_path, np.tile(BYTES.reshape(4, 24, 24, 3), (10, 1, 1, 1)), "jpg")
    decoded = []
    make_decoder = Image.core.jpeg_decoder
    monkeypatch.setattr(
        Image.core, "jpeg_decoder", lambda *args: decoded.append(args) or make_decoder(*args)
    )
    assert spec(photos) == ImageSpec(3, (24, 24), None, "8-bit", "white")
    assert 0 < len(decoded) <= 6


def test_a_late_image_still_decides_for_colour_background_or_refusal(tmp_path):
    ordinary = saved(tmp_path, np.tile(BYTES, (3, 1, 1)), "png")
    late = tmp_path / "late.png"
    Image.fromarray(BYTES[:3].transpose(1, 2, 0)).save(late)
    assert spec([*ordinary, late]).channels == 3
    Image.merge("LA", [Image.new("L", (24, 24), 255), Image.fromarray(BYTES[0])]).save(late)
    assert spec([*ordinary, late]).background == "black"
    Image.fromarray(THERMAL[0]).save(late)
    with pytest.raises(HybridsError, match="mixes pixel types"):
        spec([*ordinary, late])


def test_an_image_that_clipping_would_wipe_out_can_be_refused():
    how = spec(THERMAL).onto(GREY_24)
    data = as_dataset([THERMAL[0], THERMAL[1] + 500])
    assert decode(data, [0, 1], how, warn=False)[1].min() == 1
    with pytest.raises(HybridsError, match="image 1 lies far outside"):
        decode(data, [0, 1], how, refuse_clipped=True)


@pytest.mark.parametrize(
    "images", [THERMAL, THERMAL / 65535, BYTES * np.uint16(16), BYTES.astype(int) % 17]
)
def test_a_guessed_white_that_leaves_nothing_to_see_is_refused(images):
    with pytest.raises(HybridsError, match="ambiguous"):
        decode(as_dataset(images), range(len(images)), GREY_24, refuse_clipped=True)


def test_thin_lines_of_a_mask_survive_shrinking():
    masks = np.zeros((4, 96, 96), np.uint8)
    masks[:, :, 40] = 1
    assert read(masks, spec(masks).onto(GREY_24)).max() > 0.1
