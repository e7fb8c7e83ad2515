"""Which tables in a folder label its images, and how they and the class folders go together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import HybridsError, some
from ..dataset import standard_split, words_without_digits
from ..labels import Reading, TagList
from ..vocabulary import is_fault_name, is_good_name, is_series
from .columns import LABEL_COLUMNS, Columns, Table
from .finder import Finder, file_like, split_of
from .folders import FolderLayout, is_container
from .label_cells import UnclearLabelsError
from .label_tables import Entry, Mention, entries_of, mentions_in, unmatched
from .rows import read_table

MOST_TABLES = 100  # More are annotations of single images.

_LABEL_WORDS = {
    *("metadata", "labels", "label", "classes", "annotations", "anno", "tags", "targets"),
    *("truth", "gt"),
}
_LOG_WORDS = {
    *("exposure", "gain", "iso", "shutter", "time", "timestamp", "date", "datetime"),
    *("width", "height", "bytes", "md", "sha", "hash", "checksum"),
}
_PREDICTED_COLUMNS = {"probability", "novelty", "unfamiliar"}


@dataclass
class TableFacts:
    """What the tables of a folder say.

    Args:
        entries: For each image that they name.
        paths: The tables that are used, those for training first.
        objections: Why it is unclear whether one holds labels.
    """

    entries: dict[Path, Entry] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)


def is_meant_for_labels(table: Table, columns: Columns) -> bool:
    """By its name or a heading. In any other table, such as a log, a spare column proves little."""
    name = words_without_digits(table.path.stem)
    if any(word in _LABEL_WORDS or standard_split(word) for word in name):
        return True
    if is_fault_name(table.path.stem):
        return True
    return bool(columns.label or {*LABEL_COLUMNS, "tags"} & set(table.headings))


def _is_placeholder(table: Table) -> bool:
    """Kaggle's sample and the output of predict look like labels, but are none."""
    predicted = _PREDICTED_COLUMNS & set(table.headings)
    is_ours = "probability" in predicted or (predicted and "image" in table.headings)
    return bool(is_ours) or "submission" in table.path.name.lower()


def _outranks_folders(table: Path, columns: Columns) -> bool:
    asked_for = columns.label or columns.task in ("numbers", "tags")
    return bool(asked_for) or table.stem.lower() == "metadata"


def _class_key(label: object) -> str:
    return "good" if is_good_name(str(label)) else str(label).casefold()


def _has_only_log_columns(table: Table, file_column: str, columns: Columns) -> bool:
    spare = table.filled_spare_columns(columns, taken=[file_column])
    about_the_file = (not _LOG_WORDS.isdisjoint(words_without_digits(name)) for name in spare)
    return bool(spare) and all(about_the_file) and columns.task != "numbers"


def _is_log(mentions: Sequence[Mention], columns: Columns) -> bool:
    """Whether nearly each row has a count, a time or a serial number of its own."""
    labels = [mention.entry.label for mention in mentions if mention.entry.label is not None]
    if any(isinstance(label, Reading | TagList) for label in labels) or columns.task == "tags":
        return False
    texts = set(map(str, labels))
    mostly_distinct = len(labels) > 3 and len(texts) > 0.75 * len(labels)
    return mostly_distinct and all(re.search("[0-9]", text) for text in texts)


def _without_label(mention: Mention) -> Mention:
    return replace(mention, entry=replace(mention.entry, label=None))


def _if_useful(unlabelled: list[Mention]) -> list[Mention]:
    """Rows without labels may still give splits or groups."""
    return unlabelled if any(one.entry.split or one.entry.group for one in unlabelled) else []


class _Comparison:
    """A table's labels beside the class folders of the same images."""

    def __init__(self, mentions: Sequence[Mention], layout: FolderLayout) -> None:
        self.classes = {place.label for place in layout.places.values() if place.label}
        labelled = [mention for mention in mentions if mention.entry.label is not None]
        self.pairs = {
            mention.image: (str(layout.places[mention.image].label), str(mention.entry.label))
            for mention in labelled
            if layout.places[mention.image].label
        }
        self.differing = [
            image
            for image, (folder, label) in self.pairs.items()
            if _class_key(folder) != _class_key(label)
        ]
        names = {_class_key(mention.entry.label) for mention in labelled}
        self.same_names = not self.pairs or not names.isdisjoint(map(_class_key, self.classes))
        self.folders = sorted({folder for folder, _ in self.pairs.values()})

    def folders_are_no_classes(self) -> bool:
        """Whether folders such as part1 and part2, or images, each hold several labels."""
        mixed = len(set(self.pairs.values())) > len(self.folders)
        plainly_named = is_series(self.folders) or all(map(is_container, self.folders))
        return not self.same_names and mixed and plainly_named

    def cuts_across(self) -> bool:
        """Whether the labels are neither other names for the classes, nor finer or coarser ones."""
        pairs = set(self.pairs.values())
        labels = {label for _, label in pairs}
        divides_some = len(pairs) > len(self.folders) < len(self.classes)
        crossing = len(pairs) > max(len(self.folders), len(labels))
        return not self.same_names and (crossing or divides_some)


