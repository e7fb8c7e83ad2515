import gzip
import random
import struct
import unicodedata
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from helpers import write_folders
from PIL import Image
from torch.testing import assert_close

from timm_hybrids import HybridsError
from timm_hybrids.contracts import Preprocessing
from timm_hybrids.data.corruptions import jitter
from timm_hybrids.data.dataset import Dataset, folder_name, label_name, natural_order
from timm_hybrids.data.preprocess import decode, normalize
from timm_hybrids.data.reader import as_dataset, read_data
from timm_hybrids.data.splits import given_splits, hold_out
from timm_hybrids.features.training_data import RunSettings, load_for_epochs
from timm_hybrids.weights.registry import GREY_24

GREY = np.random.RandomState(0).randint(0, 256, (24, 24), np.uint8)
STACK = np.stack([GREY, GREY.T, GREY[::-1], 255 - GREY])


def pixels(source, known=GREY_24):
    data = read_data(str(source))
    return decode(data, range(len(data)), known).numpy()[:, 0]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_composited(mode, tmp_path):
    ink = GREY > 127
    if mode == "P":
        image = Image.fromarray(ink.astype(np.uint8)).convert("P")
        image.putpalette([0] * 6)
        image.save(tmp_path / "glyph.png", transparency=0)
    else:
        Image.fromarray(np.dstack([0 * GREY] * (len(mode) - 1) + [ink * np.uint8(255)])).save(
            tmp_path / "glyph.png"
        )
    assert (pixels(tmp_path)[0] == np.where(ink, 0, 255)).all()
    assert (
        pixels(tmp_path, replace(GREY_24, background="#808080"))[0] == np.where(ink, 0, 128)
    ).all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *[(f"deep.{kind}", GREY.astype(np.uint16) * 257) for kind in ("png", "tif", "pgm")],
        ("float.tif", GREY.astype(np.float32) / 255),
        *[(f"plain.{kind}", GREY) for kind in ("bmp", "webp", "TIF", "gif", "pgm")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats_and_bit_depths_give_the_same_pixels(name, values, tmp_path):
    Image.fromarray(values).save(tmp_path / name, lossless=True)
    assert (pixels(tmp_path)[0] == GREY).all()


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "photo.png", exif=exif)
    assert (pixels(tmp_path / "photo.png")[0] == GREY).all()


def test_a_truncated_file_stops_fit_before_training(tmp_path, cli):
    root = write_folders(tmp_path / "data", [GREY] * 20, [0, 1] * 10)
    (root / "1/0007.png").write_bytes((root / "1/0007.png").read_bytes()[:200])
    outcome = cli("fit", root, "--model", "plain_cnn_24", "--out", tmp_path / "out")
    assert outcome.status == 2 and "0007.png" in outcome.err and "epoch" not in outcome.err
    assert not (tmp_path / "out").exists()


def test_classes_are_the_top_level_folders(tmp_path):
    places = ["cat/batch1", "dog/batch1", "train", ".ipynb_checkpoints", "__MACOSX/cat", "."]
    write_folders(tmp_path, [GREY] * 6, places)
    (tmp_path / "cat/notes.txt").write_text("x")
    (tmp_path / "cat/._0000.png").write_text("x")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match=r"Skipped 1 .*cat.notes.txt"):
        assert read_data(str(tmp_path)).labels == [None, "cat", "dog", "train"]


def test_a_split_without_one_class_shifts_no_label(tmp_path):
    write_folders(tmp_path / "train", [GREY] * 3, "abc")
    write_folders(tmp_path / "Validation", [GREY] * 2, "bc")
    splits = given_splits(read_data(str(tmp_path)))
    assert splits.targets(splits.rows["val"]).tolist() == [1, 2] and splits.made == ()
    write_folders(tmp_path / "test", [GREY], "z")
    with pytest.raises(HybridsError, match="test split has classes that train lacks: z"):
        given_splits(read_data(str(tmp_path)))


def test_one_natural_order_in_nfc(tmp_path):
    names = ["10", "a", "2", "A", "1", "b10", "b9"]
    assert (
        natural_order(names)
        == natural_order(names[::-1])
        == ["1", "2", "10", "A", "a", "b9", "b10"]
    )
    write_folders(
        tmp_path, [GREY] * 2, [unicodedata.normalize(form, "é") for form in ("NFC", "NFD")]
    )
    assert set(read_data(str(tmp_path)).labels) == {"é"}


def test_labels_survive_folder_names():
    draw = random.Random(0)
    for _ in range(500):
        label = "".join(
            draw.choices(["a", "/", ".", " ", "%", "2F", "é", "_", "\n", ":"], k=draw.randint(1, 5))
        )
        name = folder_name(label)
        assert label_name(name) == label and "/" not in name and not name.startswith((".", "__"))


