"""Scores final shipped weights beside pixels and ResNet-18, into their contracts.

Run make_cards.py afterwards.
"""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

from score_transfer import FOLDER, TASKS, Scores, development, embedder, one_shot_runs

import timm_hybrids as th
from timm_hybrids.hub.folder import write_json
from timm_hybrids.output.markup import table
from timm_hybrids.weights.filenames import CONTRACT
from timm_hybrids.weights.registry import SHIPPED

PIXELS = "pixels"
RESNET = "resnet18.a1_in1k"
BASELINES = {PIXELS: "raw pixels", RESNET: "ResNet-18 through the adapter"}
BEHIND = "Behind ResNet-18 on "


def measure(name: str, folder: Path) -> Scores:
    embed = embedder(name)
    return development(embed, folder) | {("one-shot runs", 1): one_shot_runs(embed, folder)}


def metric(task: str, shots: int, name: str, scores: dict[str, Scores]) -> th.Metric:
    """One score of the model `name`, with those of the baselines as its details."""

    def measured(title: str, model: str) -> th.Metric:
        return th.Metric(title, round(scores[model][task, shots], 4), TASKS[task], "measured")

    details = [measured(f"the same for {title}", model) for model, title in BASELINES.items()]
    return replace(measured(f"accuracy, {shots}-shot", name), details=tuple(details))


def with_scores(name: str, scores: dict[str, Scores]) -> th.Contract:
    """The model's contract with these scores, and a note of where ResNet-18 is better."""
    contract = th.contract(name)
    metrics = []
    behind = []
    for (task, shots), accuracy in scores[name].items():
        metrics.append(metric(task, shots, name, scores))
        if accuracy < scores[RESNET][task, shots]:
            behind.append(f"{task} ({shots}-shot)")
    notes = [note for note in contract.notes if not note.startswith(BEHIND)]
    if behind:
        notes.append(f"{BEHIND}{', '.join(behind)}.")
    return replace(contract, metrics=tuple(metrics), notes=tuple(notes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=FOLDER)
    parser.add_argument("names", nargs="+", help="shipped weights, with their tags")
    args = parser.parse_args()
    warnings.simplefilter("ignore", th.DomainShiftWarning)
    scores = {name: measure(name, args.folder) for name in (*BASELINES, *args.names)}
    for name in args.names:
        write_json(SHIPPED / name / CONTRACT, with_scores(name, scores).to_dict())

    headings = [f"{task} {shots}" for task, shots in scores[PIXELS]]
    rows = []
    for name, accuracies in scores.items():
        rows.append([name, *(f"{100 * accuracy:.1f}" for accuracy in accuracies.values())])
    print(table(["Features", *headings], rows))


if __name__ == "__main__":
    main()
