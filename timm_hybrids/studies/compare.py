"""Several models under one recipe, split and list of seeds."""

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn

from ..contracts import Preprocessing
from ..data.dataset import Dataset
from ..data.spec import measure_spec
from ..data.splits import Splits, given_splits
from ..errors import HybridsError
from ..features.training_data import Log, RunSettings
from ..hub.choice import ModelChoice
from ..hub.resolve import model_sources
from ..inference.run import Device, logits, pick_device
from ..models.macs import count_parameters
from ..output.files import staged_folder
from ..training.loop import train
from ..training.recipe import Recipe, RecipeOptions, settle_recipe
from .costs import count_macs
from .journal import LAYOUT, Journal, claim
from .report import limits, write_report
from .results import ModelResult, Protocol, Report, ScoredRun, SeedRun
from .scoring import accuracies, baselines, differences, hits_of
from .study_data import StudyData, load_study_data, sha256_of


@dataclass(frozen=True, kw_only=True)
class _Contender:
    """`model` is built under seed 0, to be measured. Each run builds another."""

    name: str
    choice: ModelChoice
    model: nn.Module

    @property
    def parameters(self) -> int:
        return count_parameters(self.model)


def _with_distinct_names(choices: Sequence[tuple[str, ModelChoice]]) -> dict[str, ModelChoice]:
    """A name that is given again gets its position added."""
    named: dict[str, ModelChoice] = {}
    for position, (name, choice) in enumerate(choices, start=1):
        if name in named:
            name = f"{name} ({position})"
        named[name] = choice
    return named


def _shared_preprocessing(splits: Splits, choices: Sequence[ModelChoice]) -> Preprocessing:
    """How the images are decoded, once for all models. Each model normalises them its own way."""
    by_size = {}
    for choice in choices:
        preprocessing = choice.preprocessing()
        by_size[preprocessing.input_size] = preprocessing
    if len(by_size) > 1:
        raise HybridsError(
            f"The models take different inputs, {list(by_size)}; give --img-size and --in-chans."
        )
    spec = measure_spec(splits.data, splits.rows["train"], choices[0].background)
    return spec.onto(preprocessing)


def _budget_warnings(contenders: Sequence[_Contender]) -> list[str]:
    smallest = min(contenders, key=lambda contender: contender.parameters)
    largest = max(contenders, key=lambda contender: contender.parameters)
    if largest.parameters <= 1.1 * smallest.parameters:
        return []
    return [
        f"Parameter budgets differ by more than 10%: {largest.name} has {largest.parameters:,}, "
        f"{smallest.name} {smallest.parameters:,}."
    ]


def _conditions(protocol: Protocol, contenders: Sequence[_Contender]) -> str:
    """A hash of everything that decides what a run gives."""
    starts = []
    for contender in contenders:
        weights = sha256_of(contender.model.state_dict().values())
        starts.append((repr(contender.choice.preprocessing()), weights))
    return hashlib.sha256(json.dumps([protocol, starts]).encode()).hexdigest()


def _run(
    choice: ModelChoice, data: StudyData, recipe: Recipe, device: torch.device, seed: int
) -> ScoredRun:
    preprocessing = choice.preprocessing()
    model, _ = choice.build(data.classes, seed)
    history = train(model, data.train, data.validation, preprocessing, recipe, seed, device=device)
    if history.interrupted:
        raise KeyboardInterrupt  # A run that was cut short must not count as finished.
    guesses = {}
    for split, test in data.tests.items():
        guesses[split] = logits(model, test.images, preprocessing).argmax(1).tolist()
    return ScoredRun(
        best_epoch=history.best_epoch,
        weights=sha256_of(model.state_dict().values()),
        epochs=history.epochs,
        guesses=guesses,
    )


