"""One image file to its pixel values, upright."""

import io
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import HybridsError, first_line
from . import tiff
from .dataset import MAX_PIXELS, DamagedImageError
from .pixels import Header, ImageSource, RawImages, is_turned, to_bytes, upright_size

# Pillow names these but needs other programs to decode them.
_UNREADABLE = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
# Their further frames are previews or layers of the first.
_ONE_PICTURE = ("MPO", "PSD")
# Their size, mode and orientation are as the header says.
_HONEST_HEADERS = ("JPEG", "MPO", "PNG", "BMP", "WEBP")
_PLAIN_CHANNELS = {"L": 1, "RGB": 3}

_PNG_SIGNATURE_BYTES = 8
_PNG_DEPTH_AT = 24
_PNG_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
# The kind, then the width, height and white, between white space and comments.
_NETPBM_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*+)++(\d++)" * 3 + rb"\s")
_LONGEST_NETPBM_HEADER = 2**16


def _formats() -> list[str]:
    """Asked anew each time, since a plugin may be registered at any moment."""
    Image.init()
    return [name for name in Image.ID if name not in _UNREADABLE]


def has_image_suffix(name: str) -> bool:
    kind = Image.registered_extensions().get(name[name.rfind(".") :].lower())
    return kind in Image.OPEN and kind not in _UNREADABLE


def _first_bytes(file: IO[bytes], count: int) -> bytes:
    """The file's position stays where it is."""
    position = file.tell()
    file.seek(0)
    start = file.read(count)
    file.seek(position)
    return start


def _is_tiff(file: IO[bytes]) -> bool:
    return _first_bytes(file, 4) in tiff.SIGNATURES


def is_image(path: Path) -> bool:
    """By extension, so that a damaged image is an error and not a skipped file; else by content."""
    if not path.is_file():
        return path.is_symlink() and not path.exists()
    if has_image_suffix(path.name):
        return True
    try:
        with path.open("rb") as file:
            if not _is_tiff(file):
                Image.open(file, formats=_formats())
    except (OSError, ValueError, OverflowError, NotImplementedError, Image.DecompressionBombError):
        return False
    return True


def _require_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not height * width:
        raise ValueError("it has no pixels")


def _require_one_picture(image: Image.Image, name: str) -> None:
    _require_size(image.height, image.width)
    if image.format not in _ONE_PICTURE and getattr(image, "is_animated", False):
        raise HybridsError(
            f"{name} has several pages or frames; "
            "save each as a file, or pass PIL.ImageSequence.all_frames(image)."
        )


def _orientation(image: Image.Image) -> object:
    """Not ImageOps.exif_transpose, which writes the tags again and fails on a malformed one."""
    return image.getexif().get(ExifTags.Base.Orientation)


