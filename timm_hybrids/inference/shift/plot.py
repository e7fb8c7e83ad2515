"""The picture that goes with a shift report."""

import numpy as np
import torch
from matplotlib.figure import Figure
from torchvision.utils import make_grid

from ...data.dataset import Dataset
from ...data.preprocess import decode, to_floats
from ...output.plots import figure
from ..sheet import COLUMNS, draw_images, short_name
from .batch import tested_rows
from .statistics import pixel_statistics
from .watch import Watch


def shift_plot(data: Dataset, rows: np.ndarray, watch: Watch, rate: float) -> Figure:
    """The images' pixel statistics, over those of the reference where there is one, and the oddest images."""
    images = decode(data, tested_rows(data, rows), watch.preprocessing, warn=False)
    canvas, panels = figure(3 if watch.threshold else 2, 4, size=(2.8, 2.5))
    for axes, (name, values) in zip(panels[1:8], pixel_statistics(images).items(), strict=True):
        samples = {
            **({"reference": watch.reference[name]} if watch.reference else {}),
            "these images": values,
        }
        edges = np.histogram_bin_edges(
            torch.cat(list(samples.values())).double().numpy(), 25
        ).tolist()
        for label, sample in samples.items():
            axes.hist(sample.numpy(), edges, density=True, alpha=0.6, label=label)
        axes.set(title=name, yticks=[])
    panels[1].legend(fontsize=8)
    spread = images[np.random.RandomState(0).permutation(len(images))[:12]]
    panels[0].imshow(make_grid(to_floats(spread), nrow=4, pad_value=0.5).permute(1, 2, 0).numpy())
    panels[0].set(title="as the model gets them", xticks=[], yticks=[])
    if watch.threshold:
        strip = canvas.add_subfigure(panels[0].get_gridspec()[2, :])
        for axes in panels[8:]:
            axes.remove()
        novelty, positions = watch.novelty().topk(min(COLUMNS, len(rows)))
        oddest, flags = rows[positions.numpy()], novelty > watch.threshold.at(rate)
        captions = [
            f"{short_name(data.names[row])}\n{'unfamiliar' if flagged else 'familiar'}, novelty {value:.1f}"
            for row, value, flagged in zip(oddest, novelty, flags, strict=True)
        ]
        draw_images(
            strip,
            decode(data, oddest, watch.preprocessing, warn=False),
            captions,
            "the oddest images",
        )
    return canvas
