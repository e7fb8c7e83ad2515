"""Convolution-transformer hybrids for timm. The names in `__all__` are public; every submodule is private."""

from . import _autoload

__version__ = "0.1.0"

# Python imports this file at start-up, so it loads nothing heavy, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .contracts import Contract
    from .conversion.convert import load_checkpoint
    from .deploy.optimize import optimize
    from .drift.batch import ShiftReport, check
    from .errors import DomainShiftWarning, HybridsError
    from .hub.folder import save
    from .hub.resolve import contract
    from .training.adapt import adapt

_HOMES = {
    "Contract": "contracts",
    "DomainShiftWarning": "errors",
    "HybridsError": "errors",
    "ShiftReport": "drift.batch",
    "adapt": "training.adapt",
    "check": "drift.batch",
    "contract": "hub.resolve",
    "load_checkpoint": "conversion.convert",
    "optimize": "deploy.optimize",
    "save": "hub.folder",
}
__all__ = [
    "Contract",
    "DomainShiftWarning",
    "HybridsError",
    "ShiftReport",
    "adapt",
    "check",
    "contract",
    "load_checkpoint",
    "optimize",
    "save",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_autoload.install()