def _scale_transparency(image: Image.Image) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not its transparent colour."""
    colour = image.info.get("transparency")
    tiles = getattr(image, "tile", ())  # How the pixels are stored shows only before loading.
    if image.format != "PNG" or not colour or not tiles:
        return
    stored_as = tiles[0].args
    white = {"L;2": 3, "L;4": 15}.get(stored_as)
    if white and colour <= white:
        image.info["transparency"] = colour * 255 // white
    elif stored_as == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in colour)


def _of_bytes(image: Image.Image) -> RawImages:
    """An image with up to 8 bits a channel."""
    if image.mode == "La":  # Pillow has no direct way from premultiplied grey to RGBA.
        image = image.convert("LA")
    if image.has_transparency_data:
        values = np.asarray(image.convert("RGBA"))
        return RawImages.of_file(values[..., :3], 255, alpha=values[..., 3])
    if image.mode not in _PLAIN_CHANNELS:
        image = image.convert("RGB")
    return RawImages.of_file(np.asarray(image), 255)


def _of_numbers(image: Image.Image) -> RawImages:
    """A grey image of floats or wide integers."""
    values = np.asarray(image)
    if image.mode == "F":
        return RawImages.of_file(values, 1)
    if image.mode == "I" and image.format not in ("PPM", "PNG"):
        return RawImages.of_file(values, None)
    alpha = None
    if "transparency" in image.info:
        alpha = (values != image.info["transparency"]) * np.uint8(255)
    return RawImages.of_file(values, 65535, alpha)


def _read_with_pillow(image: Image.Image) -> Image.Image | RawImages:
    _scale_transparency(image)
    image.load()
    orientation = _orientation(image)
    is_plain = image.mode in _PLAIN_CHANNELS and not image.has_transparency_data
    if is_plain and not is_turned(orientation):
        return image
    holds_numbers = image.mode == "F" or image.mode.startswith("I")
    return (_of_numbers(image) if holds_numbers else _of_bytes(image)).upright(orientation)


def _is_deep_png(image: Image.Image, file: IO[bytes]) -> bool:
    """16 bits in several channels, of which Pillow would keep 8."""
    if image.format != "PNG" or image.mode not in ("RGB", "RGBA", "LA"):
        return False
    return _first_bytes(file, _PNG_DEPTH_AT + 1)[_PNG_DEPTH_AT:] == bytes([16])


def _read_deep_png(content: bytes) -> RawImages:
    values = imagecodecs.png_decode(content)
    if values.shape[2] == 3:
        return RawImages.of_file(values, 65535)
    return RawImages.of_file(values[..., :-1], 65535, alpha=to_bytes(values[..., -1], 65535))


def _read_deep_netpbm(file: IO[bytes]) -> RawImages | None:
    """The counts of a PGM or PPM file, which Pillow would rescale; None if they fit in bytes."""
    header = _NETPBM_HEADER.match(_first_bytes(file, _LONGEST_NETPBM_HEADER))
    if header is None:
        return None
    kind, width, height, white = map(int, header.groups())
    if white <= 255:
        return None
    channels = 3 if kind in (3, 6) else 1
    count = height * width * channels
    file.seek(header.end())
    if kind in (5, 6):
        content = file.read(2 * count)
        values = np.frombuffer(content, ">u2", count=len(content) // 2)
    else:
        values = np.fromstring(re.sub(rb"#[^\r\n]*", b"", file.read()), np.uint16, sep=" ")
    if len(values) < count:
        raise ValueError("it is cut short")
    values = values[:count].astype(np.uint16)
    return RawImages.of_file(values.reshape(height, width, channels), white)


def _read_tiff(file: IO[bytes], name: str) -> Image.Image | RawImages:
    with tiff.open_tiff(file) as opened:
        page = tiff.main_page(opened, name)
        _require_size(*tiff.page_size(page))
        if not tiff.needs_pillow(page):
            return tiff.read_page(page)
        if page.is_subifd:
            raise ValueError("it holds a camera's raw data or another unusual picture")
    image = Image.open(file, formats=["TIFF"])
    image.seek(page.index)
    return _read_with_pillow(image)


def _read_file(file: IO[bytes], name: str) -> Image.Image | RawImages:
    if _is_tiff(file):
        return _read_tiff(file, name)
    image = Image.open(file, formats=_formats())
    _require_one_picture(image, name)
    if _is_deep_png(image, file):
        file.seek(0)
        return _read_deep_png(file.read()).upright(_orientation(image))
    counts = _read_deep_netpbm(file) if image.format == "PPM" else None
    return counts or _read_with_pillow(image)


def _pillow_misread(image: Image.Image) -> bool:
    """Whether this is from a TIFF file whose values Pillow scrambles, inverts or drops."""
    if image.format != "TIFF":
        return False
    tags = image.tag_v2  # type: ignore[attr-defined]
    sample_format = tags.get(ExifTags.Base.SampleFormat, (1,))[0]
    if tags.get(ExifTags.Base.SamplesPerPixel, 1) > len(image.getbands()):
        return True
    if max(tags.get(ExifTags.Base.BitsPerSample, (1,))) <= 8:
        return sample_format != 1
    is_planar = len(image.getbands()) > 1 and tags.get(ExifTags.Base.PlanarConfiguration) == 2
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    is_compressed = tags.get(ExifTags.Base.Compression, 1) != 1
    is_swapped = tags.prefix == b"MM" and is_compressed and sample_format != 1
    return is_planar or is_inverted or is_swapped


def _read_opened(image: Image.Image, name: str) -> Image.Image | RawImages:
    """A caller's own Pillow image. A TIFF that is still untouched is read from its file."""
    file = getattr(image, "fp", None)
    is_untouched = bool(getattr(image, "tile", None)) and image.tell() == 0
    if image.format == "TIFF" and file is not None and is_untouched:
        position = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(position)
        return _read_tiff(io.BytesIO(content), name)
    _require_one_picture(image, name)
    if _pillow_misread(image):
        raise HybridsError(f"Pillow has misread the TIFF file of image {name}; pass its path.")
    return _read_with_pillow(image)