def _run_all(
    contenders: Sequence[_Contender],
    seeds: Sequence[int],
    data: StudyData,
    recipe: Recipe,
    settings: RunSettings,
    journal: Journal,
) -> dict[str, list[ScoredRun]]:
    """Each model's runs. Those in the journal are not made again."""
    runs: dict[str, list[ScoredRun]] = {contender.name: [] for contender in contenders}
    for index, contender in enumerate(contenders):
        for seed in seeds:
            key = f"model{index}-seed{seed}"
            if key not in journal.runs:
                journal.add(key, _run(contender.choice, data, recipe, settings.device, seed))
            run = journal.runs[key]
            runs[contender.name].append(run)
            accuracy = run["epochs"][run["best_epoch"] - 1]["val_accuracy"]
            settings.log(f"{contender.name}, seed {seed}: validation accuracy {accuracy:.2%}")
    return runs


def _without_guesses(run: ScoredRun) -> SeedRun:
    return SeedRun(best_epoch=run["best_epoch"], weights=run["weights"], epochs=run["epochs"])


def _report(
    protocol: Protocol,
    data: StudyData,
    contenders: Sequence[_Contender],
    runs: Mapping[str, list[ScoredRun]],
) -> Report:
    hits = {name: hits_of(model_runs, data) for name, model_runs in runs.items()}
    models = [
        ModelResult(
            model=contender.name,
            parameters=contender.parameters,
            macs=count_macs(contender.model, protocol["input"]),
            accuracy=accuracies(hits[contender.name], data),
            runs=[_without_guesses(run) for run in runs[contender.name]],
        )
        for contender in contenders
    ]
    return Report(
        protocol=protocol,
        models=models,
        baselines=baselines(data),
        differences=differences(hits, data),
        warnings=_budget_warnings(contenders),
        limits=limits(protocol),
    )


def compare(
    dataset: Dataset,
    choices: Sequence[tuple[str, ModelChoice]],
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
    """Trains every model under each of `seeds`, and writes the report to `out`.

    `choices` has each model with its name in the report, and `seed` makes the splits.
    """
    if len(choices) < 2 or len(set(seeds)) < len(seeds):
        raise HybridsError("compare needs two or more --models, and --seeds that differ.")
    named = _with_distinct_names(choices)
    settings = RunSettings(seed=seed, device=pick_device(device), log=log, max_labels=max_labels)
    inputs = list(dataset.sources)
    for choice in named.values():
        inputs += model_sources(choice.name)
    if config:
        inputs.append(config)

    with claim(out, force, inputs):
        splits = given_splits(dataset)
        preprocessing = _shared_preprocessing(splits, list(named.values()))
        data = load_study_data(splits, preprocessing, settings)
        contenders = []
        for name, choice in named.items():
            model, _ = choice.build(data.classes, seed=0)
            contenders.append(_Contender(name=name, choice=choice, model=model))
        for warning in _budget_warnings(contenders):
            warnings.warn(warning, stacklevel=2)

        largest = max(contenders, key=lambda contender: contender.parameters)
        recipe = settle_recipe(
            options,
            "any model",
            images=len(data.train.images),
            side=min(preprocessing.size),
            model=largest.model,
            device=settings.device,
        )
        protocol = Protocol(
            data=dataset.title,
            data_terms=dataset.terms,
            data_sha256=data.sha256(),
            images_by_split=data.sizes(),
            made_splits=data.made,
            left_out=data.left_out,
            resampled="groups" if data.has_groups() else "images",
            input=list(preprocessing.input_size),
            models=list(named),
            pretrained=contenders[0].choice.starts_from_weights(),
            seeds=list(seeds),
            split_seed=seed,
            recipe=asdict(recipe),
        )

        journal = Journal(out, _conditions(protocol, contenders), force)
        runs = _run_all(contenders, seeds, data, recipe, settings, journal)
        report = _report(protocol, data, contenders, runs)
        # `claim` has settled that the folder may be replaced.
        with staged_folder(out, True, LAYOUT, inputs=inputs) as folder:
            write_report(report, folder)
            journal.write_runs(folder)
    return report
