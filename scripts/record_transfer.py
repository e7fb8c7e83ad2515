"""Scores final shipped weights beside pixels and ResNet-18, into their contracts. Run make_cards.py afterwards."""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

from score_transfer import FOLDER, TASKS, development, embedder, one_shot_runs

import timm_hybrids as th
from timm_hybrids.hub.folder import write_json
from timm_hybrids.output.markup import table
from timm_hybrids.weights.filenames import CONTRACT
from timm_hybrids.weights.registry import SHIPPED

PIXELS, RESNET = "pixels", "resnet18.a1_in1k"
TITLES = {PIXELS: "raw pixels", RESNET: "ResNet-18 through the adapter"}
LOSES = "Behind ResNet-18 on "
Scores = dict[tuple[str, int], float]


def measure(name: str, folder: Path) -> Scores:
    embed = embedder(name)
    return development(embed, folder) | {("one-shot runs", 1): one_shot_runs(embed, folder)}


def recorded(contract: th.Contract, own: Scores, others: dict[str, Scores]) -> th.Contract:
    def metric(task: str, shots: int) -> th.Metric:
        details = tuple(
            th.Metric(
                f"the same for {TITLES[name]}",
                round(scores[task, shots], 4),
                TASKS[task],
                "measured",
            )
            for name, scores in others.items()
        )
        return th.Metric(
            f"accuracy, {shots}-shot",
            round(own[task, shots], 4),
            TASKS[task],
            "measured",
            None,
            details,
        )

    behind = [
        f"{task} ({shots}-shot)"
        for (task, shots), value in own.items()
        if value < others[RESNET][task, shots]
    ]
    notes = [note for note in contract.notes if not note.startswith(LOSES)]
    notes += [f"{LOSES}{', '.join(behind)}."] if behind else []
    return replace(contract, metrics=tuple(metric(*key) for key in own), notes=tuple(notes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=FOLDER)
    parser.add_argument("names", nargs="+", help="shipped weights, with their tags")
    args = parser.parse_args()
    warnings.simplefilter("ignore", th.DomainShiftWarning)
    scores = {name: measure(name, args.folder) for name in (PIXELS, RESNET, *args.names)}
    for name in args.names:
        contract = recorded(
            th.contract(name), scores[name], {other: scores[other] for other in TITLES}
        )
        write_json(SHIPPED / name / CONTRACT, contract.to_dict())
    rows = [
        [name, *(f"{100 * value:.1f}" for value in own.values())] for name, own in scores.items()
    ]
    print(table(["Features", *(f"{task} {shots}" for task, shots in scores[PIXELS])], rows))
