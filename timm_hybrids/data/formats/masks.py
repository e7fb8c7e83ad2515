"""Which image files are masks: outlines of faults or objects, drawn for other images.

A name alone does not tell, since `mask` and `label` are also classes of photographs. So a few of
the files are opened, to see that they are drawn in flat shades.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..dataset import DamagedImageError, standard_split, words_without_digits
from ..images import ImageFiles

_MASK_WORDS = (
    *("masks", "mask", "groundtruth", "gt", "labels", "label", "segmentation", "segmentations"),
    *(
        "seg",
        "segs",
        "annotations",
        "annotation",
        "annot",
        "defaultannot",
        "trimaps",
        "anno",
        "ann",
    ),
)
# Folders of these names are hardly ever classes.
_SURE_FOLDERS = {
    *("masks", "groundtruth", "annotations", "labels", "defaultannot"),
    *("segmentationclass", "segmentationobject"),
}
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_NEGATIONS = {"with", "without", "no", "non", "not"}
_MARKER = "|".join((*_MASK_WORDS, "ground_truth"))
_MARKED_NAMES = [
    re.compile(rf"(?P<image>.+?)[ _.-]?(?P<marker>{_MARKER})[_-]?[0-9]{{0,3}}", re.IGNORECASE),
    re.compile(rf"(?P<marker>{_MARKER})[ _.-]?(?P<image>.+)", re.IGNORECASE),
]
_IMAGE_NAMES = ("{}", "{}_image", "{}_img", "image_{}", "img_{}", "image{}", "img{}")
_ANY_ENDING = re.compile(r"[ _.-][A-Za-z]+$")
_ANY_MARKER = re.compile(_MARKER, re.IGNORECASE)
_OPENED = 5


def _brightness(path: Path) -> np.ndarray:
    (decoded,) = ImageFiles([path], [str(path)]).blocks(np.zeros(1, int))
    return decoded.values[0].sum(axis=-1, dtype=np.float32)


def marks_anything(mask: Path) -> bool:
    return bool(np.ptp(_brightness(mask)))


def _is_flat(path: Path) -> bool:
    """Whether a picture is a few even areas. Those of a JPEG file are only nearly even."""
    try:
        grey = _brightness(path)
    except DamagedImageError:
        return False
    grey = grey[:: max(1, len(grey) // 256)]
    if len(np.unique(grey)) <= 2 or (grey[:, 1:] == grey[:, :-1]).mean() >= 0.9:
        return True
    margin = 0.1 * np.ptp(grey)
    at_the_ends = (grey <= grey.min() + margin) | (grey >= grey.max() - margin)
    return bool(at_the_ends.mean() >= 0.99 and (grey == 0).mean() >= 0.25)


def _are_flat(paths: Sequence[Path]) -> bool:
    """By most of a few files, taken at even steps."""
    sample = paths[:: max(1, len(paths) // _OPENED)][:_OPENED]
    return 2 * sum(map(_is_flat, sample)) > len(sample)


def _joined_words(name: str) -> str:
    return "".join(word for word in words_without_digits(name) if not standard_split(word))


def _names_masks(folder: str) -> bool:
    parts = set(words_without_digits(folder))
    if parts & _NEGATIONS:
        return False
    return bool(parts & set(_MASK_WORDS)) or _joined_words(folder) in _SURE_FOLDERS


def _outermost_mask_folder(folder: Path, root: Path) -> Path | None:
    parts = folder.relative_to(root).parts
    for depth, name in enumerate(parts, 1):
        if _names_masks(name):
            return root.joinpath(*parts[:depth])
    return None


def _marked_name(stem: str) -> re.Match[str] | None:
    if not _ANY_MARKER.search(stem):
        return None
    return next(filter(None, (pattern.fullmatch(stem) for pattern in _MARKED_NAMES)), None)


def _image_stem(mask: Path) -> str:
    match = _marked_name(mask.stem)
    return match["image"] if match else mask.stem


def _holds_masks(folder: Path, files: Sequence[Path], images: Sequence[Path]) -> bool:
    """`images` are those outside all folders that are named for masks."""
    if folder.name == "ground_truth" and folder.with_name("test").is_dir():  # MVTec's layout.
        return True
    stems = {image.stem for image in images}
    paired = all(file.stem in stems or _image_stem(file) in stems for file in files)
    surely_named = _joined_words(folder.name) in _SURE_FOLDERS
    siblings = {_joined_words(entry.name) for entry in folder.parent.iterdir()}
    if paired and surely_named and siblings & _IMAGE_FOLDERS:
        return True
    if not _are_flat(files):
        return False
    # Among drawings, being flat says nothing. Masks then mirror the images' names or folders.
    inner_folders = {file.parent.name for file in files} - {folder.name}
    mirrors_folders = not inner_folders.isdisjoint(siblings)
    return (paired and surely_named) or mirrors_folders or not _are_flat(images)


def _in_mask_folders(files: Sequence[Path], root: Path) -> list[Path]:
    """As in ground_truth/crack, Data/Masks and SegmentationClass."""
    folders = {file.parent for file in files}
    mask_folder = {folder: _outermost_mask_folder(folder, root) for folder in folders}
    by_folder: dict[Path | None, list[Path]] = defaultdict(list)
    for file in files:
        by_folder[mask_folder[file.parent]].append(file)
    images = by_folder.pop(None, [])
    masks = []
    for folder, inside in by_folder.items():
        assert folder is not None
        if images and _holds_masks(folder, inside, images):
            masks += inside
        else:  # It may wrap both images and masks, as in segmentation/images.
            masks += _in_mask_folders(inside, folder)
    return masks


def _beside_their_images(files: Sequence[Path]) -> list[Path]:
    """As Part0_label.bmp beside Part0.jpg, or a flat 7.png beside 7.jpg."""
    by_stem: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for file in files:
        by_stem[file.parent, file.stem].append(file)

    by_marker: dict[str, list[Path]] = defaultdict(list)
    twins: dict[str, list[Path]] = defaultdict(list)
    for (folder, stem), same_stem in by_stem.items():
        match = _marked_name(stem)
        if match:
            image = match["image"]
            stems = [Path(image).stem, *(form.format(image) for form in _IMAGE_NAMES)]
            if any((folder, other) in by_stem for other in stems):
                by_marker[match["marker"].lower()] += same_stem
        elif len(same_stem) == 2:
            for file in same_stem:
                twins[file.suffix.lower()].append(file)

    masks = [file for marked in by_marker.values() if _are_flat(marked) for file in marked]
    flat_twins = [same_suffix for same_suffix in twins.values() if _are_flat(same_suffix)]
    if len(flat_twins) < len(twins):
        masks += [file for same_suffix in flat_twins for file in same_suffix]
    return masks


def _under_other_endings(files: Sequence[Path]) -> list[Path]:
    """As 7_m.png beside 7.png. Such an ending says nothing, so only one of the two may be flat."""
    by_stem = {str(file).removesuffix(file.suffix): file for file in files}
    by_ending: dict[str, dict[Path, Path]] = defaultdict(dict)
    for stem, file in by_stem.items():
        match = _ANY_ENDING.search(stem)
        image = by_stem.get(stem[: match.start()]) if match else None
        if match and image:
            by_ending[match[0]][file] = image
    return [
        mask
        for image_of in by_ending.values()
        if len(image_of) > 1 and _are_flat(list(image_of)) and not _are_flat([*image_of.values()])
        for mask in image_of
    ]


def masks_among(files: Sequence[Path], root: Path) -> list[Path]:
    """Those of the image files below `root` that are masks of the others."""
    masks = set(_in_mask_folders(files, root))
    masks.update(_beside_their_images([file for file in files if file not in masks]))
    masks.update(_under_other_endings([file for file in files if file not in masks]))
    return [file for file in files if file in masks]


def paired_masks(images: Sequence[Path], masks: Sequence[Path]) -> dict[Path, Path]:
    """The mask of each image that has one: beside it, or anywhere if no image shares its name."""
    by_stem: dict[str, list[Path]] = defaultdict(list)
    for image in images if masks else ():
        by_stem[image.stem].append(image)
    pairs = {}
    for mask in masks:
        named = by_stem.get(mask.stem) or by_stem.get(_image_stem(mask), [])
        nearest = [image for image in named if image.parent == mask.parent] or named
        if len(nearest) == 1:
            pairs[nearest[0]] = mask
    return pairs
