"""The picture that goes with a shift report."""

from dataclasses import replace

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torchvision.utils import make_grid

from ..data.dataset import Dataset
from ..data.preprocess import decode
from ..data.splits import one_per_group
from ..plots import figure
from ..weights.provenance import origin_of
from .statistics import MOST_IMAGES, pixel_statistics


def shift_plot(model: nn.Module, data: Dataset, rows: np.ndarray, background: str | None = None) -> Figure:
    """The images' pixel statistics, over those of the reference where there is one."""
    origin = origin_of(model)
    known = replace(origin.contract.preprocessing, background=background or origin.contract.preprocessing.background)
    images = decode(data, one_per_group(data, rows, MOST_IMAGES), known)
    canvas, panels = figure(2, 4, size=(2.8, 2.3))
    for axes, (name, values) in zip(panels[1:], pixel_statistics(images).items(), strict=True):
        samples = {**({"reference": origin.reference[name]} if origin.reference else {}), "these images": values}
        edges = np.histogram_bin_edges(torch.cat(list(samples.values())).double(), 25).tolist()
        for label, sample in samples.items():
            axes.hist(sample.numpy(), edges, density=True, alpha=0.6, label=label)
        axes.set(title=name, yticks=[])
    panels[1].legend(fontsize=8)
    panels[0].imshow(make_grid(images[:12], nrow=4, pad_value=128).permute(1, 2, 0))
    panels[0].set(title="as the model gets them", xticks=[], yticks=[])
    return canvas
