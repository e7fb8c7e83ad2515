"""Rewrites docs/api.md from the docstrings."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import timm_hybrids
from timm_hybrids.models import adapter, ceit, edgevit, hybrid_vit, plain_cnn

PAGE = Path(__file__).parent.parent / "docs/api.md"
MODELS = {
    "`edgevit_*`": edgevit.EdgeViT,
    "`ceit_*`": ceit.CeiT,
    "`hybrid_vit_*`": hybrid_vit.HybridViT,
    "`hybrid_vit_micro_24`": hybrid_vit.StagedHybridViT,
    "`plain_cnn_24`": plain_cnn.PlainCNN,
    "`grey_adapter`": adapter.Adapter,
}


def markdown(thing: Any) -> str:
    """A docstring whose sections are indented under headings such as `Args:`."""
    parts = re.split(
        r"^(\w+):\n((?:(?: {4}.*)?\n)+)", inspect.cleandoc(thing.__doc__) + "\n", flags=re.MULTILINE
    )
    blocks = [parts[0]]
    for title, body, after in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        body = textwrap.dedent(body).strip()
        if title.startswith("Example"):
            blocks += [f"```pycon\n{body}\n```", after]
        else:
            named = re.sub(r"^([\w*]+(?:, \w+)*): ", r"- `\1`: ", body, flags=re.MULTILINE)
            blocks += [f"{title}:", named.replace("\n    ", "\n  "), after]
    return "\n\n".join(block.strip() for block in blocks if block.strip())


def call(name: str, thing: Any) -> str:
    signature = inspect.signature(thing)
    bare = [
        one.replace(annotation=one.empty)
        for one in signature.parameters.values()
        if one.name != "self"
    ]
    line = name + str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return "```text\n" + textwrap.fill(line, 116, subsequent_indent="    ") + "\n```"


def entry(name: str, thing: Any) -> str:
    called = inspect.isfunction(thing) or hasattr(thing, "get_params")
    blocks = [f"### {name}", *([call(name, thing)] if called else []), markdown(thing)]
    if "save" in vars(thing):
        blocks += [f"#### {name}.save", call("save", thing.save), markdown(thing.save)]
    return "\n\n".join(blocks)


def reference() -> str:
    public = {name: getattr(timm_hybrids, name) for name in timm_hybrids.__all__}
    sections: dict[str, list[str]] = {"Functions": [], "Estimators": [], "Results and errors": []}
    for name, thing in public.items():
        title = (
            "Functions"
            if inspect.isfunction(thing)
            else "Estimators"
            if hasattr(thing, "get_params")
            else None
        )
        sections[title or "Results and errors"].append(entry(name, thing))
    sections["Model arguments"] = [
        "Pass these to `timm.create_model`. The defaults are the class's; a model's name sets some of its own.",
        *(
            f"### {names}\n\n{call(cls.__name__, cls)}\n\n{markdown(cls)}"
            for names, cls in MODELS.items()
        ),
    ]
    head = (
        "# API reference\n\nEvery public name of `timm_hybrids`; `scripts/make_api_reference.py` writes this page. "
        "The examples assume\n`import timm` and `from timm_hybrids import *`."
    )
    return (
        "\n\n".join(
            [
                head,
                *(f"## {title}\n\n" + "\n\n".join(entries) for title, entries in sections.items()),
            ]
        )
        + "\n"
    )


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
