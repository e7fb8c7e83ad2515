"""Runs tests/test_models.py from the sdist of the installed timm on our models.

`--small` keeps to the 24-pixel models. Other arguments go to pytest.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import pytest
import timm

from timm_hybrids.cli.main import main as command
from timm_hybrids.models import ARCHITECTURES

TOKEN_MODELS = ["ceit_*", "hybrid_vit_*"]
MODULES = ["edgevit", "ceit", "hybrid_vit", "plain_cnn"]
# Parametrised with a fixed list of timm's models, which ours replace.
PRUNING_TEST = "test_prune_intermediate_layers_params_used"
INTERMEDIATES_TEST = "test_model_forward_intermediates"
# If timm renames one of these, the run must not pass without it.
REQUIRED_TESTS = {PRUNING_TEST, INTERMEDIATES_TEST, "test_model_default_cfgs_non_std"}
SMALL = "--small" in sys.argv
CHOSEN = [name for name in ARCHITECTURES if name.endswith("_24") or not SMALL]
list_every_model = timm.list_models


def is_ours(name: str) -> bool:
    return name.partition(".")[0] in CHOSEN


def list_our_models(
    filter: Any = "", module: Any = "", exclude_filters: Any = "", **kwargs: Any
) -> list[str]:
    """timm's tests pick models by module and by name, and so silently leave a plugin out."""
    # "vit_*" marks the list of token models.
    if isinstance(filter, list) and "vit_*" in filter:
        filter = [*filter, *TOKEN_MODELS]
    if "vit_*" in exclude_filters:
        exclude_filters = [*exclude_filters, *TOKEN_MODELS]
    if module:
        module = MODULES
    names = list_every_model(filter, module, exclude_filters=exclude_filters, **kwargs)
    return [name for name in names if is_ours(name)]


def model_of(test: Any) -> str:
    if not hasattr(test, "callspec"):
        return ""
    return str(test.callspec.params.get("model_name"))


class OurModelsOnly:
    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.function.__name__ == PRUNING_TEST:
            markers = metafunc.definition.own_markers
            markers[:] = [marker for marker in markers if marker.name != "parametrize"]
            metafunc.parametrize("model_name", CHOSEN)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [test for test in items if is_ours(model_of(test))]
        for test in items:
            is_shallow = model_of(test).startswith(("hybrid_vit_lab", "hybrid_vit_r"))
            if is_shallow and test.originalname == INTERMEDIATES_TEST:
                test.add_marker(pytest.mark.skip("needs three feature levels"))
        missing = REQUIRED_TESTS - {test.originalname for test in items}
        if missing:
            raise pytest.UsageError(f"Not collected: {', '.join(sorted(missing))}")


def install_stand_ins(folder: Path) -> None:
    """Synthetic files in EasyCV's layout, so that the loading tests download nothing."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import cases
    import torch

    os.environ["TIMM_HYBRIDS_HOME"] = str(folder / "store")
    for name in ("edgevit_xxs", "edgevit_xs", "edgevit_s"):
        torch.save({"state_dict": cases.as_easycv(name)}, folder / "stand-in.pth")
        if command(["convert", str(folder / "stand-in.pth"), "--install"]):
            sys.exit(1)


def download_tests(folder: Path) -> Path:
    options = ["-q", "--no-deps", "--no-binary", "timm", "-d", str(folder)]
    release = f"timm=={timm.__version__}"
    subprocess.run([sys.executable, "-m", "pip", "download", *options, release], check=True)
    path = folder / "test_models.py"
    with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
        tests = sdist.extractfile(f"timm-{timm.__version__}/tests/test_models.py")
        path.write_bytes(tests.read())
    return path


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tests = download_tests(folder)
        if not SMALL:
            install_stand_ins(folder)
        os.environ.pop("GITHUB_ACTIONS", None)  # It would turn some tests off.
        timm.list_models = list_our_models
        options = ["-q", "-rs", "--disable-warnings", "--rootdir", scratch, "-c", os.devnull]
        options += [word for word in sys.argv[1:] if word != "--small"]
        return pytest.main([str(tests), *options], [OurModelsOnly()])


if __name__ == "__main__":
    sys.exit(main())
