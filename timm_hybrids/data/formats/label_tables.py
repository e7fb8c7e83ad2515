"""What a table that names image files says of each of them."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...errors import HybridsError, some
from ..images import has_image_suffix
from ..labels import Label
from .columns import MASK_COLUMNS, Columns, Table
from .finder import Finder, file_like, split_of
from .label_cells import labels_in


@dataclass(frozen=True)
class Entry:
    """What is known of one image."""

    label: Label = None
    split: str | None = None
    group: str | None = None


@dataclass(frozen=True)
class Mention:
    """One row of a table. It is `by_whole_path` unless it gives only the end of the path."""

    image: Path
    entry: Entry
    by_whole_path: bool


def unmatched(table: Table, root: Path) -> HybridsError:
    """The error for a table that names none of the images."""
    named = file_like(table)
    if named:
        names = some(filter(None, table.cells(named[0])), 3)
        problem = f"names {names}, which are no images in {root}"
    else:
        headings = some(table.headings)
        problem = f"has no pixels, and none of its columns ({headings}) names an image in {root}"
    return HybridsError(
        f"{table.path} {problem}; give each image's path from that folder, or move the table."
    )


def mask_columns(table: Table) -> list[str]:
    """The columns that name each image's mask. One of zeros and ones is a label."""
    present = [heading for heading in MASK_COLUMNS if heading in table.headings]
    return [heading for heading in present if any(map(has_image_suffix, table.cells(heading)))]


def masks_in(table: Table, finder: Finder) -> set[Path]:
    folder = finder.folder_of(table.path)
    names = [name for heading in mask_columns(table) for name in table.cells(heading)]
    return {path for name in names for path in finder.by_whole_path(name, folder)}


def _refuse_links(images: Sequence[Path], table: Table, root: Path) -> None:
    # Where the table is a link itself, as in the Hub's cache, its images lie beside the file that
    # it points to.
    homes = (root.resolve(), table.path.resolve().parent)
    resolve = cache(Path.resolve)
    outside = []
    for path in images:
        real = Path(os.path.realpath(path)) if path.is_symlink() else resolve(path.parent)
        if not any(map(real.is_relative_to, homes)):
            outside.append(path)
    if outside:
        raise HybridsError(
            f"{table.path} names {some(outside)}, which lead outside {root} through a link; "
            "put the table in the folder that holds the images."
        )


def mentions_in(table: Table, file_column: str, finder: Finder, columns: Columns) -> list[Mention]:
    names = table.column(file_column)
    folder = finder.folder_of(table.path)
    table_split = split_of(table.path, finder.root)
    outside = [name for name in names if finder.inside(name, folder) is None]
    if outside:
        raise HybridsError(
            f"{table.path} names {some(outside)}, outside {finder.root}; use paths inside that "
            "folder."
        )
    labels = labels_in(table, columns, taken=[file_column, *mask_columns(table)])
    splits: Sequence[str | None] = table.splits() or [table_split] * len(table)
    groups: Sequence[str | None] = table.groups(columns, labels) or [None] * len(table)

    mentions = []
    missing = []
    for name, label, split, group in zip(names, labels, splits, groups, strict=True):
        exact = finder.by_whole_path(name, folder)
        # All rows may be in the table's own folder, whatever its column of splits says.
        images = exact or finder.find(name, folder, table_split)
        if len(images) > 1:
            images = finder.find(name, folder, split) or images
        if len(images) > 1:
            raise HybridsError(
                f"{table.path}: {name} could be {some(images)}; give its whole path."
            )
        if images:
            entry = Entry(label=label, split=split, group=group or None)
            mentions.append(Mention(image=images[0], entry=entry, by_whole_path=bool(exact)))
        else:
            missing.append(name)
    if missing:
        table.notes.append(f"left out {len(missing)} row(s) with no image file: {some(missing)}")
    _refuse_links([mention.image for mention in mentions], table, finder.root)
    return mentions


def _combined(first: Entry, second: Entry) -> Entry | None:
    """What two rows say together, or None if they disagree."""
    labels = {str(entry.label) for entry in (first, second) if entry.label is not None}
    splits = {first.split, second.split} - {None}
    groups = {first.group, second.group} - {None}
    if max(len(labels), len(splits), len(groups)) > 1:
        return None
    return Entry(
        label=second.label if first.label is None else first.label,
        split=first.split or second.split,
        group=first.group or second.group,
    )


def entries_of(mentions: Sequence[Mention], tables: Sequence[Path]) -> dict[Path, Entry]:
    """One entry for each image."""
    entries: dict[Path, Entry] = {}
    conflicting = set()
    for mention in mentions:
        earlier = entries.get(mention.image)
        entry = mention.entry if earlier is None else _combined(earlier, mention.entry)
        if entry is None:
            conflicting.add(mention.image)
        else:
            entries[mention.image] = entry
    if conflicting:
        raise HybridsError(
            f"{some(tables)}: several rows disagree on the label, split or group of "
            f"{some(sorted(conflicting))}; keep one row for each image."
        )
    labelled = Counter(mention.image for mention in mentions if mention.entry.label is not None)
    repeated = [image for image, count in labelled.items() if count > 1]
    if repeated:
        message = f"duplicate rows for {some(repeated)}; each image is read once"
        warnings.warn(f"{some(tables)}: {message}.", stacklevel=2)
    return entries
