"""What the usual names of classes say: good, faulty, a batch, or no class at all."""

import re
from collections.abc import Sequence

from .dataset import words_without_digits

GOOD_NAMES = ("good", "ok", "normal")
# Marks of a missing label. The numbers and the signs can be classes too.
MISSING_WORDS = {
    *("na", "n/a", "n.a.", "<na>", "nan", "null", "\\n", "unlabeled", "unlabelled"),
    *("#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#null!", "#num!"),
}
MISSING_NUMBERS = {"-1", "-100", "-999"}
MISSING_SIGNS = {"None", "-", "?", "."}

_FAULT_WORDS = {
    *("abnormal", "anomalies", "anomalous", "anomaly", "bad", "ko", "ng", "nok", "scrap"),
    *("defect", "defective", "defects", "fault", "faults", "faulty", "flaw", "flawed", "flaws"),
    *("fail", "failed", "fails", "failure", "failures", "reject", "rejected", "rejects"),
    *("bent", "blot", "broken", "chipped", "contamination", "damage", "damaged"),
    *("crack", "cracked", "cracks", "dent", "dented", "dents", "stain", "stained", "stains"),
    *("scratch", "scratched", "scratches", "burr", "burrs", "corrosion", "deformed", "pit"),
}
_NEGATIONS = {"no", "non", "not", "without", "free"}

# Folders such as batch1 and batch2 say when images came. Those such as day3 may be classes too.
DELIVERIES = {"batch", "session", "upload", "delivery", "chunk", "shard"}
_SERIES = {
    *("day", "week", "month", "shift", "run", "round", "lot", "part", "set", "fold", "scan"),
    *("cam", "camera", "line", "site", "station", "subject", "patient", "writer", "user"),
    *("job", "task", "kos"),
}
_DATE = re.compile(r"20[0-9]{2}[-_.]?[01][0-9][-_.]?[0-3][0-9]")


def may_mean_missing(label: str) -> bool:
    if label in MISSING_NUMBERS or label in MISSING_SIGNS:
        return True
    return label.strip().lower() in MISSING_WORDS


def is_good_name(label: str) -> bool:
    """Whether a detector takes this class for the good one."""
    return label.casefold() in GOOD_NAMES


def is_fault_name(label: str) -> bool:
    """Whether the name says that the part is faulty, as rejects and not_ok do; no_defect not."""
    parts = set(words_without_digits(label))
    if parts & _NEGATIONS:
        return any(map(is_good_name, parts))
    return bool(parts & _FAULT_WORDS)


def series_word(names: Sequence[str]) -> str | None:
    """The word that all these names count, as batch1 and cam_a do. Dates count batches."""
    if not names:
        return None
    if all(_DATE.search(name) for name in names):
        return "batch"
    for word in sorted(DELIVERIES | _SERIES):
        counted = re.compile(rf"(.*[ _-])?{word}[ _-]?([0-9]+|[a-z])", re.IGNORECASE)
        if all(map(counted.fullmatch, names)):
            return word
    return None


def is_series(names: Sequence[str]) -> bool:
    return series_word(names) is not None
