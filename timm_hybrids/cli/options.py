"""From parsed flags to the library's arguments."""

from __future__ import annotations

import ast
import inspect
import re
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import HybridsError

if TYPE_CHECKING:
    from ..data.dataset import Dataset
    from ..hub.choice import ModelChoice
    from ..training.loop import Recipe

Outcome = TypeVar("Outcome")


def call(function: Callable[..., Outcome], args: Namespace, *given: Any, **more: Any) -> Outcome:
    """Calls a function of the library with every flag that is named as one of its keyword-only parameters."""
    flags = vars(args) | {"label_column": getattr(args, "label", None)}
    wanted = inspect.getfullargspec(function).kwonlyargs
    return function(*given, **{name: flags[name] for name in wanted if name in flags} | more)


def data(args: Namespace) -> Dataset:
    """DATA, read with --group and --label."""
    from ..data.reader import as_dataset

    return call(as_dataset, args, args.data)


def keywords(pairs: Iterable[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise HybridsError(f"Expected KEY=VALUE, got {pair}.")
        try:
            parsed[key] = ast.literal_eval(
                {"true": "True", "false": "False"}.get(text.lower(), text)
            )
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
    return ModelChoice(
        name, args.pretrained, model_args, args.in_chans, image_size(args.img_size), args.background
    )


def recipe(args: Namespace) -> Recipe:
    from ..training.loop import Recipe

    fields = ("epochs", "batch_size", "lr", "shift", "flip", "precision", "optimizer")
    return Recipe(
        **{name: value for name in fields if (value := getattr(args, name, None)) is not None}
    )


def check_push(args: Namespace) -> None:
    from ..hub.push import check_push

    if args.push:
        check_push(args.push, not args.public, args.force)


def push(args: Namespace, folder: Path) -> list[str]:
    from ..hub.push import upload

    return (
        [f"pushed to {upload(folder, args.push, not args.public, args.force)}"] if args.push else []
    )
