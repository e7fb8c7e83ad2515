"""Convolution-transformer hybrids for timm.

The names in `__all__` are public; every submodule is private.
"""

from . import _autoload

__version__ = "0.4.0"

# Python imports this file at start-up, so it loads nothing heavy, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api.adapt import adapt
    from .api.check import check
    from .api.embed import embed
    from .api.export import export
    from .api.fit import fit
    from .api.predict import predict
    from .api.probe import ProbeResult, probe
    from .api.results import FitResult, TrainingResult
    from .api.suggest import Suggestions, suggest
    from .contracts import Branch, Contract, Metric, Preprocessing, Tap
    from .deploy.export import ExportResult
    from .deploy.optimize import optimize
    from .errors import DomainShiftWarning, HybridsError
    from .estimators import ImageClassifier, ImageEmbedder, ImageRegressor
    from .hub.conversion.opening import load_checkpoint
    from .hub.folder import save
    from .hub.resolve import contract
    from .inference.scores import ClassScores, Scores
    from .inference.shift.batch import ShiftReport
    from .tasks.good_only.detections import Detection, OperatingPoint
    from .tasks.good_only.regions import Region
    from .tasks.number_scores import NumberScores
    from .tasks.predictions import Guess, Prediction, Predictions
    from .tasks.tag_scores import OneTagScores, TagScores
    from .training.trials import Trial

_HOMES = {
    "Branch": "contracts",
    "ClassScores": "inference.scores",
    "Contract": "contracts",
    "Detection": "tasks.good_only.detections",
    "DomainShiftWarning": "errors",
    "ExportResult": "deploy.export",
    "FitResult": "api.results",
    "Guess": "tasks.predictions",
    "HybridsError": "errors",
    "ImageClassifier": "estimators",
    "ImageEmbedder": "estimators",
    "ImageRegressor": "estimators",
    "Metric": "contracts",
    "NumberScores": "tasks.number_scores",
    "OneTagScores": "tasks.tag_scores",
    "OperatingPoint": "tasks.good_only.detections",
    "Prediction": "tasks.predictions",
    "Predictions": "tasks.predictions",
    "Preprocessing": "contracts",
    "ProbeResult": "api.probe",
    "Region": "tasks.good_only.regions",
    "Scores": "inference.scores",
    "ShiftReport": "inference.shift.batch",
    "Suggestions": "api.suggest",
    "TagScores": "tasks.tag_scores",
    "Tap": "contracts",
    "TrainingResult": "api.results",
    "Trial": "training.trials",
    "adapt": "api.adapt",
    "check": "api.check",
    "contract": "hub.resolve",
    "embed": "api.embed",
    "export": "api.export",
    "fit": "api.fit",
    "load_checkpoint": "hub.conversion.opening",
    "optimize": "deploy.optimize",
    "predict": "api.predict",
    "probe": "api.probe",
    "save": "hub.folder",
    "suggest": "api.suggest",
}
__all__ = [
    "Branch",
    "ClassScores",
    "Contract",
    "Detection",
    "DomainShiftWarning",
    "ExportResult",
    "FitResult",
    "Guess",
    "HybridsError",
    "ImageClassifier",
    "ImageEmbedder",
    "ImageRegressor",
    "Metric",
    "NumberScores",
    "OneTagScores",
    "OperatingPoint",
    "Prediction",
    "Predictions",
    "Preprocessing",
    "ProbeResult",
    "Region",
    "Scores",
    "ShiftReport",
    "Suggestions",
    "TagScores",
    "Tap",
    "TrainingResult",
    "Trial",
    "adapt",
    "check",
    "contract",
    "embed",
    "export",
    "fit",
    "load_checkpoint",
    "optimize",
    "predict",
    "probe",
    "save",
    "suggest",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_autoload.install()
