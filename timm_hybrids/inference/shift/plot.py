"""The picture that goes with a shift report."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from torch import Tensor
from torchvision.utils import make_grid

from ...data.preprocess import decode, to_floats
from ...output.plots import figure
from ...output.sheet import COLUMNS, draw_images, short_name
from ..model_run import ModelRun
from .batch import tested_rows
from .statistics import pixel_statistics


def _draw_histograms(axes: Axes, samples: dict[str, Tensor], title: str) -> None:
    everything = torch.cat(list(samples.values())).double().numpy()
    edges = np.histogram_bin_edges(everything, 25).tolist()
    for label, sample in samples.items():
        axes.hist(sample.numpy(), edges, density=True, alpha=0.6, label=label)
    axes.set(title=title, yticks=[])


def _draw_oddest(canvas: FigureBase, run: ModelRun) -> None:
    assert run.novelty is not None and run.unfamiliar is not None
    oddest = np.argsort(-run.novelty, kind="stable")[:COLUMNS]
    captions = []
    for position in oddest:
        name = short_name(run.data.names[run.rows[position]])
        verdict = "unfamiliar" if run.unfamiliar[position] else "familiar"
        captions.append(f"{name}\n{verdict}, novelty {run.novelty[position]:.1f}")
    images = decode(run.data, run.rows[oddest], run.predictor.preprocessing, warn=False)
    draw_images(canvas, images, captions, "the oddest images")


def shift_plot(run: ModelRun) -> Figure:
    """The images' pixel statistics, over those of any reference, and the oddest images."""
    reference = run.predictor.reference
    rows = tested_rows(run.data, run.rows)
    images = decode(run.data, rows, run.predictor.preprocessing, warn=False)
    canvas, panels = figure(2 if run.novelty is None else 3, 4, size=(2.8, 2.5))

    shown = images[np.random.RandomState(0).permutation(len(images))[:12]]
    grid = make_grid(to_floats(shown).clamp(0, 1), nrow=4, pad_value=0.5)
    panels[0].imshow(grid.permute(1, 2, 0).numpy())
    panels[0].set(title="as the model gets them", xticks=[], yticks=[])

    for axes, (name, values) in zip(panels[1:8], pixel_statistics(images).items(), strict=True):
        samples = {"reference": reference[name]} if reference else {}
        _draw_histograms(axes, samples | {"these images": values}, name)
    panels[1].legend(fontsize=8)

    if run.novelty is not None:
        strip = canvas.add_subfigure(panels[0].get_gridspec()[2, :])
        for axes in panels[8:]:
            axes.remove()
        _draw_oddest(strip, run)
    return canvas
