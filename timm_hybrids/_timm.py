"""Every private timm import.

Importing timm registers our models, which import this file: use it as `_timm.name`, at call time.
"""

import timm.models
from timm.models._features import FeatureGetterNet, feature_take_indices
from timm.models._hub import load_model_config_from_path
from torch import nn

__all__ = [
    "FeatureGetterNet",
    "feature_take_indices",
    "load_model_config_from_path",
    "note_model_args",
]


def note_model_args(model: nn.Module, **args: object) -> None:
    """Tell timm which constructor arguments rebuild the model.

    train.py imports the timm of its own checkout, which may predate this record.
    """
    if hasattr(timm.models, "_input"):
        timm.models._input.update_model_args(model, **args)
