"""The manual's Python runs, its commands parse, and its links lead somewhere."""

import doctest
import re
import runpy
import shlex

import make_api_reference
import pytest
import timm
from conftest import ROOT

import timm_hybrids
from timm_hybrids.cli.parser import make_parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_snippets_run(page, tmp_path, monkeypatch, need_hub, request):
    source = "\n".join(blocks(page, "python"))
    if "resnet18.a1_in1k" in source or "hybrid_vit_r18_224" in source:
        need_hub("timm/resnet18.a1_in1k")
    if "coremltools" in source:
        pytest.importorskip("coremltools")
    if "fashion-mnist" in source:
        request.getfixturevalue("fashion")
    monkeypatch.chdir(tmp_path)
    if "digits/labelled" in source:
        runpy.run_path(ROOT / "examples/make_digits.py")
    exec(compile(source, page.name, "exec"), {})


@each_page
def test_commands_parse(page):
    for block in blocks(page, "sh"):
        for command in re.findall(
            r"(?:^|/)timm-hybrids (.*)", block.replace("\\\n", " "), re.MULTILINE
        ):
            assert (
                make_parser()
                .parse_args(shlex.split(command.partition(" > ")[0], comments=True))
                .run
            )


@each_page
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_the_api_reference_is_current():
    assert make_api_reference.PAGE.read_text(encoding="utf-8") == make_api_reference.reference()


@pytest.mark.slow
def test_the_api_references_examples_run(tmp_path, monkeypatch, need_hub):
    need_hub("timm/resnet18.a1_in1k")
    monkeypatch.chdir(tmp_path)
    public = {name: getattr(timm_hybrids, name) for name in timm_hybrids.__all__}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in blocks(make_api_reference.PAGE, "pycon"):
        runner.run(
            doctest.DocTestParser().get_doctest(
                example, public | {"timm": timm}, "api.md", None, None
            )
        )
    assert runner.tries and not runner.failures


def test_ci_runs_the_readmes_test_command():
    command = ".venv/bin/pytest -n 2"
    assert (
        command in (ROOT / "README.md").read_text(encoding="utf-8")
        and command in (ROOT / ".ci/run").read_text()
    )


def test_nothing_sends_readers_to_our_name_on_pypi():
    """It is not ours there, so whoever registered it would run code on their machines."""
    sources = [*(ROOT / "timm_hybrids").rglob("*.py"), *(ROOT / "timm_hybrids").rglob("*.jinja")]
    cards = [*(ROOT / "MODEL_CARDS").glob("*.md"), *(ROOT / "timm_hybrids").rglob("README.md")]
    for path in [*PAGES, *sources, *cards]:
        text = path.read_text(encoding="utf-8")
        assert not re.search(r"""pip install\s+["'`]*timm[-_]hybrids""", text), path
