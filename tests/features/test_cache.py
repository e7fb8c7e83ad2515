"""The table of features computes each view of each image once, and its cache costs only time."""

import os
import stat
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from helpers import some_digits, write_folders
from torch import nn

import timm_hybrids as th
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.features import cache
from timm_hybrids.features.images import DecodedImages
from timm_hybrids.features.table import Features
from timm_hybrids.features.views import Pretrained, SizedBackbone, View, raw_input
from timm_hybrids.models.branched import IMAGE, Branched

pytestmark = pytest.mark.filterwarnings("ignore:Too few|The model is not clearly|Left out")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIMM_HYBRIDS_CACHE", str(tmp_path / "cache"))
    return cache.cache_folder()


@pytest.fixture
def passes(monkeypatch):
    """How often each image went through each branch, in the table or in any model."""
    counts = Counter()
    run_branch = Branched.run_branch

    def counting(self, x, backbone, channels, *others):
        branch = (str(self.backbones[backbone].resize.state_dict().keys()), channels)
        size = getattr(self.backbones[backbone].resize, "down", torch.zeros(0)).shape
        for image in (255 * x).round().byte().cpu().numpy():
            counts[image.tobytes(), branch, size] += 1
        return run_branch(self, x, backbone, channels, *others)

    monkeypatch.setattr(Branched, "run_branch", counting)

    def of(images):
        """The counts so far for these images, which are then forgotten."""
        wanted = {image.tobytes() for image in images}
        theirs = {key: count for key, count in counts.items() if key[0] in wanted}
        counts.clear()
        return theirs

    return of


@pytest.mark.parametrize("job", ["fit", "fit on a sample", "suggest", "detector"])
def test_each_view_of_each_image_is_computed_once(job, digits, passes, monkeypatch):
    images, labels = some_digits(digits, 12, 12, 12)
    if job == "fit on a sample":
        monkeypatch.setattr("timm_hybrids.heads.search.even_sample", lambda *_: np.arange(0, 36, 2))
    if job == "suggest":
        th.suggest(images, [label if row % 2 else None for row, label in enumerate(labels)])
    elif job == "detector":
        th.fit(images, np.where(labels < 2, "good", "two"), method="one-class")
    else:
        th.fit(images, labels, max_labels=None if job == "fit on a sample" else 24)
    counts = passes(images)
    assert set(counts.values()) == {1} and len({key[0] for key in counts}) >= 24


def test_a_fit_after_suggest_runs_no_backbone_on_its_images(digits, folder, passes, tmp_path):
    images, labels = some_digits(digits, 10, 10, 10)
    root = write_folders(tmp_path / "data", images, ["."] * 30)
    rows = "".join(f"{row:04d}.png,{labels[row]}\n" for row in range(0, 30, 2))
    (root / "labels.csv").write_text(f"file,label\n{rows}")
    first = th.suggest(root, count=3)
    assert passes(images)
    assert th.suggest(root, count=3).to_label.tolist() == first.to_label.tolist()
    th.fit(root, out=tmp_path / "model")
    assert not passes(images)


def test_results_are_the_same_with_the_cache_and_without(digits, folder, monkeypatch):
    images, labels = some_digits(digits, 8, 8)

    def probabilities():
        return th.predict(th.fit(images, labels).model, digits[0][:8]).probabilities

    th.fit(images[::2], labels[::2])
    partly_kept, kept = probabilities(), probabilities()
    monkeypatch.setenv("TIMM_HYBRIDS_CACHE", "off")
    assert probabilities() == pytest.approx(kept, abs=1e-4) and (partly_kept == kept).all()


def read(images, model):
    data = as_dataset(images)
    rows = np.arange(len(data))
    table = Features(DecodedImages(data, rows, raw_input(1, (24, 24))), torch.device("cpu"))
    view = View(SizedBackbone(Pretrained.of(model), (24, 24)), IMAGE, level=1, pool=2)
    return table.read([view], rows)[view]


@pytest.fixture
def model():
    return timm.create_model("edgevit_nano_24", pretrained=True).eval()


def swap_activations(model):
    for module in model.modules():
        if hasattr(module, "act"):
            module.act = nn.Tanh()


CHANGES = {
    "one weight": lambda model: next(model.parameters()).data.view(-1)[5].add_(1),
    "a layer": swap_activations,
    "a setting": lambda model: [vars(one).update(eps=1.0) for one in model.modules()],
    "a hook": lambda model: model.stages[0].register_forward_hook(lambda _, __, output: -output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_meets_no_stale_entry(change, model, digits, folder):
    before = read(digits[0][:4], model)
    CHANGES[change](model)
    assert not torch.allclose(read(digits[0][:4], model), before, atol=1e-5)


def test_a_changed_pixel_meets_no_stale_entry(model, digits, folder, passes):
    images = digits[0][:4].copy()
    before = read(images, model)
    passes(images)
    images[2, 12, 12] ^= 128
    after = read(images, model)
    assert len(passes(images)) == 1
    assert (after != before).any(1).tolist() == [False, False, True, False]


def test_a_damaged_entry_costs_only_time(model, digits, folder):
    expected = read(digits[0][:4], model)
    random = np.random.RandomState(0)
    for trial in range(16):
        (path,) = folder.iterdir()
        content = bytearray(path.read_bytes())
        place = random.randint(300 if trial % 2 else len(content))  # The header, or anywhere.
        content[place] ^= 1 << random.randint(8)
        path.write_bytes(content[:place] if trial < 3 else content)
        torch.testing.assert_close(read(digits[0][:4], model), expected, atol=1e-5, rtol=0)
        for other in sorted(folder.iterdir()):
            other.unlink()
        read(digits[0][:4], model)


def test_a_full_disk_costs_only_time(model, digits, folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache.safetensors.numpy, "save", full)
    assert len(read(digits[0][:4], model)) == 4 and not list(folder.iterdir())
    monkeypatch.setenv("TIMM_HYBRIDS_CACHE", os.devnull)
    assert len(read(digits[0][:4], model)) == 4


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such modes")
def test_the_folder_is_private_and_bounded(model, digits, folder, monkeypatch, passes):
    (folder.parent / "notes.safetensors").write_text("the user's")
    read(digits[0][:4], model)
    (first,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, first)] == [0o700, 0o600]
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * first.stat().st_size)
    os.utime(first, (0, 0))
    for start in (4, 8):
        read(digits[0][start : start + 4], model)
    assert len(list(folder.iterdir())) == 2 and not first.exists()
    assert (folder.parent / "notes.safetensors").exists()


def test_callers_share_the_folder_while_it_is_trimmed(model, digits, folder, monkeypatch):
    expected = read(digits[0][:12], model)
    monkeypatch.setattr(cache, "MOST_FILES", 1)
    with ThreadPoolExecutor(3) as pool:
        parts = pool.map(lambda start: read(digits[0][start : start + 6], model), range(7))
    for start, part in enumerate(parts):
        torch.testing.assert_close(part, expected[start : start + 6], atol=1e-5, rtol=0)
