"""Fonts as banks of bitmaps, centre lines and pictures."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import yaml
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont, ImageOps
from safetensors.torch import load_file, save_file
from scipy import ndimage
from torch import Tensor

from timm_hybrids.errors import HybridsError
from timm_hybrids.output.files import staged_file

from .canvas import FAMILY, Chance

BITMAP, LINE_POINTS = 40, 192
_COLOUR_SIZE = 109  # The one size that a bitmap emoji font has.
_SYMBOLS = "SYMBOLS"


@dataclass(frozen=True)
class FontPackage:
    """`files` is a pattern under the fonts folder. `pictures` marks colour emoji."""

    package: str
    files: str
    license: str
    pictures: bool = False

    def paths(self, root: Path) -> list[Path]:
        if found := sorted(root.glob(self.files)):
            return found
        raise HybridsError(f"{root} has no {self.files}; run `apt install {self.package}`.")


@dataclass(frozen=True)
class GlyphBank:
    """Rows are sorted by script and character; the `*_starts` say where each begins, and where the last ends."""

    bitmaps: Tensor
    lines: Tensor
    character_starts: Tensor
    script_starts: Tensor
    pictures: Tensor

    def draw(self, chance: Chance, count: int) -> Tensor:
        """Rows for two views of `count` characters, each view in any font. A family shares its script."""
        sizes, fonts = self.script_starts.diff(), self.character_starts.diff()
        # A script that many fonts draw has more to teach.
        scripts = chance.pick(
            self.character_starts[self.script_starts].diff().sqrt(), count // FAMILY
        )[:, None]
        steps = 1 + chance.below((sizes[scripts] // FAMILY).clamp(max=6).expand(-1, FAMILY))
        places = (chance.below(sizes[scripts]) + steps.cumsum(1)) % sizes[scripts]
        characters = (self.script_starts[scripts] + places).flatten().repeat(2)
        return self.character_starts[characters] + chance.below(fonts[characters])


def _script(code: int) -> str | None:
    kind, name = unicodedata.category(chr(code)), unicodedata.name(chr(code), "")
    if kind in ("So", "Sm", "Sc", "Co") or (code < 128 and kind[0] == "P"):
        return _SYMBOLS
    plain = unicodedata.normalize("NFKD", chr(code)) == chr(code) or name.startswith(
        "HANGUL SYLLABLE"
    )
    if kind not in ("Lu", "Ll", "Lo", "Nd") or not name or not plain:
        return None
    return (
        "ASCII"
        if code < 128
        else " ".join(name.split()[: 2 if name.startswith(("OLD ", "HANGUL ")) else 1])
    )


def _render(font: ImageFont.FreeTypeFont, code: int, mode: str) -> np.ndarray | None:
    """The glyph, scaled to fill a square."""
    size = int(font.size)
    image = Image.new(mode, (3 * size, 3 * size))
    ImageDraw.Draw(image).text(
        (size, size), chr(code), "white", font, embedded_color=mode == "RGBA"
    )
    if (box := image.getbbox()) is None or max(box[2] - box[0], box[3] - box[1]) < size / 4:
        return None
    glyph = image.crop(box)
    square = Image.new(mode, (max(glyph.size),) * 2)
    square.paste(glyph, ((square.width - glyph.width) // 2, (square.height - glyph.height) // 2))
    return np.asarray(
        ImageOps.expand(square.resize((BITMAP - 4,) * 2, Image.Resampling.BILINEAR), 2)
    )


def _ring(ink: np.ndarray) -> list[np.ndarray]:
    """Each pixel's eight neighbours, clockwise from the top."""
    steps = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))
    return [np.roll(ink, (-down, -right), (1, 2)) for down, right in steps]


def _branches(ring: list[np.ndarray]) -> np.ndarray:
    return np.add.reduce([~ring[index - 1] & ring[index] for index in range(8)], dtype=np.uint8)


