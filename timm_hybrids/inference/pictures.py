"""The pictures that `predict` writes."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from ..contracts import Preprocessing
from ..data.dataset import Dataset, folder_name
from ..data.preprocess import decode
from ..output.files import OutputFolder
from .predictions import Predictions
from .sheet import COLUMNS, image_sheet, short_name

MOST_SHOWN, _MAKER = 4 * COLUMNS, "timm_hybrids"


def _is_ours(folder: Path) -> bool:
    """Every map there names this program."""

    def maker(path: Path) -> object:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.info.get("Software")

    return all(maker(path) == _MAKER for path in folder.glob("*.map.png"))


MAPS = OutputFolder(("*.map.png",), _is_ours)


def error_sheet(
    found: Predictions, data: Dataset, rows: np.ndarray, preprocessing: Preprocessing
) -> Figure:
    table = found.predictions
    wrong = [
        place
        for place, row in enumerate(table)
        if found.scores and row.true_label not in (None, row.label)
    ]
    chosen = sorted(
        wrong or range(len(table)),
        key=lambda place: table[place].probability or 0,
        reverse=bool(wrong),
    )
    chosen, captions = chosen[:MOST_SHOWN], []
    for row in (table[place] for place in chosen):
        truth = "" if row.true_label is None else f"\ntrue: {row.true_label[:16]}"
        captions.append(f"{short_name(row.image)}\n{row.label[:16]} {row.probability:.1%}{truth}")
    title = (
        f"the {len(chosen)} most confident of {len(wrong)} errors"
        if wrong
        else "the least sure images"
    )
    return image_sheet(decode(data, rows[chosen], preprocessing, warn=False), captions, title)


def map_sheet(
    found: Predictions,
    data: Dataset,
    rows: np.ndarray,
    preprocessing: Preprocessing,
    maps: Sequence,
    limit: float,
) -> Figure:
    """The oddest images under their maps, which start to show at two thirds of the threshold, `limit`."""
    table = found.predictions
    chosen = sorted(range(len(table)), key=lambda place: -(table[place].novelty or 0))[:MOST_SHOWN]
    captions = [
        f"{short_name(row.image)}\n{row.label[:16]}, novelty {row.novelty:.1f}"
        for row in map(table.__getitem__, chosen)
    ]
    heat = [((np.asarray(maps[place]) / limit - 2 / 3) / (4 / 3)).clip(0, 1) for place in chosen]
    return image_sheet(
        decode(data, rows[chosen], preprocessing, warn=False), captions, "the oddest images", heat
    )


def write_maps(
    folder: Path, names: Sequence[str], maps: Iterable[np.ndarray], limit: float
) -> None:
    """Grey PNGs on one scale: mid grey is the threshold, `limit`. The number in front keeps like names apart."""
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", _MAKER)
    for number, (name, values) in enumerate(zip(names, maps, strict=True)):
        stem = folder_name("_".join(Path(name).with_suffix("").parts[-2:]).strip("/_")[-60:])
        picture = Image.fromarray((127.5 * values / limit).round().clip(0, 255).astype(np.uint8))
        picture.save(folder / f"{number:0{len(str(len(names)))}d}_{stem}.map.png", pnginfo=text)
