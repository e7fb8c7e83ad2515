import json
from pathlib import Path

import matplotlib
import pretrain
import pytest
import timm
import torch
import yaml
from conftest import ROOT
from helpers import same_weights
from pretraining import fonts
from pretraining.canvas import Chance, distort
from pretraining.mixture import KINDS, generate
from pretraining.run import Pretraining, Stage

from timm_hybrids import HybridsError, Tap, contract

FONTS = Path(matplotlib.get_data_path(), "fonts/ttf")
MANIFEST = {"packages": [{"package": "matplotlib", "files": "cmr10.ttf", "license": "BaKoMa"}]}
RECIPE = {
    "model": "hybrid_vit_micro_24",
    "steps": 4,
    "warmup_steps": 2,
    "mixture": {"strokes": 4, "textures": 4},
    "trained": [{"level": 4, "pool": 1}],
    "embedding": [{"level": 1, "pool": 2, "weight": 0.5}],
}


@pytest.fixture(scope="module")
def bank():
    glyphs = fonts.render_bank([fonts.FontPackage(**MANIFEST["packages"][0])], FONTS)
    return fonts.GlyphBank(
        **vars(glyphs) | {"pictures": glyphs.bitmaps[:20, None].expand(-1, 4, -1, -1)}
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_depends_on_its_seed_and_step_alone(kind, bank):
    state, batch = torch.get_rng_state(), generate({kind: 8}, bank, 1, 5)
    assert batch.shape == (16, 1, 24, 24) and batch.dtype == torch.uint8
    assert (batch.flatten(1).float().std(1) > 1).all()
    assert torch.equal(batch, generate({kind: 8}, bank, 1, 5)) and torch.equal(
        state, torch.get_rng_state()
    )
    assert not any(
        torch.equal(batch, generate({kind: 8}, bank, *other)) for other in ((2, 5), (1, 6), (5, 1))
    )


def test_no_view_is_mirrored_or_turned_over():
    axes = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]]).expand(2000, -1, -1)
    moved = distort(Chance(0), axes, 1.0)
    frame = moved[:, 1:] - moved[:, :1]
    assert (frame.det() > 0).all() and (frame.diagonal(dim1=1, dim2=2) > 0).all()


def test_no_font_shows_a_held_out_script():
    package = fonts.FontPackage("matplotlib", "STIXGeneralBolIta.ttf", "OFL-1.1")
    others = ["ASCII", "SYMBOLS", "LATIN", "CYRILLIC"]
    assert len(fonts.render_bank([package], FONTS, others).script_starts) == 2  # Greek is left.
    with pytest.raises(HybridsError, match="apt install fonts-absent"):
        fonts.render_bank([fonts.FontPackage("fonts-absent", "absent.ttf", "OFL-1.1")], FONTS)


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path, monkeypatch):
    (tmp_path / "fonts.yaml").write_text(yaml.safe_dump(MANIFEST))
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))

    def run(out):
        flags = ["--out", tmp_path / out, "--fonts", FONTS, "--save-every", 2, "--device", "cpu"]
        pretrain.main([str(word) for word in (tmp_path / "recipe.yaml", *flags)])
        return timm.create_model(f"local-dir:{tmp_path / out / 'model'}", pretrained=True)

    unbroken, loss = run("unbroken"), Pretraining._loss

    def killed_in_the_last_step(self, images):
        if self.step == 3:
            raise KeyboardInterrupt
        return loss(self, images)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pretraining, "_loss", killed_in_the_last_step)
        run("broken")
    assert same_weights(run("broken"), unbroken)
    log = [json.loads(line) for line in (tmp_path / "broken/log.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in log if "loss" in entry] == [2, 4]
    assert contract(unbroken).embedding == (Tap(1, 2, 0.5),)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(RECIPE | {"lr": 0.1}))
    with pytest.raises(HybridsError, match="another recipe"):
        run("broken")


def test_the_recipes_are_valid_and_every_font_has_an_open_licence(bank):
    folder = ROOT / "configs/pretrain"
    recipes = [Stage.read(path) for path in folder.glob("*.yaml") if path.name != "fonts.yaml"]
    assert recipes and all(set(recipe.mixture) == set(KINDS) for recipe in recipes)
    licences = {
        one["license"] for one in yaml.safe_load((folder / "fonts.yaml").read_text())["packages"]
    }
    assert licences <= {"OFL-1.0", "OFL-1.1", "Apache-2.0", "Bitstream-Vera"}
