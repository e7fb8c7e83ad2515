"""Images as a Python program holds them: arrays, tensors, Pillow images and lists of paths."""

import os
from collections.abc import Iterable, Mapping, Set, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageFile
from torch import Tensor
from torch.utils import data as torch_data
from torchvision.datasets.folder import DatasetFolder, default_loader

from ..errors import HybridsError, some
from .arrays import Part, from_arrays, square_images
from .dataset import Dataset, natural_order, readable, require_rows
from .images import ImageFiles
from .labels import as_groups, as_texts, with_class_names, with_settled_labels

Images = (
    str
    | os.PathLike[str]
    | Dataset
    | torch_data.Dataset[Any]
    | Image.Image
    | Tensor
    | ArrayLike
    | Iterable[Any]
)
Values = ArrayLike | Tensor | Iterable[Any]

TITLE = "images in memory"


def to_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (
            values.float() if values.is_floating_point() else values
        ).numpy()  # numpy has no bfloat16.
    return np.asarray(values)


def _one_each(labels: object, array: np.ndarray) -> bool:
    return isinstance(labels, Sized) and len(labels) == len(array)


def _kept(item: object) -> object:
    """An iterator's item as it is now: a camera or a stack of pages fills the same buffer again."""
    if isinstance(item, np.ndarray | Tensor):
        return to_array(item).copy()
    one_file = isinstance(item, ImageFile.ImageFile) and not getattr(item, "is_animated", False)
    return item.copy() if isinstance(item, Image.Image) and not one_file else item


def _from_array(array: np.ndarray, labels: Any) -> Dataset:
    if not array.ndim:
        raise HybridsError("The array holds one value; expected N×H×W images.")
    if array.ndim == 2:
        if not _one_each(labels, array):
            raise HybridsError(
                f"An array of {array.shape[0]}×{array.shape[1]} could be one image or flat rows; pass array[None] for "
                "one image, or reshape the rows to N×H×W."
            )
        array = square_images(array, "The array")
    return replace(from_arrays("The array", [Part(array)]), title=TITLE)


def _from_files(items: list[Any]) -> Dataset:
    items = [item if isinstance(item, Image.Image) else Path(item) for item in items]
    paths = [item for item in items if isinstance(item, Path)]
    if missing := [path for path in paths if not os.path.isfile(path)]:  # noqa: PTH113, which raises on a long name.
        raise HybridsError(f"No such image file: {some(missing)}.")
    names = [
        readable(str(item if isinstance(item, Path) else index)) for index, item in enumerate(items)
    ]
    opened = [Path(os.fsdecode(name)) for item in items if (name := getattr(item, "filename", ""))]
    title, nothing = "image files" if paths else TITLE, [None] * len(items)
    return Dataset(
        title, names, ImageFiles(items, names), nothing, list(nothing), sources=(*paths, *opened)
    )


def _from_items(items: list[Any], labels: Any) -> Dataset:
    if not items:
        raise HybridsError("There are no images: the list is empty.")
    require_rows(len(items), "The list")
    if all(isinstance(item, str | os.PathLike | Image.Image) for item in items):
        return _from_files(items)
    try:
        arrays = [to_array(item) for item in items]
    except ValueError:
        arrays = []
    if not arrays or any(array.dtype.kind not in "buif" for array in arrays):
        kinds = some(sorted({type(item).__name__ for item in items}))
        raise HybridsError(
            f"The list holds {kinds}; give paths, Pillow images or arrays, and any labels apart from them, as labels=."
        )
    if len({(array.shape, array.dtype) for array in arrays}) == 1:
        return _from_array(np.stack(arrays), labels)
    if any(array.ndim < 2 for array in arrays):
        raise HybridsError(
            "The list holds flat rows of several lengths; give each image as H×W or H×W×C."
        )
    return replace(
        from_arrays("The list", [Part(np.atleast_3d(array)[None]) for array in arrays]), title=TITLE
    )


def _from_torch(dataset: torch_data.Dataset[Any]) -> Dataset:
    """A dataset of images, or of (image, label) pairs, with the names of its classes where it has them."""
    require_rows(len(dataset) if isinstance(dataset, Sized) else 0, "The dataset")
    items: Iterable[Any]
    if (
        isinstance(dataset, DatasetFolder)
        and dataset.loader is default_loader
        and not dataset.transform
    ):
        # From the files, since torchvision's loader drops bit depth and transparency.
        items = (
            (path, (dataset.target_transform or int)(label)) for path, label in dataset.samples
        )
    elif isinstance(dataset, Sized) and not isinstance(dataset, Iterable):
        items = (dataset[index] for index in range(len(dataset)))
    else:
        items = iter(dataset)
    rows = [
        [_kept(value) for value in item] if isinstance(item, tuple | list) else [_kept(item)]
        for item in items
    ]
    data = _from_items([row[0] for row in rows], None)
    if len(rows[0]) == 1:
        return data
    data = annotated(data, [row[1] for row in rows], None)
    while isinstance(dataset, torch_data.Subset):
        dataset = dataset.dataset
    if not hasattr(dataset, "classes") or getattr(dataset, "target_transform", None):
        return data
    labels, label_type, classes = with_class_names(
        list(data.labels), data.label_type, dataset.classes, "The dataset"
    )
    return replace(data, labels=labels, label_type=label_type, class_order=classes)


def _in_pixel_order(table: Any) -> np.ndarray:
    """The values of a DataFrame or an array. Sorted as text, the heading pixel10 would come before pixel2."""
    array, headings = to_array(table), list(map(str, getattr(table, "columns", ())))
    if headings and headings == sorted(set(headings)):
        position = {heading: index for index, heading in enumerate(headings)}
        return array[:, [position[heading] for heading in natural_order(headings)]]
    return array


def from_memory(images: Any, labels: Values | None = None) -> Dataset:
    """The images, with labels only if a torch dataset has them. `labels` only tell flat rows from one image."""
    if isinstance(images, Image.Image):
        return _from_files([images])
    if isinstance(images, torch_data.Dataset):
        return _from_torch(images)
    if hasattr(images, "__array__"):
        array = _in_pixel_order(images)
        if (
            isinstance(images, Tensor)
            and array.ndim == 3
            and len(array) == 3
            and not _one_each(labels, array)
        ):
            raise HybridsError(
                "A tensor of 3×H×W could be one colour image or three grey ones; pass tensor[None] for one image, "
                "or tensor[:, None] for three."
            )
        if array.dtype.kind not in "OUT" or not array.ndim:
            return _from_array(array, labels)
        return _from_items((array[:, 0] if array.shape[1:] == (1,) else array).tolist(), labels)
    if isinstance(images, Mapping | Set | bytes) or not isinstance(images, Iterable):
        raise HybridsError(
            f"Images cannot be of type {type(images).__name__}; give a path, an array, or a list of images or paths."
        )
    return _from_items(
        list(images if isinstance(images, list | tuple) else map(_kept, images)), labels
    )


def annotated(data: Dataset, labels: Values | None, groups: Values | None) -> Dataset:
    """The data with the labels and groups that a caller gives."""
    if labels is not None:
        texts, label_type = as_texts(labels, len(data), "The labels")
        data = with_settled_labels(
            replace(data, labels=texts, label_type=label_type, class_order=None)
        )
    if groups is not None:
        data = replace(data, groups=as_groups(groups, len(data), "The groups"))
    return data
