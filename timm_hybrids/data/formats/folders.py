"""The second step of reading a folder: the layout that gives every image a split and a class."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import some
from ..dataset import label_name, readable, split_in, standard_split, words_without_digits
from ..vocabulary import DELIVERIES, is_fault_name, is_good_name, is_series, series_word

# As CVAT, FiftyOne and people call a folder of images that have no label yet.
_UNLABELLED = {
    *("unlabelled", "unlabeled", "nolabel", "nolabels", "untagged", "unannotated"),
    *("unsorted", "tolabel", "tosort"),
}
_CONTAINERS = {
    *("images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "pics", "frames"),
    *("data", "dataset", "files", "archive", "default", "labelled", "labeled", "all", "raw"),
}


@dataclass(frozen=True)
class Place:
    """Where an image lies. It is `set_aside` in a folder that is named for unlabelled images."""

    split: str | None = None
    label: str | None = None
    set_aside: bool = False


@dataclass
class FolderLayout:
    """How the folders were read.

    Args:
        places: The place of every image.
        notes: The rules of the manual that were applied, where a user may not expect them.
        objections: Why the folders could mean something else, each with its fix.
    """

    places: dict[Path, Place] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)

    def has_classes(self) -> bool:
        """Whether any split has two classes or more."""
        counts = Counter(place.split for place in set(self.places.values()) if place.label)
        return max(counts.values(), default=0) > 1


@dataclass(eq=False)
class _Folder:
    """A folder with images in it or below it."""

    path: Path
    images: list[Path] = field(default_factory=list)
    children: list["_Folder"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.name

    def tree(self) -> Iterator["_Folder"]:
        yield self
        for child in self.children:
            yield from child.tree()


def _tree(images: Iterable[Path], root: Path) -> _Folder:
    folders = {root: _Folder(root)}

    def folder_at(path: Path) -> _Folder:
        if path not in folders:
            folders[path] = _Folder(path)
            folder_at(path.parent).children.append(folders[path])
        return folders[path]

    for image in images:
        folder_at(image.parent).images.append(image)
    return folders[root]


def _letters(name: str) -> str:
    return "".join(words_without_digits(name))


def is_container(name: str) -> bool:
    """Whether the name only says that the folder holds images."""
    return _letters(name) in _CONTAINERS


def _is_held_out(name: str) -> bool:
    """Whether a folder is named for test or validation images. `valid` may well be a class."""
    parts = set(words_without_digits(name)) - {"set", "data", "images", "imgs"}
    return len(parts) == 1 and parts <= {"test", "testing", "testset", "val", "validation"}


def _is_unlabelled(folder: _Folder, siblings: Sequence[_Folder]) -> bool:
    parts = [word for word in words_without_digits(folder.name) if not is_container(word)]
    if "".join(parts) not in _UNLABELLED:
        return False
    # Beside with_label or crooked_label, no_label is a class of bottles.
    others = (other.name for other in siblings if other is not folder)
    about_labels = any(
        "label" in words_without_digits(name) and not re.fullmatch(r"label_?[0-9]+", name)
        for name in others
    )
    return not (about_labels and "label" in parts)


def _split_names(folders: Sequence[_Folder]) -> dict[_Folder, str]:
    """The split that each of these folders stands for, or nothing if they are classes."""
    standard = {folder: standard_split(folder.name) for folder in folders}
    named = set(standard.values())
    # A class may be called train too, but then it has no class folders inside.
    train_has_classes = any(
        split == "train"
        and folder.children
        and not is_series([child.name for child in folder.children])
        for folder, split in standard.items()
    )
    if train_has_classes or None not in named or ("train" in named and named & {"test", "val"}):
        return {folder: split or readable(folder.name) for folder, split in standard.items()}

    worded = {folder: split_in(folder.name) for folder in folders if split_in(folder.name)}
    training = [folder for folder, split in worded.items() if split == "train"]
    has_held_out = len(training) < len(worded)
    if not (training and has_held_out and (training[0].children or len(worded) == len(folders))):
        return {}
    counts = Counter(worded.values())
    splits = {folder: readable(folder.name) for folder in folders}
    for folder, split in worded.items():
        if split and (split == "train" or counts[split] == 1):
            splits[folder] = split
    return splits


class _Reader:
    """Walks down from the root. Each level holds splits, batches, one wrapper, or the classes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.layout = FolderLayout()
        self.class_names: set[str] = set()
        self.wrapper_names: set[str] = set()
        self.merged: list[_Folder] = []

    def names(self, folders: Iterable[_Folder]) -> str:
        return some(readable(folder.path.relative_to(self.root).as_posix()) for folder in folders)

    def place(self, folder: _Folder, place: Place) -> None:
        """Gives one place to all the images in a folder and below it."""
        self.layout.places.update(dict.fromkeys(folder.images, place))
        for child in folder.children:
            if _is_unlabelled(child, folder.children):
                self.place(child, Place(split=place.split, set_aside=True))
            else:
                self.place(child, place)

    def leave_open(self, folders: Sequence[_Folder], split: str | None, objection: str) -> None:
        """The images of folders that can be read in two ways get no label."""
        self.layout.objections.append(objection)
        for folder in folders:
            self.place(folder, Place(split=split))

    def read(self, folder: _Folder, split: str | None) -> None:
        self.layout.places.update(dict.fromkeys(folder.images, Place(split=split)))
        children = []
        for child in folder.children:
            if _is_unlabelled(child, folder.children):
                self.place(child, Place(split=split, set_aside=True))
            else:
                children.append(child)

        if split is None:
            splits = _split_names(children)
            if splits:
                self.read_splits(splits)
                return
            children = self.without_held_out(children)
        if len(children) == 1 and self.is_wrapper(children[0], split):
            self.read_wrapper(children[0], split)
        elif children:
            self.read_classes(children, split)

    def read_splits(self, splits: dict[_Folder, str]) -> None:
        renamed = [
            f"{folder.name} ({split})"
            for folder, split in splits.items()
            if split not in (standard_split(folder.name), readable(folder.name))
        ]
        if renamed:
            self.layout.notes.append(f"Read as splits: {some(renamed)}.")
        for folder in splits:
            inside = [one for one in folder.children if not _is_unlabelled(one, folder.children)]
            if len(inside) > 1:
                self.class_names.update(child.name for child in inside)
        # Training comes first: its classes and wrappers tell how to read the others.
        for folder in sorted(splits, key=lambda folder: splits[folder] != "train"):
            holds_splits = any(standard_split(child.name) == "train" for child in folder.children)
            if (holds_splits or folder.name in self.class_names) and not split_in(folder.name):
                self.leave_open(
                    [folder],
                    None,
                    f"{self.root} has {self.names([folder])} beside its splits, which looks like "
                    "a class or another data set; move it into a split, or away.",
                )
            else:
                self.read(folder, splits[folder])

    def without_held_out(self, folders: list[_Folder]) -> list[_Folder]:
        """Reads a test or validation folder that lies beside the classes, and returns those."""
        held_out = [folder for folder in folders if _is_held_out(folder.name)]
        classes = [folder for folder in folders if folder not in held_out]
        for folder in held_out:
            split = split_in(folder.name) or "test"
            if folder.children or all(is_container(other.name) for other in classes):
                self.class_names.update(other.name for other in classes if len(classes) > 1)
                self.read(folder, split)
            else:
                self.leave_open(
                    [folder],
                    split,
                    f"{self.root} has {self.names([folder])} beside its class folders; move the "
                    "classes into a folder called train, or rename it if it is a class.",
                )
        return classes

    def is_wrapper(self, folder: _Folder, split: str | None) -> bool:
        """Whether a folder without siblings lies above the classes, and is none itself."""
        name = folder.name
        if is_good_name(name) or is_fault_name(name) or name in self.class_names:
            return False
        if is_container(name) or name in self.wrapper_names:
            return True
        if split and (split_in(name) == split or name == folder.path.parent.name):
            return True  # An archive that was unpacked into a folder of its own name.
        below = [inner.name for inner in folder.tree() if inner is not folder]
        if any(is_good_name(inner) or is_fault_name(inner) or split_in(inner) for inner in below):
            return True
        if series_word(below) in DELIVERIES:
            return False
        return sum(bool(inner.images) for inner in folder.tree()) > 1

    def read_wrapper(self, folder: _Folder, split: str | None) -> None:
        self.wrapper_names.add(folder.name)
        if len(folder.children) > 1:
            self.layout.notes.append(
                f"Looked inside the wrapper folder {self.names([folder])} for the classes."
            )
        self.read(folder, split)

    def read_classes(self, folders: list[_Folder], split: str | None) -> None:
        inner_names = Counter(child.name for folder in folders for child in folder.children)
        shared = [name for name, count in inner_names.items() if count > 1]
        inner_may_be_classes = shared and not is_series(shared) and not any(map(split_in, shared))
        series = series_word([folder.name for folder in folders])
        if series and inner_may_be_classes:
            if series in DELIVERIES or any(map(is_good_name, shared)):
                self.layout.notes.append(f"Looked inside {self.names(folders)} for the classes.")
                self.class_names.update(inner_names)
                for folder in folders:
                    self.read(folder, split)
                return
            two_levels = [child for child in folders[0].children if child.name in shared]
            two_levels = two_levels or folders[0].children
        else:
            two_levels = [inner for folder in folders for inner in _classes_inside(folder)]
            two_levels += _classes_again(folders)
        if two_levels:
            self.leave_open(
                folders,
                split,
                f"The classes of {self.root} could be {self.names(folders)}, or the folders inside "
                f"them, such as {self.names(two_levels[:3])}; pass one of these folders as the "
                "data, or leave one level of class folders.",
            )
            return
        for folder in folders:
            self.read_class(folder, split)

    def read_class(self, folder: _Folder, split: str | None) -> None:
        self.class_names.add(folder.name)
        label = readable(label_name(folder.name))
        if readable(folder.name) != folder.name:
            self.layout.notes.append(f"The class folder {label} is not named in UTF-8.")
        self.place(folder, Place(split=split, label=label))

        inner_splits = _splits_inside_class(folder) if split is None else {}
        for child, inner_split in inner_splits.items():
            self.place(child, Place(split=inner_split, label=label))
        inner = [
            child
            for child in folder.children
            if child not in inner_splits and not _is_unlabelled(child, folder.children)
        ]
        if len(inner) > 1 or (inner and folder.images):
            self.merged += inner


