"""What an image file may hold: depth, bands, pages and transparency."""

import io
import struct
import zlib

import layouts
import numpy as np
import pytest
from layouts import IMAGES, write_images
from PIL import Image
from readings import pixels

from timm_hybrids import HybridsError
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.weights.registry import GREY_24

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WIDE = IMAGES[1, :4]


def tiff(values, **more):
    height, width = values.shape
    tags = {
        256: width,
        257: height,
        258: 8 * values.itemsize,
        259: 1,
        262: 1,
        278: height,
        279: values.nbytes,
    }
    tags |= {int(name[1:]): value for name, value in more.items()}
    tags[273] = 14 + 12 * (len(tags) + 1)
    entries = b"".join(
        struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in sorted(tags.items())
    )
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + values.tobytes()


def png_line(bits, colour_type, line, *more):
    """A PNG file of two pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 2, 1, bits, colour_type, 0, 0, 0)
    chunks = [header, *more, b"IDAT" + zlib.compress(b"\0" + line), b"IEND"]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


DEEP = np.array([[1, 258, 4095, 700, 65535, 9]], "<u2")


@pytest.mark.parametrize(
    "content",
    [png_line(16, 2, DEEP.astype(">u2").tobytes()), tiff(DEEP, t256=2, t262=2, t277=3)],
    ids=["png", "tiff"],
)
def test_colour_keeps_its_16_bits(content, tmp_path):
    (tmp_path / "scan").write_bytes(content)
    assert np.array_equal(
        next(as_dataset(tmp_path).image.blocks([0])).values, DEEP.reshape(1, 1, 2, 3)
    )


def test_a_fourth_band_of_a_tiff_is_not_dropped(tmp_path):
    (tmp_path / "tile.tif").write_bytes(tiff(WIDE[:, :4], t256=1, t262=2, t277=4, t338=0))
    with pytest.raises(HybridsError, match="4 bands"):
        pixels(as_dataset(tmp_path))


def test_a_plugin_that_is_registered_late_is_used(tmp_path, monkeypatch):
    (write_images(tmp_path, "a.png", [0]) / "b.late").write_bytes(b"late" + layouts.png(IMAGES[1]))
    assert len(as_dataset(tmp_path)) == 1
    monkeypatch.setattr(Image, "ID", [*Image.ID, "LATE"])
    monkeypatch.setitem(Image.EXTENSION, ".late", "LATE")
    opener = (
        lambda file, name: Image.open(io.BytesIO(file.read()[4:])),
        lambda start: start[:4] == b"late",
    )
    monkeypatch.setitem(Image.OPEN, "LATE", opener)
    assert np.array_equal(pixels(as_dataset(tmp_path)), IMAGES[:2])


@pytest.mark.parametrize(
    "content",
    [
        tiff(255 - WIDE, t262=0),
        tiff((255 - WIDE) * np.uint16(257), t262=0),
        tiff(1 - WIDE / np.float32(255), t262=0, t339=3),
        tiff(np.rot90(WIDE), t274=6),
        tiff(np.rot90(WIDE) * np.uint16(257), t274=6),
    ],
    ids=["white is 0", "16 bits, white is 0", "floats, white is 0", "turned", "16 bits, turned"],
)
def test_tiff(content, tmp_path):
    (tmp_path / "scan.tif").write_bytes(content)
    assert np.array_equal(pixels(as_dataset(tmp_path))[0], WIDE)


def test_signed_bytes_in_a_tiff_keep_their_sign_and_have_no_usual_white(tmp_path):
    (tmp_path / "scan.tif").write_bytes(tiff(WIDE, t339=2))
    data = as_dataset(tmp_path)
    assert np.array_equal(next(data.image.blocks([0])).values[0, ..., 0], WIDE.view(np.int8))
    with pytest.raises(HybridsError, match="int8.*ambiguous"):
        decode(data, [0], GREY_24)


@pytest.mark.parametrize(
    ("bits", "colour_type", "line", "clear", "wanted"),
    [
        (2, 0, "60", "0001", [255, 170]),
        (4, 0, "12", "0001", [255, 34]),
        (16, 0, "1234 2222", "1234", [255, 34]),
        (16, 2, "1234" * 3 + "3434" * 3, "1234" * 3, [255, 52]),
    ],
)
def test_a_transparent_colour_at_any_depth(bits, colour_type, line, clear, wanted, tmp_path):
    (tmp_path / "ink.png").write_bytes(
        png_line(bits, colour_type, bytes.fromhex(line), b"tRNS" + bytes.fromhex(clear))
    )
    with Image.open(tmp_path / "ink.png") as opened:
        for image in pixels(as_dataset([tmp_path / "ink.png", opened, opened])):
            assert image[0, :, 0].tolist() == wanted


def test_rotation_survives_a_malformed_tag_beside_it(tmp_path):
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(WIDE)).save(tmp_path / "photo.png", exif=exif)
    assert np.array_equal(pixels(as_dataset(tmp_path))[0], WIDE)
