"""The one reader: from whatever a user has as images to a Dataset."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from ..errors import HybridsError, option, some, suggest
from .dataset import Dataset, split_in
from .formats.built_in import BUILT_IN
from .formats.bundles import READERS, distinct, format_of, holds_labels, read_bundles
from .formats.columns import Columns
from .formats.folders import listing, places_of
from .formats.idx import is_idx
from .formats.image_sets import MOST_TABLES, images_among, read_folder, read_listed, read_one
from .formats.pixel_tables import holds_pixels
from .formats.rows import TABLE_SUFFIXES
from .images import ImageFiles, has_image_suffix, is_image
from .labels import with_settled_labels
from .memory import Images, Values, annotated, from_memory

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_ADVICE = {
    **dict.fromkeys(_ARCHIVES, "unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".txt"), "save a table as a .csv file"),
    ".json": "save a table as JSON Lines, in a .jsonl file",
}
_FROM_PYTHON = "load its arrays in Python and pass them, as in timm_hybrids.fit(images, labels)"


def _read_file(path: Path, columns: Columns) -> Dataset:
    if path.name == "metadata.csv" and path.with_name("images.npy").is_file():
        path = path.with_name("images.npy")
    if format_of(path) in TABLE_SUFFIXES and not holds_pixels(path):
        return read_listed(path, columns)
    if format_of(path) in READERS:
        root, beside = path.parent, list(path.parent.glob("*"))
        if is_idx(path) and is_idx(root):  # Kaggle unpacks each file into a folder of its name.
            root, beside = root.parent, list(root.parent.glob("*/*"))
        title = path.resolve().parent.name if path.name == "images.npy" else path.name
        return read_bundles(
            title,
            [path],
            root,
            [file for file in beside if file != path and file.is_file()],
            columns,
        )
    if not is_image(path):
        advice = _ADVICE.get(path.suffix.lower(), _FROM_PYTHON)
        raise HybridsError(
            f"{path} is no image, CSV, JSON Lines, Parquet, .npy, .npz or IDX file; {advice}."
        )
    columns.refuse_label(path)
    return read_one(path)


def _bundles(files: Sequence[Path], root: Path, *, strict: bool) -> list[Path]:
    """The files that hold many images, in the first format that has any. Unless `strict`, bad tables are passed by."""
    for kind in READERS:
        found = distinct(
            (file for file in files if format_of(file) == kind and not holds_labels(file)), root
        )
        if kind in TABLE_SUFFIXES:
            found = [file for file in found[:MOST_TABLES] if _has_pixels(file, strict)]
        if found:
            return found
    return []


def _has_pixels(path: Path, strict: bool) -> bool:
    try:
        return holds_pixels(path)
    except HybridsError:
        if strict:
            raise
        return False


def _read_bundles(
    root: Path, bundles: Sequence[Path], files: Sequence[Path], columns: Columns
) -> Dataset:
    data = read_bundles(root.resolve().name, bundles, root, files, columns)
    copies = set(filter(is_idx, files)) - set(distinct(filter(is_idx, files), root))
    unread = sorted(set(files) - set(data.sources) - copies)
    if ignored := [
        file for file in unread if format_of(file) in READERS or has_image_suffix(file.name)
    ]:
        warnings.warn(
            f"Ignored in {root}: {some(file.relative_to(root) for file in ignored)}.", stacklevel=2
        )
    return data


def _read_folder(root: Path, columns: Columns) -> Dataset:
    found = listing(root)
    images = images_among(found.files)
    top = [file for file in found.files if file.parent == root]
    if any(is_idx(file) and not holds_labels(file) for file in top):
        return _read_bundles(root, _bundles(top, root, strict=True), found.files, columns)
    if root / "images.npy" in top:
        return _read_bundles(root, [root / "images.npy"], found.files, columns)
    bundles = _bundles(found.files, root, strict=not images)
    # Beside a training set in one file, a few loose pictures are its illustrations.
    training = any(split_in(file.relative_to(root).as_posix()) == "train" for file in bundles)
    if bundles and (
        not images or (training and len(images) < 20 and not places_of(images, root).has_classes)
    ):
        return _read_bundles(root, bundles, found.files, columns)
    if images:
        return read_folder(root, found, images, columns)
    others = [path.relative_to(root) for path in (*found.files, *found.passed_over)]
    if not others:
        raise HybridsError(f"{root} holds no images.")
    advice = (
        "unpack it first"
        if any(path.suffix.lower() in _ARCHIVES for path in others)
        else _FROM_PYTHON
    )
    raise HybridsError(f"{root} holds no images that can be read, only {some(others)}; {advice}.")


def _read(source: str, columns: Columns) -> Dataset:
    path, exists = Path(source), os.path.exists(source)  # noqa: PTH110, which raises on a long name.
    if source in BUILT_IN and not exists:
        columns.refuse_label(source)
        return BUILT_IN[source]()
    if not exists:
        raise HybridsError(f"No such data: {source}.{suggest(source, BUILT_IN)}")
    if source in BUILT_IN:
        warnings.warn(
            f"Reading the path ./{source}, not the built-in data set of that name.", stacklevel=2
        )
    return _read_folder(path, columns) if path.is_dir() else _read_file(path, columns)


def read_data(
    source: str,
    group: str | None = None,
    label_column: str | None = None,
    every_image: bool = False,
) -> Dataset:
    """The data at a path, or of a built-in name."""
    data = _read(source, Columns(label_column, group, every_image=every_image))
    if group and data.groups is None:
        raise HybridsError(
            f"{source} has no column or array named {group}; leave out {option('group', group)}."
        )
    return with_settled_labels(data)


def as_dataset(
    images: Images,
    labels: Values | None = None,
    *,
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
    task: str | None = None,
    every_image: bool = False,
) -> Dataset:
    """Any form of images as a Dataset.

    Args:
        images: A path or a built-in name, an array or tensor, a Pillow image, a list of those, or a torch Dataset.
        labels: One for each image, in place of the data's own; None or NaN is unlabelled.
        groups: One for each image; images of one group stay in one split.
        group: The column or array of a file that holds the groups.
        label_column: The column or array of a file that holds the labels.
        every_image: Also read the files of a folder that no table or class folder lists, as unlabelled.
    """
    for given, values, chosen, column in (
        ("labels", labels, "label_column", label_column),
        ("groups", groups, "group", group),
    ):
        if isinstance(values, str):
            raise HybridsError(
                f"{given}= takes one value for each image; a column is named with {chosen}=."
            )
        if column is not None and values is not None:
            raise HybridsError(f"Give {given}= or {chosen}=, not both.")
        if column is not None and not isinstance(images, str | os.PathLike):
            raise HybridsError(
                f"{chosen}= names a column of a file; images in memory come with {given}=."
            )
    if isinstance(images, str | os.PathLike):
        data = read_data(os.fspath(images), group, label_column, every_image)
        if (
            (labels is not None or groups is not None)
            and isinstance(data.image, ImageFiles)
            and Path(images).is_dir()
        ):
            raise HybridsError(
                f"The files in {images} have no order that labels= or groups= could follow; pass a list of paths."
            )
    else:
        data = images if isinstance(images, Dataset) else from_memory(images, labels)
    return annotated(data, labels, groups)
