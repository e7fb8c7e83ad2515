"""scikit-learn estimators on `fit`, `predict` and `embed`. Pickles name this module."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import (
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import nn

from ..api.embed import embed
from ..api.fit import fit
from ..api.predict import predict
from ..contracts import PixelType
from ..data.dataset import Dataset
from ..data.memory import to_array
from ..data.reader import as_dataset
from ..data.spec import measure_spec
from ..errors import HybridsError
from ..hub.backbones import FOUNDATION
from ..hub.folder import from_bytes, to_bytes
from ..hub.resolve import ModelLike, as_model, contract
from ..inference.features import embeddings
from ..inference.run import Device, sample_images
from ..tasks.predictions import Predictions
from .inputs import ImageEstimator, Levels
from .pickles import migrated, packed, unpacked


def _white_of(levels: Levels | None, pixel_type: PixelType | None) -> float:
    if levels:
        return levels[1]
    return 1 if pixel_type == "float" else 255


def _weighted_classes(codes: np.ndarray, sample_weight: Any) -> int:
    """How many classes are left by weights of 0. Weights of no use are for `fit` to refuse."""
    if sample_weight is not None:
        counts = to_array(sample_weight) != 0
        if counts.shape == codes.shape and counts.any():
            codes = codes[counts]
    return len(np.unique(codes))


def _embedding_width(model: nn.Module) -> int:
    stated = contract(model)
    sample = sample_images(stated.preprocessing)
    return embeddings(model, sample, stated.preprocessing, stated.embedding).shape[1]


class _Learner(ImageEstimator):
    """An estimator that holds a result of `fit`."""

    backbones: Sequence[ModelLike] | None
    max_parameters: int | None
    random_state: Any
    device: Device

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _learn(self, data: Dataset, sample_weight: Any, **options: Any) -> Self:
        result = fit(
            data,
            backbones=self.backbones,
            max_parameters=self.max_parameters,
            sample_weight=sample_weight,
            seed=self._seed(),
            device=self.device or "auto",
            progress=False,
            **options,
        )
        if result.interrupted:  # A search over many fits must stop, not go on with half a model.
            raise KeyboardInterrupt
        learnt = contract(result.model).preprocessing
        self.white_ = _white_of(learnt.levels, learnt.pixel_type)
        self.result_ = result
        return self

    def _predictions(self, X: Any) -> Predictions:
        check_is_fitted(self, "result_")
        return predict(self.result_.model, self._new_data(X), device=self.device, progress=False)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "result_" in state:
            state["result_"] = packed(self.result_)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"backbones": None, "max_parameters": None} | state  # Release 0.2.0 lacked these.
        if "result_" in state:
            state["result_"] = unpacked(state["result_"])
            if "_row_length" not in state:
                state = migrated(state, state["result_"].model)
        super().__setstate__(state)


class ImageClassifier(ClassifierMixin, _Learner):
    """`fit` and `predict` as a scikit-learn classifier.

    X holds one image for each sample: flat rows (an array or a DataFrame), an N×H×W, N×C×H×W or
    N×H×W×C array, or a list or column of Pillow images, paths or arrays of any sizes. y holds a
    class for each, or is an N×K array of zeros and ones for tags.

    Args:
        model: What to start from, in any form that `fit` takes; by default `fit` chooses.
        pretrained: Whether a named `model` starts from its weights. By default it does if it can.
        method: As in `fit`: "auto", "head" or "fine-tune".
        backbones: As in `fit`.
        max_parameters: As in `fit`.
        epochs: As in `fit`.
        lr: As in `fit`.
        balance: Whether uneven classes weigh the same.
        white: The value of a white pixel, with black at 0. By default `fit` measures both.
        image_shape: The (height, width) or (height, width, channels) of a flat row; by default a
            grey square.
        random_state: The seed of `fit`.
        device: Where the model trains and runs.

    Attributes:
        classes_: The sorted labels, or the numbers of the tags, which are the columns of
            `predict_proba`.
        result_: What `fit` returned, with the `model`, its `scores` and `save`.
        white_: The value of a white pixel.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> X, y = load_digits(n_class=2, return_X_y=True)
        >>> ImageClassifier(method="head").fit(X[:40], y[:40]).score(X[40:44], y[40:44])
        1.0
    """

    def __init__(
        self,
        model: ModelLike | None = None,
        *,
        pretrained: bool | None = None,
        method: str = "auto",
        backbones: Sequence[ModelLike] | None = None,
        max_parameters: int | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        balance: bool = True,
        white: float | None = None,
        image_shape: tuple[int, ...] | None = None,
        random_state: Any = 0,
        device: Device = None,
    ) -> None:
        self.model = model
        self.pretrained = pretrained
        self.method = method
        self.backbones = backbones
        self.max_parameters = max_parameters
        self.epochs = epochs
        self.lr = lr
        self.balance = balance
        self.white = white
        self.image_shape = image_shape
        self.random_state = random_state
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.model is None and self.method != "fine-tune"
        return tags

    def _class_names(self) -> list[str]:
        return [str(label) for label in self.classes_.tolist()]

    def _with_classes(self, X: Any, y: np.ndarray, sample_weight: Any) -> Dataset:
        y = column_or_1d(y, warn=True)
        data = self._training_data(X, y)
        check_consistent_length(data.labels, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if _weighted_classes(codes, sample_weight) < 2 or self.method == "one-class":
            raise HybridsError(
                "A classifier needs two classes or more; for one class, use timm_hybrids.fit."
            )
        # To scikit-learn every value is a class, even one that a table would mean as "unlabelled".
        names = self._class_names()
        return replace(
            data,
            labels=[names[code] for code in codes],
            class_order=names,
            label_type="integer" if self.classes_.dtype.kind in "iu" else "text",
        )

    def _with_tags(self, X: Any, y: np.ndarray) -> Dataset:
        data = self._training_data(X, y[:, 0])
        check_consistent_length(data.labels, y)
        self.classes_ = np.arange(y.shape[1])
        self._tag_type = y.dtype.name
        return as_dataset(data, y != 0, task="tags")

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Learns the labels `y`. Each of the `groups` stays together in `fit`'s own validation."""
        # A fit that fails must not leave half of an earlier one.
        self.__dict__.pop("result_", None)
        y = validate_data(self, y=y, multi_output=True)
        if y.ndim == 2 and type_of_target(y) == "multilabel-indicator":
            data = self._with_tags(X, y.toarray() if issparse(y) else y)
        else:
            data = self._with_classes(X, y, sample_weight)
        return self._learn(
            as_dataset(data, groups=groups),
            sample_weight,
            model=self.model,
            pretrained=self.pretrained,
            method=self.method,
            epochs=self.epochs,
            lr=self.lr,
            balance=self.balance,
        )

    def _probabilities(self, predictions: Predictions) -> np.ndarray:
        if predictions.tags is not None:
            return predictions.probabilities
        # A class whose weights were all 0 was not learnt.
        names = self._class_names()
        columns = [names.index(name) for name in self.result_.labels]
        probabilities = np.zeros((len(predictions.names), len(names)), np.float32)
        probabilities[:, columns] = predictions.probabilities
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        """N×K probabilities, in the order of `classes_`. Those of tags need not add up to 1."""
        return self._probabilities(self._predictions(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest of `classes_` for each image; or for tags, N×K zeros and ones."""
        predictions = self._predictions(X)
        if predictions.tags is not None:
            return predictions.tags.astype(self._tag_type)
        return self.classes_[self._probabilities(predictions).argmax(1)]


class ImageRegressor(RegressorMixin, _Learner):
    """`fit` and `predict` for numbers, as a scikit-learn regressor.

    It takes the same X as `ImageClassifier`, and one number for each image.

    Args:
        backbones: As in `fit`.
        max_parameters: As in `fit`.
        white: As in `ImageClassifier`.
        image_shape: As in `ImageClassifier`.
        random_state: The seed of `fit`.
        device: Where the model trains and runs.

    Attributes:
        result_: What `fit` returned, with the `model`, its `scores` and `save`.
        white_: The value of a white pixel.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> X = load_digits().data[:60]
        >>> ink = X.sum(1)
        >>> ImageRegressor().fit(X[:40], ink[:40]).score(X[40:], ink[40:]) > 0.5
        True
    """

    def __init__(
        self,
        *,
        backbones: Sequence[ModelLike] | None = None,
        max_parameters: int | None = None,
        white: float | None = None,
        image_shape: tuple[int, ...] | None = None,
        random_state: Any = 0,
        device: Device = None,
    ) -> None:
        self.backbones = backbones
        self.max_parameters = max_parameters
        self.white = white
        self.image_shape = image_shape
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Learns the numbers `y`. Each of the `groups` stays together in `fit`'s own validation."""
        # A fit that fails must not leave half of an earlier one.
        self.__dict__.pop("result_", None)
        y = validate_data(self, y=y, y_numeric=True).astype(float)
        data = self._training_data(X, y)
        check_consistent_length(data.labels, y)
        # To scikit-learn every value is a number, even one that a table would mean as "unlabelled".
        data = replace(
            as_dataset(data, groups=groups),
            labels=[repr(value) for value in y.tolist()],
            task="numbers",
            targets=y[:, None],
            target_names=("value",),
        )
        return self._learn(data, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """The number for each image."""
        values = self._predictions(X).values
        assert values is not None
        return values


class ImageEmbedder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ImageEstimator):
    """`embed` as a scikit-learn transformer. It takes the same X as `ImageClassifier`.

    It learns only black and white, as `fit` would, and only if the model has not learnt its own.

    Args:
        model: Any form of model; by default the foundation model.
        white: As in `ImageClassifier`.
        image_shape: As in `ImageClassifier`.
        device: Where the model runs.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> ImageEmbedder().fit_transform(load_digits().data[:5]).dtype
        dtype('float32')
    """

    def __init__(
        self,
        model: ModelLike | None = None,
        *,
        white: float | None = None,
        image_shape: tuple[int, ...] | None = None,
        device: Device = None,
    ) -> None:
        self.model = model
        self.white = white
        self.image_shape = image_shape
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Opens the model and learns black and white; `y` is not used."""
        # A fit that fails must not leave half of an earlier one.
        self.__dict__.pop("model_", None)
        data = self._training_data(X, y)
        model = as_model(FOUNDATION if self.model is None else self.model)
        reading = contract(model).preprocessing
        if reading.levels and self._stated_levels not in (None, reading.levels):
            raise HybridsError(
                f"white={self.white} cannot be used, since the model has learnt its own black and "
                f"white, {reading.levels[0]:g} and {reading.levels[1]:g}; leave it out."
            )
        if not reading.levels and (self._stated_levels or reading.pixel_type is None):
            reading = measure_spec(data, np.arange(len(data))).onto(reading)
            self._reading = {
                "levels": reading.levels,
                "pixel_type": reading.pixel_type,
                "background": reading.background,
            }
        self.white_ = _white_of(reading.levels, reading.pixel_type)
        self._n_features_out = _embedding_width(model)
        self.model_ = model
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The N×D embeddings."""
        check_is_fitted(self, "model_")
        background = (self._reading or {}).get("background")
        data = self._new_data(X)
        return embed(self.model_, data, background=background, device=self.device, progress=False)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        # A live model is the caller's own, and is pickled as it is.
        if "model_" in state and not isinstance(self.model, nn.Module):
            state["model_"] = to_bytes(self.model_)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state.get("model_"), bytes):
            state = state | {"model_": from_bytes(state["model_"])}
        if "model_" in state and "_row_length" not in state:
            state = migrated(state, state["model_"])
        super().__setstate__(state)
