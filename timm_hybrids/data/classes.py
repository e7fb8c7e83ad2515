"""Labels as classes: which mean "unlabelled", and which are one class in two spellings."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from ..errors import HybridsError, some
from .dataset import Dataset
from .vocabulary import MISSING_NUMBERS, MISSING_SIGNS, is_good_name, may_mean_missing

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u2060\ufeff\u00ad"))


def _means_missing(label: str, classes: Collection[str], data: Dataset) -> bool:
    """Decided by the other labels; what they leave open is refused."""
    if label in MISSING_NUMBERS:
        if set(classes) == {"1"} or any(name[0] in "+-" for name in classes):
            return False
        beside_zero_and_one = label == "-1" and classes and set(classes) <= {"0", "1"}
        if not beside_zero_and_one:
            return True
    elif label in MISSING_SIGNS:
        among_symbols = any(len(name) == 1 and not name.isalnum() for name in classes)
        if among_symbols and label != "None":
            return False
        if any(path.parent.name == label for path in data.sources):
            return False
    elif label in ("na", "Na"):  # Among other syllables or elements, these are classes.
        return not any(len(name) == 2 for name in classes)
    else:
        return True
    raise HybridsError(
        f"{data.title}: the label {label} could be a class or mean unlabelled; leave those labels "
        "empty (None in Python), or rename the class."
    )


def one_spelling(labels: Iterable[str], title: str) -> dict[str, str]:
    """For each label, the first of those that differ from it only in spaces."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    chosen = {}
    for label in labels:
        plain = " ".join(label.translate(_INVISIBLE).split()) or label
        if is_good_name(plain):  # OK and ok cannot be two classes.
            plain = plain.casefold()
        # The letters A and a may well be two classes.
        caseless = plain.casefold() if len(plain) > 1 else plain
        chosen[label] = spellings[caseless].setdefault(plain, label)
    clashes = [sorted(alike) for alike in spellings.values() if len(alike) > 1]
    if clashes:
        pairs = some(" and ".join(map(repr, alike)) for alike in clashes)
        raise HybridsError(
            f"{title} has labels that differ only in case: {pairs}; spell each class one way, or "
            "give different classes different names."
        )
    return chosen


def with_settled_classes(data: Dataset) -> Dataset:
    """Marks of a missing label become None, and each class gets its commonest spelling.

    The classes that the data lists stand as they are.
    """
    counts = Counter(filter(None, data.labels))
    listed = set(data.class_order or ())
    typed = [label for label, _ in counts.most_common() if label not in listed]
    classes = [label for label in counts if not may_mean_missing(label)]

    changes: dict[str | None, str | None] = {}
    for label in typed:
        if may_mean_missing(label) and _means_missing(label, classes, data):
            images = f"{counts[label]} image(s) with the label {label}"
            warnings.warn(f"{data.title}: {images} are read as unlabelled.", stacklevel=3)
            changes[label] = None
    kept = one_spelling((label for label in typed if label not in changes), data.title)
    changes.update(kept.items())

    if any(old != new for old, new in changes.items()):
        data = replace(data, labels=[changes.get(label, label) for label in data.labels])
    whole = all(label.removeprefix("-").isdecimal() for label in kept.values())
    return data if whole else replace(data, label_type="text")
