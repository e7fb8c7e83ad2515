"""The parser of all commands.

Each command is a module with SUMMARY, add_flags and run, and imports torch only once it runs.
"""

import argparse
from importlib import import_module
from typing import Any, NoReturn

from .. import __version__
from ..errors import HybridsError

COMMANDS = (
    "list",
    "fit",
    "predict",
    "label",
    "suggest",
    "embed",
    "prepare",
    "convert",
    "check",
    "probe",
    "export",
    "sheet",
    "compare",
    "inspect",
    "glyphs",
)


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(**kwargs, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise HybridsError(f"{message}; see `{self.prog} --help`.")


def make_parser() -> Parser:
    root = Parser(prog="timm-hybrids", description="Convolution-transformer hybrids for timm.")
    root.add_argument("--version", action="version", version=f"timm-hybrids {__version__}")
    commands = root.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        command = import_module(f"{__package__}.{name}")
        parser = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        parser.add_argument("--json", action="store_true", help="print one JSON document on stdout")
        parser.set_defaults(run=command.run)
        command.add_flags(parser)
    return root
