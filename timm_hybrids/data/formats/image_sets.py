"""Image files as a Dataset, labelled by their folders or by tables beside them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path

from ...errors import HybridsError, some
from ..dataset import Dataset, readable
from ..images import ImageFiles, is_image
from ..labels import as_texts
from .columns import LABEL_COLUMNS, Columns, Table
from .folders import Listing, Places, is_held_out, listing, places_of
from .label_tables import (
    Entry,
    Finder,
    entries_of,
    file_like,
    merged,
    read_table,
    split_of,
    unmatched,
)
from .rows import TABLE_SUFFIXES

MOST_TABLES = 100  # More are annotations of single images.


def _dataset(title: str, entries: Mapping[Path, Entry], tables: Sequence[Path] = ()) -> Dataset:
    paths = sorted(entries, key=str)
    names, rows = [readable(str(path)) for path in paths], [entries[path] for path in paths]
    labels, label_type = as_texts([row.label for row in rows], len(rows), "The labels")
    groups = [row.group or name for row, name in zip(rows, names, strict=True)]
    return Dataset(
        readable(title),
        names,
        ImageFiles(paths, names),
        labels,
        [row.split for row in rows],
        groups=groups if any(row.group for row in rows) else None,
        label_type=label_type,
        sources=(*paths, *tables),
    )


def images_among(files: Sequence[Path]) -> list[Path]:
    return [path for path in files if path.suffix.lower() not in TABLE_SUFFIXES and is_image(path)]


def read_one(path: Path) -> Dataset:
    return _dataset(path.name, {path: Entry()})


def _with_folder_splits(entries: Mapping[Path, Entry], places: Places) -> dict[Path, Entry]:
    return {
        path: replace(entry, split=entry.split or places.rows.get(path, (None, None))[0])
        for path, entry in entries.items()
    }


def read_listed(path: Path, columns: Columns) -> Dataset:
    """The images that one table names, in its folder or below."""
    table, root = read_table(path, columns), path.parent
    if not len(table):
        raise HybridsError(f"{path} has no rows of data.")
    images = images_among(listing(root).files)
    finder = Finder(images, root)
    if not (heading := finder.file_column(table, columns)):
        raise unmatched(table, root)
    listed = merged(
        entries_of(table, heading, finder, columns, needed=split_of(table.path, root) != "test"),
        [path],
    )
    entries = _with_folder_splits(listed, places_of(images, root))
    folders = {image.parent for image in entries}
    unlisted = [image for image in images if image.parent in folders and image not in entries]
    if columns.every_image:
        entries |= dict.fromkeys(
            unlisted, Entry(split=None if table.splits() else split_of(table.path, root))
        )
    elif unlisted:
        warnings.warn(
            f"Left out {len(unlisted)} image(s) with no row in {path}: {some(unlisted)}.",
            stacklevel=2,
        )
    if (
        len({entry.split for entry in entries.values()}) == 1 and not table.splits()
    ):  # test.csv alone is just data.
        entries = {image: replace(entry, split=None) for image, entry in entries.items()}
    return _dataset(path.name, entries, [path])


def _in_class_folders(table: Table, heading: str, finder: Finder, places: Places) -> bool:
    """Whether the table's images lie in class folders. Folders such as part1 and part2 cut across its labels."""
    folder, split, name = (
        finder.folder_of(table),
        split_of(table.path, finder.root),
        table.label_column(Columns()),
    )
    pairs = {
        (own, label)
        for file, label in zip(
            table.cells(heading), table.cells(name) if name else repeat(""), strict=False
        )
        for image in finder.find(file, folder, split)
        if (own := places.rows.get(image, (None, None))[1])
    }
    folders, labels = {own for own, _ in pairs}, {label for _, label in pairs if label}
    if not folders & labels and sum(bool(label) for _, label in pairs) > max(
        len(folders), len(labels)
    ):
        raise HybridsError(
            f"The folders ({some(sorted(folders))}) and {table.path} give different classes; pass that table as the "
            "data, or move it away."
        )
    return bool(pairs)