def _splits_inside_class(folder: _Folder) -> dict[_Folder, str]:
    """As in cat/train and cat/test. Without train beside it, `valid` is no split."""
    has_train = any(standard_split(child.name) == "train" for child in folder.children)
    return {
        child: split_in(child.name) or "test"
        for child in folder.children
        if _is_held_out(child.name) or (has_train and standard_split(child.name))
    }


def _classes_inside(folder: _Folder) -> list[_Folder]:
    """The folders below a supposed class that contradict it, so that they must not be merged."""
    below = [inner for inner in folder.tree() if inner is not folder]
    if is_good_name(folder.name):
        return [inner for inner in below if is_fault_name(inner.name)]
    good = [inner for inner in below if is_good_name(inner.name)]
    if good and (is_fault_name(folder.name) or len(below) > 1 or folder.images):
        return good
    for inner in folder.tree():
        names = [child.name for child in inner.children]
        is_a_set = standard_split(inner.name) == "train" and inner is not folder
        is_a_set |= inner is folder and _letters(inner.name) in ("images", "data", "dataset")
        if is_a_set and len(names) > 1 and not is_series(names):
            return inner.children
    return []


def _classes_again(folders: Sequence[_Folder]) -> list[_Folder]:
    """As backup/cat beside cat. A numbered class may well have numbered folders inside."""
    names = {folder.name for folder in folders}
    return [
        child
        for folder in folders
        for child in folder.children
        if child.name in names and _letters(child.name) != _letters(folder.name)
    ]


def layout_of(images: Sequence[Path], root: Path) -> FolderLayout:
    reader = _Reader(root)
    reader.read(_tree(images, root), split=None)
    if reader.merged:
        reader.layout.notes.append(
            "The classes are the top folders, so the folders inside each are merged: "
            f"{reader.names(reader.merged)}."
        )
    return reader.layout
