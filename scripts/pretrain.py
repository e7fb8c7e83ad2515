"""Runs one stage of pretraining, or resumes it, and writes OUT/model."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pretraining.fonts import GlyphBank, load_bank
from pretraining.mixture import generate
from pretraining.run import Pretraining, Stage
from score_transfer import FOLDER, TASKS, development

from timm_hybrids import Contract, HybridsError, Metric, contract
from timm_hybrids.hub.folder import write_folder
from timm_hybrids.inference.features import embeddings
from timm_hybrids.inference.run import pick_device
from timm_hybrids.weights.registry import GREY_24


def scores(run: Pretraining, folder: Path | None) -> dict[tuple[str, int], float]:
    def embed(images: np.ndarray) -> np.ndarray:
        return embeddings(
            run.model, torch.from_numpy(images)[:, None], GREY_24, run.recipe.embedding
        ).numpy()

    return development(embed, folder) if folder else {}


def described(recipe: Stage, path: Path, measured: dict[tuple[str, int], float]) -> Contract:
    images = 2 * sum(recipe.mixture.values()) * recipe.steps
    goal = (
        f"to give the similarities of {recipe.teacher}"
        if recipe.teacher
        else "to match two views of one thing"
    )
    earlier = contract(recipe.start).notes[0] + " Then trained" if recipe.start else "Trained"
    return Contract(
        recipe.model,
        GREY_24,
        0,
        status="trained",
        training_data="generated images: strokes, font glyphs, emoji, textures and shapes",
        domain="small grey images of any subject",
        license="apache-2.0",
        data_terms="no real data set has a part; the fonts are under OFL, Apache-2.0 and Bitstream Vera licences",
        source="trained with timm_hybrids",
        parent=recipe.teacher,
        metrics=tuple(
            Metric(f"accuracy, {shots}-shot", round(value, 4), TASKS[task], "measured")
            for (task, shots), value in measured.items()
        ),
        notes=(
            f"{earlier} on {images:,} generated images {goal}.",
            "The scores are those of a ridge head on the frozen embedding. The recipe and the embedding were chosen "
            "by them, though the weights never learnt from those images.",
        ),
        command=f"python scripts/pretrain.py configs/pretrain/{path.name} --out runs/{path.stem}",
        embedding=recipe.embedding,
    )


def draw_samples(recipe: Stage, bank: GlyphBank, path: Path) -> None:
    """Two rows for each kind: 16 things, and below them their other views."""
    rows = [
        generate({kind: 16}, bank, recipe.seed, 0).view(2, 16, 24, 24) for kind in recipe.mixture
    ]
    tiles = torch.nn.functional.pad(torch.cat(rows), (1, 1, 1, 1), value=128)
    sheet = Image.fromarray(tiles.permute(0, 2, 1, 3).flatten(2).flatten(0, 1).numpy())
    sheet.resize((2 * sheet.width, 2 * sheet.height), Image.Resampling.NEAREST).save(path)


def main(argv: list[str]) -> None:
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
    args = parser.parse_args(argv)
    recipe = Stage.read(args.recipe)
    bank = load_bank(args.recipe.with_name("fonts.yaml"), args.fonts, args.out)
    run, losses = (
        Pretraining(recipe, bank, args.out / "checkpoint.pt", pick_device(args.device)),
        [],
    )
    draw_samples(recipe, bank, args.out / "samples.png")

    def log(entry: dict[str, float], measured: dict[tuple[str, int], float]) -> None:
        entry |= {
            f"{task} {shots}": round(100 * value, 1) for (task, shots), value in measured.items()
        }
        with (args.out / "log.jsonl").open("a", encoding="utf-8") as file:
            for stream in (file, sys.stdout):
                print(json.dumps({"step": run.step, **entry}), file=stream, flush=True)

    for loss in run.train():
        losses.append(loss)
        scoring = run.step % args.score_every == 0 and run.step < recipe.steps
        if run.step % args.save_every == 0 or run.step == recipe.steps or scoring:
            run.save()
            log(
                {"loss": round(float(np.mean(losses)), 4)},
                scores(run, args.transfer) if scoring else {},
            )
            losses.clear()
    log({}, measured := scores(run, args.transfer))
    write_folder(
        run.model.eval(), args.out / "model", described(recipe, args.recipe, measured), force=True
    )


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except HybridsError as error:
        sys.exit(f"error: {error}")