def _beside_class_folders(
    table: Table, mentions: list[Mention], layout: FolderLayout, columns: Columns, root: Path
) -> list[Mention]:
    """What is left of a table's rows where class folders win."""
    comparison = _Comparison(mentions, layout)
    meant = is_meant_for_labels(table, columns)
    if meant and comparison.folders_are_no_classes():
        return mentions
    if meant and comparison.cuts_across():
        raise HybridsError(
            f"The folders ({some(comparison.folders)}) and {table.path} give different classes; "
            "pass that table as the data, or move it away."
        )
    name = words_without_digits(table.path.stem)
    names_split = all(word in _LABEL_WORDS or standard_split(word) for word in name)
    if not table.split_column() and not names_split:  # As in test_results.csv.
        mentions = [replace(one, entry=replace(one.entry, split=None)) for one in mentions]
    if not comparison.same_names or not meant:
        return _if_useful(list(map(_without_label, mentions)))

    # In suggest's table, a few rows that give a whole path correct their folders.
    in_classes = sum(bool(place.label) for place in layout.places.values())
    corrects = table.path.stem.lower() == "labels" and 2 * len(comparison.differing) < in_classes
    corrected = {one.image for one in mentions if corrects and one.by_whole_path}
    overruled = [image for image in comparison.differing if image not in corrected]
    if overruled:
        names = some(image.relative_to(root) for image in overruled)
        table.notes.append(f"class folders win over it, so the labels of {names} are not from it")
    # Rows that agree keep their labels, which shows that the table uses the folders' classes.
    agreeing = {image for image, (folder, label) in comparison.pairs.items() if folder == label}
    ignored = comparison.pairs.keys() - agreeing - corrected.intersection(comparison.differing)
    return [_without_label(one) if one.image in ignored else one for one in mentions]


def readable_tables(paths: Sequence[Path], layout: FolderLayout, columns: Columns) -> list[Table]:
    """A table that cannot be read is an error, unless class folders label every image."""
    all_labelled = layout.has_classes() and all(place.label for place in layout.places.values())
    tables = []
    for path in paths if len(paths) <= MOST_TABLES else ():
        try:
            tables.append(read_table(path, columns.label))
        except HybridsError:
            if not all_labelled or _outranks_folders(path, columns):
                raise
    return [table for table in tables if len(table) and not _is_placeholder(table)]


def _as_the_only_labels(
    table: Table, file_column: str, finder: Finder, columns: Columns
) -> list[Mention]:
    """The rows of a table that no class folders compete with. Those of a log lose their labels."""
    meant = is_meant_for_labels(table, columns)
    if not meant and _has_only_log_columns(table, file_column, columns):
        return _if_useful(mentions_in(table, file_column, finder, columns.without_labels()))
    mentions = mentions_in(table, file_column, finder, columns)
    if not meant and _is_log(mentions, columns):
        return []
    name = table.path.stem
    if is_fault_name(name) and not table.spare_columns(columns, taken=[file_column]):
        # A bare list of files, such as rejects.csv, says what they are by its name.
        return [replace(one, entry=replace(one.entry, label=name)) for one in mentions]
    return mentions


def _used_rows(
    table: Table, file_column: str, finder: Finder, layout: FolderLayout, columns: Columns
) -> list[Mention]:
    meant = is_meant_for_labels(table, columns)
    has_good_folder = any(is_good_name(place.label or "") for place in set(layout.places.values()))
    folders_compete = layout.has_classes() or (has_good_folder and not meant)
    if _outranks_folders(table.path, columns) or not folders_compete:
        return _as_the_only_labels(table, file_column, finder, columns)
    try:
        mentions = mentions_in(table, file_column, finder, columns)
    except HybridsError:
        # The folders are enough, unless the table may label an image that they do not.
        folder = finder.folder_of(table.path)
        named = (finder.by_whole_path(name, folder) for name in table.cells(file_column))
        if meant and any(not layout.places[path].label for paths in named for path in paths):
            raise
        return []
    return _beside_class_folders(table, mentions, layout, columns, finder.root)


def table_facts(
    tables: Sequence[Table], layout: FolderLayout, root: Path, columns: Columns
) -> TableFacts:
    finder = Finder(list(layout.places), root)
    facts = TableFacts()
    mentions: list[Mention] = []
    idle = []
    labels_are_settled = False

    def rank(table: Table) -> tuple[bool, bool]:
        held_out = split_of(table.path, root) not in ("train", None)
        return not is_meant_for_labels(table, columns), held_out

    for table in sorted(tables, key=rank):
        meant = is_meant_for_labels(table, columns)
        file_column = finder.file_column(table, columns)
        if not file_column:
            if file_like(table) or set(table.headings) & set(LABEL_COLUMNS):
                idle.append(table)
            continue
        has_other_use = table.split_column() or table.group_column(replace(columns, required=False))
        if labels_are_settled and not meant and not has_other_use:
            continue
        # Only the first table must have the columns that the user named.
        wanted = replace(columns, required=not facts.paths)
        try:
            rows = _used_rows(table, file_column, finder, layout, wanted)
        except UnclearLabelsError as error:
            if not labels_are_settled:
                facts.objections.append(str(error))
            continue
        if labels_are_settled and not meant:
            rows = list(map(_without_label, rows))
        if rows:
            table.warn()
            mentions += rows
            facts.paths.append(table.path)
            labels_are_settled |= meant and any(row.entry.label is not None for row in rows)
    if idle and not facts.paths and (columns.label or not layout.has_classes()):
        raise unmatched(idle[0], root)
    facts.entries = entries_of(mentions, facts.paths)
    return facts


def class_folders_kept(
    entries: dict[Path, Entry], layout: FolderLayout, columns: Columns
) -> set[str]:
    """The class folders that still label the images which the tables do not."""
    mentions = [Mention(image, entry, by_whole_path=True) for image, entry in entries.items()]
    comparison = _Comparison(mentions, layout)
    labels = [entry.label for entry in entries.values() if entry.label is not None]
    if any(isinstance(label, Reading) for label in labels):
        return set()
    if labels and columns.task in ("numbers", "tags"):
        return set()
    if comparison.same_names:
        return comparison.classes
    # The table has classes of its own. Of a folder called good, it may only mark some faults.
    relabelled = {folder for folder, label in comparison.pairs.values() if not is_fault_name(label)}
    return set(filter(is_good_name, comparison.classes)) - relabelled
