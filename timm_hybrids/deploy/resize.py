"""A contract's resizing, cropping and padding as tensor operations, for images of any size.

It gives the bytes that Pillow gives, by doing Pillow's fixed-point arithmetic in float64: one matrix for the columns
and one for the rows, each followed by rounding. A runtime's own Resize differs enough to change predictions.
"""

import math
import random
from collections.abc import Callable

import torch
from PIL import Image, ImageColor
from torch import Tensor, nn

from ..contracts import Preprocessing
from ..errors import HybridsError, some

_ONE = 2**22  # Pillow's unit for filter weights.


def _sinc(x: Tensor) -> Tensor:
    angle = x * x.new_tensor(math.pi)
    return torch.where(x == 0, 1.0, angle.sin() / angle)


def _cubic(x: Tensor) -> Tensor:
    x = x.abs()
    return torch.where(
        x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2)
    )


def _pillow_reorders() -> bool:
    """Whether Pillow resizes rows first where they shrink much more than the columns. Older releases do not."""
    image = Image.frombytes("L", (8, 32), random.Random(0).randbytes(8 * 32))
    return image.resize((12, 12)) != image.resize((12, 32)).resize((12, 12))


_FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bicubic": _cubic,
    "bilinear": lambda x: (1 - x.abs()).clamp(min=0),
    "lanczos": lambda x: _sinc(x) * _sinc(x / 3) * (x.abs() < 3),
}


def pixel_dtype(how: Preprocessing) -> torch.dtype:
    return torch.float32 if how.levels and how.pixel_type != "8-bit" else torch.uint8


class Resize(nn.Module):
    """From N×H×W×C pixels (grey, grey and alpha, RGB or RGBA) to the model's N×C×H×W in 0..1.

    It takes bytes, or float32 in the training images' own units where those were wider. Alpha goes up to 255 in both.
    """

    picks: Tensor
    opacity: Tensor
    background: Tensor
    luma: Tensor
    fill: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        if preprocessing.channels not in (1, 3):
            raise HybridsError(
                f"Images have 1 or 3 channels, but the model takes {preprocessing.channels}."
            )
        if preprocessing.interpolation not in _FILTERS:
            raise HybridsError(
                f"A file can resize with {some(_FILTERS)}, but not {preprocessing.interpolation}."
            )
        self.preprocessing, self.reorders = preprocessing, _pillow_reorders()
        fill = [
            round(255 * mean) if preprocessing.crop_mode == "border" else 0
            for mean in preprocessing.mean
        ]
        # By the number of channels: where red, green, blue and alpha are, and the least that alpha can be.
        self.register_buffer(
            "picks", torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 2, 0], [0, 1, 2, 3]])
        )
        self.register_buffer("opacity", torch.tensor([255.0, 0.0, 255.0, 0.0]))
        self.register_buffer(
            "background", torch.tensor(ImageColor.getrgb(preprocessing.background)[:3]).float()
        )
        self.register_buffer("luma", torch.tensor([[19595.0], [38470.0], [7471.0]]) / 2**16)
        self.register_buffer("fill", torch.tensor(fill).float().view(-1, 1, 1))

    def _colours(self, images: Tensor) -> Tensor:
        kind = torch.full((1,), images.shape[3] - 1)
        rgba = images.index_select(3, self.picks.index_select(0, kind)[0]).float()
        alpha = (
            torch.maximum(rgba[..., 3:], self.opacity.index_select(0, kind)).clamp(max=255) / 255
        )
        rgb, levels, grey = (
            rgba[..., :3],
            self.preprocessing.levels,
            self.preprocessing.channels == 1,
        )
        if levels:
            rgb = ((rgb - levels[0]) * (255 / (levels[1] - levels[0]))).clamp(0, 255)
        rgb = self._rounded(self.background + (rgb - self.background) * alpha)
        return self._rounded(rgb @ self.luma) if grey else rgb

    def _rounded(self, values: Tensor) -> Tensor:
        """To bytes, unless the model has levels: its images are resized as floats."""
        return values if self.preprocessing.levels else (values + 0.5).floor().clamp(0, 255)

    def _resized(self, sides: Tensor) -> Tensor:
        """The height and width that timm's transform resizes to, before it crops or pads."""
        how = self.preprocessing
        wanted = [math.floor(side / how.crop_pct) for side in how.size]
        scaled = sides.new_tensor(wanted)
        if how.crop_mode == "squash":
            return scaled
        if how.crop_mode == "border":
            return (sides / (sides / scaled).max()).round().clamp(min=1)
        if wanted[0] == wanted[1]:
            return (scaled * sides / sides.min()).floor()
        return (sides / (sides / scaled).min()).round()

    def _matrix(self, given: int, resized: Tensor, kept: int, axis: int) -> tuple[Tensor, Tensor]:
        """The weights along one side, with the given cells on `axis`, and which kept cells are inside the image.

        ONNX Runtime 1.17 would fuse a transpose into the product, and then lack that kernel in float64.
        """
        spare = resized - kept
        cells = torch.arange(kept).double() + torch.where(
            spare < 0, (spare / 2).ceil(), (spare / 2).round()
        )
        inside = (cells >= 0) & (cells < resized)
        scale = torch.scalar_tensor(given, dtype=torch.float64) / resized
        centres = ((torch.minimum(cells.clamp(min=0), resized - 1) + 0.5) * scale).unsqueeze(axis)
        sources = torch.arange(given).double().unsqueeze(1 - axis)
        weights = _FILTERS[self.preprocessing.interpolation](
            (sources - centres + 0.5) * (1 / scale.clamp(min=1))
        )
        return (weights / weights.sum(axis, keepdim=True) * _ONE).round() / _ONE, inside

    def forward(self, images: Tensor) -> Tensor:
        sides = torch.stack(
            [torch.scalar_tensor(side, dtype=torch.float64) for side in images.shape[1:3]]
        )
        resized, size = self._resized(sides), self.preprocessing.size
        down, rows = self._matrix(images.shape[1], resized[0], size[0], axis=1)
        across, columns = self._matrix(images.shape[2], resized[1], size[1], axis=0)
        x = self._colours(images).permute(0, 3, 1, 2).double()
        y = self._rounded(down @ self._rounded(x @ across))
        if self.reorders:
            lost = sides - resized
            y = torch.where(
                lost[0] > 2 * lost[1].clamp(min=0),
                self._rounded(self._rounded(down @ x) @ across),
                y,
            )
        return torch.where(rows[:, None] & columns, y.float().clamp(0, 255), self.fill) / 255
