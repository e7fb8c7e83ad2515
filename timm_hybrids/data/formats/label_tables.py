"""Tables that name image files and give their labels. A name is only ever looked up among the folder's files."""

import os
import posixpath
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath

from ...errors import HybridsError, some
from ..dataset import nfc, split_in
from ..images import has_image_suffix
from .columns import FILE_COLUMNS, LABEL_COLUMNS, Columns, Table, heading_key, whole_numbers
from .rows import open_rows


@dataclass(frozen=True)
class Entry:
    """What a table says of one image."""

    label: str | int | None = None
    split: str | None = None
    group: str | None = None


def read_table(path: Path, columns: Columns) -> Table:
    with open_rows(path, columns.label) as (headings, rows):
        listed = list(rows)
    return Table(
        path,
        [str(at + 1) for at in range(len(listed[0][1]))] if headings is None else headings,
        listed,
    )


def file_like(table: Table) -> list[str]:
    """The columns that, by their heading or their suffixes, name files, whether or not these are here."""
    names = [name for name in dict.fromkeys(table.headings) if any(table.cells(name))]
    by_suffix = [
        name
        for name in names
        if any(has_image_suffix(cell.partition("?")[0]) for cell in table.cells(name)[:99])
    ]
    return by_suffix or [
        name for name in FILE_COLUMNS[: FILE_COLUMNS.index("image_id")] if name in names
    ]


def _loose(name: str) -> str:
    """Spreadsheets drop leading zeros, and Windows lets the case of a name drift."""
    return name.lstrip("0") or "0" if name.isdecimal() else name.casefold()


