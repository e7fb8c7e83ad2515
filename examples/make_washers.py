"""Draws washers on a belt, as a camera might see them.

`washers/good` has 40 good ones and, by a slip, a nut. `washers/new` has 40 more good ones, 8 with
a crack and 8 with a stain.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

SIDE = 192
DRAWN = 4 * SIDE  # Parts are drawn large and then shrunk, which smooths their edges.
BELT = 55
random = np.random.RandomState(0)


def point(centre: np.ndarray, radius: float, angle: float) -> tuple[float, float]:
    x, y = centre + DRAWN * radius * np.array([np.cos(angle), np.sin(angle)])
    return x, y


def draw_part(kind: str) -> Image.Image:
    picture = Image.new("L", (DRAWN, DRAWN), BELT)
    pen = ImageDraw.Draw(picture)
    centre = DRAWN * random.uniform(0.46, 0.54, 2)
    metal = random.randint(170, 200)
    if kind == "nut":
        pen.regular_polygon((*centre, 0.3 * DRAWN), 6, fill=metal)
    else:
        pen.circle(tuple(centre), 0.4 * DRAWN, fill=metal)
    pen.circle(tuple(centre), 0.14 * DRAWN, fill=BELT)
    angle = random.uniform(0, 2 * np.pi)
    if kind == "crack":
        radii = np.linspace(0.27, 0.4, 5)
        line = [point(centre, radius, angle + random.normal(0, 0.03)) for radius in radii]
        pen.line(line, fill=metal - 70, width=4)
    if kind == "stain":
        pen.circle(point(centre, 0.27, angle), 0.025 * DRAWN, fill=metal - 35)
    return picture.resize((SIDE, SIDE), Image.BOX)


def photograph(kind: str) -> Image.Image:
    grain = 25 * gaussian_filter(random.randn(SIDE, SIDE), 2)
    noise = random.normal(0, 2, (SIDE, SIDE))
    pixels = np.asarray(draw_part(kind)) + grain + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


FOLDERS = {
    "good": ["good"] * 17 + ["nut"] + ["good"] * 23,
    "new/good": ["good"] * 40,
    "new/crack": ["crack"] * 8,
    "new/stain": ["stain"] * 8,
}
for folder, kinds in FOLDERS.items():
    Path("washers", folder).mkdir(parents=True, exist_ok=True)
    for number, kind in enumerate(kinds):
        photograph(kind).save(Path("washers", folder, f"{number:02d}.png"))
