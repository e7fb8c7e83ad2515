"""Registers the models as soon as timm is imported, without importing timm or torch."""

import sys

TYPE_CHECKING = False  # Python imports this file at start-up, when even `typing` is too slow.
if TYPE_CHECKING:
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _register() -> None:
    try:
        __import__("timm_hybrids.models")
    except Exception as error:  # A broken plugin must not take timm down with it.
        import warnings

        warnings.warn(
            f"timm_hybrids could not register its models: {error!r}", RuntimeWarning, stacklevel=2
        )


class _Loader:
    """Runs timm's own loader, then registers."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        if module.__spec__:
            module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register()


class _Finder:
    """Gives timm a `_Loader`. It stays installed, since libraries look timm up before importing."""

    searching = False  # True while it asks the other finders, so that it does not ask itself.

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "timm" or self.searching:
            return None
        from importlib.util import find_spec

        self.searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader and not isinstance(spec.loader, _Loader):
            spec.loader = _Loader(spec.loader)
        return spec


def install() -> None:
    if "timm" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())
