"""Accuracy from 500 labels: raw pixels, the usual recipe and the setting that `probe` chooses."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from timm_hybrids import adapt, embed, predict, probe
from timm_hybrids.data.dataset import Dataset, select_rows
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import read_data
from timm_hybrids.output.markup import table
from timm_hybrids.weights.registry import GREY_24

BACKBONES = ["resnet18.a1_in1k"]
LABELS = 500
TESTED = 1000


class Sample(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def draw(data: Dataset, split: str, count: int, random: np.random.RandomState) -> Sample:
    rows = random.choice(select_rows(data, split), count, replace=False)
    return Sample(images=decode(data, rows, GREY_24).numpy(), labels=np.take(data.labels, rows))


def pixels(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), -1)


def ridge_accuracy(
    features: Callable[[np.ndarray], np.ndarray], train: Sample, test: Sample
) -> float:
    ridge = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 4, 9)))
    ridge.fit(features(train.images), train.labels)
    return ridge.score(features(test.images), test.labels)


def backbone_row(name: str, train: Sample, test: Sample) -> list[str]:
    probed = probe(train.images, train.labels, model=name)
    usual = probed.usual_recipe
    usual_model = adapt(name, size=usual.size, depth=usual.depth, pool="model")
    usual_accuracy = ridge_accuracy(partial(embed, usual_model), train, test)
    probed_accuracy = predict(probed.model, test.images, test.labels).accuracy
    saving = usual.macs / probed.chosen.macs
    return [name, f"{usual_accuracy:.1%}", f"{probed_accuracy:.1%}", f"{saving:.0f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=BACKBONES)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    data = read_data("fashion-mnist")
    random = np.random.RandomState(0)
    train = draw(data, "train", LABELS, random)
    test = draw(data, "test", TESTED, random)
    print(f"Raw pixels: {ridge_accuracy(pixels, train, test):.1%}\n", flush=True)
    rows = [backbone_row(name, train, test) for name in args.models]
    print(table(("Backbone", "Usual recipe", "probe", "Fewer MACs"), rows))


if __name__ == "__main__":
    main()
