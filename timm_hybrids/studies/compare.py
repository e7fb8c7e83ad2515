"""Several models under one recipe, split and list of seeds."""

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..contracts import Preprocessing
from ..data.corruptions import corrupt
from ..data.dataset import Dataset
from ..data.preprocess import decode, unit
from ..data.splits import Splits, group_ids, make_splits
from ..errors import HybridsError
from ..files import check_output, staged_file, staged_folder
from ..hub.folder import write_json
from ..inference.costs import count_macs
from ..inference.run import logits
from ..progress import say
from ..training.job import ModelChoice, announce
from ..training.loop import Recipe, train
from ..training.search import fit_head
from ..weights.provenance import fingerprint
from .intervals import paired_difference, summarise
from .report import write_report

Parts = dict[str, tuple[Tensor, Tensor]]
CORRUPTED = "test_corrupted"


def _decode(splits: Splits, known: Preprocessing, seed: int) -> Parts:
    parts = {name: (decode(splits.data, rows, known), splits.targets(rows)) for name, rows in splits.rows.items()}
    if len(parts) == 3:
        parts[CORRUPTED] = corrupt(parts["test"][0], seed), parts["test"][1]
    return parts


def _tests(parts: Parts) -> Parts:
    return {name: part for name, part in parts.items() if name not in ("train", "val")}


def _digest(parts: Parts) -> str:
    digest = hashlib.sha256()
    for tensor in (tensor for part in parts.values() for tensor in part):
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def _run(choice: ModelChoice, splits: Splits, parts: Parts, recipe: Recipe, seed: int) -> dict[str, Any]:
    known, (model, _) = choice.preprocessing(), choice.build(splits.classes, seed)
    history = train(model, parts["train"], parts["val"], known, recipe, seed, quiet=True)
    if history.interrupted:
        raise KeyboardInterrupt
    guesses = {name: logits(model, images, known).argmax(1).tolist() for name, (images, _) in _tests(parts).items()}
    return {
        "best_epoch": history.best_epoch,
        "weights": fingerprint(model),
        "epochs": history.epochs,
        "guesses": guesses,
    }


def _baselines(parts: Parts) -> dict[str, dict[str, np.ndarray]]:
    def pixels(images: Tensor) -> Tensor:
        return torch.nn.functional.adaptive_avg_pool2d(
            unit(images), (min(32, images.shape[2]), min(32, images.shape[3]))
        ).flatten(1)

    images, targets = parts["train"]
    linear, majority = fit_head(pixels(images), targets), int(targets.bincount().argmax())
    return {
        "majority class": {name: np.full((1, len(part[0])), majority) for name, part in _tests(parts).items()},
        "linear on pixels": {
            name: linear.predict(pixels(part[0]).numpy())[None] for name, part in _tests(parts).items()
        },
    }


def _start(out: Path, protocol: dict[str, Any], force: bool) -> Path:
    """The folder of finished runs. Those of the same protocol are kept, so an interrupted comparison resumes."""
    path = out / "protocol.json"
    same = path.is_file() and path.read_text(encoding="utf-8") == json.dumps(protocol, indent=1) + "\n"
    if force or not same or (out / "report.md").exists():
        stale = ("runs", "report.md", "report.json", "accuracy.png", "learning_curves.png")
        with staged_folder(out, force, stale if path.is_file() else ()) as folder:
            write_json(folder / "protocol.json", protocol)
    return out / "runs"


def _budget_warning(parameters: Mapping[str, int]) -> str | None:
    small, large = min(parameters, key=parameters.__getitem__), max(parameters, key=parameters.__getitem__)
    if parameters[large] <= 1.1 * parameters[small]:
        return None
    return (
        f"Parameter budgets differ by more than 10%: {large} has {parameters[large]:,}, {small} {parameters[small]:,}."
    )


