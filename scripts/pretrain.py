"""Runs one stage of pretraining, or resumes it, and writes OUT/model."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pretraining.canvas import SIDE
from pretraining.fonts import GlyphBank, load_bank
from pretraining.mixture import generate
from pretraining.run import Pretraining, Stage
from score_transfer import FOLDER, TASKS, Scores, development

from timm_hybrids import Contract, HybridsError, Metric, contract
from timm_hybrids.hub.folder import write_folder
from timm_hybrids.inference.features import embeddings
from timm_hybrids.inference.run import pick_device
from timm_hybrids.output.marks import write_picture
from timm_hybrids.weights.registry import GREY_24

SAMPLES_A_ROW = 16


def transfer_scores(run: Pretraining, folder: Path | None) -> Scores:
    """The development scores of the model as it is now; without the tasks' folder, none."""

    def embed(images: np.ndarray) -> np.ndarray:
        pixels = torch.from_numpy(images)[:, None]
        return embeddings(run.model, pixels, GREY_24, run.recipe.embedding).numpy()

    return development(embed, folder) if folder else {}


def training_note(recipe: Stage) -> str:
    images = 2 * sum(recipe.mixture.values()) * recipe.steps
    goal = "to match two views of one thing"
    if recipe.teacher:
        goal = f"to give the similarities of {recipe.teacher}"
    opening = "Trained"
    if recipe.start:
        opening = f"{contract(recipe.start).notes[0]} Then trained"
    return f"{opening} on {images:,} generated images {goal}."


def contract_of(recipe: Stage, path: Path, scores: Scores) -> Contract:
    metrics = tuple(
        Metric(f"accuracy, {shots}-shot", round(accuracy, 4), TASKS[task], "measured")
        for (task, shots), accuracy in scores.items()
    )
    return Contract(
        architecture=recipe.model,
        preprocessing=GREY_24,
        num_classes=0,
        status="trained",
        training_data="generated images: strokes, font glyphs, emoji, textures and shapes",
        domain="small grey images of any subject",
        license="apache-2.0",
        data_terms=(
            "no real data set has a part; "
            "the fonts are under OFL, Apache-2.0 and Bitstream Vera licences"
        ),
        source="trained with timm_hybrids",
        parent=recipe.teacher,
        metrics=metrics,
        notes=(
            training_note(recipe),
            "The scores are those of a ridge head on the frozen embedding. The recipe and the "
            "embedding were chosen by them, though the weights never learnt from those images.",
        ),
        command=f"python scripts/pretrain.py configs/pretrain/{path.name} --out runs/{path.stem}",
        embedding=recipe.embedding,
    )


def draw_samples(recipe: Stage, bank: GlyphBank, path: Path) -> None:
    """Two rows for each kind: some things, and below them their other views."""
    rows = []
    for kind in recipe.mixture:
        images = generate({kind: SAMPLES_A_ROW}, bank, recipe.seed, step=0)
        rows.append(images.view(2, SAMPLES_A_ROW, SIDE, SIDE))
    tiles = torch.nn.functional.pad(torch.cat(rows), (1, 1, 1, 1), value=128)
    mosaic = tiles.permute(0, 2, 1, 3).flatten(2).flatten(0, 1)
    sheet = Image.fromarray(mosaic.numpy())
    doubled = sheet.resize((2 * sheet.width, 2 * sheet.height), Image.Resampling.NEAREST)
    write_picture(doubled, path)


def log(out: Path, entry: dict[str, float], scores: Scores) -> None:
    """Prints one line of JSON, and adds it to log.jsonl."""
    percents = {
        f"{task} {shots}": round(100 * accuracy, 1) for (task, shots), accuracy in scores.items()
    }
    line = json.dumps(entry | percents)
    print(line, flush=True)
    with (out / "log.jsonl").open("a", encoding="utf-8") as file:
        print(line, file=file)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        help="for the checkpoint, log.jsonl, samples.png and model",
    )
    parser.add_argument("--transfer", type=Path, help=f"log the development scores: {FOLDER}")
    parser.add_argument("--fonts", type=Path, default=Path("/usr/share/fonts"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--score-every", type=int, default=2000, metavar="STEPS")
    return parser.parse_args(argv)


def main(argv: list[str]) -> None:
    args = parse_arguments(argv)
    recipe = Stage.read(args.recipe)
    bank = load_bank(args.recipe.with_name("fonts.yaml"), args.fonts, args.out)
    run = Pretraining(recipe, bank, args.out / "checkpoint.pt", pick_device(args.device))
    draw_samples(recipe, bank, args.out / "samples.png")

    losses = []
    for loss in run.train():
        losses.append(loss)
        is_last = run.step == recipe.steps
        is_scored = run.step % args.score_every == 0 and not is_last
        if run.step % args.save_every == 0 or is_last or is_scored:
            run.save()
            scores = transfer_scores(run, args.transfer) if is_scored else {}
            log(args.out, {"step": run.step, "loss": round(float(np.mean(losses)), 4)}, scores)
            losses.clear()

    scores = transfer_scores(run, args.transfer)
    log(args.out, {"step": run.step}, scores)
    described = contract_of(recipe, args.recipe, scores)
    write_folder(run.model.eval(), args.out / "model", described, force=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except HybridsError as error:
        sys.exit(f"error: {error}")
