"""The one reader: from whatever a user has as images to a Dataset."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import HybridsError, option, some, suggest
from .augmented import groups_of_copies
from .dataset import Dataset, TaskName, readable, split_in
from .formats.built_in import BUILT_IN
from .formats.bundles import READERS, distinct, format_of, holds_labels, read_bundles
from .formats.columns import Columns
from .formats.folder_tables import MOST_TABLES
from .formats.folders import layout_of
from .formats.idx import is_idx
from .formats.image_sets import read_folder, read_listed, read_one
from .formats.listing import Listing, Role, list_folder
from .formats.pixel_tables import holds_pixels
from .formats.rows import TABLE_SUFFIXES
from .images import ImageFiles, is_image
from .labels import as_groups
from .memory import Images, Values, from_memory, with_labels
from .targets import checked_task, with_task

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_ADVICE = {
    **dict.fromkeys(_ARCHIVES, "unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".txt"), "save a table as a .csv file"),
    ".json": "save a table as JSON Lines, in a .jsonl file",
}
_FROM_PYTHON = "load its arrays in Python and pass them, as in timm_hybrids.fit(images, labels)"
_MOST_ILLUSTRATIONS = 19


def _read_bundle(path: Path, columns: Columns) -> Dataset:
    """One file of many images, whose labels may lie beside it."""
    root = path.parent
    beside = root.glob("*")
    if is_idx(path) and is_idx(root):  # Kaggle unpacks each file into a folder of its name.
        root = root.parent
        beside = root.glob("*/*")
    title = path.resolve().parent.name if path.name == "images.npy" else path.name
    others = [file for file in beside if file != path and file.is_file()]
    return read_bundles(title, [path], root, others, columns)


def _read_file(path: Path, columns: Columns) -> Dataset:
    if path.name == "metadata.csv" and path.with_name("images.npy").is_file():
        path = path.with_name("images.npy")
    if format_of(path) in TABLE_SUFFIXES and not holds_pixels(path):
        return read_listed(path, columns)
    if format_of(path) in READERS:
        return _read_bundle(path, columns)
    if not is_image(path):
        advice = _ADVICE.get(path.suffix.lower(), _FROM_PYTHON)
        raise HybridsError(
            f"{path} is no image, CSV, JSON Lines, Parquet, .npy, .npz or IDX file; {advice}."
        )
    columns.refuse_label(path)
    return read_one(path)


def _has_pixels(table: Path, strict: bool) -> bool:
    try:
        return holds_pixels(table)
    except HybridsError:
        if strict:
            raise
        return False


def _bundles_among(files: Sequence[Path], root: Path, *, strict: bool) -> list[Path]:
    """The files that hold many images, in the first format that has any.

    Unless `strict`, a table that cannot be read is none of them.
    """
    for kind in READERS:
        of_kind = [file for file in files if format_of(file) == kind and not holds_labels(file)]
        bundles = distinct(of_kind, root)
        if kind in TABLE_SUFFIXES:
            bundles = [file for file in bundles[:MOST_TABLES] if _has_pixels(file, strict)]
        if bundles:
            return bundles
    return []


def _chosen_bundles(listing: Listing) -> list[Path]:
    """The files of many images that are this folder's data, or none if its image files are."""
    root = listing.root
    files = listing.files(Role.TABLE, Role.OTHER)
    images = listing.files(Role.IMAGE)
    top = [file for file in files if file.parent == root]
    if any(is_idx(file) and not holds_labels(file) for file in top):
        return _bundles_among(top, root, strict=True)
    if root / "images.npy" in top:
        return [root / "images.npy"]
    if not images:
        return _bundles_among(files, root, strict=True)
    if len(images) > _MOST_ILLUSTRATIONS or layout_of(images, root).has_classes():
        return []
    # Beside a training set in one file, a few loose pictures are its illustrations.
    bundles = _bundles_among(files, root, strict=False)
    splits = [split_in(file.relative_to(root).as_posix()) for file in bundles]
    return bundles if "train" in splits else []


def _read_bundles(listing: Listing, bundles: Sequence[Path], columns: Columns) -> Dataset:
    root = listing.root
    images = listing.files(Role.IMAGE)
    if len(images) > _MOST_ILLUSTRATIONS:
        raise HybridsError(
            f"{root} holds both {bundles[0].name} and {len(images)} image files, such as "
            f"{images[0].relative_to(root)}; pass that file as the data, or move it away."
        )
    files = listing.files(Role.TABLE, Role.OTHER)
    data = read_bundles(root.resolve().name, bundles, root, files, columns)
    idx_files = list(filter(is_idx, files))
    copies = set(idx_files) - set(distinct(idx_files, root))
    unread = set(files) - set(data.sources) - copies
    ignored = sorted([*images, *(file for file in unread if format_of(file) in READERS)])
    if ignored:
        names = some(file.relative_to(root) for file in ignored)
        warnings.warn(f"Ignored in {root}: {names}.", stacklevel=2)
    return data


def _read_folder(root: Path, columns: Columns) -> Dataset:
    listing = list_folder(root)
    bundles = _chosen_bundles(listing)
    if bundles:
        return _read_bundles(listing, bundles, columns)
    if listing.files(Role.IMAGE, Role.UNDECODABLE):
        return read_folder(listing, columns)
    others = [path.relative_to(root) for path in (*listing.roles, *listing.passed_over)]
    if not others:
        raise HybridsError(f"{root} holds no images.")
    if set(listing.roles.values()) == {Role.OURS}:
        raise HybridsError(
            f"{root} holds no images, only what this program wrote: {some(others)}; pass the "
            "folder of the images."
        )
    has_archive = any(path.suffix.lower() in _ARCHIVES for path in others)
    advice = "unpack it first" if has_archive else _FROM_PYTHON
    raise HybridsError(f"{root} holds no images that can be read, only {some(others)}; {advice}.")


