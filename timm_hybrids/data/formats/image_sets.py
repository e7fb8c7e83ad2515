"""Image files as a Dataset, labelled by their folders or by tables beside them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import HybridsError, some
from ..dataset import Dataset, readable
from ..images import ImageFiles, is_image
from ..labels import as_texts
from .columns import Columns, Table
from .folders import Listing, Places, listing, places_of
from .label_tables import Entry, Finder, entries_of, merged, read_table, split_of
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
    return _dataset(path.name, {path: Entry(None, None, None)})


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
        raise HybridsError(
            f"{path} has no pixels, and none of its columns ({some(table.headings)}) names an image in its folder; "
            "put it beside the images, or pass the folder that holds both."
        )
    entries = _with_folder_splits(merged(entries_of(table, heading, finder, columns), [path]), places_of(images, root))
    folders = {image.parent for image in entries}
    if unlisted := [image for image in images if image.parent in folders and image not in entries]:
        warnings.warn(f"Left out {len(unlisted)} image(s) with no row in {path}: {some(unlisted)}.", stacklevel=2)
    if len({entry.split for entry in entries.values()}) == 1 and not table.splits():  # test.csv alone is just data.
        entries = {image: replace(entry, split=None) for image, entry in entries.items()}
    return _dataset(path.name, entries, [path])


def _label_tables(found: Listing, finder: Finder, places: Places, columns: Columns) -> list[tuple[Table, str]]:
    """The tables of a folder that label its images, each with its column of file names."""
    paths = [path for path in found.files if path.suffix.lower() in TABLE_SUFFIXES]
    usable = []
    for path in paths if len(paths) <= MOST_TABLES else ():
        try:
            table = read_table(path, columns)
        except HybridsError as error:
            if path.stem.lower() == "metadata" and not places.has_classes:
                raise
            warnings.warn(f"Ignored a table. {error}", stacklevel=2)
            continue
        # Kaggle's placeholders and the output of predict look like labels, but are none.
        if "submission" in path.name.lower() or "probability" in table.headings:
            continue
        if not (heading := finder.file_column(table, columns)):
            continue
        folder, split = finder.folder_of(table), split_of(table, finder.root)
        named = (image for name in table.cells(heading) for image in finder.find(name, folder, split))
        in_classes = places.has_classes and any(places.rows.get(image, (None, None))[1] for image in named)
        if in_classes and path.stem.lower() != "metadata" and not columns.label:
            message = (
                f"The labels come from the class folders, not from {path}; to use that table, pass it as the data."
            )
            warnings.warn(message, stacklevel=2)
        else:
            usable.append((table, heading))
    return sorted(usable, key=lambda pair: split_of(pair[0], finder.root) not in ("train", None))


def _overlaid(
    rows: dict[Path, Entry], listed: dict[Path, Entry], places: Places, tables: list[Path]
) -> dict[Path, Entry]:
    """The tables' entries over those that the folders give."""
    labelled = {path: str(entry.label) for path, entry in listed.items() if entry.label is not None}
    in_classes = [path for path in labelled if places.has_classes and path in rows and rows[path].label]
    if differing := [path for path in in_classes if rows[path].label != labelled[path]]:
        message = f"The labels come from {some(tables)}, and differ from the folder's name for {some(differing)}."
        warnings.warn(message, stacklevel=3)
    if labelled and (in_classes or not places.has_classes):
        rows = {path: replace(entry, label=None) for path, entry in rows.items()}
        if unlisted := [path for path in rows if path not in listed]:
            message = f"{len(unlisted)} image(s) have no row in {some(tables)}, so no label: {some(unlisted)}."
            warnings.warn(message, stacklevel=3)
    elif places.has_classes:
        listed = {
            path: replace(entry, label=rows[path].label) if path in rows and entry.label is None else entry
            for path, entry in listed.items()
        }
    return rows | listed


def read_folder(root: Path, found: Listing, images: Sequence[Path], columns: Columns) -> Dataset:
    places = places_of(images, root)
    rows = {path: Entry(label, split, None) for path, (split, label) in places.rows.items()}
    entries: list[tuple[Path, Entry]] = []
    tables: list[Path] = []
    if any(path.suffix.lower() in TABLE_SUFFIXES for path in found.files):
        finder = Finder(images, root)
        for table, heading in _label_tables(found, finder, places, columns):
            entries += entries_of(table, heading, finder, replace(columns, required=not tables))
            tables.append(table.path)
    if tables:
        rows = _overlaid(rows, _with_folder_splits(merged(entries, tables), places), places, tables)
    else:
        columns.refuse_label(root)
    if not any(entry.label is not None for _, entry in entries):
        for note in places.notes:
            warnings.warn(readable(note), stacklevel=2)
    used = {*rows, *tables}
    if skipped := [readable(str(path.relative_to(root))) for path in found.files if path not in used]:
        # Tables first, since one of them may have been meant as the labels.
        skipped.sort(key=lambda name: not name.lower().endswith(TABLE_SUFFIXES))
        warnings.warn(
            f"Skipped {len(skipped)} file(s), no images or in no class folder: {some(skipped)}.", stacklevel=2
        )
    if passed_over := [readable(str(path.relative_to(root))) for path in found.passed_over]:
        warnings.warn(f"Skipped as hidden, empty or a saved model: {some(passed_over)}.", stacklevel=2)
    return _dataset(root.resolve().name, rows, tables)
