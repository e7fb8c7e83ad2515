"""Images as a Python program holds them: arrays, tensors, Pillow images and lists of paths."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageFile
from torch import Tensor
from torch.utils import data as torch_data
from torchvision.datasets.folder import DatasetFolder, default_loader

from ..errors import HybridsError, some
from .arrays import Part, from_arrays, square_images
from .dataset import Dataset, pixel_order, readable, require_rows
from .images import ImageFiles
from .labels import as_texts, with_class_names

Images = (
    str
    | os.PathLike[str]
    | Dataset
    | torch_data.Dataset[object]
    | Image.Image
    | Tensor
    | ArrayLike
    | Iterable[object]
)
Values = ArrayLike | Tensor | Iterable[object]

TITLE = "images in memory"


def to_array(values: object) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    tensor = values.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.float()  # NumPy has no bfloat16.
    return tensor.numpy()


def with_labels(data: Dataset, labels: Values) -> Dataset:
    """The data with a caller's labels in place of its own."""
    texts, label_type = as_texts(labels, len(data), "The labels")
    return replace(data, labels=texts, label_type=label_type, class_order=None, objection=None)


def _has_one_label_each(array: np.ndarray, labels: object) -> bool:
    return isinstance(labels, Sized) and len(labels) == len(array)


def _snapshot(item: object) -> object:
    """An iterator's item as it is now: a camera or a stack of pages fills the same buffer again."""
    if isinstance(item, np.ndarray | Tensor):
        return to_array(item).copy()
    is_one_file = isinstance(item, ImageFile.ImageFile) and not getattr(item, "is_animated", False)
    return item.copy() if isinstance(item, Image.Image) and not is_one_file else item


def _from_array(array: np.ndarray, labels: object) -> Dataset:
    if not array.ndim:
        raise HybridsError("The array holds one value; expected N×H×W images.")
    if array.ndim == 2:
        if not _has_one_label_each(array, labels):
            raise HybridsError(
                f"An array of {array.shape[0]}×{array.shape[1]} could be one image or flat rows; "
                "pass array[None] for one image, or reshape the rows to N×H×W."
            )
        array = square_images(array, "The array")
    return replace(from_arrays("The array", [Part(array)]), title=TITLE)


def _from_files(given: Sequence[str | os.PathLike[str] | Image.Image]) -> Dataset:
    """From paths and Pillow images."""
    items = [item if isinstance(item, Image.Image) else Path(item) for item in given]
    paths = [item for item in items if isinstance(item, Path)]
    # Path.is_file raises on a long name.
    missing = [path for path in paths if not os.path.isfile(path)]  # noqa: PTH113
    if missing:
        raise HybridsError(f"No such image file: {some(missing)}.")
    names = [
        readable(str(item if isinstance(item, Path) else index)) for index, item in enumerate(items)
    ]
    opened_from = filter(None, (getattr(item, "filename", "") for item in items))
    return Dataset(
        title="image files" if paths else TITLE,
        names=names,
        image=ImageFiles(items, names),
        labels=[None] * len(items),
        splits=[None] * len(items),
        sources=(*paths, *(Path(os.fsdecode(name)) for name in opened_from)),
    )


def _from_items(items: Sequence[object], labels: object) -> Dataset:
    if not items:
        raise HybridsError("There are no images: the list is empty.")
    require_rows(len(items), "The list")
    files = [item for item in items if isinstance(item, str | os.PathLike | Image.Image)]
    if len(files) == len(items):
        return _from_files(files)
    try:
        arrays = [to_array(item) for item in items]
    except ValueError:
        arrays = []
    if not arrays or any(array.dtype.kind not in "buif" for array in arrays):
        kinds = some(sorted({type(item).__name__ for item in items}))
        raise HybridsError(
            f"The list holds {kinds}; give paths, Pillow images or arrays, and any labels apart "
            "from them, as labels=."
        )
    if len({(array.shape, array.dtype) for array in arrays}) == 1:
        return _from_array(np.stack(arrays), labels)
    if any(array.ndim < 2 for array in arrays):
        raise HybridsError(
            "The list holds flat rows of several lengths; give each image as H×W or H×W×C."
        )
    parts = [Part(np.atleast_3d(array)[None]) for array in arrays]
    return replace(from_arrays("The list", parts), title=TITLE)


def _items_of(dataset: torch_data.Dataset[object]) -> Iterable[object]:
    if (
        isinstance(dataset, DatasetFolder)
        and dataset.loader is default_loader
        and not dataset.transform
    ):
        # From the files, since torchvision's loader drops bit depth and transparency.
        to_label = dataset.target_transform or int
        return ((path, to_label(label)) for path, label in dataset.samples)
    if isinstance(dataset, Sized) and not isinstance(dataset, Iterable):
        return (dataset[index] for index in range(len(dataset)))
    return iter(dataset)


def _from_torch(dataset: torch_data.Dataset[object]) -> Dataset:
    """A dataset of images, or of (image, label) pairs, with its class names if it has them."""
    require_rows(len(dataset) if isinstance(dataset, Sized) else 0, "The dataset")
    rows = []
    for item in _items_of(dataset):
        values = item if isinstance(item, tuple | list) else [item]
        rows.append([_snapshot(value) for value in values])
    data = _from_items([row[0] for row in rows], None)
    if len(rows[0]) == 1:
        return data

    data = with_labels(data, [row[1] for row in rows])
    while isinstance(dataset, torch_data.Subset):
        dataset = dataset.dataset
    if not hasattr(dataset, "classes") or getattr(dataset, "target_transform", None):
        return data
    labels, label_type, classes = with_class_names(
        list(data.labels), data.label_type, dataset.classes, "The dataset"
    )
    return replace(data, labels=labels, label_type=label_type, class_order=classes)


def _in_pixel_order(table: object) -> np.ndarray:
    """The values of an array, or of a DataFrame with its columns in the order of their numbers."""
    array = to_array(table)
    order = pixel_order([str(heading) for heading in getattr(table, "columns", ())])
    return array if order == sorted(order) else array[:, order]


def _from_array_like(images: object, labels: object) -> Dataset:
    array = _in_pixel_order(images)
    could_be_colour = isinstance(images, Tensor) and array.ndim == 3 and len(array) == 3
    if could_be_colour and not _has_one_label_each(array, labels):
        raise HybridsError(
            "A tensor of 3×H×W could be one colour image or three grey ones; pass tensor[None] "
            "for one image, or tensor[:, None] for three."
        )
    if array.dtype.kind not in "OUT" or not array.ndim:
        return _from_array(array, labels)
    column = array[:, 0] if array.shape[1:] == (1,) else array
    return _from_items(column.tolist(), labels)


def from_memory(images: object, labels: Values | None = None) -> Dataset:
    """The images, with labels only if a torch dataset has them.

    `labels` serve only to tell flat rows from one image.
    """
    if isinstance(images, Image.Image):
        return _from_files([images])
    if isinstance(images, torch_data.Dataset):
        return _from_torch(images)
    if hasattr(images, "__array__"):
        return _from_array_like(images, labels)
    if isinstance(images, Mapping | Set | bytes) or not isinstance(images, Iterable):
        raise HybridsError(
            f"Images cannot be of type {type(images).__name__}; give a path, an array, or a list "
            "of images or paths."
        )
    items = images if isinstance(images, list | tuple) else map(_snapshot, images)
    return _from_items(list(items), labels)