def _label_tables(
    found: Listing, finder: Finder, places: Places, columns: Columns
) -> list[tuple[Table, str]]:
    """The tables of a folder that label its images, each with its column of file names."""
    paths = [path for path in found.files if path.suffix.lower() in TABLE_SUFFIXES]
    usable, idle = [], []
    for path in paths if len(paths) <= MOST_TABLES else ():
        needed = path.stem.lower() == "metadata" or columns.label or not places.has_classes
        try:
            table = read_table(path, columns)
        except HybridsError:
            if needed or not all(label for _, label in places.rows.values()):
                raise
            continue
        # Kaggle's placeholders and the output of predict look like labels, but are none.
        if "submission" in path.name.lower() or "probability" in table.headings:
            continue
        if heading := finder.file_column(table, columns):
            if needed or not _in_class_folders(table, heading, finder, places):
                usable.append((table, heading))
        elif len(table) and (file_like(table) or {*table.headings} & {*LABEL_COLUMNS}):
            idle.append(table)
    if idle and not usable and (columns.label or not places.has_classes):
        raise unmatched(idle[0], finder.root)
    return sorted(
        usable, key=lambda pair: split_of(pair[0].path, finder.root) not in ("train", None)
    )


def _overlaid(
    rows: dict[Path, Entry],
    listed: dict[Path, Entry],
    places: Places,
    tables: list[Path],
    columns: Columns,
) -> dict[Path, Entry]:
    """The tables' entries over those that the folders give."""
    labelled = {path: str(entry.label) for path, entry in listed.items() if entry.label is not None}
    in_classes = [
        path for path in labelled if places.has_classes and path in rows and rows[path].label
    ]
    if differing := [path for path in in_classes if rows[path].label != labelled[path]]:
        message = f"The labels come from {some(tables)}, and differ from the folder's name for {some(differing)}."
        warnings.warn(message, stacklevel=3)
    if labelled and (in_classes or not places.has_classes):
        rows = {path: replace(entry, label=None) for path, entry in rows.items()}
        if (unlisted := [path for path in rows if path not in listed]) and not columns.every_image:
            message = f"{len(unlisted)} image(s) have no row in {some(tables)}, so no label: {some(unlisted)}."
            warnings.warn(message, stacklevel=3)
    elif places.has_classes:
        listed = {
            path: replace(entry, label=rows[path].label)
            if path in rows and entry.label is None
            else entry
            for path, entry in listed.items()
        }
    return rows | listed


def _warn_of_skipped(root: Path, found: Listing, used: set[Path]) -> None:
    skipped = [readable(str(path.relative_to(root))) for path in found.files if path not in used]
    if unread := [name for name in skipped if name.lower().endswith(TABLE_SUFFIXES)]:
        warnings.warn(
            f"The labels are not from {some(unread)}; to use a table, pass it as the data.",
            stacklevel=3,
        )
    if others := [name for name in skipped if not name.lower().endswith(TABLE_SUFFIXES)]:
        warnings.warn(
            f"Skipped {len(others)} file(s), no images or in no class folder: {some(others)}.",
            stacklevel=3,
        )
    if passed_over := [readable(str(path.relative_to(root))) for path in found.passed_over]:
        warnings.warn(
            f"Skipped as hidden, empty or a saved model: {some(passed_over)}.", stacklevel=3
        )


def read_folder(root: Path, found: Listing, images: Sequence[Path], columns: Columns) -> Dataset:
    places = places_of(images, root)
    rows = {path: Entry(label, split) for path, (split, label) in places.rows.items()}
    if columns.every_image:
        rows = dict.fromkeys(images, Entry()) | rows
    entries: list[tuple[Path, Entry]] = []
    tables: list[Path] = []
    if any(path.suffix.lower() in TABLE_SUFFIXES for path in found.files):
        finder = Finder(images, root)
        for table, heading in _label_tables(found, finder, places, columns):
            needed = not tables and not places.has_classes
            entries += entries_of(
                table, heading, finder, replace(columns, required=not tables), needed
            )
            tables.append(table.path)
    if tables:
        rows = _overlaid(
            rows, _with_folder_splits(merged(entries, tables), places), places, tables, columns
        )
    else:
        columns.refuse_label(root)
    if not any(entry.label is not None for _, entry in entries):
        classes = {label for split, label in places.rows.values() if label and not split}
        if held_out := sorted(filter(is_held_out, classes)):
            raise HybridsError(
                f"{root} has {some(held_out)} beside its class folders; move the classes into a folder called train, "
                "or rename it if it is a class."
            )
        for note in places.notes:
            warnings.warn(readable(note), stacklevel=2)
    _warn_of_skipped(root, found, {*rows, *tables})
    return _dataset(root.resolve().name, rows, tables)
