"""Untidy folders: every image gets its true place, or fit's reader refuses."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest
from layouts import place, write_csv
from PIL import Image

from timm_hybrids import HybridsError
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.data.splits import given_splits, good_splits, has_one_class, weighed
from timm_hybrids.output import plots
from timm_hybrids.output.marks import write_picture

PHOTO = np.random.RandomState(0).randint(0, 256, (16, 16), np.uint8)
MASK = np.pad(np.full((4, 4), 255, np.uint8), 6)


def put(root, *names, pixels=PHOTO):
    for name in names:
        Image.fromarray(pixels).save(place(root / name))
    return root


def fill(root, counts):
    for folder, count in counts.items():
        put(root / folder, *(f"{number}.png" for number in range(count)))
    return root


def places(root, **options):
    data = as_dataset(root, **options)
    names = [path.relative_to(root).as_posix() for path in data.sources[: len(data)]]
    return dict(zip(names, zip(data.splits, data.labels, strict=True), strict=True))


def for_fit(root, detector=False):
    data = as_dataset(root)
    return good_splits(data) if detector or has_one_class(data) else given_splits(data)


@pytest.mark.parametrize(
    "wanted",
    [
        {"good/day1": (None, "good"), "good/day2": (None, "good")},
        {"cat/train": ("train", "cat"), "cat/test": ("test", "cat"), "dog": (None, "dog")},
        {"cat": (None, "cat"), "dog": (None, "dog"), "test/cat": ("test", "cat")},
        {"cat": (None, "cat"), "no_label": (None, None), "_unlabeled": (None, None)},
        {"with_label": (None, "with_label"), "no_label": (None, "no_label")},
        {"images": (None, None)},
        {"batch1/cat": (None, "cat"), "batch2/cat": (None, "cat"), "batch2/dog": (None, "dog")},
        {"cat/batch1": (None, "cat"), "dog/batch1": (None, "dog"), "dog/old": (None, "dog")},
        {"train/lot1": (None, "train"), "train/lot2": (None, "train"), "car/lot1": (None, "car")},
        {"train/ok/a": ("train", "ok"), "train/ok/b": ("train", "ok"), "test/cut": ("test", "cut")},
        {"train/a": ("train", "a"), "train/b": ("train", "b"), "val/a/x": ("val", "a")},
        {"labeled/a": (None, "a"), "labeled/b": (None, "b"), "unlabeled": (None, None)},
        {"mask": (None, "mask"), "no_mask": (None, "no_mask")},
        {"masks": (None, "masks"), "helmets": (None, "helmets")},
    ],
    ids=" ".join,
)
def test_folders_with_one_reading_are_read(wanted, tmp_path):
    found = places(fill(tmp_path, dict.fromkeys(wanted, 1)))
    assert found == {f"{folder}/0.png": where for folder, where in wanted.items()}
    assert as_dataset(tmp_path).objection is None


@pytest.mark.parametrize(
    ("counts", "text"),
    [
        ({".": 9, "rejects": 3}, "faults alone.*0.png"),
        ({".": 9, "old": 3}, "beside its class folders"),
        ({".": 1, "old": 3}, "either could be the good ones"),
        ({".": 9, "inclusion": 3, "pit": 3}, "beside its class folders"),
        ({".": 9, "unsorted": 3}, "sets some images aside .unsorted/0.png"),
        ({"defects": 9}, "would learn as good"),
        ({"good": 9, "good/rejects": 3}, "could be good, or.*good/rejects"),
        ({"nut/good": 2, "nut/bent": 2, "bolt/good": 2}, "could be bolt, nut"),
        ({"day1/cat": 2, "day1/dog": 2, "day2/cat": 2}, "could be day1, day2"),
        ({"a/train/x": 2, "a/train/y": 2, "b/train/z": 2}, "could be a, b"),
        ({"cat": 2, "dog": 2, "backup/cat": 2}, "such as backup/cat"),
        ({"train/cat": 2, "train/dog": 2, "cat": 2}, "cat beside its splits"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_folders_with_two_readings_give_every_row_but_are_not_learnt(counts, text, tmp_path):
    assert len(as_dataset(fill(tmp_path, counts))) == sum(counts.values())
    with pytest.raises(HybridsError, match=text):
        for_fit(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("crack/{}.png", "mask/crack/{}.png"),
        ("Data/Images/Anomaly/{}.JPG", "Data/Masks/Anomaly/{}.png"),
        ("kos01/Part{}.jpg", "kos01/Part{}_label.bmp"),
        ("train/{}.png", "train/{}_GT.png"),
        ("Imgs/exp{}.jpg", "Imgs/exp{}.png"),
        ("Train/{}.PNG", "Train/Label/{}_label.PNG"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("Defect_images/{}.png", "Mask_images/{}_mask.jpg"),
        ("img_{}.png", "mask_{}.png"),
        ("{}.png", "{}_m.png"),
    ],
)
def test_masks_are_no_images_but_photographs_of_such_names_are(image, mask, tmp_path):
    images, masks = ([name.format(number) for number in range(3)] for name in (image, mask))
    put(put(tmp_path, *images), *masks, pixels=MASK)
    assert sorted(places(tmp_path)) == images
    if "Images/" not in image:
        assert len(places(put(tmp_path, *masks))) == 6


def test_a_class_of_drawings_is_no_folder_of_masks(tmp_path):
    put(tmp_path, "gt/0.png", "lt/0.png", "mask/0.png", pixels=MASK)
    assert as_dataset(tmp_path).labels == ["gt", "lt", "mask"]


def test_masks_tell_the_faulty_images_where_nothing_else_does(tmp_path):
    put(tmp_path, "kos01/Part0.jpg", "kos01/Part1.jpg", "kos02/Part0.jpg")
    put(tmp_path, "kos01/Part1_label.bmp", pixels=MASK)
    with pytest.raises(HybridsError, match="masks for only some images .kos01/Part1.jpg"):
        for_fit(tmp_path, detector=True)
    put(tmp_path, "kos01/Part0_label.bmp", "kos02/Part0_label.bmp", pixels=0 * MASK)
    assert as_dataset(tmp_path).labels == ["good", "fault", "good"]


def test_a_detector_learns_all_of_a_series_of_folders_beside_a_log(tmp_path):
    fill(tmp_path, {"day1": 2, "day2": 2})
    assert for_fit(tmp_path, detector=True).sizes() == {"train": 4}
    write_csv(tmp_path / "day1/log.csv", [["file", "exposure", "gain"], ["0.png", 10, 2]])
    assert for_fit(tmp_path / "day1", detector=True).sizes() == {"train": 2}


def test_a_bare_list_of_rejects_is_not_learnt_as_good(tmp_path):
    write_csv(fill(tmp_path, {".": 9}) / "rejects.csv", [["file"], ["0.png"]])
    with pytest.raises(HybridsError, match="faults alone"):
        for_fit(tmp_path, detector=True)


def test_a_table_names_masks(tmp_path):
    put(tmp_path, "a.png", "b.png", "outline.png")
    rows = [["image", "kind", "mask"], ["a.png", "ok", ""], ["b.png", "chip", "outline.png"]]
    write_csv(tmp_path / "anno.csv", rows)
    assert places(tmp_path) == {"a.png": (None, "ok"), "b.png": (None, "chip")}


def test_our_pictures_are_known_under_any_name_and_hide_no_others(tmp_path):
    put(tmp_path, "a.png", "learning_curve.png")
    (tmp_path / "contract.json").write_text("{}")
    write_picture(plots.figure(size=(1, 1))[0], tmp_path / "b.jpg")
    write_picture(Image.fromarray(PHOTO).convert("P"), place(tmp_path / "maps/c.png"))
    assert list(places(tmp_path)) == ["a.png"]


def test_an_image_that_cannot_be_decoded_is_refused_unless_it_has_a_twin(tmp_path):
    (put(tmp_path, "a.jpg") / "a.CR2").write_bytes(b"raw")
    assert len(as_dataset(tmp_path)) == 1
    (tmp_path / "b.dcm").write_bytes(b"scan")
    with pytest.raises(HybridsError, match="b.dcm.*save them as PNG"):
        as_dataset(tmp_path)


def test_good_images_under_any_usual_name_are_one_class(tmp_path):
    counts = {"train/good": 2, "train/OK": 2, "test/Good": 1, "test/normal": 1, "test/cut": 1}
    splits = for_fit(fill(tmp_path, counts))
    assert splits.classes == ("good", "cut")
    assert splits.targets(splits.rows["train"]).tolist() == [0] * 4
    assert sorted(splits.targets(splits.rows["test"]).tolist()) == [0, 0, 1]


@pytest.mark.parametrize("label", ["defect", "x"])
@pytest.mark.parametrize("source", [".", "labels.csv"])
def test_a_table_that_marks_some_images_does_not_teach_them_as_good(label, source, tmp_path):
    write_csv(fill(tmp_path, {".": 9}) / "labels.csv", [["file", "label"], ["0.png", label]])
    with pytest.raises(HybridsError, match="the label good"):
        for_fit(tmp_path / source)


@pytest.mark.parametrize("labels", [None, ["fine"] * 4, ["good"] * 3 + ["cut"]])
def test_an_image_of_weight_0_is_in_no_split_of_a_detector(labels):
    data, _ = weighed(as_dataset(np.stack([PHOTO] * 4), labels), [1, 0, 1, 0])
    assert {name: rows.tolist() for name, rows in good_splits(data).rows.items()} == {
        "train": [0, 2]
    }


@pytest.mark.parametrize(
    "names",
    [
        [f"{{}}_jpg.rf.{letter * 32}.jpg" for letter in "abc"],
        ["{}.png", "{}_aug1.png", "{}_rot90_flip.png"],
        ["{}.png", "aug_0_{}.png", "{} - Copy (2).png"],
    ],
)
def test_augmented_copies_are_one_group(names, tmp_path):
    originals = ["cat/1", "cat/carrot", "dog/1"]
    for folder, stem in (original.split("/") for original in originals):
        put(tmp_path / folder, *(name.format(stem) for name in names))
    data = as_dataset(tmp_path)
    assert [data.groups.count(group) for group in set(data.groups)] == [3, 3, 3]
    assert as_dataset(list(data.sources)).groups == data.groups


def test_numbered_files_are_no_copies(tmp_path):
    put(tmp_path, "parrot (1).png", "parrot (2).png", "aug_1.png", "a_rot_1.png", "a_rot_2.png")
    assert as_dataset(tmp_path).groups is None


@dataclass
class Scene:
    """A random folder. `truth` has each image's split and label; `lost` images have no place."""

    root: object
    truth: dict = field(default_factory=dict)
    lost: int = 0

    def add(self, folder, count, split, label):
        paths = [self.root / folder / f"n{len(self.truth) + at}.png" for at in range(count)]
        put(self.root, *paths)
        self.truth.update(dict.fromkeys(paths, (split, label)))
        return paths


