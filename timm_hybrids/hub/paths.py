"""Folders get published, so what they say must not give away where a user's files lie."""

import re
from dataclasses import replace
from itertools import pairwise

from ..contracts import Branch, Contract, Metric

_LEADING_FOLDERS = re.compile(
    r"""
    (?:(?<![^\s'"=(,])|(?<=local-dir:))              # At the start of a word,
    (?:
        (?:file:/*)?[A-Za-z]:[\\/]+                  # a drive,
        | file:/+ | \\\\ | //?                       # a file URL, a share or the root,
        | ~\w*[\\/] | (?:\.\.[\\/])+                 # a home or a parent;
    )
    (?:(?:(?!\ [-.~])[^\\/:'"\n])+(?<!\ )[\\/]+)*    # then each folder, which may hold spaces,
    (?=[^\s'"\\/])                                   # up to the last name.
    """,
    re.VERBOSE,
)
_FOLDERS_OF_WORD = re.compile(
    r"""
    ^(?P<lead>['"]?(?:--[\w-]+=['"]?)?(?:local-dir:)?)   # What comes before the path;
    .*[\\/]                                              # then everything
    (?=['"]*[^\\/'"])                                    # up to the last name.
    """,
    re.VERBOSE | re.DOTALL,
)
_LOCAL_DIR = re.compile(r"""local-dir:[^\s'"]+""")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_REPOSITORY_OR_URL = re.compile(r"""['"]?(?:--[\w-]+=)?(?:hf[-_]hub:|https?://|facebook/dinov2-)""")
_FLAGS_WITHOUT_PATH = ("--push", "--license", "--label", "--group")
# The paths in these commands lie in our repository, and are needed to run them.
_OUR_RECIPES = "python scripts/pretrain.py configs/"


def _last_name(word: str) -> str:
    if _REPOSITORY_OR_URL.match(word):
        return word
    return _FOLDERS_OF_WORD.sub(r"\g<lead>", word)


def last_names(text: str) -> str:
    """Prose with every absolute path, POSIX or Windows, and `local-dir:` cut to its last name."""
    text = _LEADING_FOLDERS.sub("", text)
    return _LOCAL_DIR.sub(lambda match: _last_name(match[0]), text)


def public_command(command: str) -> str:
    """A command line with every path, relative ones too, cut to its last name."""
    if command.startswith(_OUR_RECIPES):
        return last_names(command)
    public_words = []
    for previous, word in pairwise(["", *_SHELL_WORD.findall(command)]):
        flag = word.strip("'").partition("=")[0]
        is_no_path = previous in _FLAGS_WITHOUT_PATH or flag in _FLAGS_WITHOUT_PATH
        public_words.append(word if is_no_path else _last_name(word))
    return " ".join(public_words)


def _public_metric(metric: Metric) -> Metric:
    details = tuple(_public_metric(detail) for detail in metric.details)
    return replace(metric, data=last_names(metric.data), details=details)


def _public_branch(branch: Branch) -> Branch:
    return replace(
        branch,
        backbone=_last_name(branch.backbone),
        training_data=last_names(branch.training_data),
    )


def without_paths(contract: Contract) -> Contract:
    return replace(
        contract,
        training_data=last_names(contract.training_data),
        domain=last_names(contract.domain),
        source=last_names(contract.source),
        parent=contract.parent and last_names(contract.parent),
        command=contract.command and public_command(contract.command),
        notes=tuple(last_names(note) for note in contract.notes),
        metrics=tuple(_public_metric(metric) for metric in contract.metrics),
        settings=tuple((name, last_names(value)) for name, value in contract.settings),
        branches=tuple(_public_branch(branch) for branch in contract.branches),
    )
