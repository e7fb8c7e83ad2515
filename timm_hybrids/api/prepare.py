"""A clean copy of the data and a config for timm's unmodified train.py."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import yaml
from PIL import Image

from ..contracts import Preprocessing
from ..data.dataset import Dataset, folder_name
from ..data.preprocess import decode, to_floats
from ..data.spec import measure_spec
from ..data.splits import Splits, make_splits
from ..errors import HybridsError
from ..features.copies import with_copies_grouped
from ..hub.choice import ModelChoice
from ..hub.conversion.train_run import PREPARED
from ..hub.folder import write_json
from ..hub.resolve import model_sources, timm_name
from ..inference.run import Device, pick_device
from ..output.files import OutputFolder, check_output, staged_folder
from ..output.progress import progress
from ..training.loop import Log, Recipe


@dataclass(frozen=True)
class Prepared:
    config: Path
    labels: tuple[str, ...]
    images_by_split: dict[str, int]
    commands: tuple[str, ...]


def _is_prepared(folder: Path) -> bool:
    marked = "class_map:" in (folder / "train.yaml").read_text(encoding="utf-8")
    return marked and (folder / "class_map.txt").is_file() and (folder / "images/train").is_dir()


_LAYOUT = OutputFolder(
    ("train.yaml", "class_map.txt", PREPARED, f"images/*/*/{'[0-9]' * 7}.png"), _is_prepared
)


def _write_images(splits: Splits, root: Path, preprocessing: Preprocessing) -> None:
    """Even class folders are rewritten: timm's reader would drop formats, transparency, bit depth and rotation."""
    with progress("writing images", sum(splits.sizes().values())) as advance:
        for split, rows in splits.rows.items():
            folders = [root / folder_name(split) / folder_name(label) for label in splits.classes]
            for label, folder in zip(splits.classes, folders, strict=True):
                if folder.exists():
                    raise HybridsError(
                        f"The class {label!r} needs a folder that another class has; rename one."
                    )
                folder.mkdir(parents=True)
            for row, target in zip(rows, splits.targets(rows).tolist(), strict=True):
                pixels = (
                    (255 * to_floats(decode(splits.data, [row], preprocessing, warn=False)[0]))
                    .round()
                    .byte()
                    .numpy()
                )
                image = Image.fromarray(
                    pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)
                )
                image.save(folders[target] / f"{row:07d}.png", compress_level=1)
                advance(1)


def _config(
    choice: ModelChoice, splits: Splits, known: Preprocessing, recipe: Recipe, out: Path
) -> dict[str, object]:
    name, (height, width) = timm_name(choice.name), known.size
    if name.startswith("local-dir:"):
        name = f"local-dir:{Path(name.removeprefix('local-dir:')).resolve()}"
    model_args = {
        key: value for key, value in choice.constructor_args().items() if key != "in_chans"
    }
    return {
        "model": name,
        "pretrained": choice.starts_from_weights(),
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
        "hflip": 0.5 if recipe.flip else 0.0,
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
    data: Dataset,
    choice: ModelChoice,
    out: Path,
    recipe: Recipe,
    *,
    seed: int,
    max_labels: int | None,
    device: Device,
    force: bool,
    log: Log,
) -> Prepared:
    inputs = (*data.sources, *model_sources(choice.name))
    check_output(out, force, _LAYOUT, inputs=inputs)
    splits, known = make_splits(with_copies_grouped(data), seed, max_labels), choice.preprocessing()
    known = measure_spec(data, splits.rows["train"], choice.background).onto(known)
    model, _ = choice.build(splits.classes, seed)  # What train.py could not build should fail here.
    log(splits.describe())
    recipe = recipe.for_job(len(splits.rows["train"]), min(known.size), model)
    config = _config(choice, splits, known, recipe, out.resolve()) | {
        "seed": seed,
        "device": str(pick_device(device)),
    }
    with staged_folder(out, force, _LAYOUT, inputs=inputs) as folder:
        _write_images(splits, folder / "images", known)
        (folder / "train.yaml").write_text(
            yaml.safe_dump(config, sort_keys=False), encoding="utf-8"
        )
        # validate.py takes no config, and a class map only as a file.
        names = "".join(f"{folder_name(label)}\n" for label in splits.classes)
        (folder / "class_map.txt").write_text(names, encoding="utf-8")
        facts = {"title": data.title, "terms": data.terms, "label_type": data.label_type}
        write_json(
            folder / PREPARED,
            facts | {name: getattr(known, name) for name in ("background", "levels", "pixel_type")},
        )
    train = ["python", "train.py", "-c", str(out / "train.yaml"), "--experiment", "first"]
    convert = [
        "timm-hybrids",
        "convert",
        str(out / "runs/first/model_best.pth.tar"),
        "--out",
        str(out / "model"),
    ]
    return Prepared(
        out / "train.yaml", splits.classes, splits.sizes(), (shlex.join(train), shlex.join(convert))
    )