def add_labelled_images(scene, draw):
    classes = draw.choice([["cat", "dog", "owl"], ["good", "crack"], ["ok"], ["0", "1"]])
    splits = draw.choice([{"": None}, {"train": "train", draw.choice(["test", "Testing"]): "test"}])
    wrapper = draw.choice(["", "", "images", "export_v2/scans"])
    by_table = draw.random() < 0.25
    inner = draw.choice([[""], [""], ["", "more"], ["day1", "day2"]])
    rows = []
    for folder, split in splits.items():
        for label in classes:
            for subfolder in [""] if by_table else inner:
                parts = [wrapper, folder, "" if by_table else label, subfolder]
                paths = scene.add("/".join(filter(None, parts)), 2, split, label)
                rows += [[path.relative_to(scene.root).as_posix(), label] for path in paths]
    if by_table:
        write_csv(scene.root / "labels.csv", [["file", "label"], *rows])
    return wrapper


def add_clutter(scene, wrapper, draw):
    top = scene.root / wrapper
    images = list(scene.truth)
    if draw.random() < 0.3:
        put(scene.root, *(path.with_name(f"{path.stem}_mask.png") for path in images), pixels=MASK)
    if draw.random() < 0.3:
        folder = top / draw.choice(["masks", "ground_truth", "mask"])
        put(folder, *(path.relative_to(top) for path in images), pixels=MASK)
    if draw.random() < 0.4:
        folder = draw.choice([scene.root, scene.root / "maps", draw.choice(images).parent])
        write_picture(Image.fromarray(PHOTO), place(folder / "oddest.png"))
    if draw.random() < 0.3:
        put(draw.choice(images).parent, ".ipynb_checkpoints/n0.png", ".hidden.png")
    if draw.random() < 0.3:
        rows = ([path.name, "cat", 0.9] for path in images)
        write_csv(scene.root / "found.csv", [["image", "label", "probability"], *rows])
    if draw.random() < 0.3:
        scene.add(top / draw.choice(["no_label", "_unlabeled", "unlabelled"]), 4, None, None)
    if draw.random() < 0.3:
        scene.lost = draw.choice([1, 6])
        scene.add(draw.choice([scene.root, top]), scene.lost, None, None)


@pytest.mark.parametrize("seed", range(4))
def test_every_image_of_a_random_folder_gets_its_true_place_or_fit_refuses(seed, tmp_path):
    draw = random.Random(seed)
    learnt = 0
    for number in range(40):
        scene = Scene(tmp_path / str(number))
        add_clutter(scene, add_labelled_images(scene, draw), draw)
        data = as_dataset(scene.root)
        found = zip(data.sources, zip(data.splits, data.labels, strict=True), strict=False)
        assert dict(found) == scene.truth, scene.root
        try:
            splits = for_fit(scene.root)
        except HybridsError as error:
            assert scene.lost > 1 and "without a label" in str(error), scene.root
            continue
        learnt += 1
        trained = {data.sources[row] for row in splits.rows["train"]}
        assert trained == {
            path for path, (split, label) in scene.truth.items() if label and split != "test"
        }
    assert learnt >= 30
