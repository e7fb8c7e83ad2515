"""Fonts as banks of bitmaps, centre lines and pictures."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import yaml
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont, ImageOps
from safetensors.torch import load_file, save_file
from torch import Tensor

from timm_hybrids.errors import HybridsError
from timm_hybrids.output.files import staged_file

from .canvas import FAMILY, Chance
from .thinning import centre_lines

BITMAP = 40
LINE_POINTS = 192
_MARGIN = 2
_OUTLINE_SIZE = 48
_COLOUR_SIZE = 109  # The one size that a bitmap emoji font has.
_SYMBOLS = "SYMBOLS"
_THINNED_AT_ONCE = 128
# Emoji of things; not faces, clocks or signs, whose mirror image would be something else.
_EMOJI_OF_THINGS = (
    *range(0x1F300, 0x1F3FB),
    *range(0x1F400, 0x1F500),
    *range(0x1F680, 0x1F6FD),
    *range(0x1F940, 0x1FAE0),
)

Item = TypeVar("Item")


@dataclass(frozen=True)
class FontPackage:
    """`files` is a pattern under the fonts folder. `pictures` marks colour emoji."""

    package: str
    files: str
    license: str
    pictures: bool = False

    def paths(self, root: Path) -> list[Path]:
        paths = sorted(root.glob(self.files))
        if not paths:
            raise HybridsError(f"{root} has no {self.files}; run `apt install {self.package}`.")
        return paths


@dataclass(frozen=True)
class GlyphBank:
    """A row for each character in each font, sorted by script and then by character.

    Args:
        bitmaps: Rows × BITMAP × BITMAP bytes.
        lines: Each bitmap's centre line, as `centre_lines` gives it.
        character_starts: The first row of each character, and then the number of rows.
        script_starts: The first character of each script, and then the number of characters.
        pictures: Emoji, as N×4×BITMAP×BITMAP bytes.
    """

    bitmaps: Tensor
    lines: Tensor
    character_starts: Tensor
    script_starts: Tensor
    pictures: Tensor

    def draw(self, chance: Chance, count: int) -> Tensor:
        """Rows for two views of `count` characters, each view in any font.

        The characters of a family lie near each other in one script.
        """
        # A script that many fonts draw has more to teach.
        rows_by_script = self.character_starts[self.script_starts].diff()
        scripts = chance.pick(rows_by_script.sqrt(), count // FAMILY)[:, None]
        script_sizes = self.script_starts.diff()[scripts]
        longest_step = (script_sizes // FAMILY).clamp(max=6)
        steps = 1 + chance.below(longest_step.expand(-1, FAMILY))
        places = (chance.below(script_sizes) + steps.cumsum(1)) % script_sizes
        characters = (self.script_starts[scripts] + places).flatten().repeat(2)
        font_counts = self.character_starts.diff()[characters]
        return self.character_starts[characters] + chance.below(font_counts)


class _Character(NamedTuple):
    """A private code means another thing in each font, so it goes with its font's number."""

    private_to_font: int
    code: int


def _script(code: int) -> str | None:
    """The script of a symbol or of a letter or digit without accents; for the rest None."""
    character = chr(code)
    category = unicodedata.category(character)
    name = unicodedata.name(character, "")
    is_ascii = code < 128
    if category in ("So", "Sm", "Sc", "Co") or (is_ascii and category.startswith("P")):
        return _SYMBOLS
    if category not in ("Lu", "Ll", "Lo", "Nd") or not name:
        return None
    is_composed = unicodedata.normalize("NFKD", character) != character
    if is_composed and not name.startswith("HANGUL SYLLABLE"):
        return None
    if is_ascii:
        return "ASCII"
    words = 2 if name.startswith(("OLD ", "HANGUL ")) else 1
    return " ".join(name.split()[:words])


