"""The one picture of a TIFF file, with all its bits. tifffile finds it and decodes it."""

from itertools import islice
from typing import IO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from ..errors import HybridsError
from .pixels import RawImages, to_bytes, upright_size

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_MOST_PREVIEWS = 100
_GREY_OR_RGB = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_OPACITY = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_FAX = (COMPRESSION.CCITTRLE, COMPRESSION.CCITT_T4, COMPRESSION.CCITT_T6)
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG)


def open_tiff(file: IO[bytes]) -> TiffFile:
    """This file alone, though a microscope's metadata may tie it to others."""
    return TiffFile(file, is_ome=False, is_mmstack=False, is_ndtiff=False)


def _full_size(pages: list[TiffPage]) -> list[TiffPage]:
    """Without thumbnails, the smaller levels of a pyramid, and masks."""
    return [page for page in pages if not page.is_reduced and not page.is_mask]


def _hides_frames(tiff: TiffFile, page: TiffPage) -> bool:
    """ImageJ and others may store the further frames of a stack without pages of their own."""
    if page.imagedepth > 1:
        return True
    may_hide = tiff.is_imagej or tiff.is_shaped or tiff.is_stk
    return may_hide and any(series.size > page.size for series in tiff.series)


def _has_lost_pages(tiff: TiffFile) -> bool:
    """Whether the last page points to a further one, as in a stack that was cut short."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    return any(tiff.filehandle.read(tiff.tiff.offsetsize))


def _has_opacity(page: TiffPage) -> bool:
    extras = page.extrasamples
    return page.samplesperpixel in (2, 4) and len(extras) > 0 and extras[-1] in _OPACITY


def main_page(tiff: TiffFile, name: str) -> TiffPage:
    """The page that holds the picture. Stacks, and bands that are no colours, are refused."""
    pages = [page.aspage() for page in islice(tiff.pages, _MOST_PREVIEWS + 2)]
    if not pages:
        raise ValueError("it has no pages")
    # Cameras put a thumbnail first, and the picture below it.
    below = [page.aspage() for page in islice(pages[0].pages or (), _MOST_PREVIEWS + 2)]
    pictures = _full_size(pages) or _full_size(below) or pages
    page = pictures[0]
    if len(pictures) > 1 or len(pages) > _MOST_PREVIEWS + 1 or _hides_frames(tiff, page):
        raise HybridsError(
            f"{name} has several pages or frames; "
            "save each as a file, or pass the array that tifffile.imread gives."
        )
    if _has_lost_pages(tiff):
        raise ValueError("some of its pages are missing")
    bands = page.samplesperpixel - _has_opacity(page)
    if bands not in (1, 3) and page.photometric != PHOTOMETRIC.SEPARATED:
        raise HybridsError(f"{name} has {bands} bands, and images have 1 or 3; save that many.")
    return page


def _orientation(page: TiffPage) -> object:
    return page.tags.valueof("Orientation")


def page_size(page: TiffPage) -> tuple[int, int]:
    """The upright height and width."""
    return upright_size(page.imagelength, page.imagewidth, _orientation(page))


def needs_pillow(page: TiffPage) -> bool:
    """Faxes, JPEG, and colour spaces such as CMYK, which Pillow turns into grey or RGB."""
    if page.compression in _FAX or (page.compression in _JPEG and page.bitspersample == 8):
        return True
    return page.photometric not in (*_GREY_OR_RGB, PHOTOMETRIC.PALETTE)


def _white(page: TiffPage, dtype: np.dtype) -> float | None:
    if dtype.kind == "f":
        return 1
    if dtype.kind == "i" or dtype.itemsize > 2:
        return None
    if isinstance(page.bitspersample, tuple):  # As in RGB565, which tifffile widens to bytes.
        return 255
    return 2**page.bitspersample - 1


def _colours(page: TiffPage) -> np.ndarray:
    """The colour map as N×3 bytes. It should count to 65535, but some writers stop at 255."""
    if page.colormap is None:
        raise ValueError("its colour map is missing")
    colours = page.colormap.T
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def _unmultiplied(values: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """Colours that were stored times their opacity, which is from 0 to 1."""
    colours = values / np.where(opacity > 0, opacity, 1)
    if values.dtype.kind != "f":
        colours = np.rint(colours).clip(None, np.iinfo(values.dtype).max)
    return colours.astype(values.dtype)


def _samples(page: TiffPage) -> np.ndarray:
    """H×W×C, whether the bands lie side by side or in planes."""
    if page.dtype is None or page.dtype.kind not in "buif":
        raise ValueError("its samples are no real numbers")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
    return samples.astype(np.uint8) if samples.dtype == bool else samples


def read_page(page: TiffPage) -> RawImages:
    """A grey, RGB or palette page, upright."""
    values = _samples(page)
    white = _white(page, values.dtype)
    alpha = None
    if _has_opacity(page):
        opaque = white or np.iinfo(values.dtype).max
        opacity = values[..., -1:]
        values = values[..., :-1]
        alpha = to_bytes(opacity, opaque)
        if page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA:
            values = _unmultiplied(values, opacity / opaque)
    # Beside more than 8 bits, a colour map is only how a measurement was shown.
    if page.photometric == PHOTOMETRIC.PALETTE and values.dtype == np.uint8:
        values = _colours(page)[values[..., 0]]
        white = 255
    is_stated = "PhotometricInterpretation" in page.tags or values.dtype == np.uint8
    if page.photometric == PHOTOMETRIC.MINISWHITE and is_stated and white:
        values = white - values
    if white and values.dtype == np.uint8 and white < 255:
        values = to_bytes(values, white)
        white = 255
    return RawImages.of_file(values, white, alpha).upright(_orientation(page))
