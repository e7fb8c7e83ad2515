"""The claims of docs/architecture.md about the package's layout."""

import ast
import importlib.util
import re

import pytest
from conftest import ROOT

import timm_hybrids

PACKAGE = ROOT / "timm_hybrids"
SOURCES = {
    path: ast.parse(path.read_text(encoding="utf-8")) for path in sorted(PACKAGE.rglob("*.py"))
}


def room(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported(path):
    """Every module of ours that a file imports, in functions too, without the package's name."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(SOURCES[path]):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (
            name.removeprefix("timm_hybrids.") for name in names if name.startswith("timm_hybrids.")
        )


@pytest.fixture(scope="module")
def rows():
    """Each room's row in the manual's table."""
    layout = (
        (ROOT / "docs/architecture.md")
        .read_text(encoding="utf-8")
        .split("## Layout")[1]
        .split("\n## ")[0]
    )
    places = [line.split("|")[1] for line in layout.splitlines() if line.startswith("| `")]
    return {name: row for row, cell in enumerate(places) for name in re.findall(r"`(\w+)/?`", cell)}


def test_a_row_imports_only_from_itself_and_the_rows_above(rows):
    inner = [path for path in SOURCES if room(path) not in ("__init__", "__main__")]
    assert set(rows) == {room(path) for path in inner}
    upward = [
        (str(path.relative_to(PACKAGE)), name)
        for path in inner
        for name in imported(path)
        if name != "__version__" and rows[name.partition(".")[0]] > rows[room(path)]
    ]
    assert upward == []


def test_no_module_hides_a_public_name():
    assert not {room(path) for path in SOURCES} & set(timm_hybrids.__all__)


def test_only_the_command_line_prints():
    printing = {
        room(path)
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("print", "say")
    }
    assert printing == {"cli"}