def _centre_lines(bitmaps: np.ndarray) -> np.ndarray:
    """Zhang and Suen's thinning, as N×LINE_POINTS×3: x, y and the number of the piece between junctions."""
    ink = bitmaps > 96
    for turn in [0, 4] * 5:
        ring = _ring(ink)
        north, east, south, west = (ring[(index + turn) % 8] for index in (0, 2, 4, 6))
        around = np.add.reduce(ring, dtype=np.uint8)
        ink &= ~(
            (around >= 3)
            & (around <= 6)
            & (_branches(ring) == 1)
            & ~(east & south & (north | west))
        )
    junctions = ndimage.maximum_filter(ink & (_branches(_ring(ink)) > 2), (1, 3, 3))
    lines = np.zeros((len(ink), LINE_POINTS, 3), np.uint8)
    for line, thin, joints, bitmap in zip(lines, ink, junctions, bitmaps, strict=True):
        pieces = ndimage.maximum_filter(ndimage.label(thin & ~joints, np.ones((3, 3)))[0], 3)
        y, x = np.nonzero(thin if thin.any() else bitmap)
        line[:] = np.stack([x, y, pieces[y, x]], 1)[
            np.linspace(0, len(x) - 1, LINE_POINTS).round().astype(int)
        ]
    return lines


def _spread(items: Sequence[int], most: int) -> list[int]:
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, most).astype(int))]


def _pictures(paths: Sequence[Path]) -> np.ndarray:
    """Drawings of things; not faces, clocks or signs, whose mirror image would be something else."""
    things = {
        *range(0x1F300, 0x1F3FB),
        *range(0x1F400, 0x1F500),
        *range(0x1F680, 0x1F6FD),
        *range(0x1F940, 0x1FAE0),
    }
    drawn = []
    for path in paths:
        font = ImageFont.truetype(path, _COLOUR_SIZE)
        drawn += [_render(font, code, "RGBA") for code in sorted(things)]
    kept = [picture for picture in drawn if picture is not None]
    return np.array(kept, np.uint8).reshape(-1, BITMAP, BITMAP, 4).transpose(0, 3, 1, 2)


def render_bank(
    packages: Sequence[FontPackage], root: Path, held_out: Sequence[str] = ()
) -> GlyphBank:
    """Up to 250 characters of each script, in up to five fonts; more for ASCII and symbols.

    `held_out` names scripts, by the first word of their characters' Unicode names, that no font may show.
    """
    scripts: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    fonts = []
    for number, path in enumerate(
        path for one in packages if not one.pictures for path in one.paths(root)
    ):
        fonts.append(ImageFont.truetype(path, 48, layout_engine=ImageFont.Layout.BASIC))
        for code in FT2Font(str(path)).get_charmap():
            if (script := _script(code)) and script not in held_out:
                # A private code means another thing in each font.
                private = unicodedata.category(chr(code)) == "Co"
                scripts[script][code + (number << 24 if private else 0)].append(number)
    bitmaps, character_starts, script_starts = [], [0], [0]
    for script, characters in sorted(scripts.items()):
        if len(characters) < 4 * FAMILY:
            continue
        for key in _spread(sorted(characters), 2500 if script == _SYMBOLS else 250):
            chosen = _spread(characters[key], 120 if script == "ASCII" else 5)
            bitmaps += [
                one
                for font in chosen
                if (one := _render(fonts[font], key % 2**24, "L")) is not None
            ]
            if len(bitmaps) > character_starts[-1]:
                character_starts.append(len(bitmaps))
        if len(character_starts) - 1 >= script_starts[-1] + FAMILY:
            script_starts.append(len(character_starts) - 1)
    stack = np.stack(bitmaps)
    lines = np.concatenate(
        [_centre_lines(stack[start : start + 128]) for start in range(0, len(stack), 128)]
    )
    pictures = _pictures([path for one in packages if one.pictures for path in one.paths(root)])
    arrays = stack, lines, np.array(character_starts), np.array(script_starts), pictures
    return GlyphBank(*(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays))


def load_bank(manifest: Path, root: Path, cache: Path) -> GlyphBank:
    """The bank of the fonts that a YAML file lists. Rendering takes a minute, so it is kept in the folder `cache`."""
    listed = manifest.read_bytes()
    path = cache / f"glyphs-{hashlib.sha256(listed).hexdigest()[:12]}.safetensors"
    if not path.is_file():
        fonts = yaml.safe_load(listed)
        bank = render_bank(
            [FontPackage(**one) for one in fonts["packages"]], root, fonts.get("held_out", ())
        )
        with staged_file(path, force=False) as draft:
            save_file(vars(bank), draft)
    return GlyphBank(**load_file(path))
