"""What an image file may hold: depth, bands, pages and transparency."""

import io
import struct
import zlib

import layouts
import numpy as np
import pytest
import tifffile
from layouts import IMAGES, write_images
from PIL import Image
from readings import pixels

from timm_hybrids import HybridsError
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.weights.registry import GREY_24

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


def stored(image):
    """The H×W×C values of one file or Pillow image."""
    return next(as_dataset([image]).image.blocks(np.array([0]))).values[0]


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i1", "i2", "i4", "f2", "f4", "f8"])
def test_a_tiff_keeps_its_values_however_it_is_laid_out(dtype, tmp_path):
    random = np.random.RandomState(0)
    path = tmp_path / "scan.tif"
    for _ in range(12):
        values = random.uniform(-120, 120, (18, 20, random.choice([1, 3])))
        values = (np.abs(values) if dtype[0] == "u" else values).astype(dtype)
        is_colour = values.shape[2] == 3
        is_planar = is_colour and random.rand() < 0.5
        compression = random.choice([None, "zlib", "lzw", "packbits", "zstd"])
        tifffile.imwrite(
            path,
            values.transpose(2, 0, 1) if is_planar else values.squeeze(),
            photometric=random.choice(["rgb", "minisblack"]) if is_colour else "minisblack",
            planarconfig=("separate" if is_planar else "contig") if is_colour else None,
            byteorder=random.choice(["<", ">"]),
            compression=compression,
            predictor=compression == "lzw",
            tile=(16, 16) if random.rand() < 0.3 else None,
            bigtiff=random.rand() < 0.3,
        )
        assert np.array_equal(stored(path), values)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *[(mode, "tiff_lzw") for mode in ("1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "YCbCr")],
        *[("1", "group4"), ("1", None), ("L", "jpeg"), ("RGB", "jpeg"), ("RGB", "packbits")],
    ],
)
def test_an_ordinary_tiff_is_read_as_pillow_reads_it(mode, compression, tmp_path):
    colours = np.random.RandomState(0).randint(0, 256, (16, 24, 4), np.uint8)
    Image.fromarray(colours).convert(mode).save(tmp_path / "scan.tif", compression=compression)
    with Image.open(tmp_path / "scan.tif") as image:
        expected = pixels(as_dataset([image.copy()]))[0]
    assert np.array_equal(
        np.atleast_3d(pixels(as_dataset(tmp_path))[0]).mean(2), np.atleast_3d(expected).mean(2)
    )


@pytest.mark.parametrize("top", [255, 65535])
def test_a_colour_map_is_applied_to_bytes_whatever_it_counts_to(top, tmp_path):
    colours = np.outer([1, 0, 1], np.arange(256) * (top // 255)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "map.tif", WIDE, colormap=colours)
    assert np.array_equal(stored(tmp_path / "map.tif"), WIDE[..., None] * [1, 0, 1])


def test_16_bit_counts_are_read_without_the_colours_that_they_were_shown_in(tmp_path):
    green = np.outer([0, 1, 0], np.arange(65536)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "cells.tif", DEEP, colormap=green)
    assert np.array_equal(stored(tmp_path / "cells.tif")[..., 0], DEEP)


@pytest.mark.parametrize("layout", ["after", "before", "pyramid", "below the thumbnail"])
def test_smaller_copies_in_a_tiff_are_passed_over(layout, tmp_path):
    full = (IMAGES[1], 0)
    half = (IMAGES[1, ::2, ::2], 1)
    pages = [half, full] if layout in ("before", "below the thumbnail") else [full, half]
    with tifffile.TiffWriter(tmp_path / "scan.tif") as writer:
        below = None if layout in ("after", "before") else 1
        writer.write(pages[0][0], subfiletype=pages[0][1], subifds=below, metadata=None)
        writer.write(pages[1][0], subfiletype=pages[1][1], metadata=None)
    assert np.array_equal(stored(tmp_path / "scan.tif")[..., 0], IMAGES[1])


@pytest.mark.parametrize(
    "options",
    [{"imagej": True, "truncate": True}, {"truncate": True}, {"ome": True}, {"volumetric": True}],
    ids=str,
)
def test_a_stack_is_not_cut_to_its_first_frame(options, tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", IMAGES[:5], photometric="minisblack", **options)
    with Image.open(tmp_path / "stack.tif") as opened:
        for stack in (tmp_path / "stack.tif", opened):
            with pytest.raises(HybridsError, match="several pages or frames"):
                stored(stack)


def test_a_stack_that_was_cut_short_is_not_one_image(tmp_path):
    path = tmp_path / "stack.tif"
    tifffile.imwrite(path, IMAGES[:2], photometric="minisblack", metadata=None)
    with tifffile.TiffFile(path) as stack:
        second_page = stack.pages[1].offset
    path.write_bytes(path.read_bytes()[:second_page])
    with pytest.raises(HybridsError, match="pages are missing"):
        stored(path)


def test_a_tiff_that_pillow_would_scramble_is_read_from_its_file_or_refused(tmp_path):
    planes = IMAGES[:3] * np.uint16(200)
    tifffile.imwrite(tmp_path / "scan.tif", planes, photometric="rgb", planarconfig="separate")
    with Image.open(tmp_path / "scan.tif") as opened:
        assert np.array_equal(stored(opened), planes.transpose(1, 2, 0))
        opened.load()
        with pytest.raises(HybridsError, match="pass its path"):
            stored(opened)


@pytest.mark.parametrize("white", [1023, 65535])
@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_pgm_and_ppm_keep_their_counts(kind, white, tmp_path):
    values = np.random.RandomState(0).randint(0, 1000, (5, 6, 3 if kind in (3, 6) else 1))
    body = values.astype(">u2").tobytes() if kind > 3 else " ".join(map(str, values.flat)).encode()
    content = f"P{kind}\n# from a camera\n6 5\n{white}\n".encode() + body
    (tmp_path / "frame.ppm").write_bytes(content)
    assert np.array_equal(stored(tmp_path / "frame.ppm"), values)
    (tmp_path / "frame.ppm").write_bytes(content[:-9])
    with pytest.raises(HybridsError, match="cut short"):
        stored(tmp_path / "frame.ppm")


def test_grey_keeps_its_16_bits_beside_opacity(tmp_path):
    (tmp_path / "scan.png").write_bytes(png_line(16, 4, bytes.fromhex("0102 ffff 0304 ffff")))
    assert stored(tmp_path / "scan.png").ravel().tolist() == [0x102, 0x304]