@pytest.mark.parametrize(
    "array",
    [
        STACK,
        STACK[:, None],
        STACK[..., None].repeat(3, 3),
        STACK / 255,
        STACK.astype(np.int64),
        STACK * np.uint16(257),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_array_layouts_and_types(array, tmp_path):
    np.savez(tmp_path / "data.npz", X=array, y=np.array([[1.0], [0], [1], [10]]))
    assert (pixels(tmp_path / "data.npz") == STACK).all()
    assert read_data(str(tmp_path / "data.npz")).labels == ["1", "0", "1", "10"]


@pytest.mark.parametrize(
    ("arrays", "named"),
    [
        ({"images": STACK.astype(np.float32)}, "scale them to 0..1"),
        ({"images": STACK * np.nan}, "NaN"),
        ({"images": STACK.astype(np.uint16)}, "ambiguous"),
        ({"images": np.zeros((5, 3, 9, 3), np.uint8)}, "exactly one"),
        ({"images": STACK.reshape(4, -1)[:, 1:]}, "expected N×H×W"),
        ({"images": STACK, "labels": np.full((4, 3), 2)}, "one-hot"),
        ({"images": STACK, "labels": np.arange(3)}, "for 4 images"),
        ({"images": STACK, "labels": np.array([{}] * 4)}, "Python objects"),
        ({"pictures": STACK}, "name the arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_arrays_get_a_message(arrays, named, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(HybridsError, match=named):
        pixels(tmp_path / "data.npz")


def test_npz_splits_and_class_names(tmp_path):
    arrays = {
        "x_train": STACK,
        "y_train": [0, 1, 0, 1],
        "test_images": STACK[:1],
        "test_labels": [1],
    }
    np.savez(tmp_path / "data.npz", **arrays, class_names=["up", "down"])
    data = read_data(str(tmp_path / "data.npz"))
    assert (data.splits[3:], data.labels[3:]) == (["train", "test"], ["down", "down"])


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_idx(tmp_path):
    for prefix in ("train", "t10k"):
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(STACK)))
        (tmp_path / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(idx(np.arange(4, dtype=np.uint8)))
        )
    data = read_data(str(tmp_path))
    assert (data.splits, data.labels) == (["train"] * 4 + ["test"] * 4, list("01230123"))
    assert (pixels(tmp_path / "t10k-images-idx3-ubyte.gz") == STACK).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_hold_before_allocating(tmp_path, monkeypatch):
    (tmp_path / "images-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2**31, 28, 28))
    with pytest.raises(HybridsError, match="over the limit of 4 GiB"):
        read_data(str(tmp_path))
    (tmp_path / "huge.pgm").write_bytes(b"P5 11000 11000 255 ")
    with pytest.raises(HybridsError, match="huge.pgm is over the limit"):
        pixels(tmp_path / "huge.pgm")
    with pytest.raises(HybridsError, match="over the limit"):
        decode(read_data("digits"), range(1797), Preprocessing(size=(2000, 2000)))
    monkeypatch.setattr("timm_hybrids.data.dataset.MAX_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("images.npy", bytes(5000))
    with pytest.raises(HybridsError, match="over the limit"):
        read_data(str(tmp_path / "big.npz"))


TABLE = "label,split,scene_id\nno,train,1\n1.10,train,2\nno,val,3\né,test_noisy,4\n"


def with_table(folder, content):
    np.save(folder / "images.npy", STACK)
    (folder / "metadata.csv").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return read_data(str(folder))


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "My glyphs;;\n\n" + TABLE.replace(",", ";") + ";;\n",
        TABLE.replace(",", " \t")
        .replace("label", "Label")
        .replace("scene_id", "Scene ID")
        .replace("val", "Valid"),
    ],
    ids=["plain", "windows", "spreadsheet", "typed"],
)
def test_metadata_as_people_save_it(content, tmp_path):
    data = with_table(tmp_path, content)
    assert (data.labels, data.groups) == (["no", "1.10", "no", "é"], list("1234"))
    assert data.splits == ["train", "train", "val", "test_noisy"]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (TABLE + "no,val,5\n", "5 rows for 4 images"),
        (TABLE.replace("1.10", ""), "no label on line 3"),
        (TABLE.replace("1.10", "1,10"), "line 3: more cells"),
        (TABLE.replace("label", "kind"), "no column named label"),
        (TABLE.replace("1.10", "x\0"), "control characters"),
        (TABLE.encode("cp1252"), "UTF-8"),
        ("index,label\n1,a\n3,a\n0,b\n2,b\n", "not in the order"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_doubtful_metadata_gets_a_message(content, named, tmp_path):
    with pytest.raises(HybridsError, match=named):
        with_table(tmp_path, content)


def test_whole_numbers_lose_their_point_and_codes_keep_their_zeros(tmp_path):
    data = with_table(
        tmp_path, "label,scene_id,split\n1.0,007,train.\n1,7,TRAIN\n1.00E+01,7.0,val\n２,8,val\n"
    )
    assert (data.labels, data.groups) == (["1", "1", "10", "2"], ["007", "7", "7", "8"])
    assert data.splits == ["train", "train", "val", "val"]


def test_a_group_that_is_learnt_is_not_scored_in_epochs():
    images = np.random.RandomState(0).randint(0, 256, (5, 24, 24), np.uint8)
    data = as_dataset(images, list("ababa"), groups=[1, 2, 3, 2, 4])
    data = replace(data, splits=["train", "train", "val", "test", "test"])
    lines = []
    settings = RunSettings(seed=0, device=torch.device("cpu"), log=lines.append)
    loaded = load_for_epochs(given_splits(data), GREY_24, settings, need_test=True)
    assert loaded.splits.rows["test"].tolist() == [4] and "left out 1 test" in lines[-1]


@pytest.mark.parametrize("seed", range(8))
def test_made_splits_are_seeded_stratified_and_keep_groups_whole(seed):
    draw = random.Random(seed)
    scenes = [(str(draw.choice([0, 0, 0, 1, 2])), draw.randint(1, 4)) for _ in range(300)]
    labels, groups = zip(
        *[(label, str(n)) for n, (label, views) in enumerate(scenes) for _ in range(views)],
        strict=True,
    )
    data = Dataset("scenes", labels, None, labels, [None] * len(labels), groups)

    def made(seed):
        return hold_out(given_splits(data), seed, ["val", "test"]).rows

    rows = made(seed)
    assert (
        rows["test"].tolist() == hold_out(given_splits(data), seed, ["test"]).rows["test"].tolist()
    )
    assert sorted(np.concatenate(list(rows.values()))) == list(range(len(labels)))
    assert sum(len({groups[row] for row in part}) for part in rows.values()) == 300
    for name in ("val", "test"):
        for label in "012":
            assert (
                abs(sum(labels[row] == label for row in rows[name]) - 0.15 * labels.count(label))
                <= 5
            )
    assert rows["val"].tolist() == made(seed)["val"].tolist() != made(99)["val"].tolist()


@pytest.mark.parametrize(
    "known", [GREY_24, Preprocessing(), GREY_24.for_input(3, (16, 32))], ids=["grey", "rgb", "wide"]
)
def test_preprocessing_is_timms_stock_transform(known, tmp_path):
    transform, draw = timm.data.create_transform(**known.to_cfg()), np.random.RandomState(0)
    for size in [(28, 28), (24, 24), (20, 40), *draw.randint(8, 90, (6, 2))]:
        image = Image.fromarray(draw.randint(0, 256, (*size, 3), np.uint8))
        image.save(tmp_path / "image.png")
        ours = normalize(decode(read_data(str(tmp_path)), [0], known), known)[0]
        assert_close(ours, transform(image.convert("L" if known.channels == 1 else "RGB")))


def test_other_shapes_are_padded_not_cut(tmp_path):
    wide = np.zeros((12, 48), np.uint8)
    wide[:, :4] = wide[:, -4:] = 255
    Image.fromarray(wide).save(tmp_path / "wide.png")
    assert (pixels(tmp_path)[0, 12, [0, -1]] > 200).all()


def test_augmentation_shifts_a_little_and_flips_only_when_asked():
    images = torch.zeros(200, 1, 24, 24, dtype=torch.uint8)
    images[:, :, 10, 5] = 255

    def columns(flip):
        return set(
            jitter(images, 2, flip, torch.Generator().manual_seed(0)).nonzero()[:, 3].tolist()
        )

    assert columns(False) == {3, 4, 5, 6, 7} and columns(True) - columns(False) == {
        16,
        17,
        18,
        19,
        20,
    }


def test_glyphs_are_seeded_split_by_scene_and_round_trip(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("timm_hybrids.data.glyphs.SCENES", {"train": 150, "val": 25, "test": 50})
    cli.json("glyphs", "--out", tmp_path / "glyphs")
    written, built_in = read_data(str(tmp_path / "glyphs")), read_data("glyphs")
    assert (written.labels, written.groups) == (built_in.labels, built_in.groups)
    assert torch.equal(
        *(decode(data, range(0, len(data), 50), GREY_24) for data in (written, built_in))
    )
    splits = given_splits(written)
    scenes = {name: {written.groups[row] for row in rows} for name, rows in splits.rows.items()}
    assert scenes["test"] == scenes["test_corrupted"] and not scenes["train"] & (
        scenes["val"] | scenes["test"]
    )
