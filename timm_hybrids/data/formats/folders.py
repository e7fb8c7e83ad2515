"""What a folder holds, and the splits and classes that the places of its images stand for."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...errors import HybridsError, some
from ...weights.filenames import CONTRACT
from ..dataset import label_name, readable, split_in, standard_split, words
from ..images import has_image_suffix

_SYSTEM = re.compile(
    r"__macosx|__pycache__|thumbs\.db|desktop\.ini|@eadir|\$recycle\.bin|lost\+found|"
    r"\._.*|\.(ipynb_checkpoints|git|hg|svn|dvc|cache|venv|thumbnails|trash.*|.*partial-.*)|.*\.sheet-\d+\.png"
)
_UNLABELLED = ("unlabelled", "unlabeled")

Place = tuple[str, ...]


def _holds_masks(path: Path) -> bool:
    """MVTec's layout has a mask for each faulty test image, in folders beside the splits."""
    beside_test = path.name == "ground_truth" and path.is_dir() and path.with_name("test").is_dir()
    return beside_test and not any(path.glob("*.csv"))


def is_held_out(name: str) -> bool:
    """Whether a folder is named as one of test or validation images. `valid` and `test_tube` may well be classes."""
    own = set(words(re.sub("[0-9]", "", name))) - {"set", "data", "images", "imgs"}
    return len(own) == 1 and own <= {"test", "testing", "testset", "val", "validation"}


@dataclass
class Listing:
    """The files below a folder, and the entries passed over that someone may have meant as data."""

    files: list[Path] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)

    def add(self, folder: Path, above: frozenset[Path] = frozenset()) -> None:
        if folder.resolve() in above:  # A link back to a parent.
            return
        before = len(self.files)
        for entry in folder.iterdir():
            if _SYSTEM.fullmatch(entry.name.lower()) or _holds_masks(entry):
                continue
            if entry.name.startswith("."):
                inside = (name for _, _, names in os.walk(entry) for name in names)
                if has_image_suffix(entry.name) or any(map(has_image_suffix, inside)):
                    self.passed_over.append(entry)
            elif entry.is_dir() and (entry / CONTRACT).is_file():  # Its plots are no class.
                self.passed_over.append(entry)
            elif entry.is_dir():
                self.add(entry, above | {folder.resolve()})
            else:
                self.files.append(entry)
        if above and len(self.files) == before:
            self.passed_over.append(folder)


def listing(root: Path) -> Listing:
    found = Listing()
    try:
        found.add(root)
    except OSError as error:
        raise HybridsError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return Listing(sorted(found.files, key=str), sorted(found.passed_over, key=str))


@dataclass
class Places:
    """The split and class of each image that is in place, and what had to be assumed."""

    rows: dict[Path, tuple[str | None, str | None]]
    notes: list[str]

    @cached_property
    def has_classes(self) -> bool:
        """Whether any split has two classes or more."""
        splits = [split for split, label in set(self.rows.values()) if label]
        return len(splits) > len(set(splits))


def _split_folders(places: Collection[Place], notes: list[str]) -> dict[str, str]:
    """The split that each top folder stands for, or nothing if they are classes."""
    tops = sorted({place[0] for place in places if place})
    nested = {place[0] for place in places if len(place) > 1}
    # A class may be called "train" too, but then it has no class folders inside.
    standard = set(map(standard_split, tops))
    if (
        "train" in map(standard_split, nested)
        or None not in standard
        or standard >= {"train", "test"}
    ):
        return {top: standard_split(top) or readable(top) for top in tops}
    loose = {top: split for top in tops if (split := split_in(top))}
    train = [top for top, split in loose.items() if split == "train"]
    if (
        train
        and len(set(loose.values())) == len(loose) > 1
        and (train[0] in nested or len(loose) == len(tops))
    ):
        notes.append(f"Read as splits: {some(f'{top} ({split})' for top, split in loose.items())}.")
        return {top: loose.get(top, readable(top)) for top in tops}
    return {}


def _wrapper(places: Iterable[Place]) -> Place:
    """The folders that all these places lie in, if class or split folders follow them."""
    places = [place for place in places if place]
    shared = tuple(os.path.commonprefix(places))
    return (
        shared if len(set(places)) > 1 and all(len(place) > len(shared) for place in places) else ()
    )


def _unwrapped(by_split: dict[str | None, dict[Path, Place]], notes: list[str]) -> None:
    """Drop the folders between a split and its classes, as in train/Images/cat."""
    training = by_split.get("train", {}).values()
    above = _wrapper(training)
    classes = {place[len(above)] for place in training if len(place) > len(above)}
    for split, places in by_split.items():
        wrapper = _wrapper(places.values())
        if (
            not wrapper and above and len(set(places.values())) == 1
        ):  # One class, or images without a class.
            (only,) = set(places.values())
            wrapper = only[: len(above)]
        if split and wrapper and (split == "train" or wrapper[0] not in classes):
            notes.append(
                f"Looked inside the wrapper folder {'/'.join(wrapper)} for the classes of the {split} split."
            )
            by_split[split] = {path: place[len(wrapper) :] for path, place in places.items()}


def _named(folder: str | None) -> str | None:
    return None if folder is None or folder.lower() in _UNLABELLED else folder


def places_of(images: Iterable[Path], root: Path) -> Places:
    notes: list[str] = []
    places = {path: path.relative_to(root).parts[:-1] for path in images}
    splits = _split_folders(set(places.values()), notes)
    if not splits and (wrapper := _wrapper(places.values())):
        notes.append(f"Looked inside the wrapper folder {root.joinpath(*wrapper)} for the classes.")
        places = {path: place[len(wrapper) :] for path, place in places.items()}
        splits = _split_folders(set(places.values()), notes)
    by_split: dict[str | None, dict[Path, Place]] = defaultdict(dict)
    for path, place in places.items():
        if not splits:
            by_split[None][path] = place
        elif place:
            by_split[splits[place[0]]][path] = place[1:]
    _unwrapped(by_split, notes)

    rows, inside = {}, defaultdict(set)
    for split, own in by_split.items():
        labels = {
            top: readable(label_name(top)) for top in {place[0] for place in own.values() if place}
        }
        notes += [
            f"The class folder {label} is not named in UTF-8."
            for top, label in labels.items()
            if readable(top) != top
        ]
        for path, place in own.items():
            if place or not labels:
                rows[path] = _named(split), _named(labels[place[0]]) if place else None
            if len(place) > 1:
                inside[split, place[0]].add(place)
    if merged := sorted(
        "/".join(place) for own in inside.values() if len(own) > 1 for place in own
    ):
        notes.append(
            f"The classes are the top folders, so the folders inside each are merged: {some(merged)}."
        )
    return Places({path: rows[path] for path in places if path in rows}, notes)
