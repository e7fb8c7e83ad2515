"""Runs tests/test_models.py from the sdist of the installed timm on our models.

`--small` keeps to the 24-pixel models. Other arguments go to pytest.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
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
SMALL = "--small" in sys.argv
CHOSEN = [name for name in ARCHITECTURES if name.endswith("_24") or not SMALL]
list_every_model = timm.list_models


def is_ours(name: str) -> bool:
    return name.partition(".")[0] in CHOSEN


def list_our_models(
    filter: Any = "", module: Any = "", exclude_filters: Any = "", **kwargs: Any
) -> list[str]:
    """timm's tests pick models by module and by name, and so leave a plugin out without a word."""
    # "vit_*" marks the list of token models.
    filter = [*filter, *TOKEN_MODELS] if isinstance(filter, list) and "vit_*" in filter else filter
    exclude_filters = (
        [*exclude_filters, *TOKEN_MODELS] if "vit_*" in exclude_filters else exclude_filters
    )
    return [
        name
        for name in list_every_model(
            filter, module and MODULES, exclude_filters=exclude_filters, **kwargs
        )
        if is_ours(name)
    ]


class OurModelsOnly:
    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.function.__name__ == PRUNING_TEST:
            markers = metafunc.definition.own_markers
            markers[:] = [marker for marker in markers if marker.name != "parametrize"]
            metafunc.parametrize("model_name", CHOSEN)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = self._chosen(items)
        missing = {
            PRUNING_TEST,
            "test_model_forward_intermediates",
            "test_model_default_cfgs_non_std",
        }
        if missing := missing - {item.originalname for item in items}:
            raise pytest.UsageError(f"Not collected: {missing}")

    def _chosen(self, items: list[Any]) -> Iterator[Any]:
        for item in items:
            name = str(item.callspec.params.get("model_name")) if hasattr(item, "callspec") else ""
            shallow = name.startswith(("hybrid_vit_lab", "hybrid_vit_r"))
            if shallow and item.originalname == "test_model_forward_intermediates":
                item.add_marker(pytest.mark.skip("needs three feature levels"))
            if is_ours(name):
                yield item


def install_stand_ins(folder: Path) -> None:
    """Synthetic files in EasyCV's layout, so that the loading tests download nothing from its host."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import cases
    import torch

    os.environ["TIMM_HYBRIDS_HOME"] = str(folder / "store")
    for name in ("edgevit_xxs", "edgevit_xs", "edgevit_s"):
        torch.save({"state_dict": cases.as_easycv(name)}, folder / "stand-in.pth")
        if command(["convert", str(folder / "stand-in.pth"), "--install"]):
            sys.exit(1)


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder, release = Path(scratch), f"timm=={timm.__version__}"
        download = ["download", "-q", "--no-deps", "--no-binary", "timm", "-d", scratch, release]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
            tests = sdist.extractfile(f"timm-{timm.__version__}/tests/test_models.py")
            (folder / "test_models.py").write_bytes(tests.read())
        if not SMALL:
            install_stand_ins(folder)
        os.environ.pop("GITHUB_ACTIONS", None)  # It would turn some tests off.
        timm.list_models = list_our_models
        options = ["-q", "-rs", "--disable-warnings", "--rootdir", scratch, "-c", os.devnull]
        options += [word for word in sys.argv[1:] if word != "--small"]
        return pytest.main([str(folder / "test_models.py"), *options], [OurModelsOnly()])


if __name__ == "__main__":
    sys.exit(main())
