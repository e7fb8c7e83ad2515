"""Names for new classes. Each must come back from the table as the class that it was meant as."""

import re
from collections.abc import Collection

from ..data.classes import one_spelling
from ..data.dataset import nfc
from ..data.targets import parse_number
from ..data.vocabulary import may_mean_missing
from ..data.worklist import refuse_unsafe
from ..errors import HybridsError, printable

LONGEST_NAME = 100
MOST_CLASSES = 1000
_WHOLE_NUMBER = re.compile("0|[1-9][0-9]{0,14}")
_LIKE_SEVERAL = re.compile(r"[;|,]|^[\[{]")


def class_name(typed: str, others: Collection[str]) -> str:
    """The name without stray spaces, unless it cannot be a class beside the others."""
    name = nfc(" ".join(typed.split()))
    if not 0 < len(name) <= LONGEST_NAME:
        raise HybridsError(f"Give the class a name of 1 to {LONGEST_NAME} characters.")
    if len(others) >= MOST_CLASSES:
        raise HybridsError(f"The page takes up to {MOST_CLASSES:,} classes; use a spreadsheet.")
    if printable(name) != name:
        raise HybridsError("This name holds control characters; type it again.")
    if may_mean_missing(name):
        raise HybridsError(f"In a table, {name} can mean “no label”; choose another name.")
    if parse_number(name) is not None and not _WHOLE_NUMBER.fullmatch(name):
        raise HybridsError(f"In a table, {name} would be read as a number; add a word to it.")
    if _LIKE_SEVERAL.search(name):
        raise HybridsError(
            f"In a table, {name} could be read as several labels; leave out commas, semicolons, "
            "bars and a leading bracket."
        )
    refuse_unsafe([name])
    refuse_twin(name, others)
    return name


def refuse_twin(name: str, others: Collection[str]) -> None:
    twin = next((other for other in others if _are_one_class(name, other)), None)
    if twin:
        raise HybridsError(f"There is already a class {twin}; use it, or choose another name.")


def _are_one_class(first: str, second: str) -> bool:
    try:
        return one_spelling([first, second], "")[second] == first
    except HybridsError:  # They differ only in case.
        return True
