"""The error and warning types."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches

ON_COMMAND_LINE = ContextVar("on_command_line", default=False)
QUIET_LOADING = ContextVar("quiet_loading", default=False)
_FLAGS = {
    "balance": "--no-balance",
    "private": "--public",
    "model_args": "--model-kwargs",
    "label_column": "--label",
}


class HybridsError(ValueError, RuntimeError):
    """A mistake that the user can mend. Also a RuntimeError, which is what timm raises for missing weights."""

    def __str__(self) -> str:
        return one_line(super().__str__())


class DomainShiftWarning(UserWarning):
    """The input differs from what the weights were trained on."""


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Weights loaded inside, in this thread, do not warn that they are untrained or were trained on another input."""
    token = QUIET_LOADING.set(True)
    try:
        yield
    finally:
        QUIET_LOADING.reset(token)


def printable(text: str) -> str:
    """A user's text with control characters escaped, so that it cannot steer the terminal or reorder a line."""
    steering = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(steering, lambda match: ascii(match[0])[1:-1], text)


def one_line(message: object) -> str:
    return printable(" ".join(filter(None, (line.strip() for line in str(message).split("\n")))))


def option(keyword: str, value: object = None) -> str:
    """An option as the reader would type it: `max_labels=5` in Python, `--max-labels 5` on the command line."""
    if not ON_COMMAND_LINE.get():
        return f"{keyword}={'' if value is None else repr(value)}"
    flag = _FLAGS.get(keyword, ("--no-" if value is False else "--") + keyword.replace("_", "-"))
    return flag if value is None or isinstance(value, bool) else f"{flag} {value}"


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a one-line message."""
    texts = [printable(str(name)) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def suggest(word: str, known: Iterable[str]) -> str:
    matches = get_close_matches(word, list(known), n=3)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
