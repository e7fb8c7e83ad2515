"""Augmented copies of one picture, known by the names that tools give them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .dataset import readable, standard_split

MOST_COPIES = 50  # More files of one name are a series that was renamed.

_CHANGE = (
    r"(?:aug(?:mented|mentation)?|[hv]?flip(?:ped)?(?:[ _-]?(?:lr|ud|h|v))?|mirror(?:ed)?|"
    r"rot(?:ated?|ation)?|copy)"
)
_SUFFIX = r"(?:jpe?g|png|bmp|tiff?|webp)"
# Each has the name of the original as its one group.
_COPY_NAMES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(.+?)(?:_{_SUFFIX})*\.rf\.[0-9a-f]{{16,}}",  # Roboflow
        rf".*_original_(.+)\.{_SUFFIX}_[0-9a-f-]{{36}}",  # Augmentor
        rf"(.*[^ _.-])[ _.-]{{1,3}}{_CHANGE}(?:[ _-]{{0,2}}\(?[0-9]{{1,3}}\)?)?",  # x_rot90
        rf"{_CHANGE}(?:[_-]?[0-9]{{1,3}})?[ _-](?:of )?(.+)",  # aug_2_x, Copy of x
    )
]
_COPY_FOLDER = re.compile(rf"{_CHANGE}|originals?", re.IGNORECASE)
_MAY_BE_COPY = re.compile(r"\.rf\.|_original_|aug|flip|mirror|rot|copy", re.IGNORECASE)


class _Family(NamedTuple):
    home: tuple[str, ...]
    original: str


def _original(stem: str) -> str:
    """The name of the picture that this file was made from, or its own."""
    for pattern in _COPY_NAMES:
        match = pattern.fullmatch(stem)
        if match:
            return _original(match[1])
    return stem


def _home(folder: Path) -> tuple[str, ...]:
    """What the folders of copies share: cat/1.png and dog/1.png are different pictures."""
    return tuple(
        part
        for part in folder.parts
        if not standard_split(part) and not _COPY_FOLDER.fullmatch(part)
    )


def groups_of_copies(paths: Sequence[Path]) -> list[str] | None:
    """A group for each file, shared with its augmented copies; None if there are no copies."""
    if not any(_MAY_BE_COPY.search(path.name) for path in paths):
        return None
    homes = {folder: _home(folder) for folder in {path.parent for path in paths}}
    families: dict[_Family, list[Path]] = defaultdict(list)
    for path in paths:
        families[_Family(home=homes[path.parent], original=_original(path.stem))].append(path)

    with_copies = {
        key: members
        for key, members in families.items()
        if 1 < len(members) <= MOST_COPIES and any(path.stem != key.original for path in members)
    }
    families_at = Counter(key.home for key in with_copies)
    first_of = {}
    for key, members in with_copies.items():
        # Alone in its folder, a series such as black_rot_1 and black_rot_2 is no set of copies.
        is_sure = any(path.stem == key.original or ".rf." in path.stem for path in members)
        if is_sure or families_at[key.home] > 1:
            first_of.update(dict.fromkeys(members, members[0]))
    if not first_of:
        return None
    return [readable(str(first_of.get(path, path))) for path in paths]
