"""From a name in a table to an image. A name is only ever looked up among the folder's files."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PureWindowsPath

from ..dataset import nfc, split_in
from ..images import has_image_suffix
from .columns import (
    FILE_COLUMNS,
    LABEL_COLUMNS,
    MASK_COLUMNS,
    PATH_COLUMNS,
    Columns,
    Table,
    heading_key,
    whole_numbers,
)

_NAMES_TRIED = 500


def split_of(table: Path, root: Path) -> str | None:
    """The split that a table's name, or else its folder, stands for."""
    return split_in(table.name) or split_in(table.relative_to(root).as_posix())


def file_like(table: Table) -> list[str]:
    """The columns that name files by their heading or suffixes, whether or not these are here."""
    filled = [heading for heading in dict.fromkeys(table.headings) if any(table.cells(heading))]
    by_suffix = [
        heading
        for heading in filled
        if any(has_image_suffix(cell.partition("?")[0]) for cell in table.cells(heading)[:99])
    ]
    return by_suffix or [heading for heading in PATH_COLUMNS if heading in filled]


def _loose(name: str) -> str:
    """Spreadsheets drop leading zeros, and Windows lets the case of a name drift."""
    if name.isdecimal():
        return name.lstrip("0") or "0"
    return name.casefold()


class Finder:
    """Finds an image by its path, or by the end of it, with or without the extension."""

    def __init__(self, images: Sequence[Path], root: Path) -> None:
        self.root = root
        self.relative = {path: nfc(path.relative_to(root).as_posix()) for path in images}
        self._top = Path(os.path.abspath(root))  # noqa: PTH100, since links must stay as they are.
        self._by_path: dict[str, list[Path]] = defaultdict(list)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path, relative in self.relative.items():
            for name in {relative, relative.removesuffix(nfc(path.suffix))}:
                self._by_path[name].append(path)
                self._by_name[_loose(posixpath.basename(name))].append(path)
        self._folders = {posixpath.dirname(relative) for relative in self.relative.values()}
        self._cached_scope = cache(self._scope)

    def _scope(self, folder: str, split: str | None) -> set[str]:
        """The folders where a bare name may be: train/1.png and test/1.png are different images."""
        below = {name for name in self._folders if f"{name}/".startswith(f"{folder}/")}
        below = below or self._folders
        return {name for name in below if split and split_in(name) == split} or below

    def inside(self, name: str, folder: str) -> str | None:
        """A name in a table in `folder`, as a path from the root; None if it leads outside."""
        name = name.replace("\\", "/")
        if name.startswith("/") or PureWindowsPath(name).drive:
            path = Path(os.path.normpath(name))
            tops = [top for top in (self._top, self._top.resolve()) if path.is_relative_to(top)]
            return path.relative_to(tops[0]).as_posix() if tops else None
        joined = posixpath.normpath(posixpath.join(folder, name))
        return None if joined.partition("/")[0] == ".." else joined

    def by_whole_path(self, name: str, folder: str) -> list[Path]:
        """From the table's folder, from the root, or from the folder above the root."""
        joined = self.inside(name, folder) if name else None
        if joined is None:
            return []
        paths = [joined]
        name = posixpath.normpath(name.replace("\\", "/"))
        if "/" in name:
            paths += [name, name.removeprefix(f"{self._top.name}/")]
        return next((self._by_path[path] for path in paths if path in self._by_path), [])

    def find(self, name: str, folder: str, split: str | None) -> list[Path]:
        """Every image that this name could mean."""
        exact = self.by_whole_path(name, folder)
        if exact or not name or self.inside(name, folder) is None:
            return exact
        above, _, last = posixpath.normpath(name.replace("\\", "/")).rpartition("/")
        scope = self._cached_scope(folder, split)
        matches = []
        for path in self._by_name.get(_loose(last), ()):
            home = posixpath.dirname(self.relative[path])
            fits = (
                f"/{home}".casefold().endswith(f"/{above}".casefold()) if above else home in scope
            )
            if fits:
                matches.append(path)
        return [path for path in matches if last in (nfc(path.name), nfc(path.stem))] or matches

    def folder_of(self, table: Path) -> str:
        return posixpath.dirname(nfc(table.relative_to(self.root).as_posix()))

    def file_column(self, table: Table, columns: Columns) -> str | None:
        """The column that names the most images.

        Bare numbers count only under a heading such as id, and not if another column names files:
        they then count rows.
        """
        folder = self.folder_of(table.path)
        split = split_of(table.path, self.root)
        may_hold_numbers = set(file_like(table) or FILE_COLUMNS) & set(FILE_COLUMNS)
        other_jobs = (*LABEL_COLUMNS, *MASK_COLUMNS, heading_key(columns.label or "label"))
        ranks = []
        for heading in dict.fromkeys(table.headings):
            if heading in other_jobs:
                continue
            names = whole_numbers(table.cells(heading)[:: len(table) // _NAMES_TRIED + 1])
            if heading not in may_hold_numbers:
                names = [name for name in names if not name.isdecimal()]
            matched = {name for name in names if self.find(name, folder, split)}
            if matched:
                priority = [*FILE_COLUMNS, heading].index(heading)
                ranks.append(
                    (any(map(has_image_suffix, matched)), len(matched), -priority, heading)
                )
        return max(ranks)[-1] if ranks else None
