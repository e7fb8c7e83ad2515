"""Folders get published, so what they say must not give away where a user's files lie."""

import re
from dataclasses import replace
from itertools import pairwise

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
_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_FOLDERS_OF_WORD = re.compile(
    r"""^(['"]?(?:--[\w-]+=['"]?)?(?:local-dir:)?).*[\\/](?=['"]*[^\\/'"])""", re.S
)
# Repositories, and the flags whose value is no path.
_NO_PATH = re.compile(r"""['"]?(?:--[\w-]+=)?(?:hf[-_]hub:|https?://|facebook/dinov2-)""")
_TEXT_FLAGS = ("--push", "--license", "--label", "--group")
_OUR_RECIPES = "python scripts/pretrain.py configs/"


def last_names(text: str) -> str:
    """Prose with every absolute path, of POSIX or Windows, and every `local-dir:` cut to its last name."""
    return re.sub(
        r"local-dir:[^\s'\"]+", lambda match: _last_name(match[0]), _LEADING_FOLDERS.sub("", text)
    )


def _last_name(word: str) -> str:
    return word if _NO_PATH.match(word) else _FOLDERS_OF_WORD.sub(r"\1", word)


def public_command(command: str) -> str:
    """A command line with every path, relative ones too, cut to its last name."""
    if command.startswith(_OUR_RECIPES):
        return last_names(command)
    words = _WORD.findall(command)
    return " ".join(
        word
        if before in _TEXT_FLAGS or word.strip("'").partition("=")[0] in _TEXT_FLAGS
        else _last_name(word)
        for before, word in pairwise(["", *words])
    )


def _metric(metric: Metric) -> Metric:
    return replace(
        metric, data=last_names(metric.data), details=tuple(map(_metric, metric.details))
    )


def without_paths(contract: Contract) -> Contract:
    return replace(
        contract,
        training_data=last_names(contract.training_data),
        domain=last_names(contract.domain),
        source=last_names(contract.source),
        parent=contract.parent and last_names(contract.parent),
        command=contract.command and public_command(contract.command),
        notes=tuple(map(last_names, contract.notes)),
        metrics=tuple(map(_metric, contract.metrics)),
        settings=tuple((name, last_names(value)) for name, value in contract.settings),
        branches=tuple(
            replace(
                branch,
                backbone=_last_name(branch.backbone),
                training_data=last_names(branch.training_data),
            )
            for branch in contract.branches
        ),
    )
