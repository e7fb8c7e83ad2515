"""A contract's resizing, cropping and padding as tensor operations, for images of any size.

It gives the bytes that Pillow gives, by doing Pillow's fixed-point arithmetic in float64: one
matrix for the columns and one for the rows, each followed by rounding. A runtime's own Resize
differs enough to change predictions.
"""

import math
import random
from collections.abc import Callable

import torch
from PIL import Image, ImageColor
from torch import Tensor, nn

from ..contracts import Preprocessing
from ..errors import HybridsError, some

_ONE = 2**22  # Pillow's fixed-point 1, for filter weights.


def _sinc(x: Tensor) -> Tensor:
    angle = x * x.new_tensor(math.pi)
    return torch.where(x == 0, 1.0, angle.sin() / angle)


def _cubic(x: Tensor) -> Tensor:
    x = x.abs()
    near = (1.5 * x - 2.5) * x * x + 1
    far = (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2)
    return torch.where(x < 1, near, far)


_FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bicubic": _cubic,
    "bilinear": lambda x: (1 - x.abs()).clamp(min=0),
    "lanczos": lambda x: _sinc(x) * _sinc(x / 3) * (x.abs() < 3),
}


def _pillow_reorders() -> bool:
    """Whether Pillow resizes rows first where they shrink much more. Older releases do not."""
    image = Image.frombytes("L", (8, 32), random.Random(0).randbytes(8 * 32))
    return image.resize((12, 12)) != image.resize((12, 32)).resize((12, 12))


def pixel_dtype(how: Preprocessing) -> torch.dtype:
    return torch.float32 if how.levels and how.pixel_type != "8-bit" else torch.uint8


def _stretched(values: Tensor, levels: tuple[float, float]) -> Tensor:
    """With black at 0 and white at 255."""
    black, white = levels
    return (values - black) * (255 / (white - black))


class Resize(nn.Module):
    """From N×H×W×C pixels (grey, grey and alpha, RGB or RGBA) to the model's N×C×H×W in 0..1.

    It takes bytes, or float32 in the training images' own units where those were wider. Alpha goes
    up to 255 in both.
    """

    def __init__(self, how: Preprocessing) -> None:
        super().__init__()
        if how.channels not in (1, 3):
            raise HybridsError(f"Images have 1 or 3 channels, but the model takes {how.channels}.")
        if how.interpolation not in _FILTERS:
            raise HybridsError(
                f"A file can resize with {some(_FILTERS)}, but not {how.interpolation}."
            )
        self.preprocessing = how
        self.levels_before = None if how.levels_last else how.levels
        self.levels_after = how.levels if how.levels_last else None
        self.reorders = _pillow_reorders()
        # By the number of channels: where red, green, blue and alpha are, and alpha's least value.
        rgba_places = [[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 2, 0], [0, 1, 2, 3]]
        self.rgba_places = nn.Buffer(torch.tensor(rgba_places))
        self.least_alpha = nn.Buffer(torch.tensor([255.0, 0.0, 255.0, 0.0]))
        self.background = nn.Buffer(torch.tensor(ImageColor.getrgb(how.background)[:3]).float())
        self.luma = nn.Buffer(torch.tensor([[19595.0], [38470.0], [7471.0]]) / 2**16)
        fill = [0] * how.channels
        if how.crop_mode == "border":
            fill = [round(255 * mean) for mean in how.to_cfg()["mean"]]
        self.fill = nn.Buffer(torch.tensor(fill).float().view(-1, 1, 1))

    def _colours(self, images: Tensor) -> Tensor:
        """The model's channels, on the background."""
        kind = torch.full((1,), images.shape[3] - 1)
        rgba = images.index_select(3, self.rgba_places.index_select(0, kind)[0]).float()
        alpha = torch.maximum(rgba[..., 3:], self.least_alpha.index_select(0, kind))
        opacity = alpha.clamp(max=255) / 255
        rgb = rgba[..., :3]
        if self.levels_before:
            rgb = _stretched(rgb, self.levels_before).clamp(0, 255)
        rgb = self._rounded(self.background + (rgb - self.background) * opacity)
        return self._rounded(rgb @ self.luma) if self.preprocessing.channels == 1 else rgb

    def _rounded(self, values: Tensor) -> Tensor:
        """To bytes, unless levels were applied first. Such images are resized as floats."""
        return values if self.levels_before else (values + 0.5).floor().clamp(0, 255)

    def _resized_sides(self, sides: Tensor) -> Tensor:
        """The height and width that timm's transform resizes to, before it crops or pads."""
        how = self.preprocessing
        height, width = (math.floor(side / how.crop_pct) for side in how.size)
        wanted = sides.new_tensor([height, width])
        if how.crop_mode == "squash":
            return wanted
        if how.crop_mode == "border":
            return (sides / (sides / wanted).max()).round().clamp(min=1)
        if height == width:
            return (wanted * sides / sides.min()).floor()
        return (sides / (sides / wanted).min()).round()

    def _matrix(self, given: int, resized: Tensor, kept: int, axis: int) -> tuple[Tensor, Tensor]:
        """The weights along one side, and which of the kept cells lie inside the image.

        The given cells run along `axis`. A transpose will not do: ONNX Runtime 1.17 would fuse it
        into the product, and then lack that kernel in float64.
        """
        spare = resized - kept
        first_cell = torch.where(spare < 0, (spare / 2).ceil(), (spare / 2).round())
        cells = torch.arange(kept).double() + first_cell
        inside = (cells >= 0) & (cells < resized)
        scale = torch.scalar_tensor(given, dtype=torch.float64) / resized
        centres = (torch.minimum(cells.clamp(min=0), resized - 1) + 0.5) * scale
        sources = torch.arange(given).double().unsqueeze(1 - axis)
        distances = (sources - centres.unsqueeze(axis) + 0.5) * (1 / scale.clamp(min=1))
        weights = _FILTERS[self.preprocessing.interpolation](distances)
        weights = weights / weights.sum(axis, keepdim=True)
        return (weights * _ONE).round() / _ONE, inside

    def forward(self, images: Tensor) -> Tensor:
        how = self.preprocessing
        height, width = images.shape[1:3]
        sides = torch.stack(
            [torch.scalar_tensor(side, dtype=torch.float64) for side in (height, width)]
        )
        resized = self._resized_sides(sides)
        down, rows_inside = self._matrix(height, resized[0], how.size[0], axis=1)
        across, columns_inside = self._matrix(width, resized[1], how.size[1], axis=0)
        x = self._colours(images).permute(0, 3, 1, 2).double()
        y = self._rounded(down @ self._rounded(x @ across))
        if self.reorders:
            lost = sides - resized
            rows_first = self._rounded(self._rounded(down @ x) @ across)
            y = torch.where(lost[0] > 2 * lost[1].clamp(min=0), rows_first, y)
        y = torch.where(rows_inside[:, None] & columns_inside, y.float().clamp(0, 255), self.fill)
        if self.levels_after:
            y = _stretched(y, self.levels_after)
            if how.clips:
                y = y.clamp(0, 255)
        return y / 255
