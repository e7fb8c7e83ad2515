"""Folders get published, so what they say must not give away where a user's files lie."""

import re
from dataclasses import replace

from ..contracts import Contract, Metric

_LEADING_FOLDERS = re.compile(
    r"""
    (?:(?<![^\s'"=(,])|(?<=local-dir:))                  # At the start of a word:
    (?:(?:file:/*)?[A-Za-z]:[\\/]+|file:/+|\\\\|//?|~\w*[\\/]|(?:\.\.[\\/])+)  # a drive, share, root, home or parent,
    (?:(?:(?!\ [-.~])[^\\/:'"\n])+(?<!\ )[\\/]+)*        # then each folder, which may hold spaces,
    (?=[^\s'"\\/])                                       # up to the last name.
    """,
    re.VERBOSE,
)


def last_names(text: str) -> str:
    """The text with every absolute path, of POSIX or Windows, cut to its last name."""
    return _LEADING_FOLDERS.sub("", text)


def _metric(metric: Metric) -> Metric:
    return replace(metric, data=last_names(metric.data), details=tuple(map(_metric, metric.details)))


def without_paths(contract: Contract) -> Contract:
    return replace(
        contract,
        training_data=last_names(contract.training_data),
        domain=last_names(contract.domain),
        source=last_names(contract.source),
        parent=contract.parent and last_names(contract.parent),
        command=contract.command and last_names(contract.command),
        notes=tuple(map(last_names, contract.notes)),
        metrics=tuple(map(_metric, contract.metrics)),
    )