def _png_has_metadata(file: IO[bytes]) -> bool:
    """Whether any chunk could hold an orientation. Pillow would decode the pixels to find out."""
    file.seek(_PNG_SIGNATURE_BYTES)
    while True:
        start = file.read(8)
        if len(start) < 8:
            return False
        length, kind = struct.unpack(">I4s", start)
        if kind in _PNG_METADATA:
            return True
        file.seek(length + 4, io.SEEK_CUR)  # The data and its checksum.


def _read_header(file: IO[bytes], name: str) -> Header | None:
    if _is_tiff(file):
        with tiff.open_tiff(file) as opened:
            size = tiff.page_size(tiff.main_page(opened, name))
        _require_size(*size)
        return Header(size)
    image = Image.open(file, formats=_formats())
    _require_one_picture(image, name)
    if image.format not in _HONEST_HEADERS:
        return None
    size = (image.height, image.width)
    if image.height != image.width and (image.format != "PNG" or _png_has_metadata(file)):
        size = upright_size(*size, _orientation(image))
    if image.has_transparency_data or _is_deep_png(image, file):
        return Header(size)
    return Header(size, plain_channels=_PLAIN_CHANNELS.get(image.mode))


def _open(item: Path | bytes) -> IO[bytes]:
    """Given a name, Pillow maps the file. That locks it on Windows, and scrambles a turned TIFF."""
    return io.BytesIO(item) if isinstance(item, bytes) else item.open("rb")


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    """Around a decoder, which may raise anything on a damaged file."""
    try:
        yield
    except Image.DecompressionBombError:
        message = f"{name} is over the limit of {MAX_PIXELS:,} pixels; shrink it."
        raise DamagedImageError(message, name) from None
    except HybridsError as error:
        raise DamagedImageError(str(error), name) from None
    except (Warning, MemoryError):
        raise
    except Exception as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        reason = "its format is unknown" if is_unknown else first_line(error)
        message = f"Cannot read the image {name} ({reason}); repair or remove it."
        raise DamagedImageError(message, name) from error


@dataclass(frozen=True)
class ImageFiles(ImageSource):
    """The images of a Dataset, from files, from their bytes, or as Pillow holds them."""

    items: Sequence[Path | bytes | Image.Image]
    names: Sequence[str]

    def blocks(self, rows: np.ndarray) -> Iterator[RawImages]:
        for image in self.pictures_or_blocks(rows):
            yield image if isinstance(image, RawImages) else _of_bytes(image)

    def pictures_or_blocks(self, rows: np.ndarray) -> Iterator[Image.Image | RawImages]:
        return (self._read(int(row)) for row in rows)

    def headers(self, rows: np.ndarray) -> list[Header | None]:
        return [self._header(int(row)) for row in rows]

    def _read(self, row: int) -> Image.Image | RawImages:
        item = self.items[row]
        name = self.names[row]
        with _naming_damage(name):
            if isinstance(item, Image.Image):
                return _read_opened(item, name)
            with _open(item) as file:
                return _read_file(file, name)

    def _header(self, row: int) -> Header | None:
        item = self.items[row]
        name = self.names[row]
        if isinstance(item, Image.Image):
            return None
        with _naming_damage(name), _open(item) as file:
            return _read_header(file, name)
