"""What a comparison finds. These are also the fields of its report.json."""

from typing import TypedDict

from ..tasks.trained import Epoch


class Protocol(TypedDict):
    """`left_out` counts, by split, the images that share a group with train or val."""

    data: str
    data_terms: str
    data_sha256: str
    images_by_split: dict[str, int]
    made_splits: list[str]
    left_out: dict[str, int]
    resampled: str
    input: list[int]
    models: list[str]
    pretrained: bool
    seeds: list[int]
    split_seed: int
    recipe: dict[str, object]


class Summary(TypedDict):
    """The interval covers the choice of test images, and the spread that of the seed."""

    mean: float
    interval: list[float]
    by_seed: list[float]
    seed_std: float | None


class Difference(Summary):
    model: str
    against: str
    split: str
    verdict: str


class SeedRun(TypedDict):
    """One model under one seed. `weights` is the SHA-256 of those of the best epoch."""

    best_epoch: int
    weights: str
    epochs: list[Epoch]


class ScoredRun(SeedRun):
    """A run, with the class that it gave each test image."""

    guesses: dict[str, list[int]]


class BaselineResult(TypedDict):
    model: str
    accuracy: dict[str, Summary]


class ModelResult(BaselineResult):
    parameters: int
    macs: int
    runs: list[SeedRun]


class Report(TypedDict):
    protocol: Protocol
    models: list[ModelResult]
    baselines: list[BaselineResult]
    differences: list[Difference]
    warnings: list[str]
    limits: list[str]
