"""Pictures of what a model has learnt: its position embeddings and its attention."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from timm.layers import Attention
from torch import Tensor, nn

from ..api.running import inputs_of, with_background
from ..contracts import Preprocessing
from ..data.dataset import Dataset, select_rows
from ..data.preprocess import decode
from ..errors import HybridsError, option
from ..hub.resolve import as_model, require_weights
from ..inference.run import Device, eval_view, logits, on_device
from ..models.ceit import LastTokenAttention
from ..models.edgevit import SparseAttention
from ..output.files import OutputFolder, check_output, pictures_only, staged_folder
from ..output.marks import write_picture
from ..output.plots import figure, plain
from ..weights.provenance import bare
from ..weights.timm_types import TimmModel

_NAMES = ("attention.png", "layer_attention.png", "position_similarity.png")
_LAYOUT = OutputFolder(_NAMES, pictures_only(*_NAMES))
_MOST_TILES_A_SIDE = 14
_MOST_PANELS_A_ROW = 5


class RecordedAttention(NamedTuple):
    """Both are by the name of the attention module.

    `weights` has queries × keys, averaged over heads. `sampled_grids` has the rows and columns of
    the tokens that EdgeViT samples.
    """

    weights: dict[str, Tensor]
    sampled_grids: dict[str, tuple[int, ...]]


def record_attention(
    model: nn.Module, image: Tensor, preprocessing: Preprocessing
) -> RecordedAttention:
    recorded = RecordedAttention(weights={}, sampled_grids={})

    def keep_weights(name: str, attention: Attention, inputs: tuple[Tensor, ...]) -> None:
        # Fused attention never forms the weights, so they are computed again here.
        tokens = inputs[0][0]
        projected = attention.qkv(tokens).unflatten(1, (3, attention.num_heads, -1))
        queries, keys, _ = projected.permute(1, 2, 0, 3)
        scores = attention.q_norm(queries) @ attention.k_norm(keys).mT * attention.scale
        recorded.weights[name] = scores.softmax(-1).mean(0).cpu()

    def keep_grid(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        recorded.sampled_grids[name] = tuple(inputs[0].shape[1:3])

    model = eval_view(model)  # The hooks go on this view, and leave the caller's model alone.
    for name, module in model.named_modules():
        if isinstance(module, Attention):
            module.register_forward_pre_hook(partial(keep_weights, name))
        elif isinstance(module, SparseAttention):
            module.norm1.register_forward_pre_hook(partial(keep_grid, f"{name}.attn"))
    logits(model, image[None], preprocessing)
    return recorded


def _position_similarity(model: TimmModel) -> Figure:
    rows, columns = model.patch_embed.grid_size
    positions = model.pos_embed.detach().cpu()[0, -rows * columns :]
    positions = F.normalize(positions, dim=1)
    similarity = (positions @ positions.T).view(rows, columns, rows, columns)
    step = math.ceil(max(rows, columns) / _MOST_TILES_A_SIDE)
    # NaN is drawn as a gap between the tiles.
    tiles = F.pad(similarity[::step, ::step], (0, 1, 0, 1), value=torch.nan)
    mosaic = tiles.permute(0, 2, 1, 3).flatten(2).flatten(0, 1)
    canvas, (axes,) = figure(size=(5.6, 4.8))
    shown = axes.imshow(mosaic[:-1, :-1], cmap="RdBu_r", vmin=-1, vmax=1)
    canvas.colorbar(shown, label="cosine similarity")
    axes.set(title="Each tile: one position against all", xticks=[], yticks=[])
    return canvas


def _attention_over_image(model: TimmModel, image: Tensor, attention: RecordedAttention) -> Figure:
    panel_count = len(attention.weights) + 1
    columns = min(_MOST_PANELS_A_ROW, panel_count)
    canvas, panels = figure(math.ceil(panel_count / columns), columns, size=(2.4, 2.6))
    for axes in panels:
        axes.axis("off")
    picture = image.expand(3, -1, -1).permute(1, 2, 0)
    panels[0].imshow(picture)

    prefix_tokens = getattr(model, "num_prefix_tokens", 0)
    for axes, (name, weights) in zip(panels[1:], attention.weights.items(), strict=False):
        received = weights[0, prefix_tokens:] if prefix_tokens else weights.mean(0)
        grid = attention.sampled_grids.get(name) or model.patch_embed.grid_size
        extent = axes.imshow(picture).get_extent()
        axes.imshow(received.view(grid), cmap="inferno", alpha=0.7, vmin=0, extent=extent)
        axes.set_title(plain(name.removesuffix(".attn").removesuffix(".sparse")), fontsize=9)

    if prefix_tokens:
        title = "Attention of the class token"
    elif attention.sampled_grids:
        title = "Mean attention received among the sampled tokens"
    else:
        title = "Mean attention received"
    canvas.suptitle(f"{title} (brighter is more)")
    return canvas


def _attention_over_layers(weights: Tensor) -> Figure:
    canvas, (axes,) = figure()
    axes.bar([str(index) for index in range(len(weights))], weights)
    axes.set(xlabel="block", ylabel="attention", title="Layer-wise class-token attention")
    return canvas


def _pictures(model: TimmModel, image: Tensor, preprocessing: Preprocessing) -> dict[str, Figure]:
    """The plots that apply to this model, by file name. `image` is C×H×W."""
    attention = record_attention(model, image, preprocessing)
    has_patch_grid = hasattr(getattr(model, "patch_embed", None), "grid_size")
    layer_attention = getattr(getattr(model, "lca", None), "attn", None)
    pictures = {}
    if isinstance(layer_attention, LastTokenAttention):
        # Its tokens are layers, which have no place on the image.
        weights = attention.weights.pop("lca.attn")
        pictures["layer_attention.png"] = _attention_over_layers(weights[-1])
    if has_patch_grid and getattr(model, "pos_embed", None) is not None:
        pictures["position_similarity.png"] = _position_similarity(model)
    if attention.weights and (has_patch_grid or attention.sampled_grids):
        pictures["attention.png"] = _attention_over_image(model, image, attention)
    return pictures


def write_pictures(
    name: str,
    data: Dataset,
    out: Path,
    *,
    split: str | None,
    index: int,
    background: str | None,
    device: Device,
    force: bool,
) -> list[Path]:
    """Writes the plots that apply to the model, and returns their paths."""
    inputs = inputs_of(name, data)
    check_output(out, force, _LAYOUT, inputs=inputs)
    model = as_model(name)
    rows = select_rows(data, split)
    preprocessing = with_background(require_weights(model), background)
    if index >= len(rows):
        raise HybridsError(f"{option('index', index)} is past the last of {len(rows)} images.")
    image = decode(data, [rows[index]], preprocessing)[0]
    pictures = _pictures(bare(on_device(model, device)), image, preprocessing)
    if not pictures:
        raise HybridsError(f"{name} has no position embedding or attention that inspect can draw.")
    with staged_folder(out, force, _LAYOUT, inputs=inputs) as folder:
        for file, canvas in pictures.items():
            write_picture(canvas, folder / file)
    return [out / file for file in pictures]