def _read_source(source: str, columns: Columns) -> Dataset:
    """The data at a path, or of a built-in name."""
    exists = os.path.exists(source)  # noqa: PTH110, since Path.exists raises on a long name.
    if not exists and source not in BUILT_IN:
        raise HybridsError(f"No such data: {source}.{suggest(source, BUILT_IN)}")
    if exists:
        if source in BUILT_IN:
            message = f"Reading the path ./{source}, not the built-in data set of that name."
            warnings.warn(message, stacklevel=2)
        path = Path(source)
        data = _read_folder(path, columns) if path.is_dir() else _read_file(path, columns)
    else:
        columns.refuse_label(source)
        data = BUILT_IN[source]()
    if columns.group and data.groups is None:
        flag = option("group", columns.group)
        raise HybridsError(
            f"{source} has no column or array named {columns.group}; leave out {flag}."
        )
    return data


def _with_copies_by_name(data: Dataset) -> Dataset:
    """Where nothing gives groups, image files and their augmented copies make them."""
    if data.groups is not None or not isinstance(data.image, ImageFiles):
        return data
    paths = [item for item in data.image.items if isinstance(item, Path)]
    return replace(data, groups=groups_of_copies(paths)) if len(paths) == len(data) else data


def _check_choice(
    images: Images, keyword: str, values: Values | None, column_keyword: str, column: str | None
) -> None:
    """Labels, and groups too, come either as values or as the name of a column."""
    if isinstance(values, str):
        raise HybridsError(
            f"{keyword}= takes one value for each image; a column is named with {column_keyword}=."
        )
    if column is not None and values is not None:
        raise HybridsError(f"Give {keyword}= or {column_keyword}=, not both.")
    if column is not None and not isinstance(images, str | os.PathLike):
        raise HybridsError(
            f"{column_keyword}= names a column of a file; images in memory come with {keyword}=."
        )


def _heading_of(labels: object) -> str:
    """The name of a pandas column, or of the one column of a DataFrame."""
    names = list(getattr(labels, "columns", ())) or [getattr(labels, "name", None)]
    return readable(names[0]) if len(names) == 1 and isinstance(names[0], str) else ""


def with_unlisted_images(data: Dataset) -> Dataset:
    """Where DATA is one table, also the images beside its own that it does not name yet."""
    if not data.unlisted:
        return data
    count = len(data.unlisted)
    paths = [*data.sources[: len(data)], *data.unlisted]
    order = sorted(range(len(paths)), key=lambda row: str(paths[row]))

    def extended(values: Sequence, more: Sequence) -> list:
        joined = [*values, *more]
        return [joined[row] for row in order]

    new_names = [readable(str(path)) for path in data.unlisted]
    names = extended(data.names, new_names)
    paths = [paths[row] for row in order]
    targets = data.targets
    if targets is not None:
        targets = np.pad(targets, ((0, count), (0, 0)), constant_values=np.nan)[order]
    return replace(
        data,
        names=names,
        image=ImageFiles(paths, names),
        labels=extended(data.labels, [None] * count),
        splits=extended(data.splits, [None] * count),
        groups=data.groups and extended(data.groups, new_names),
        targets=targets,
        sources=(*paths, *data.sources[len(data) :]),
        unlisted=(),
    )


def as_dataset(
    images: Images,
    labels: Values | None = None,
    *,
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
    task: str | None = None,
) -> Dataset:
    """Any form of images as a Dataset, with a row for each, labelled or not.

    Args:
        images: A path or a built-in name, an array or tensor, a Pillow image, a list of those, or
            a torch Dataset.
        labels: One for each image, in place of the data's own; None or NaN is unlabelled.
        groups: One for each image; images of one group stay in one split.
        group: The column or array of a file that holds the groups.
        label_column: The column or array of a file that holds the labels.
        task: "classes", "numbers" or "tags". By default the labels show which they are.
    """
    _check_choice(images, "labels", labels, "label_column", label_column)
    _check_choice(images, "groups", groups, "group", group)
    wanted: TaskName | None = checked_task(task)
    if isinstance(images, Dataset):
        data = images
    elif isinstance(images, str | os.PathLike):
        columns = Columns(label=label_column, group=group, task=wanted)
        data = _with_copies_by_name(_read_source(os.fspath(images), columns))
        is_folder_of_files = isinstance(data.image, ImageFiles) and Path(images).is_dir()
        if is_folder_of_files and (labels is not None or groups is not None):
            raise HybridsError(
                f"The files in {images} have no order that labels= or groups= could follow; pass "
                "a list of paths."
            )
    else:
        data = _with_copies_by_name(from_memory(images, labels))

    if labels is not None:
        data = with_labels(data, labels)
    if data is not images or wanted not in (None, data.task):
        data = with_task(data, wanted, _heading_of(labels))
    if groups is not None:
        data = replace(data, groups=as_groups(groups, len(data), "The groups"))
    return data


def read_data(source: str) -> Dataset:
    """The data at a path, or of a built-in name."""
    return as_dataset(source)
