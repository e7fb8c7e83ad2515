"""Finds the best adapter for labelled images and writes it as a Hub folder."""

from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import Dataset, require_memory
from ..data.preprocess import decode
from ..data.splits import draw, group_ids, make_splits
from ..drift.statistics import make_reference
from ..files import check_output
from ..hub.folder import write_folder, write_json
from ..hub.resolve import open_model, require_weights
from ..inference.run import accuracy, logits
from ..models.adapter import RAW_GREY_24
from ..training.job import announce, trained_contract
from ..training.search import Search, Setting, Trial, cheapest_near_best, embed, fit_head, quiet_adapter, usual_recipe

MOST_SEARCHED = 3000


@torch.no_grad()
def _train_head(adapter: Any, images: Tensor, targets: Tensor) -> None:
    """Fit the linear head, with the features' standardisation folded into it."""
    require_memory(4 * len(images) * adapter.num_features, "The features")
    scaler, linear = fit_head(embed(adapter, images), targets)
    weight = linear.coef_ / scaler.scale_
    bias = linear.intercept_ - weight @ scaler.mean_
    if len(weight) == 1:  # scikit-learn gives two classes one row.
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    adapter.head.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})


def _row(trial: Trial) -> dict[str, Any]:
    row = asdict(trial)
    return (row.pop("setting") or dict.fromkeys(field.name for field in fields(Setting))) | row


def probe(
    data: Dataset,
    model: str,
    out: Path,
    *,
    img_size: tuple[int, int] = (24, 24),
    background: str = "white",
    seed: int = 0,
    max_labels: int | None = None,
    license: str | None = None,
    command: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    check_output(out, force)
    splits, backbone = make_splits(data, seed, max_labels, need_val=False), open_model(model)
    parent = require_weights(backbone)
    announce(splits)
    known = replace(RAW_GREY_24.for_input(size=img_size), background=background)
    learnt = np.concatenate([rows for name, rows in splits.rows.items() if name in ("train", "val")])
    images, targets = decode(data, learnt, known), splits.targets(learnt)
    tests = {name: decode(data, rows, known) for name, rows in splits.rows.items() if name not in ("train", "val")}

    searched: Any = np.isin(learnt, draw(data, learnt, MOST_SEARCHED, seed, spare_classes=False))
    search = Search(backbone, images[searched], targets[searched], group_ids(data, learnt[searched]), seed)
    pixels, (usual, _) = search.pixels(), search.one(usual_recipe(backbone))
    candidates = [*search.candidates(), usual]
    chosen = cheapest_near_best(candidates)
    setting: Any = chosen.setting
    adapter = quiet_adapter(backbone, setting, img_size, len(splits.classes))
    _train_head(adapter, images, targets)

    scores = {"cross-validation": chosen.cv_accuracy}
    scores |= {
        name: accuracy(logits(adapter, part, known), splits.targets(splits.rows[name])) for name, part in tests.items()
    }
    report = {
        "val_accuracy": chosen.cv_accuracy,
        "test_accuracy": scores.get("test"),
        "accuracy_by_split": scores,
        "images_by_split": splits.sizes(),
        "labels": splits.classes,
        "beats_pixels": chosen.cv_accuracy > pixels.cv_accuracy + pixels.standard_error,
        "chosen": _row(chosen),
        "pixels": _row(pixels),
        "usual_recipe": _row(usual),
        "candidates": [_row(trial) for trial in candidates],
    }
    note = (
        f"A linear head on frozen {parent.name}, fitted to {len(images)} images: size {setting.size}, depth "
        f"{setting.depth}, pool {setting.pool}{', inverted' * setting.invert}. The cross-validated score chose this "
        f"setting, so it is a little optimistic; raw pixels scored {pixels.cv_accuracy:.1%}."
    )
    contract = trained_contract(
        "grey_adapter", splits, known, parent, scores, license=license, command=command, notes=(note,)
    )
    # The head has seen every other image, so only a test split gives held-out logits.
    reference = make_reference(adapter if "test" in tests else None, data, splits.rows.get("test", learnt), known)
    write_folder(
        adapter, out, contract, reference, force=force, extras={"probe.json": partial(write_json, content=report)}
    )
    return {"out": str(out), **report}
