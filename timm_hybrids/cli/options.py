"""From parsed flags to the library's arguments."""

from __future__ import annotations

import ast
import re
import shlex
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import HybridsError

if TYPE_CHECKING:
    from ..data.dataset import Dataset
    from ..hub.choice import ModelChoice
    from ..training.loop import Recipe


def data(args: Namespace) -> Dataset:
    """DATA, read with --group and --label."""
    from ..data.reader import as_dataset

    return as_dataset(args.data, group=args.group, label_column=args.label)


def keywords(pairs: Iterable[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise HybridsError(f"Expected KEY=VALUE, got {pair}.")
        try:
            parsed[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
        except (ValueError, SyntaxError):
            parsed[key] = text
    return parsed


def name_and_keywords(spec: str) -> tuple[str, dict[str, Any]]:
    """NAME,KEY=VALUE,... where a value may hold commas of its own."""
    name, *pairs = re.split(r",\s*(?=\w+=)", spec)
    return name, keywords(pairs)


def choice(args: Namespace, name: str, model_args: dict[str, Any]) -> ModelChoice:
    from ..hub.choice import ModelChoice
    from ..training.settings import image_size, require_valid

    require_valid(background=args.background)
    return ModelChoice(name, args.pretrained, model_args, args.in_chans, image_size(args.img_size), args.background)


def recipe(args: Namespace) -> Recipe:
    from ..training.loop import Recipe

    fields = ("epochs", "batch_size", "lr", "shift", "flip", "precision", "optimizer")
    return Recipe(**{name: value for name in fields if (value := getattr(args, name, None)) is not None})


def command_line(args: Namespace) -> str:
    """The command as typed, without the folders above its files, since cards get published."""
    from ..hub.paths import public_command

    return public_command(
        shlex.join(["timm-hybrids", *(word for word in args.argv if word not in ("--json", "--force"))])
    )


def check_push(args: Namespace) -> None:
    from ..hub.push import check_push

    if args.push:
        check_push(args.push, not args.public, args.force)


def push(args: Namespace, folder: Path) -> list[str]:
    from ..hub.push import upload

    return [f"pushed to {upload(folder, args.push, not args.public, args.force)}"] if args.push else []
