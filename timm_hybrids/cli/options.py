"""From parsed flags to the library's arguments."""

from __future__ import annotations

import ast
import inspect
import re
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import HybridsError

if TYPE_CHECKING:
    from ..data.dataset import Dataset
    from ..hub.choice import ModelChoice
    from ..training.recipe import RecipeOptions

Outcome = TypeVar("Outcome")

_BOOLEANS = {"true": True, "false": False}


def call(
    function: Callable[..., Outcome], args: Namespace, *given: object, **more: object
) -> Outcome:
    """Calls a function with every flag that is named as one of its keyword-only parameters."""
    flags = vars(args) | {"label_column": getattr(args, "label", None)}
    parameters = inspect.getfullargspec(function).kwonlyargs
    from_flags = {name: flags[name] for name in parameters if name in flags}
    return function(*given, **(from_flags | more))


def data(args: Namespace) -> Dataset:
    """DATA, read with --group and --label."""
    from ..data.reader import as_dataset

    return call(as_dataset, args, args.data)


def _value(text: str) -> object:
    """A Python literal, true or false in any letter case, or else the text itself."""
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def keywords(pairs: Iterable[str]) -> dict[str, object]:
    """Words of the form KEY=VALUE as keyword arguments."""
    parsed = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise HybridsError(f"Expected KEY=VALUE, got {pair}.")
        parsed[key] = _value(text)
    return parsed


def name_and_keywords(spec: str) -> tuple[str, dict[str, object]]:
    """NAME,KEY=VALUE,... where a value may hold commas of its own."""
    name, *pairs = re.split(r",\s*(?=\w+=)", spec)
    return name, keywords(pairs)


def choice(args: Namespace, name: str, model_args: dict[str, object]) -> ModelChoice:
    from ..api.keywords import image_size, require_valid
    from ..hub.choice import ModelChoice

    require_valid(background=args.background)
    return ModelChoice(
        name=name,
        pretrained=args.pretrained,
        args=model_args,
        channels=args.in_chans,
        size=image_size(args.img_size),
        background=args.background,
    )


def recipe(args: Namespace) -> RecipeOptions:
    """The default recipe, but for the flags that this command has and that were given."""
    from ..training.recipe import RecipeOptions

    flags = vars(args)
    names = ("epochs", "batch_size", "lr", "shift", "flip", "precision", "optimizer")
    return RecipeOptions(**{name: flags[name] for name in names if flags.get(name) is not None})


def check_push(args: Namespace) -> None:
    """Refuses a --push that is bound to fail, and --public without one."""
    from ..hub.push import check_push

    check_push(args.push, private=not args.public, force=args.force)


def push(args: Namespace, folder: Path) -> list[str]:
    """Uploads the folder if --push says so. Returns the lines to print."""
    from ..hub.push import upload

    if not args.push:
        return []
    repo = upload(folder, args.push, private=not args.public, force=args.force)
    return [f"pushed to {repo}"]
