"""A clean copy of the data and a config for timm's unmodified train.py."""

import shlex
from pathlib import Path
from typing import Any

import yaml
from PIL import Image

from ..contracts import Preprocessing
from ..data.dataset import Dataset, folder_name
from ..data.preprocess import to_pixels
from ..data.splits import Splits, make_splits
from ..errors import HybridsError
from ..files import check_output, staged_folder
from ..hub.resolve import timm_name
from ..progress import progress
from ..training.job import ModelChoice, announce
from ..training.loop import Recipe, best_device


def _write_images(splits: Splits, root: Path, preprocessing: Preprocessing) -> None:
    """Even class folders are rewritten: timm's reader would drop formats, transparency, bit depth and rotation."""
    with progress("writing images", sum(splits.sizes().values())) as advance:
        for split, rows in splits.rows.items():
            folders = [root / folder_name(split) / folder_name(label) for label in splits.classes]
            for label, folder in zip(splits.classes, folders, strict=True):
                if folder.exists():
                    raise HybridsError(f"The class {label!r} needs a folder that another class has; rename one.")
                folder.mkdir(parents=True)
            for row, target in zip(rows, splits.targets(rows).tolist(), strict=True):
                pixels = to_pixels(splits.data.image(int(row), preprocessing.background), preprocessing)
                image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
                image.save(folders[target] / f"{row:07d}.png", compress_level=1)
                advance(1)


def _config(choice: ModelChoice, splits: Splits, known: Preprocessing, recipe: Recipe, out: Path) -> dict[str, Any]:
    name, (height, width) = timm_name(choice.name), known.size
    if name.startswith("local-dir:"):
        name = f"local-dir:{Path(name.removeprefix('local-dir:')).resolve()}"
    model_args = {key: value for key, value in choice.constructor_args().items() if key != "in_chans"}
    return {
        "model": name,
        "pretrained": choice.pretrained,
        "model_kwargs": model_args,
        "data_dir": str(out / "images"),
        "train_split": "train",
        "val_split": "val",
        "output": str(out / "runs"),
        "num_classes": len(splits.classes),
        "class_map": {folder_name(label): index for index, label in enumerate(splits.classes)},
        "in_chans": known.channels,
        "input_size": known.input_size,
        "mean": known.mean,
        "std": known.std,
        "crop_pct": 1.0,
        "interpolation": known.interpolation,
        "train_interpolation": known.interpolation,
        "scale": [1.0, 1.0],
        "ratio": [width / height] * 2,
        "hflip": 0.5 * recipe.flip,
        "color_jitter": 0.0,
        "opt": recipe.optimizer,
        "lr": recipe.lr,
        "weight_decay": recipe.weight_decay,
        "smoothing": recipe.label_smoothing,
        "sched": "cosine",
        "sched_on_updates": True,
        "epochs": recipe.epochs,
        "warmup_epochs": recipe.epochs // 10,
        "batch_size": recipe.batch_size,
        "workers": 2,
        "checkpoint_hist": 1,
    }


def prepare(
    data: Dataset, choice: ModelChoice, out: Path, recipe: Recipe, seed: int, max_labels: int | None, force: bool
) -> dict[str, Any]:
    check_output(out, force)
    splits, known = make_splits(data, seed, max_labels), choice.preprocessing()
    model, _ = choice.build(splits.classes, seed)  # What train.py could not build should fail here.
    announce(splits)
    recipe = recipe.for_job(len(splits.rows["train"]), min(known.size), model)
    config: dict[str, Any] = _config(choice, splits, known, recipe, out.resolve()) | {
        "seed": seed,
        "device": best_device().type,
    }
    with staged_folder(out, force) as folder:
        _write_images(splits, folder / "images", known)
        (folder / "train.yaml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
        # validate.py takes no config, and a class map only as a file.
        (folder / "class_map.txt").write_text("".join(f"{name}\n" for name in config["class_map"]), encoding="utf-8")
    train = ["python", "train.py", "-c", str(out / "train.yaml"), "--experiment", "first"]
    convert = ["timm-hybrids", "convert", str(out / "runs/first/model_best.pth.tar"), "--out", str(out / "model")]
    return {
        "config": str(out / "train.yaml"),
        "labels": splits.classes,
        "images_by_split": splits.sizes(),
        "commands": [shlex.join(train), shlex.join(convert)],
    }
