"""Image files: one, a flat folder, class folders, or split folders of class folders."""

import warnings
from collections.abc import Iterator
from pathlib import Path

from ..errors import HybridsError, some
from .dataset import Dataset, label_name, standard_split
from .images import ImageFiles, is_image

_SYSTEM = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if folder.resolve() in above:  # A link back to a parent.
        return
    for entry in folder.iterdir():
        if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM:
            yield from _files(entry, above | {folder.resolve()}) if entry.is_dir() else [entry]


def _dataset(title: str, paths: list[Path], labels: list[str | None], splits: list[str | None]) -> Dataset:
    names = [str(path) for path in paths]
    return Dataset(title, names, ImageFiles(paths, names), labels, splits, sources=tuple(paths))


def read_one(path: Path) -> Dataset:
    return _dataset(path.name, [path], [None], [None])


def read_folders(root: Path) -> Dataset:
    found = {path: is_image(path) for path in sorted(_files(root), key=str)}
    places = {path: path.relative_to(root).parts[:-1] for path, image in found.items() if image}
    if not places:
        raise HybridsError(f"{root} holds no images, images.npy or IDX files.")

    tops = {standard_split(place[0]) for place in places.values() if place}
    # A class may be called "train" too, but then it has no class folders inside.
    nested = {standard_split(place[0]) for place in places.values() if len(place) > 1}
    has_splits = "train" in nested or bool(tops) and None not in tops
    rows: dict[Path, tuple[str | None, tuple[str, ...]]] = {}
    for path, place in places.items():
        if not has_splits:
            rows[path] = None, place
        elif place:
            rows[path] = standard_split(place[0]) or place[0], place[1:]
    labelled = {split for split, place in rows.values() if place}
    rows = {path: (split, place) for path, (split, place) in rows.items() if place or split not in labelled}

    if skipped := [path.relative_to(root) for path in found if path not in rows]:
        warnings.warn(
            f"Skipped {len(skipped)} file(s), no images or in no class folder: {some(skipped)}.", stacklevel=2
        )
    labels = [label_name(place[0]) if place else None for _, place in rows.values()]
    return _dataset(root.resolve().name, list(rows), labels, [split for split, _ in rows.values()])
