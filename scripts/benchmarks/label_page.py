"""How quickly the labelling page answers, as headless Chromium sees it.

    python scripts/benchmarks/label_page.py [--backbones MODEL ...]

It cuts photographs out of scikit-learn's two samples, runs the command on them with an empty
cache, and labels by keyboard. The large folder has smaller images, and a table that labels half.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from sklearn.datasets import load_sample_images

CLASSES = ("temple", "flower")
FOUNDATION = "hybrid_vit_micro_24.synthetic"
SECONDS_BETWEEN_KEYS = 0.25

IMAGES_ARE_SHOWN = """async () => {
  const images = document.querySelectorAll(".card img");
  await Promise.all([...images].map((image) => image.decode()));
}"""
# Resolves to the seconds from the key until the label is shown as done, or until the guesses are.
TIME_A_KEY = """([key, waitsForGuesses]) => new Promise((resolve) => {
  const start = performance.now();
  const observer = new MutationObserver(() => {
    if (document.querySelector("[data-status=saving]")) return;
    if (waitsForGuesses && document.body.dataset.guesses !== "current") return;
    observer.disconnect();
    resolve((performance.now() - start) / 1000);
  });
  document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  observer.observe(document.body, { attributes: true, childList: true, subtree: true });
})"""


def write_photographs(root: Path, count: int, size: tuple[int, int], labelled: int) -> None:
    """Even rows show the first class, and odd rows the second."""
    root.mkdir()
    samples = [Image.fromarray(image) for image in load_sample_images().images]
    random = np.random.RandomState(0)
    for row in range(count):
        sample = samples[row % 2]
        width = random.randint(120, 400)
        height = width * 3 // 4
        left = random.randint(sample.width - width)
        top = random.randint(sample.height - height)
        box = (left, top, left + width, top + height)
        sample.resize(size, Image.Resampling.NEAREST, box).save(root / f"{row:06d}.jpg")
    lines = [f"{row:06d}.jpg,{CLASSES[row % 2]}\n" for row in range(labelled)]
    (root / "labels.csv").write_text("file,label\n" + "".join(lines))


@contextmanager
def opened(page: Page, root: Path, backbones: list[str]) -> Iterator[None]:
    words = ["label", str(root), "--no-browser", "--backbones", *backbones]
    env = os.environ | {"TIMM_HYBRIDS_CACHE": str(root.with_name("cache"))}
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "timm_hybrids", *words], stdout=subprocess.PIPE, text=True, env=env
    ) as process:
        try:
            assert process.stdout
            address = process.stdout.readline().strip()
            printed = time.perf_counter()
            page.goto(address)
            page.wait_for_selector(".card img")
            page.evaluate(IMAGES_ARE_SHOWN)
            print(f"  the address, from the start: {printed - start:.1f} s")
            print(f"  the first images, from the address: {time.perf_counter() - printed:.2f} s")
            yield
        finally:
            process.terminate()


def time_labels(page: Page, what: str, count: int, waits_for_guesses: bool = False) -> None:
    seconds = []
    for _ in range(count):
        row = int(page.locator(".card.cursor").get_attribute("data-row") or 0)
        key = "21"[row % 2]  # The classes are listed by name.
        seconds.append(page.evaluate(TIME_A_KEY, [key, waits_for_guesses]))
        time.sleep(SECONDS_BETWEEN_KEYS)
    median, high, worst = 1000 * np.percentile(seconds, [50, 90, 100])
    print(f"  {what}: median {median:.0f} ms, nine in ten {high:.0f} ms, worst {worst:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backbones", nargs="+", default=[FOUNDATION])
    parser.add_argument("--photographs", type=int, default=2000)
    parser.add_argument("--many", type=int, default=20_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(0)

        print(f"{args.photographs:,} photographs of 500×375 pixels")
        root = Path(scratch, "photographs")
        write_photographs(root, args.photographs, (500, 375), labelled=2)
        with opened(page, root, args.backbones):
            start = time.perf_counter()
            time_labels(page, "a label, while the learning starts", 12)
            page.wait_for_selector("[data-status=guessed]")
            print(f"  the first guesses: {time.perf_counter() - start:.0f} s")
            time_labels(page, "a label, while features are computed", 24)
            page.wait_for_selector("#progress", state="hidden")
            print(f"  all features: {time.perf_counter() - start:.0f} s")
            time_labels(page, "a label, after that", 12)
            time_labels(page, "new guesses", 12, waits_for_guesses=True)

        print(f"{args.many:,} images of 128×96 pixels")
        root = Path(scratch, "many")
        write_photographs(root, args.many, (128, 96), labelled=args.many // 2)
        with opened(page, root, args.backbones):
            time_labels(page, "a label, while the learning starts", 48)


if __name__ == "__main__":
    main()