def compare(
    data: Dataset,
    specs: Sequence[tuple[str, ModelChoice]],
    out: Path,
    recipe: Recipe,
    seeds: Sequence[int],
    *,
    split_seed: int = 0,
    max_labels: int | None = None,
    force: bool = False,
) -> dict[str, Any]:
    names = [name for name, _ in specs]
    choices = {
        f"{name} ({index + 1})" if name in names[:index] else name: one for index, (name, one) in enumerate(specs)
    }
    if len(choices) < 2 or len(set(seeds)) < len(seeds):
        raise HybridsError("compare needs two or more --models, and --seeds that differ.")
    check_output(out, force or ((out / "protocol.json").is_file() and not (out / "report.md").exists()))
    splits = make_splits(data, split_seed, max_labels, need_test=True)
    inputs = {choice.preprocessing().input_size: choice.preprocessing() for choice in choices.values()}
    if len(inputs) > 1:
        raise HybridsError(f"The models take different inputs, {list(inputs)}; give --img-size and --in-chans.")
    ((input_size, known),) = inputs.items()
    models = {name: choice.build(splits.classes, 0)[0] for name, choice in choices.items()}
    parameters = {name: sum(part.numel() for part in model.parameters()) for name, model in models.items()}
    if budget := _budget_warning(parameters):
        warnings.warn(budget, stacklevel=2)
    announce(splits)
    parts = _decode(splits, known, split_seed)
    recipe = recipe.for_job(
        len(parts["train"][0]), min(known.size), models[max(parameters, key=parameters.__getitem__)]
    )
    protocol = {
        "data": data.title,
        "data_terms": data.terms,
        "data_sha256": _digest(parts),
        "images_by_split": {name: len(images) for name, (images, _) in parts.items()},
        "made_splits": [*splits.made, *(name for name in parts if name not in splits.rows)],
        "resampled": "groups" if data.groups else "images",
        "input": input_size,
        "models": list(choices),
        "pretrained": specs[0][1].pretrained,
        "seeds": list(seeds),
        "split_seed": split_seed,
        "recipe": asdict(recipe),
    }
    folder = _start(out, protocol, force)

    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in choices}
    for index, (name, choice) in enumerate(choices.items()):
        for seed in seeds:
            path = folder / f"model{index}-seed{seed}.json"
            if not path.is_file():
                run = _run(choice, splits, parts, recipe, seed)
                with staged_file(path, force=True) as draft:
                    draft.write_text(json.dumps(run), encoding="utf-8")
            runs[name].append(run := json.loads(path.read_bytes()))
            say(f"{name}, seed {seed}: validation accuracy {run['epochs'][run['best_epoch'] - 1]['val_accuracy']:.2%}")

    guesses = {
        name: {split: np.array([run["guesses"][split] for run in own]) for split in _tests(parts)}
        for name, own in runs.items()
    }
    costs = {
        name: {"parameters": parameters[name], "macs": count_macs(model, input_size)} for name, model in models.items()
    }
    report = {
        "protocol": protocol,
        **_results(splits, parts, guesses, costs, runs),
        "warnings": [budget] if budget else [],
    }
    return write_report(report, out)


def _results(
    splits: Splits,
    parts: Parts,
    guesses: Mapping[str, Mapping[str, np.ndarray]],
    costs: Mapping[str, Mapping[str, int]],
    runs: Mapping[str, list[dict[str, Any]]],
) -> dict[str, Any]:
    groups = {name: group_ids(splits.data, splits.rows.get(name, splits.rows["test"])) for name in _tests(parts)}
    right = {
        name: {split: guess == parts[split][1].numpy() for split, guess in own.items()}
        for name, own in {**guesses, **_baselines(parts)}.items()
    }
    scores = {name: {split: summarise(own[split], groups[split]) for split in own} for name, own in right.items()}
    kept = ("best_epoch", "weights", "epochs")
    return {
        "models": [
            {
                "model": name,
                **costs[name],
                "accuracy": scores[name],
                "runs": [{key: run[key] for key in kept} for run in own],
            }
            for name, own in runs.items()
        ],
        "baselines": [{"model": name, "accuracy": score} for name, score in scores.items() if name not in runs],
        "differences": [
            {"model": name, "against": control, "split": split}
            | paired_difference(right[name][split], right[control][split], groups[split])
            for split in groups
            for control, name in combinations(runs, 2)
        ],
    }
