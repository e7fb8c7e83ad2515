"""A clean copy of the data and a config for timm's unmodified train.py."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from PIL import Image

from ..contracts import Preprocessing
from ..data.dataset import Dataset, folder_name
from ..data.preprocess import to_floats
from ..data.spec import measure_spec
from ..data.splits import Splits, given_splits
from ..errors import HybridsError
from ..features.training_data import Log, RunSettings, TrainingData, load_for_epochs
from ..hub.choice import ModelChoice
from ..hub.conversion.train_run import PREPARED
from ..hub.folder import write_json
from ..hub.resolve import model_sources, timm_name
from ..inference.run import Device, pick_device
from ..output.files import OutputFolder, check_output, staged_folder
from ..output.progress import progress
from ..training.recipe import Recipe, RecipeOptions
from ..training.tuning import recipe_for


@dataclass(frozen=True, kw_only=True)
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


def _class_folders(root: Path, classes: tuple[str, ...]) -> list[Path]:
    folders = []
    for label in classes:
        folder = root / folder_name(label)
        if folder.exists():
            raise HybridsError(
                f"The class {label!r} needs a folder that another class has; rename one."
            )
        folder.mkdir(parents=True)
        folders.append(folder)
    return folders


def _write_images(data: TrainingData, root: Path) -> None:
    """Even class folders: timm's reader would drop formats, transparency, depth and rotation."""
    splits = data.splits
    with progress("writing images", sum(splits.sizes().values())) as advance:
        for split, rows in splits.rows.items():
            folders = _class_folders(root / folder_name(split), splits.classes)
            for position, target in enumerate(splits.targets(rows).tolist()):
                values = to_floats(data.images.pixels(rows[position : position + 1])[0])
                pixels = (255 * values.clamp(0, 1)).round().byte().permute(1, 2, 0).squeeze(2)
                path = folders[target] / f"{rows[position]:07d}.png"
                Image.fromarray(pixels.numpy()).save(path, compress_level=1)
                advance(1)


def _in_timms_terms(preprocessing: Preprocessing) -> Preprocessing:
    """The levels of 8-bit images go into the mean and std, so the images stay as they are."""
    if not preprocessing.levels_last:
        return preprocessing
    cfg = preprocessing.to_cfg()
    return replace(preprocessing, mean=cfg["mean"], std=cfg["std"], levels=None, levels_last=False)


def _config(
    choice: ModelChoice, splits: Splits, preprocessing: Preprocessing, recipe: Recipe, out: Path
) -> dict[str, object]:
    name = timm_name(choice.name)
    height, width = preprocessing.size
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
        "in_chans": preprocessing.channels,
        "input_size": preprocessing.input_size,
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "crop_pct": 1.0,
        "interpolation": preprocessing.interpolation,
        "train_interpolation": preprocessing.interpolation,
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


def _write_facts(folder: Path, data: TrainingData) -> None:
    """What validate.py and `convert` need beside the config."""
    # validate.py takes no config, and a class map only as a file.
    names = "".join(f"{folder_name(label)}\n" for label in data.splits.classes)
    (folder / "class_map.txt").write_text(names, encoding="utf-8")
    facts = {
        "title": data.dataset.title,
        "terms": data.dataset.terms,
        "label_type": data.dataset.label_type,
        "background": data.preprocessing.background,
        "levels": data.preprocessing.levels,
        "pixel_type": data.preprocessing.pixel_type,
    }
    write_json(folder / PREPARED, facts)


def prepare(
    dataset: Dataset,
    choice: ModelChoice,
    out: Path,
    options: RecipeOptions,
    *,
    seed: int,
    max_labels: int | None,
    device: Device,
    force: bool,
    log: Log,
) -> Prepared:
    inputs = (*dataset.sources, *model_sources(choice.name))
    check_output(out, force, _LAYOUT, inputs=inputs)
    settings = RunSettings(seed=seed, device=pick_device(device), log=log, max_labels=max_labels)
    splits = given_splits(dataset)
    spec = measure_spec(dataset, splits.rows["train"], choice.background)
    preprocessing = _in_timms_terms(spec.onto(choice.preprocessing()))
    model, _ = choice.build(splits.classes, seed)  # What train.py could not build should fail here.
    data = load_for_epochs(splits, preprocessing, settings, need_test=False)
    recipe = recipe_for(data, options, "any model", model, len(data.splits.rows["train"]))
    config = _config(choice, data.splits, preprocessing, recipe, out.resolve())
    config |= {"seed": seed, "device": str(settings.device)}
    with staged_folder(out, force, _LAYOUT, inputs=inputs) as folder:
        _write_images(data, folder / "images")
        text = yaml.safe_dump(config, sort_keys=False)
        (folder / "train.yaml").write_text(text, encoding="utf-8")
        _write_facts(folder, data)
    train = ["python", "train.py", "-c", str(out / "train.yaml"), "--experiment", "first"]
    checkpoint = out / "runs/first/model_best.pth.tar"
    convert = ["timm-hybrids", "convert", str(checkpoint), "--out", str(out / "model")]
    return Prepared(
        config=out / "train.yaml",
        labels=splits.classes,
        images_by_split=data.splits.sizes(),
        commands=(shlex.join(train), shlex.join(convert)),
    )
