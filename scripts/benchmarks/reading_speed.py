"""CPU time to read a CSV file with a label and 784 pixels in each row."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from timm_hybrids.data.reader import as_dataset

PIXELS = 784
DISTINCT_IMAGES = 1000


def write_table(path: Path, rows: int) -> None:
    """Half of the pixels are black, as in Fashion-MNIST."""
    random = np.random.RandomState(0)
    images = random.randint(0, 256, (DISTINCT_IMAGES, PIXELS))
    images *= random.rand(DISTINCT_IMAGES, PIXELS) < 0.5
    headings = ["label", *(f"pixel{index}" for index in range(PIXELS))]
    lines = []
    for index, image in enumerate(images):
        label = index % 10
        lines.append(",".join(map(str, [label, *image])) + "\n")
    with path.open("w", encoding="utf-8") as file:
        file.write(",".join(headings) + "\n")
        file.writelines(lines[row % DISTINCT_IMAGES] for row in range(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[4200, 42_000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pixels.csv")
        for rows in args.rows:
            write_table(path, rows)
            start = time.process_time()
            data = as_dataset(path)
            seconds = time.process_time() - start
            print(f"{len(data):,} rows: {seconds:.2f} s")


if __name__ == "__main__":
    main()
