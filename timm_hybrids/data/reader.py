"""The one reader: from what a user types as DATA to a Dataset."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

from ..errors import HybridsError, option, suggest
from .arrays import Part, from_arrays, idx_files, read_idx, read_npy, read_npz
from .dataset import Dataset
from .folders import read_folders, read_one
from .glyphs import glyphs
from .images import ImageFiles, is_image
from .memory import Images, Values, annotated, from_memory

_FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    data = from_arrays("digits", [Part(digits.images / 16, digits.target)])
    return replace(data, terms="UCI handwritten digits by E. Alpaydin and C. Kaynak, as scikit-learn ships them")


def _fashion_mnist() -> Dataset:
    folder = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
    files = idx_files(folder)
    if len(files) != 2:
        raise HybridsError(
            f"Fashion-MNIST is not in {folder}; run `apt install dataset-fashion-mnist`, or point FASHION_MNIST_DIR "
            "at the four files from github.com/zalandoresearch/fashion-mnist."
        )
    data = read_idx("Fashion-MNIST", files, _FASHION_CLASSES.split(","))
    return replace(data, terms="MIT licence; by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research")


BUILT_IN = {"digits": _digits, "fashion-mnist": _fashion_mnist, "glyphs": glyphs}


def _read(source: str, group: str | None) -> Dataset:
    path = Path(source)
    if source in BUILT_IN and not path.exists():
        return BUILT_IN[source]()
    if not source or not path.exists():
        raise HybridsError(f"No such data: {source}.{suggest(source, BUILT_IN)}")
    if source in BUILT_IN:
        warnings.warn(f"Reading the path ./{source}, not the built-in data set of that name.", stacklevel=2)
    if files := idx_files(path):
        return read_idx(path.resolve().name, files)
    beside = path / "images.npy" if path.is_dir() else path.with_name("images.npy")
    if (path.is_dir() or path.name == "metadata.csv") and beside.is_file():
        return read_npy(beside, group)
    if path.is_dir():
        return read_folders(path)
    if path.suffix.lower() in (".npy", ".npz"):
        return read_npy(path, group) if path.suffix.lower() == ".npy" else read_npz(path, group)
    if not is_image(path):
        raise HybridsError(f"{path} is no image, .npy, .npz or IDX file, nor a metadata.csv beside images.npy.")
    return read_one(path)


def read_data(source: str, group: str | None = None, label_column: str | None = None) -> Dataset:
    data = _read(source, group)
    if group and data.groups is None:
        raise HybridsError(f"{source} has no column or array named {group}; leave out {option('group', group)}.")
    return data


def as_dataset(
    images: Images,
    labels: Values | None = None,
    *,
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
) -> Dataset:
    """Any form of images as a Dataset.

    Args:
        images: A path or a built-in name, an array or tensor, a Pillow image, a list of those, or a Dataset.
        labels: One for each image, in place of the data's own; None or NaN is unlabelled.
        groups: One for each image; images of one group stay in one split.
        group: The column or array of a file that holds the groups.
        label_column: The column or array of a file that holds the labels.
    """
    for given, values, chosen, column in (
        ("labels", labels, "label_column", label_column),
        ("groups", groups, "group", group),
    ):
        if isinstance(values, str):
            raise HybridsError(f"{given}= takes one value for each image; a column is named with {chosen}=.")
        if column is not None and values is not None:
            raise HybridsError(f"Give {given}= or {chosen}=, not both.")
        if column is not None and not isinstance(images, str | os.PathLike):
            raise HybridsError(f"{chosen}= names a column of a file; images in memory come with {given}=.")
    if isinstance(images, str | os.PathLike):
        data = read_data(os.fspath(images), group, label_column)
        if (labels is not None or groups is not None) and isinstance(data.image, ImageFiles) and Path(images).is_dir():
            raise HybridsError(
                f"The files in {images} have no order that labels= or groups= could follow; pass a list of paths."
            )
    else:
        data = images if isinstance(images, Dataset) else from_memory(images, labels)
    return annotated(data, labels, groups)
