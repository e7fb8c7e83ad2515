import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import write_folders
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from timm_hybrids import HybridsError
from timm_hybrids.data.dataset import DamagedImageError, select_rows
from timm_hybrids.data.preprocess import decode, normalize, stream
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.weights.registry import GREY_24

STACK = np.random.RandomState(0).randint(0, 256, (4, 24, 24), np.uint8)
FORMS = {
    "bytes": lambda paths: STACK,
    "channels last": lambda paths: STACK[..., None].repeat(3, 3),
    "float tensor": lambda paths: (torch.from_numpy(STACK)[:, None] / 255).requires_grad_(),
    "arrays": lambda paths: list(STACK),
    "tensors": lambda paths: list(torch.from_numpy(STACK)[:, None]),
    "pillow": lambda paths: [Image.fromarray(image) for image in STACK],
    "deep pillow": lambda paths: [Image.fromarray(image * np.uint16(257)) for image in STACK],
    "opened": lambda paths: map(Image.open, paths),
    "paths": lambda paths: paths,
    "column of paths": lambda paths: pd.Series(map(str, paths), index=[9, 3, 1, 0]),
    "table of paths": lambda paths: pd.DataFrame({"path": list(map(str, paths))}),
    "torch dataset": lambda paths: TensorDataset(torch.from_numpy(STACK)),
    "folder": lambda paths: paths[0].parent,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("known", [GREY_24, GREY_24.for_input(3), GREY_24.for_input(1, (16, 16))])
def test_every_form_gives_the_same_pixels_and_pickles(form, known, tmp_path):
    paths = sorted(write_folders(tmp_path, STACK, "aaaa").glob("a/*"))
    data = pickle.loads(pickle.dumps(as_dataset(FORMS[form](paths))))
    assert torch.equal(decode(data, [3, 0, 1], known), decode(as_dataset(paths), [3, 0, 1], known))


def test_one_image_is_a_batch_of_one_and_sizes_may_differ(tmp_path):
    Image.fromarray(STACK[0]).save(tmp_path / "one.png")
    assert as_dataset(tmp_path / "one.png", ["a"]).sources == (tmp_path / "one.png",)
    assert as_dataset(Image.fromarray(STACK[0]), 3).labels == ["3"]
    data = as_dataset([STACK[0, :12], STACK[1]])
    assert (decode(data, [0, 1], GREY_24)[1, 0].numpy() == STACK[1]).all() and as_dataset(
        data
    ) is data


@pytest.mark.parametrize(
    ("labels", "texts", "kind"),
    [
        ([2, 0, 10, 2], ["2", "0", "10", "2"], "integer"),
        (torch.tensor([2, 0, 10, 2]), ["2", "0", "10", "2"], "integer"),
        (np.array([[2.0], [0], [np.nan], [2]]), ["2", "0", None, "2"], "integer"),
        (
            pd.Series([2, 0, None, 2], dtype="Int64", index=[3, 2, 1, 0]),
            ["2", "0", None, "2"],
            "integer",
        ),
        (pd.Series(["b", "a", None, "b"], dtype="category"), ["b", "a", None, "b"], "text"),
        (pd.DataFrame({"kind": ["b", "a", None, "b"]}), ["b", "a", None, "b"], "text"),
        (np.array(["2", "0", "10", "2"]), ["2", "0", "10", "2"], "text"),
        (pd.get_dummies(["b", "a", "a", "b"]), ["b", "a", "a", "b"], "text"),
        (np.ma.array([2, 0, 0, 2], mask=[0, 0, 1, 0]), ["2", "0", None, "2"], "integer"),
        (torch.eye(3)[[2, 0, 1, 2]], ["2", "0", "1", "2"], "integer"),
        (np.array([True, False, True, True]), ["1", "0", "1", "1"], "integer"),
    ],
)
def test_labels_in_every_container(labels, texts, kind):
    data = as_dataset(pd.DataFrame(STACK.reshape(4, -1)), labels, groups=pd.Series([7, 7, 8, 9]))
    assert (data.labels, data.label_type, data.groups) == (texts, kind, list("7789"))
    assert (decode(data, range(4), GREY_24)[:, 0].numpy() == STACK).all()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"images": STACK[0]}, "one image or flat rows"),
        ({"images": []}, "empty"),
        ({"images": STACK * 1j}, "an integer or float type"),
        ({"images": None}, "NoneType"),
        ({"images": ["absent.png"]}, "absent.png"),
        ({"images": list(zip(STACK, range(4), strict=True))}, "holds tuple"),
        ({"images": STACK, "labels": [0, 1]}, "for 4 images"),
        ({"images": STACK, "labels": {0, 1, 2, 3}}, "a set"),
        ({"images": STACK, "groups": [0.5, 1, 1, 1]}, "fractions"),
        ({"images": STACK, "labels": "kind"}, "label_column="),
        ({"images": STACK, "group": "writer"}, "groups="),
        ({"images": STACK, "groups": [1, None, 1, 2]}, "one for every image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doubtful_arguments_get_a_message(arguments, named):
    with pytest.raises(HybridsError, match=named):
        as_dataset(**arguments)


@pytest.mark.parametrize("mark", ["NA", "n/a", "NaN", "null", "#N/A", "<NA>", "Unlabeled", -1])
@pytest.mark.parametrize(
    ("classes", "kind"), [(["cat", "dog", "cat"], "text"), ([0, 1, 2], "integer")]
)
def test_a_mark_of_a_missing_label_is_no_class(mark, classes, kind):
    with pytest.warns(UserWarning, match=f"1 image.* {mark} .*unlabelled"):
        data = as_dataset(STACK, [*classes, mark])
    assert (data.labels, data.label_type) == ([*map(str, classes), None], kind)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "labels",
    [
        [-1, 1, 1, -1],
        [-2, -1, 0, 1],
        ["ka", "na", "ni", "a"],
        ["a", "A", "-", "+"],
        ["none", "cut"] * 2,
    ],
)
def test_classes_that_only_look_like_such_marks_stay(labels):
    assert as_dataset(STACK, labels).labels == list(map(str, labels))


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        ([-1, 0, 1, 1], "-1 could be a class"),
        (["None", "cut", "dent", "cut"], "None could be a class"),
        (["?", "cut", "dent", "cut"], "could be a class"),
        (["cat", "Cat ", "dog", "dog"], "'Cat' and 'cat'"),
        (["ok", "OK", "NG", "ng"], "case: 'NG' and 'ng';"),
    ],
)
def test_labels_that_could_mean_two_things_are_refused(labels, text):
    with pytest.raises(HybridsError, match=text):
        as_dataset(STACK, labels)


