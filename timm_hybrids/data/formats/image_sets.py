"""Image files as a Dataset, labelled by their folders or by tables beside them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import HybridsError, option, some
from ..dataset import Dataset, is_training, natural_order, readable
from ..images import ImageFiles
from ..labels import as_texts
from ..vocabulary import is_fault_name, is_good_name, is_series
from .columns import Columns
from .finder import Finder
from .folder_tables import TableFacts, class_folders_kept, readable_tables, table_facts
from .folders import FolderLayout, layout_of
from .label_cells import UnclearLabelsError
from .label_tables import Entry, entries_of, mask_columns, masks_in, mentions_in, unmatched
from .listing import Listing, Role, list_folder
from .masks import marks_anything, paired_masks
from .rows import read_table

# Beside class folders, loose images are strays up to this many, or this share of the others.
_MOST_STRAYS = 2
_MOST_STRAY_SHARE = 0.05


def _dataset(title: str, entries: Mapping[Path, Entry], tables: Sequence[Path] = ()) -> Dataset:
    paths = sorted(entries, key=str)
    names = [readable(str(path)) for path in paths]
    rows = [entries[path] for path in paths]
    labels, label_type = as_texts([row.label for row in rows], len(rows), "The labels")
    groups = None
    if any(row.group for row in rows):
        groups = [row.group or name for row, name in zip(rows, names, strict=True)]
    return Dataset(
        title=readable(title),
        names=names,
        image=ImageFiles(paths, names),
        labels=labels,
        splits=[row.split for row in rows],
        groups=groups,
        label_type=label_type,
        sources=(*paths, *tables),
    )


def _names(paths: Iterable[Path], root: Path, most: int = 5) -> str:
    return some((readable(str(path.relative_to(root))) for path in paths), most)


def read_one(path: Path) -> Dataset:
    return _dataset(path.name, {path: Entry()})


def read_listed(path: Path, columns: Columns) -> Dataset:
    """The images that one table names, in its folder or below."""
    root = path.parent
    table = read_table(path, columns.label)
    if not len(table):
        raise HybridsError(f"{path} has no rows of data.")
    images = list_folder(root).files(Role.IMAGE)
    finder = Finder(images, root)
    file_column = finder.file_column(table, columns)
    if not file_column:
        raise unmatched(table, root)
    objection = None
    try:
        mentions = mentions_in(table, file_column, finder, columns)
    except UnclearLabelsError as error:
        objection = str(error)
        mentions = mentions_in(table, file_column, finder, columns.without_labels())
    table.warn()

    places = layout_of(images, root).places
    entries = {
        image: replace(entry, split=entry.split or places[image].split)
        for image, entry in entries_of(mentions, [path]).items()
    }
    if len({entry.split for entry in entries.values()}) == 1 and not table.split_column():
        # test.csv alone is just data.
        entries = {image: replace(entry, split=None) for image, entry in entries.items()}

    folders = {image.parent for image in entries}
    named = entries.keys() | masks_in(table, finder)
    unlisted = tuple(image for image in images if image.parent in folders and image not in named)
    return replace(_dataset(path.name, entries, [path]), unlisted=unlisted, objection=objection)


def _entries(layout: FolderLayout, facts: TableFacts, columns: Columns) -> dict[Path, Entry]:
    """For every image, what the tables say, and else what its folders say."""
    kept_classes = class_folders_kept(facts.entries, layout, columns)
    entries = {}
    differing = []
    for image, place in layout.places.items():
        listed = facts.entries.get(image, Entry())
        folder_label = place.label if place.label in kept_classes else None
        entries[image] = Entry(
            label=folder_label if listed.label is None else listed.label,
            split=listed.split or place.split,
            group=listed.group,
        )
        if place.label and listed.label is not None and str(listed.label) != place.label:
            differing.append(image)
    if differing and layout.has_classes():
        warnings.warn(
            f"The labels come from {some(facts.paths)}, and differ from the folder's name for "
            f"{some(sorted(differing))}.",
            stacklevel=3,
        )
    return entries


def _marked_by_masks(
    entries: Mapping[Path, Entry], listing: Listing, columns: Columns
) -> dict[Path, bool]:
    """Whether each image's mask marks anything, where nothing else tells the faulty from the good.

    That is Kolektor's layout.
    """
    classes = natural_order(
        str(entry.label) for entry in entries.values() if entry.label is not None
    )
    if (classes and not is_series(classes)) or columns.task in ("numbers", "tags"):
        return {}
    pairs = paired_masks(list(entries), listing.files(Role.MASK))
    return {image: marks_anything(mask) for image, mask in pairs.items()}


def _doubt_about_unlabelled(
    entries: Mapping[Path, Entry], layout: FolderLayout, facts: TableFacts, root: Path
) -> str | None:
    """Why the images without a label may be a class of their own, which a model must not miss."""
    training = {image: entry for image, entry in entries.items() if is_training(entry.split)}
    labels = [str(entry.label) for entry in training.values() if entry.label is not None]
    classes = natural_order(labels)
    unlabelled = sorted(
        image
        for image, entry in training.items()
        if entry.label is None and not layout.places[image].set_aside
    )
    has_train_folder = any(entry.split for entry in training.values())
    if not classes and 0 < len(unlabelled) < len(training) and not has_train_folder:
        set_aside = sorted(training.keys() - unlabelled)
        return (
            f"{root} has no labels, and sets some images aside ({_names(set_aside, root, 3)}); "
            "put the others in one folder a class, or in a folder called good."
        )
    if not classes or any(map(is_good_name, classes)):
        return None
    if len(unlabelled) <= max(_MOST_STRAYS, _MOST_STRAY_SHARE * len(labels)):
        return None
    images = f"{len(unlabelled)} image(s) without a label ({_names(unlabelled, root, 3)})"
    if all(map(is_fault_name, classes)):
        return (
            f"{root} has labels for faults alone ({some(classes)}), and {images}; give the good "
            "images the label good (none, among tags), or move those that nobody has looked at "
            "into a folder called unlabelled."
        )
    loose = [image for image, place in layout.places.items() if place.label is None]
    being_labelled = any(image in facts.entries for image in loose)
    if being_labelled or any(entry.label is not None for entry in facts.entries.values()):
        return None
    return (
        f"{root} has {images} beside its class folders ({some(classes)}); move them into a class "
        "folder, such as good, or into a folder called unlabelled."
    )


def _refuse_undecodable(listing: Listing) -> None:
    undecodable = listing.files(Role.UNDECODABLE)
    if undecodable:
        raise HybridsError(
            f"{listing.root} holds images in a format that cannot be read "
            f"({_names(undecodable, listing.root)}); save them as PNG or TIFF, or move them away."
        )


def _warn_of_skipped(listing: Listing, used_tables: Sequence[Path]) -> None:
    tables = [path for path in listing.files(Role.TABLE) if path not in used_tables]
    if tables:
        warnings.warn(
            f"The labels are not from {_names(tables, listing.root)}; to use a table, pass it as "
            f"the data, or name its column with {option('label_column')}.",
            stacklevel=3,
        )
    others = listing.files(Role.OTHER)
    if others:
        names = _names(others, listing.root)
        warnings.warn(f"Skipped {len(others)} file(s) that are no images: {names}.", stacklevel=3)
    if listing.passed_over:
        names = _names(listing.passed_over, listing.root)
        warnings.warn(f"Skipped as hidden or empty: {names}.", stacklevel=3)


def read_folder(listing: Listing, columns: Columns) -> Dataset:
    """Every image of a folder. Those that nothing labels are unlabelled."""
    _refuse_undecodable(listing)
    root = listing.root
    images = listing.files(Role.IMAGE)
    layout = layout_of(images, root)
    tables = readable_tables(listing.files(Role.TABLE), layout, columns)
    with_masks = list(filter(mask_columns, tables))
    if with_masks:
        finder = Finder(images, root)
        masks = {mask for table in with_masks for mask in masks_in(table, finder)}
        layout = layout_of([image for image in images if image not in masks] or images, root)

    facts = table_facts(tables, layout, root, columns) if tables else TableFacts()
    if not facts.paths:
        columns.refuse_label(root)
    entries = _entries(layout, facts, columns)

    objections = list(facts.objections)
    marked = _marked_by_masks(entries, listing, columns)
    if True in marked.values() and False in marked.values():
        for image, entry in entries.items():
            label = {True: "fault", False: "good", None: None}[marked.get(image)]
            entries[image] = replace(entry, label=label)
    elif any(marked.values()) and len(marked) < len(entries):
        objections.append(
            f"{root} has masks for only some images ({_names(marked, root, 3)}), which may be the "
            "faulty ones; put the images in class folders, such as good and faulty."
        )
    if all(entry.label is None for entry in facts.entries.values()):
        objections += layout.objections
        for note in layout.notes:
            warnings.warn(readable(note), stacklevel=2)
    objection = (
        objections[0] if objections else _doubt_about_unlabelled(entries, layout, facts, root)
    )
    _warn_of_skipped(listing, facts.paths)
    data = _dataset(root.resolve().name, entries, facts.paths)
    return replace(data, objection=objection and readable(objection))
