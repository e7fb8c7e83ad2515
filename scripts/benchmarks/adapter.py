"""Linear probes on 2,000 labels: raw pixels, the usual recipe and the setting that `probe` chooses."""

import argparse

import numpy as np
from timm_hybrids.training.search import Search, adapter_for, cheapest_near_best, embed, fit_head, usual_recipe

from timm_hybrids.data.preprocess import decode, unit
from timm_hybrids.data.reader import read_data
from timm_hybrids.data.splits import draw, group_ids, make_splits
from timm_hybrids.hub.resolve import open_model
from timm_hybrids.models.adapter import RAW_GREY_24

BACKBONES = ["resnet18.a1_in1k", "resnet50.a1_in1k", "hf-hub:facebook/dinov2-small"]


def measure(source: str, names: list[str]) -> None:
    data = read_data(source)
    splits = make_splits(data, 0, max_labels=2000, need_val=False)
    train, test = splits.rows["train"], draw(data, splits.rows["test"], 2000, 0, spare_classes=False)
    images, targets = decode(data, train, RAW_GREY_24), splits.targets(train)
    unseen, answers = decode(data, test, RAW_GREY_24), splits.targets(test).numpy()
    pixels = np.mean(fit_head(unit(images).flatten(1), targets).predict(unit(unseen).flatten(1).numpy()) == answers)
    for name in names:
        backbone = open_model(name)
        search = Search(backbone, images, targets, group_ids(data, train), 0)
        usual, usual_features = search.one(usual_recipe(backbone))
        chosen = cheapest_near_best([*search.candidates(), usual])
        cells = [f"{data.title} ({len(train)} / {len(test)})", name, f"{pixels:.1%}"]
        for trial in (usual, chosen):
            adapter = adapter_for(backbone, trial.setting, (24, 24))
            head = fit_head(usual_features if trial is usual else embed(adapter, images), targets)
            cells.append(f"{np.mean(head.predict(embed(adapter, unseen).numpy()) == answers):.1%}")
        cells.append(f"{chosen.size}, {chosen.depth}, {chosen.pool}{', inverted' if chosen.invert else ''}")
        print("|", " | ".join([*cells, f"{usual.macs / chosen.macs:.0f}×"]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=BACKBONES)
    parser.add_argument("--data", nargs="+", default=["fashion-mnist", "digits"])
    args = parser.parse_args()
    print("| Data (train / test) | Backbone | Pixels | Usual recipe | Chosen | Size, depth, pool | Fewer MACs |")
    print("| --- " * 7 + "|")
    for source in args.data:
        measure(source, args.models)
