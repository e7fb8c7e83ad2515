"""Accuracy from 500 labels: raw pixels, the usual recipe and the setting that `probe` chooses."""

import argparse
import warnings

import numpy as np
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from timm_hybrids import adapt, embed, predict, probe
from timm_hybrids.data.dataset import select_rows
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import read_data
from timm_hybrids.weights.registry import GREY_24

BACKBONES = ["resnet18.a1_in1k"]
LABELS, TESTED = 500, 1000


def ridge_accuracy(
    known: np.ndarray, labels: np.ndarray, unseen: np.ndarray, answers: np.ndarray
) -> float:
    return (
        make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 4, 9)))
        .fit(known, labels)
        .score(unseen, answers)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=BACKBONES)
    warnings.simplefilter("ignore")
    data, random = read_data("fashion-mnist"), np.random.RandomState(0)
    parts = [
        random.choice(select_rows(data, split), count, replace=False)
        for split, count in (("train", LABELS), ("test", TESTED))
    ]
    (known, labels), (unseen, answers) = (
        (decode(data, rows, GREY_24).numpy(), np.take(data.labels, rows)) for rows in parts
    )
    print(
        f"Raw pixels: {ridge_accuracy(known.reshape(LABELS, -1), labels, unseen.reshape(TESTED, -1), answers):.1%}\n"
    )
    print("| Backbone | Usual recipe | probe | Fewer MACs |\n| --- | --- | --- | --- |")
    for name in parser.parse_args().models:
        found = probe(known, labels, model=name)
        usual = adapt(
            name, size=found.usual_recipe.size, depth=found.usual_recipe.depth, pool="model"
        )
        before = ridge_accuracy(embed(usual, known), labels, embed(usual, unseen), answers)
        after, ratio = (
            predict(found.model, unseen, answers).accuracy,
            found.usual_recipe.macs / found.chosen.macs,
        )
        print(f"| {name} | {before:.1%} | {after:.1%} | {ratio:.0f}× |", flush=True)
