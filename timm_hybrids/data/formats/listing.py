"""The first step of reading a folder: every file is listed once, and gets a role."""

import os
import re
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from ...errors import HybridsError
from ...output.marks import is_our_picture
from ...weights.filenames import CONTRACT, FOLDER_FILES, PICTURES
from ..images import has_image_suffix, is_image
from .masks import masks_among
from .rows import TABLE_SUFFIXES

_SYSTEM = re.compile(
    r"__macosx|__pycache__|thumbs\.db|desktop\.ini|@eadir|\$recycle\.bin|lost\+found|\._.*|"
    r"\.(ipynb_checkpoints|git|hg|svn|dvc|cache|venv|thumbnails|trash.*|.*partial-.*)"
)
# These are ours by name too, since an editor drops the mark when it saves one.
_OUR_PICTURE = re.compile(r".*\.(sheet-\d+|map)\.png")
_PREPARED_FILES = ("train.yaml", "class_map.txt", "prepared.json")
# Images that need a plugin or another program.
_UNDECODABLE = {
    *(".heic", ".heif", ".avif", ".jxl", ".exr", ".dcm", ".dicom", ".nd2", ".czi"),
    *(".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2"),
}


class Role(Enum):
    IMAGE = auto()
    UNDECODABLE = auto()  # An image in a format that cannot be read here.
    MASK = auto()
    TABLE = auto()
    OURS = auto()  # Written by this program.
    OTHER = auto()


@dataclass
class Listing:
    """What lies below a folder.

    Args:
        root: The folder.
        roles: The role of each file that is not hidden, in order of name.
        passed_over: Hidden images, and folders that are hidden or empty, which may have been meant
            as data.
    """

    root: Path
    roles: dict[Path, Role] = field(default_factory=dict)
    passed_over: list[Path] = field(default_factory=list)

    def files(self, *roles: Role) -> list[Path]:
        return [path for path, role in self.roles.items() if role in roles]


def _role(path: Path, beside_a_model: bool) -> Role:
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return Role.TABLE
    if beside_a_model and path.name in (*FOLDER_FILES, *PICTURES):
        return Role.OURS
    if not is_image(path):
        return Role.UNDECODABLE if suffix in _UNDECODABLE else Role.OTHER
    if _OUR_PICTURE.fullmatch(path.name):
        return Role.OURS
    try:
        return Role.OURS if is_our_picture(path) else Role.IMAGE
    except OSError:  # Decoding says what is wrong with it, and predict can skip it.
        return Role.IMAGE


def _holds_images(hidden: Path) -> bool:
    inside = (name for _, _, names in os.walk(hidden) for name in names)
    return has_image_suffix(hidden.name) or any(map(has_image_suffix, inside))


def _add_folder(listing: Listing, folder: Path, parents: frozenset[Path]) -> None:
    real_folder = folder.resolve()
    if real_folder in parents:  # A link back to a parent.
        return
    entries = {entry.name: entry for entry in folder.iterdir()}
    if parents and all(name in entries for name in _PREPARED_FILES):
        listing.roles[folder] = Role.OURS  # `prepare` copied the data there.
        return
    files_before = len(listing.roles)
    for name, entry in entries.items():
        if _SYSTEM.fullmatch(name.lower()):
            continue
        if name.startswith("."):
            if _holds_images(entry):
                listing.passed_over.append(entry)
        elif entry.is_dir():
            _add_folder(listing, entry, parents | {real_folder})
        else:
            listing.roles[entry] = _role(entry, beside_a_model=CONTRACT in entries)
    if parents and len(listing.roles) == files_before:
        listing.passed_over.append(folder)


def list_folder(root: Path) -> Listing:
    listing = Listing(root)
    try:
        _add_folder(listing, root, frozenset())
    except OSError as error:
        raise HybridsError(f"Cannot read {error.filename}: {error.strerror}.") from error
    listing.roles = {path: listing.roles[path] for path in sorted(listing.roles, key=str)}
    listing.passed_over.sort(key=str)

    images = listing.files(Role.IMAGE)
    listing.roles.update(dict.fromkeys(masks_among(images, root), Role.MASK))
    undecodable = listing.files(Role.UNDECODABLE)
    if undecodable:  # A camera's raw file beside its JPEG is no further image.
        stems = {image.with_suffix("") for image in images}
        twins = [path for path in undecodable if path.with_suffix("") in stems]
        listing.roles.update(dict.fromkeys(twins, Role.OTHER))
    return listing
