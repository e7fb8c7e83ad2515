"""CPU time to read a CSV file with a label and 784 pixels in each row."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from timm_hybrids.data.reader import as_dataset


def write_table(path: Path, rows: int) -> None:
    """Half of the pixels are black, as in Fashion-MNIST."""
    random = np.random.RandomState(0)
    images = random.randint(0, 256, (1000, 784)) * (random.rand(1000, 784) < 0.5)
    lines = [",".join(map(str, [index % 10, *image])) + "\n" for index, image in enumerate(images)]
    with path.open("w", encoding="utf-8") as file:
        file.write(",".join(["label", *(f"pixel{index}" for index in range(784))]) + "\n")
        file.writelines(lines[row % 1000] for row in range(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[4200, 42_000])
    with tempfile.TemporaryDirectory() as folder:
        for rows in parser.parse_args().rows:
            write_table(path := Path(folder, "pixels.csv"), rows)
            start = time.process_time()
            assert len(as_dataset(path)) == rows
            print(f"{rows:,} rows: {time.process_time() - start:.2f} s")
