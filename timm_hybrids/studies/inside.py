"""Pictures of what a model has learnt: its position embeddings and its attention."""

from pathlib import Path
from typing import Any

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
from ..output.plots import figure, plain, write

_NAMES = ("attention.png", "layer_attention.png", "position_similarity.png")
_LAYOUT = OutputFolder(_NAMES, pictures_only(*_NAMES))


def attention_weights(
    model: nn.Module, image: Tensor, known: Preprocessing
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Each attention's queries × keys matrix, averaged over heads, and the grid of EdgeViT's sampled tokens."""
    weights: dict[str, Tensor] = {}
    grids: dict[str, Any] = {}
    model = eval_view(model)
    for name, part in model.named_modules():

        def keep_weights(
            _: nn.Module, inputs: tuple[Tensor, ...], name: str = name, part: Any = part
        ) -> None:
            q, k, _v = (
                part.qkv(inputs[0][0]).unflatten(1, (3, part.num_heads, -1)).permute(1, 2, 0, 3)
            )
            weights[name] = (
                (part.q_norm(q) @ part.k_norm(k).mT * part.scale).softmax(-1).mean(0).cpu()
            )

        def keep_grid(_: nn.Module, inputs: tuple[Tensor, ...], name: str = name) -> None:
            grids[f"{name}.attn"] = inputs[0].shape[1:3]

        if isinstance(part, Attention):
            part.register_forward_pre_hook(keep_weights)
        elif isinstance(part, SparseAttention):
            part.norm1.register_forward_pre_hook(keep_grid)
    logits(model, image[None], known)
    return weights, grids


def _positions(model: Any) -> Figure:
    rows, columns = model.patch_embed.grid_size
    table = F.normalize(model.pos_embed.detach().cpu()[0, -rows * columns :], dim=1)
    step = -(-max(rows, columns) // 14)
    similarity = (table @ table.T).view(rows, columns, rows, columns)[::step, ::step]
    tiles = (
        F.pad(similarity, (0, 1, 0, 1), value=torch.nan)
        .permute(0, 2, 1, 3)
        .flatten(2)
        .flatten(0, 1)
    )
    canvas, (axes,) = figure(size=(5.6, 4.8))
    canvas.colorbar(
        axes.imshow(tiles[:-1, :-1], cmap="RdBu_r", vmin=-1, vmax=1), label="cosine similarity"
    )
    axes.set(title="Each tile: one position against all", xticks=[], yticks=[])
    return canvas


def _over_image(
    model: Any, image: Tensor, weights: dict[str, Tensor], grids: dict[str, Any]
) -> Figure:
    columns = min(5, len(weights) + 1)
    canvas, panels = figure(-(-(len(weights) + 1) // columns), columns, size=(2.4, 2.6))
    picture, prefix = (
        image.expand(3, -1, -1).permute(1, 2, 0),
        getattr(model, "num_prefix_tokens", 0),
    )
    for axes in panels:
        axes.axis("off")
    panels[0].imshow(picture)
    for axes, (name, matrix) in zip(panels[1:], weights.items(), strict=False):
        grid = grids.get(name) or model.patch_embed.grid_size
        received = (matrix[0, prefix:] if prefix else matrix.mean(0)).view(grid)
        axes.imshow(picture)
        axes.imshow(received, cmap="inferno", alpha=0.7, vmin=0, extent=axes.images[0].get_extent())
        axes.set_title(plain(name.removesuffix(".attn").removesuffix(".sparse")), fontsize=9)
    sampled = (
        "Mean attention received among the sampled tokens" if grids else "Mean attention received"
    )
    canvas.suptitle(f"{'Attention of the class token' if prefix else sampled} (brighter is more)")
    return canvas


def _over_layers(weights: Tensor) -> Figure:
    canvas, (axes,) = figure()
    axes.bar([str(index) for index in range(len(weights))], weights)
    axes.set(xlabel="block", ylabel="attention", title="Layer-wise class-token attention")
    return canvas


def _pictures(model: Any, image: Tensor, known: Preprocessing) -> dict[str, Figure]:
    """The plots that apply to this model, by file name. `image` is C×H×W bytes."""
    weights, grids = attention_weights(model, image, known)
    on_grid = hasattr(getattr(model, "patch_embed", None), "grid_size")
    drawn = {}
    if isinstance(getattr(getattr(model, "lca", None), "attn", None), LastTokenAttention):
        drawn["layer_attention.png"] = _over_layers(weights.pop("lca.attn")[-1])
    if on_grid and getattr(model, "pos_embed", None) is not None:
        drawn["position_similarity.png"] = _positions(model)
    if weights and (on_grid or grids):
        drawn["attention.png"] = _over_image(model, image, weights, grids)
    return drawn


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
    model, rows = as_model(name), select_rows(data, split)
    known = with_background(require_weights(model), background)
    if index >= len(rows):
        raise HybridsError(f"{option('index', index)} is past the last of {len(rows)} images.")
    drawn = _pictures(on_device(model, device), decode(data, [rows[index]], known)[0], known)
    if not drawn:
        raise HybridsError(f"{name} has no position embedding or attention that inspect can draw.")
    with staged_folder(out, force, _LAYOUT, inputs=inputs) as folder:
        for file, canvas in drawn.items():
            write(canvas, folder / file)
    return [out / file for file in drawn]
