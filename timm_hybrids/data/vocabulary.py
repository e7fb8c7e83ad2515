"""What the usual names of classes say: good, faulty, or no class at all."""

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
    *("scratch", "scratched", "scratches"),
}
_NEGATIONS = {"no", "non", "not", "without", "free"}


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