def test_labels_that_differ_in_spaces_are_one_class():
    assert (
        as_dataset(STACK, ["a cat\xa0", "a cat", "a\xa0cat\u200b", "a cat"]).labels == ["a cat"] * 4
    )


@pytest.mark.parametrize("transform", [None, ToTensor()])
def test_a_torchvision_dataset_brings_its_classes(transform, tmp_path):
    folder = ImageFolder(write_folders(tmp_path, STACK, "aabb"), transform)
    assert (as_dataset(folder).labels, as_dataset(Subset(folder, [3, 0])).labels) == (
        list("aabb"),
        list("ba"),
    )
    assert (decode(as_dataset(folder), range(4), GREY_24)[:, 0].numpy() == STACK).all()


@pytest.mark.parametrize("heading", ["pixel{at}", "{y}x{x}", "r{y}_c{x}"])
def test_pixel_columns_that_were_sorted_as_text_are_put_back(heading, tmp_path):
    headings = [heading.format(at=at, y=at // 24 + 1, x=at % 24 + 1) for at in range(576)]
    table = pd.DataFrame(STACK.reshape(4, -1), columns=headings).sort_index(axis=1)
    table.to_csv(tmp_path / "pixels.csv", index=False)
    for data in (as_dataset(table, range(4)), as_dataset(tmp_path)):
        assert (decode(data, range(4), GREY_24)[:, 0].numpy() == STACK).all()


def test_crops_may_be_thinner_than_a_row_of_channels():
    data = as_dataset([STACK[0, :3], STACK[1, :, :3], STACK[2]])
    assert [data.image(row, "white").size for row in range(3)] == [(24, 3), (3, 24), (24, 24)]


def test_many_small_images_take_no_python_object_each():
    images, labels = np.zeros((100_000, 5, 5), np.uint8), np.arange(100_000) % 10 + 10
    tracemalloc.start()
    data, held = as_dataset(images, labels), tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 30 * len(data) and (data.names[-1], data.labels[-1]) == ("99999", "19")


def test_labels_are_not_matched_to_a_folder_by_order(tmp_path):
    with pytest.raises(HybridsError, match="list of paths"):
        as_dataset(write_folders(tmp_path, STACK, "aaaa") / "a", [0, 1, 0, 1])


def test_a_damaged_image_says_which_it_is(tmp_path):
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(DamagedImageError) as caught:
        decode(as_dataset(tmp_path), [0], GREY_24)
    assert pickle.loads(pickle.dumps(caught.value)).name == str(tmp_path / "cut.png")


@pytest.mark.parametrize("shape", [(24, 24), (12, 30), (12, 30, 3)])
def test_blank_images_are_named_once(shape):
    images = np.random.RandomState(0).randint(0, 256, (300, *shape), np.uint8)
    images[[5, 299]] = 255
    with pytest.warns(UserWarning, match="2 image.*blank.*: 5, 299") as caught:
        list(stream(as_dataset(images), range(300), GREY_24))
    assert len(caught) == 1


def test_select_rows():
    data = replace(as_dataset(STACK), splits=["train", "val", "train", None])
    assert select_rows(data, "Validation").tolist() == [1] and len(select_rows(data, None)) == 4


def test_normalize_scales_to_the_value_range():
    known = replace(GREY_24, value_range=(-1.0, 255.0), mean=(1.0,), std=(2.0,))
    assert normalize(torch.tensor([[[[0, 255]]]], dtype=torch.uint8), known).flatten().tolist() == [
        -1,
        127,
    ]