def _render(font: ImageFont.FreeTypeFont, code: int, mode: str) -> np.ndarray | None:
    """The glyph, scaled to fill a square, or None if it is blank or a mere dot."""
    size = int(font.size)
    image = Image.new(mode, (3 * size, 3 * size))
    pen = ImageDraw.Draw(image)
    pen.text((size, size), chr(code), "white", font, embedded_color=mode == "RGBA")
    box = image.getbbox()
    if box is None:
        return None
    glyph = image.crop(box)
    side = max(glyph.size)
    if side < size / 4:
        return None
    square = Image.new(mode, (side, side))
    square.paste(glyph, ((side - glyph.width) // 2, (side - glyph.height) // 2))
    inner = BITMAP - 2 * _MARGIN
    square = square.resize((inner, inner), Image.Resampling.BILINEAR)
    return np.asarray(ImageOps.expand(square, _MARGIN))


def _evenly_spread(items: Sequence[Item], most: int) -> list[Item]:
    positions = np.unique(np.linspace(0, len(items) - 1, most).astype(int))
    return [items[position] for position in positions]


def _render_pictures(paths: Sequence[Path]) -> np.ndarray:
    pictures = []
    for path in paths:
        font = ImageFont.truetype(path, _COLOUR_SIZE)
        for code in _EMOJI_OF_THINGS:
            picture = _render(font, code, "RGBA")
            if picture is not None:
                pictures.append(picture)
    channels_last = np.array(pictures, np.uint8).reshape(-1, BITMAP, BITMAP, 4)
    return np.ascontiguousarray(channels_last.transpose(0, 3, 1, 2))


_FontsByCharacter = dict[_Character, list[ImageFont.FreeTypeFont]]


def _index_by_script(paths: Sequence[Path]) -> dict[str, _FontsByCharacter]:
    scripts: dict[str, _FontsByCharacter] = defaultdict(lambda: defaultdict(list))
    for number, path in enumerate(paths):
        font = ImageFont.truetype(path, _OUTLINE_SIZE, layout_engine=ImageFont.Layout.BASIC)
        for code in FT2Font(str(path)).get_charmap():
            script = _script(code)
            if script is None:
                continue
            is_private = unicodedata.category(chr(code)) == "Co"
            character = _Character(private_to_font=number if is_private else 0, code=code)
            scripts[script][character].append(font)
    return scripts


def _render_script(script: str, fonts: _FontsByCharacter) -> list[list[np.ndarray]]:
    """For each character that can be drawn, its bitmaps in several fonts."""
    most_characters = 2500 if script == _SYMBOLS else 250
    most_fonts = 120 if script == "ASCII" else 5
    characters = []
    for character in _evenly_spread(sorted(fonts), most_characters):
        chosen_fonts = _evenly_spread(fonts[character], most_fonts)
        rendered = [_render(font, character.code, "L") for font in chosen_fonts]
        bitmaps = [bitmap for bitmap in rendered if bitmap is not None]
        if bitmaps:
            characters.append(bitmaps)
    return characters


def render_bank(
    packages: Sequence[FontPackage], root: Path, held_out: Sequence[str] = ()
) -> GlyphBank:
    """Up to 250 characters of each script, in up to five fonts; more for ASCII and symbols.

    `held_out` names the scripts that no font may show, by the first word of their characters'
    Unicode names.
    """
    outline_paths = []
    picture_paths = []
    for package in packages:
        if package.pictures:
            picture_paths += package.paths(root)
        else:
            outline_paths += package.paths(root)

    bitmaps = []
    character_starts = [0]
    script_starts = [0]
    for script, fonts in sorted(_index_by_script(outline_paths).items()):
        if script in held_out or len(fonts) < 4 * FAMILY:
            continue
        for character_bitmaps in _render_script(script, fonts):
            bitmaps += character_bitmaps
            character_starts.append(len(bitmaps))
        # Characters that are too few for a family join the next script.
        characters = len(character_starts) - 1
        if characters >= script_starts[-1] + FAMILY:
            script_starts.append(characters)

    stacked = np.stack(bitmaps)
    lines = [
        centre_lines(stacked[start : start + _THINNED_AT_ONCE], LINE_POINTS)
        for start in range(0, len(stacked), _THINNED_AT_ONCE)
    ]
    return GlyphBank(
        bitmaps=torch.from_numpy(stacked),
        lines=torch.from_numpy(np.concatenate(lines)),
        character_starts=torch.tensor(character_starts),
        script_starts=torch.tensor(script_starts),
        pictures=torch.from_numpy(_render_pictures(picture_paths)),
    )


def load_bank(manifest: Path, root: Path, cache: Path) -> GlyphBank:
    """The bank of the fonts that a YAML file lists.

    Rendering takes a minute, so the bank is kept in the folder `cache`.
    """
    content = manifest.read_bytes()
    path = cache / f"glyphs-{hashlib.sha256(content).hexdigest()[:12]}.safetensors"
    if not path.is_file():
        listed = yaml.safe_load(content)
        packages = [FontPackage(**entry) for entry in listed["packages"]]
        bank = render_bank(packages, root, listed.get("held_out", ()))
        with staged_file(path, force=False) as draft:
            save_file(vars(bank), draft)
    return GlyphBank(**load_file(path))
