"""Plots of a model's position embeddings, and of its attention on one image."""

from pathlib import Path

from ..data.dataset import Dataset, select_rows
from ..data.preprocess import decode
from ..errors import HybridsError, option
from ..hub.resolve import as_model, require_weights
from ..inference.run import Device, on_device
from ..output import plots
from ..output.files import OutputFolder, check_output, pictures_only, staged_folder
from ..studies.inside import pictures
from .running import inputs_of, with_background

_NAMES = ("attention.png", "layer_attention.png", "position_similarity.png")
_LAYOUT = OutputFolder(_NAMES, pictures_only(*_NAMES))


def inspect(
    name: str,
    data: Dataset,
    out: Path,
    split: str | None,
    index: int,
    background: str | None,
    device: Device,
    force: bool,
) -> list[Path]:
    """Writes the plots that apply to the model, and returns their paths."""
    inputs = inputs_of(name, data)
    check_output(out, force, _LAYOUT, inputs=inputs)
    model, rows = as_model(name), select_rows(data, split)
    known = with_background(require_weights(model), background)
    if index >= len(rows):
        raise HybridsError(f"{option('index', index)} is past the last of {len(rows)} images.")
    drawn = pictures(on_device(model, device), decode(data, [rows[index]], known)[0], known)
    if not drawn:
        raise HybridsError(f"{name} has no position embedding or attention that inspect can draw.")
    with staged_folder(out, force, _LAYOUT, inputs=inputs) as folder:
        for file, canvas in drawn.items():
            plots.write(canvas, folder / file)
    return [out / file for file in drawn]
