"""Several models under one recipe, split and list of seeds."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import chain, combinations, product
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from ..data.corruptions import corrupt
from ..data.dataset import Dataset
from ..data.preprocess import to_floats
from ..data.spec import measure_spec
from ..data.splits import Splits, given_splits
from ..errors import HybridsError
from ..features.training_data import Log, RunSettings, TrainingData, load_for_epochs
from ..hub.choice import ModelChoice
from ..hub.resolve import model_sources
from ..inference.run import Device, logits, pick_device
from ..models.macs import count_parameters
from ..output.files import staged_folder
from ..training.batches import Labelled
from ..training.loop import train
from ..training.recipe import Recipe, RecipeOptions
from ..training.tuning import recipe_for
from .costs import count_macs
from .intervals import paired_difference, summarise, verdict
from .journal import LAYOUT, claim, finished_runs, keep_runs
from .report import limits, write_report
from .results import Baseline, Candidate, Difference, Protocol, Report, SeedResult, Training

Parts = dict[str, tuple[Tensor, Tensor]]
CORRUPTED = "test_corrupted"


def _decode(data: TrainingData, seed: int) -> Parts:
    splits = data.splits
    parts = {
        name: (data.images.pixels(rows), splits.targets(rows)) for name, rows in splits.rows.items()
    }
    if len(parts) == 3:
        parts[CORRUPTED] = corrupt(parts["test"][0], seed), parts["test"][1]
    return parts


def _tests(parts: Parts) -> Parts:
    return {name: part for name, part in parts.items() if name not in ("train", "val")}


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.flatten().contiguous().numpy().data)
    return digest.hexdigest()


def _run(
    choice: ModelChoice, splits: Splits, parts: Parts, recipe: Recipe, device: Device, seed: int
) -> SeedResult:
    known, (model, _) = choice.preprocessing(), choice.build(splits.classes, seed)
    history = train(
        model,
        Labelled(*parts["train"]),
        Labelled(*parts["val"]),
        known,
        recipe,
        seed,
        device=device,
    )
    if history.interrupted:
        raise KeyboardInterrupt
    guesses = {
        name: logits(model, images, known).argmax(1).tolist()
        for name, (images, _) in _tests(parts).items()
    }
    weights = _digest(model.state_dict().values())
    return SeedResult(
        best_epoch=history.best_epoch, weights=weights, epochs=history.epochs, guesses=guesses
    )


def _baselines(parts: Parts) -> dict[str, dict[str, np.ndarray]]:
    def pixels(images: Tensor) -> np.ndarray:
        size = (min(32, images.shape[2]), min(32, images.shape[3]))
        return torch.nn.functional.adaptive_avg_pool2d(to_floats(images), size).flatten(1).numpy()

    features, targets = pixels(parts["train"][0]), parts["train"][1].numpy()
    logistic = LogisticRegression(C=20 / features.shape[1], max_iter=2000, tol=1e-3)
    linear, majority = (
        make_pipeline(StandardScaler(), logistic).fit(features, targets),
        np.bincount(targets).argmax(),
    )
    tests = {name: images for name, (images, _) in _tests(parts).items()}
    return {
        "majority class": {
            name: np.full((1, len(images)), majority) for name, images in tests.items()
        },
        "linear on pixels": {
            name: linear.predict(pixels(images))[None] for name, images in tests.items()
        },
    }


def _budget_warning(models: Mapping[str, nn.Module]) -> str | None:
    parameters = {name: count_parameters(model) for name, model in models.items()}
    small, large = (
        min(parameters, key=parameters.__getitem__),
        max(parameters, key=parameters.__getitem__),
    )
    if parameters[large] <= 1.1 * parameters[small]:
        return None
    sizes = f"{large} has {parameters[large]:,}, {small} {parameters[small]:,}"
    return f"Parameter budgets differ by more than 10%: {sizes}."


def _conditions(
    protocol: Protocol, choices: Mapping[str, ModelChoice], models: Mapping[str, nn.Module]
) -> str:
    starts = [
        (repr(choices[name].preprocessing()), _digest(models[name].state_dict().values()))
        for name in models
    ]
    return hashlib.sha256(json.dumps([protocol, starts]).encode()).hexdigest()


def compare(
    data: Dataset,
    specs: Sequence[tuple[str, ModelChoice]],
    options: RecipeOptions,
    *,
    out: Path,
    seeds: Sequence[int],
    seed: int,
    max_labels: int | None,
    config: Path | None,
    force: bool,
    device: Device,
    log: Log,
) -> Report:
    """Trains every model under each of `seeds`, on the splits that `seed` makes, and writes the report to `out`."""
    names = [name for name, _ in specs]
    choices = {
        f"{name} ({index + 1})" if name in names[:index] else name: one
        for index, (name, one) in enumerate(specs)
    }
    if len(choices) < 2 or len(set(seeds)) < len(seeds):
        raise HybridsError("compare needs two or more --models, and --seeds that differ.")
    device, split_seed = pick_device(device), seed
    weights = [path for _, choice in specs for path in model_sources(choice.name)]
    inputs = (*data.sources, *weights, *filter(None, [config]))
    with claim(out, force, inputs):
        splits = given_splits(data)
        sizes = {
            choice.preprocessing().input_size: choice.preprocessing() for choice in choices.values()
        }
        if len(sizes) > 1:
            raise HybridsError(
                f"The models take different inputs, {list(sizes)}; give --img-size and --in-chans."
            )
        background = next(iter(choices.values())).background
        known = measure_spec(data, splits.rows["train"], background).onto(*sizes.values())
        models = {name: choice.build(splits.classes, 0)[0] for name, choice in choices.items()}
        if budget := _budget_warning(models):
            warnings.warn(budget, stacklevel=2)
        settings = RunSettings(seed=split_seed, device=device, log=log, max_labels=max_labels)
        loaded = load_for_epochs(splits, known, settings, need_test=True)
        splits = loaded.splits
        parts = _decode(loaded, split_seed)
        largest = max(models.values(), key=count_parameters)
        recipe = recipe_for(loaded, options, "any model", largest, len(splits.rows["train"]))
        protocol = Protocol(
            data=data.title,
            data_terms=data.terms,
            data_sha256=_digest(chain(*parts.values())),
            images_by_split={name: len(images) for name, (images, _) in parts.items()},
            made_splits=[*splits.made, *(name for name in parts if name not in splits.rows)],
            resampled="groups" if data.groups else "images",
            input=list(known.input_size),
            models=list(choices),
            pretrained=specs[0][1].starts_from_weights(),
            seeds=list(seeds),
            split_seed=split_seed,
            recipe=asdict(recipe),
        )
        conditions = _conditions(protocol, choices, models)
        finished = finished_runs(out, conditions, force)

        runs: dict[str, list[SeedResult]] = {name: [] for name in choices}
        for (index, name), seed in product(enumerate(choices), seeds):
            if (key := f"model{index}-seed{seed}") not in finished:
                finished[key] = _run(choices[name], splits, parts, recipe, device, seed)
                keep_runs(out, conditions, finished)
            runs[name].append(run := finished[key])
            log(
                f"{name}, seed {seed}: validation accuracy {run['epochs'][run['best_epoch'] - 1]['val_accuracy']:.2%}"
            )

        report = _report(protocol, loaded, parts, models, runs)
        with staged_folder(out, True, LAYOUT, inputs=inputs) as folder:
            write_report(report, folder)
            (folder / "runs").mkdir()
            for key, run in finished.items():
                (folder / "runs" / f"{key}.json").write_text(json.dumps(run), encoding="utf-8")
    return report


def _report(
    protocol: Protocol,
    data: TrainingData,
    parts: Parts,
    models: Mapping[str, nn.Module],
    runs: Mapping[str, list[SeedResult]],
) -> Report:
    groups = {
        name: np.unique(
            data.images.groups(data.splits.rows.get(name, data.splits.rows["test"])),
            return_inverse=True,
        )[1]
        for name in _tests(parts)
    }
    guesses = {
        name: {split: np.array([run["guesses"][split] for run in own]) for split in groups}
        for name, own in runs.items()
    }
    right = {
        name: {split: guess == parts[split][1].numpy() for split, guess in own.items()}
        for name, own in (guesses | _baselines(parts)).items()
    }
    scores = {
        name: {split: summarise(own[split], groups[split]) for split in own}
        for name, own in right.items()
    }

    def candidate(name: str) -> Candidate:
        return Candidate(
            model=name,
            parameters=count_parameters(models[name]),
            macs=count_macs(models[name], protocol["input"]),
            accuracy=scores[name],
            runs=[
                Training(best_epoch=run["best_epoch"], weights=run["weights"], epochs=run["epochs"])
                for run in runs[name]
            ],
        )

    def difference(name: str, control: str, split: str) -> Difference:
        summary = paired_difference(right[name][split], right[control][split], groups[split])
        return {
            "model": name,
            "against": control,
            "split": split,
            **summary,
            "verdict": verdict(summary),
        }

    budget = _budget_warning(models)
    return Report(
        protocol=protocol,
        models=[candidate(name) for name in runs],
        baselines=[
            Baseline(model=name, accuracy=score)
            for name, score in scores.items()
            if name not in runs
        ],
        differences=[
            difference(name, control, split)
            for split in groups
            for control, name in combinations(runs, 2)
        ],
        warnings=[budget] if budget else [],
        limits=limits(protocol),
    )
