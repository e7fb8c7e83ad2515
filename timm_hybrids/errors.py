"""The error and warning types."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches

ON_COMMAND_LINE = ContextVar("on_command_line", default=False)
QUIET_LOADING = ContextVar("quiet_loading", default=False)
# The keywords whose flag is not simply their name.
_FLAGS = {
    "balance": "--no-balance",
    "private": "--public",
    "model_args": "--model-kwargs",
    "label_column": "--label",
}
# Control characters, line separators, marks of writing direction, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class HybridsError(ValueError, RuntimeError):
    """A mistake that the user can mend. Also a RuntimeError, as timm raises for missing weights."""

    def __str__(self) -> str:
        return one_line(super().__str__())


class DomainShiftWarning(UserWarning):
    """The input differs from what the weights were trained on."""


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Inside, weights that this thread loads do not warn of being untrained or of other input."""
    token = QUIET_LOADING.set(True)
    try:
        yield
    finally:
        QUIET_LOADING.reset(token)


def printable(text: str) -> str:
    """A user's text with escapes for what could steer the terminal or reorder a line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)


def one_line(message: object) -> str:
    lines = [line.strip() for line in str(message).split("\n")]
    return printable(" ".join(line for line in lines if line))


def option(keyword: str, value: object = None) -> str:
    """An option as its reader types it: `max_labels=5` in Python, `--max-labels 5` in a shell."""
    if not ON_COMMAND_LINE.get():
        return f"{keyword}=" if value is None else f"{keyword}={value!r}"
    dashes = "--no-" if value is False else "--"
    flag = _FLAGS.get(keyword, dashes + keyword.replace("_", "-"))
    if value is None or isinstance(value, bool):
        return flag
    return f"{flag} {value}"


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a one-line message."""
    texts = [printable(str(name)) for name in names]
    shown = ", ".join(texts[:most])
    if len(texts) > most:
        return f"{shown} and {len(texts) - most} more"
    return shown


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append that names the nearest choices; empty if none is near."""
    matches = get_close_matches(word, list(choices), n=3)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def first_line(error: BaseException) -> str:
    """The start of another library's message, or the error's type if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