class Finder:
    """Finds the image that a table names by its path, or by the end of it, with or without the extension."""

    def __init__(self, images: Sequence[Path], root: Path) -> None:
        self.root, self.top = root, Path(os.path.abspath(root))  # noqa: PTH100, since links must stay as they are.
        self.relative = {path: nfc(path.relative_to(root).as_posix()) for path in images}
        self.exact: dict[str, list[Path]] = defaultdict(list)
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        for path, relative in self.relative.items():
            for name in {relative, relative.removesuffix(nfc(path.suffix))}:
                self.exact[name].append(path)
                self.by_name[_loose(posixpath.basename(name))].append(path)
        self.folders = {posixpath.dirname(relative) for relative in self.relative.values()}
        self.scope = cache(self._scope)

    def _scope(self, folder: str, split: str | None) -> set[str]:
        """The folders where a bare name may be: train/1.png and test/1.png are different images."""
        below = {own for own in self.folders if f"{own}/".startswith(f"{folder}/")} or self.folders
        return {own for own in below if split and split_in(own) == split} or below

    def inside(self, name: str, folder: str) -> str | None:
        """The name as a path from the table's folder, or None if it leads outside the data."""
        name = name.replace("\\", "/")
        if name.startswith("/") or PureWindowsPath(name).drive:
            path = Path(os.path.normpath(name))
            tops = [top for top in (self.top, self.top.resolve()) if path.is_relative_to(top)]
            return path.relative_to(tops[0]).as_posix() if tops else None
        joined = posixpath.normpath(posixpath.join(folder, name))
        return None if joined.partition("/")[0] == ".." else joined

    def find(self, name: str, folder: str, split: str | None) -> list[Path]:
        if not name or (joined := self.inside(name, folder)) is None:
            return []
        name = posixpath.normpath(name.replace("\\", "/"))
        paths = (joined, name, name.removeprefix(f"{self.top.name}/")) if "/" in name else (joined,)
        if found := next((self.exact[path] for path in paths if path in self.exact), None):
            return found
        above, _, last = name.rpartition("/")
        scope, found = self.scope(folder, split), []
        for path in self.by_name.get(_loose(last), ()):
            own = posixpath.dirname(self.relative[path])
            if f"/{own}".casefold().endswith(f"/{above}".casefold()) if above else own in scope:
                found.append(path)
        return [path for path in found if last in (nfc(path.name), nfc(path.stem))] or found

    def folder_of(self, table: Table) -> str:
        return posixpath.dirname(nfc(table.path.relative_to(self.root).as_posix()))

    def file_column(self, table: Table, columns: Columns) -> str | None:
        """The column that names the most images.

        Bare numbers count only under a heading such as id, and not if another column names files: they then count rows.
        """
        folder, split, ranked = self.folder_of(table), split_of(table.path, self.root), []
        numbered = set(file_like(table) or FILE_COLUMNS) & set(FILE_COLUMNS)
        for heading in dict.fromkeys(table.headings):
            if heading in (*LABEL_COLUMNS, heading_key(columns.label or "label")):
                continue
            names = whole_numbers(table.cells(heading)[:: len(table) // 500 + 1])
            if heading not in numbered:
                names = [name for name in names if not name.isdecimal()]
            if found := {name for name in names if self.find(name, folder, split)}:
                priority = [*FILE_COLUMNS, heading].index(heading)
                ranked.append((any(map(has_image_suffix, found)), len(found), -priority, heading))
        return max(ranked)[-1] if ranked else None


def unmatched(table: Table, root: Path) -> HybridsError:
    if named := file_like(table):
        problem = (
            f"names {some(filter(None, table.cells(named[0])), 3)}, which are no images in {root}"
        )
    else:
        problem = f"has no pixels, and none of its columns ({some(table.headings)}) names an image in {root}"
    return HybridsError(
        f"{table.path} {problem}; give each image's path from that folder, or move the table."
    )


def split_of(table: Path, root: Path) -> str | None:
    return split_in(table.name) or split_in(table.relative_to(root).as_posix())


def _refuse_links(images: Sequence[Path], table: Table, root: Path) -> None:
    # Where the table is a link itself, as in the Hub's cache, its images lie beside the file that it points to.
    homes, resolve = (root.resolve(), table.path.resolve().parent), cache(Path.resolve)
    real = (
        Path(os.path.realpath(path)) if path.is_symlink() else resolve(path.parent)
        for path in images
    )
    if outside := [
        path
        for path, own in zip(images, real, strict=True)
        if not any(map(own.is_relative_to, homes))
    ]:
        raise HybridsError(
            f"{table.path} names {some(outside)}, which lead outside {root} through a link; "
            "put the table in the folder that holds the images."
        )


def entries_of(
    table: Table, heading: str, finder: Finder, columns: Columns, needed: bool
) -> list[tuple[Path, Entry]]:
    names, folder, own_split = (
        table.column(heading),
        finder.folder_of(table),
        split_of(table.path, finder.root),
    )
    if outside := [name for name in names if finder.inside(name, folder) is None]:
        raise HybridsError(
            f"{table.path} names {some(outside)}, outside {finder.root}; use paths inside that folder."
        )
    labels = table.labels(columns, [heading], needed)
    splits: Sequence[str | None] = table.splits() or [own_split] * len(table)
    groups: Sequence[str | None] = table.groups(columns, labels) or [None] * len(table)
    entries, missing = [], []
    for name, label, split, group in zip(names, labels, splits, groups, strict=True):
        # All rows may be in the table's own folder, whatever its column of splits says.
        found = finder.find(name, folder, own_split)
        if len(found) > 1:
            found = finder.find(name, folder, split) or found
        if len(found) > 1:
            raise HybridsError(f"{table.path}: {name} could be {some(found)}; give its whole path.")
        if found:
            entries.append((found[0], Entry(label, split, group)))
        else:
            missing.append(name)
    if missing:
        warnings.warn(
            f"{table.path}: left out {len(missing)} row(s) with no image file: {some(missing)}.",
            stacklevel=2,
        )
    _refuse_links([path for path, _ in entries], table, finder.root)
    return entries


def merged(entries: Sequence[tuple[Path, Entry]], tables: Sequence[Path]) -> dict[Path, Entry]:
    """One entry for each image."""
    kept = dict(entries)
    if conflicting := sorted({path for path, entry in entries if kept[path] != entry}):
        raise HybridsError(
            f"{some(tables)}: several rows disagree on the label, split or group of {some(conflicting)}; "
            "keep one row for each image."
        )
    if repeated := [
        path for path, count in Counter(path for path, _ in entries).items() if count > 1
    ]:
        warnings.warn(
            f"{some(tables)}: duplicate rows for {some(repeated)}; each image is read once.",
            stacklevel=2,
        )
    return kept
