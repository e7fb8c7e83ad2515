"""What a comparison finds. These are also the fields of its report.json."""

from typing import TypedDict

from ..tasks.trained import Epoch


class Protocol(TypedDict):
    data: str
    data_terms: str
    data_sha256: str
    images_by_split: dict[str, int]
    made_splits: list[str]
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


class Training(TypedDict):
    best_epoch: int
    weights: str
    epochs: list[Epoch]


class SeedResult(Training):
    """One model under one seed, with the class that it gave each test image."""

    guesses: dict[str, list[int]]


class Baseline(TypedDict):
    model: str
    accuracy: dict[str, Summary]


class Candidate(Baseline):
    parameters: int
    macs: int
    runs: list[Training]


class Report(TypedDict):
    protocol: Protocol
    models: list[Candidate]
    baselines: list[Baseline]
    differences: list[Difference]
    warnings: list[str]
    limits: list[str]
