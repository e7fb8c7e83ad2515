"""scikit-learn estimators on `fit`, `predict` and `embed`."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from PIL import Image
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_is_fitted,
    check_non_negative,
    column_or_1d,
    validate_data,
)
from torch import Tensor, nn

from .api.embed import embed
from .api.fit import fit
from .api.predict import predict
from .api.results import FitResult
from .contracts import Branch
from .data.arrays import ArrayImages
from .data.dataset import Dataset
from .data.memory import TITLE
from .data.reader import as_dataset
from .data.spec import measure_spec
from .errors import DomainShiftWarning, HybridsError
from .hub.backbones import FOUNDATION
from .hub.folder import from_bytes, to_bytes
from .hub.resolve import ModelLike, as_model, contract
from .inference.features import embeddings
from .inference.run import Device, sample_images
from .inference.scores import ClassScores, Scores

_USUAL_WHITES = (1, 16, 255)
_AS_IN_FIT = (
    "model",
    "pretrained",
    "method",
    "backbones",
    "max_parameters",
    "epochs",
    "lr",
    "balance",
)


def _is_table(X: Any) -> bool:
    """Whether X is one array of numbers, as against pictures, paths or crops of several sizes."""
    items = X.to_numpy() if hasattr(X, "to_numpy") else X
    if isinstance(items, np.ndarray) and items.dtype.kind in "OU" and items.shape[1:] in ((), (1,)):
        items = items.ravel().tolist()
    if not isinstance(items, list | tuple) or not len(items):
        return True
    if isinstance(items[0], Image.Image | str | os.PathLike):
        return False
    return not isinstance(items[0], np.ndarray | Tensor) or (
        items is X and len({np.shape(one) for one in items}) == 1
    )


def _packed(result: FitResult) -> dict[str, Any]:
    """Plain values and the bytes of the model's Hub folder, so that a pickle names no private class."""
    return asdict(replace(result, model=to_bytes(result.model), _inputs=()))  # type: ignore[arg-type]


def _unpacked(stored: Any) -> FitResult:
    """From what `_packed` gave, or from the object that release 0.2.0 pickled."""
    if not isinstance(stored, dict):
        return FitResult(
            **{
                own.name: vars(stored)[own.name]
                for own in fields(FitResult)
                if own.name in vars(stored)
            }
        )
    scores = {
        split: Scores(
            **own
            | {"per_class": {name: ClassScores(**one) for name, one in own["per_class"].items()}}
        )
        for split, own in stored["scores"].items()
    }
    branches = tuple(Branch(**branch) for branch in stored["branches"])
    return replace(
        FitResult(**stored), model=from_bytes(stored["model"]), scores=scores, branches=branches
    )


class _ImageEstimator(BaseEstimator):
    white: float | None
    image_shape: tuple[int, ...] | None
    _black = 0.0
    _floats = False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.input_tags.three_d_array = True
        return tags

    def _unflatten(self, rows: np.ndarray) -> Dataset:
        """With the axes stated, so that they cannot be mistaken however small the images are."""
        shape = self.image_shape or (math.isqrt(rows.shape[1]),) * 2
        try:
            images = rows.reshape(len(rows), *(*shape, 1)[:3])
        except (ValueError, TypeError):
            images = np.empty((0,) * 4)
        if images.shape[3] not in (1, 3):
            wanted = (
                f"images of image_shape={self.image_shape}" if self.image_shape else "square images"
            )
            raise HybridsError(
                f"Rows of {rows.shape[1]} feature(s) are no {wanted}; set image_shape."
            )
        source, nothing = ArrayImages([images], np.array([0, len(rows)])), [None] * len(rows)
        return Dataset(TITLE, [str(row) for row in range(len(rows))], source, nothing, nothing)

    def _data(self, X: Any, fitting: bool) -> Dataset:
        """The images with their values as they are."""
        if not _is_table(X):
            return as_dataset(X)
        pixels = validate_data(self, X, reset=fitting, allow_nd=True)
        check_non_negative(
            pixels, f"{type(self).__name__}, which takes pixel values from 0 to white"
        )
        if fitting:
            self._floats = pixels.dtype.kind == "f"
        pixels = pixels.astype(np.float32) if self._floats else pixels
        return self._unflatten(pixels) if pixels.ndim == 2 else as_dataset(pixels)

    def _find_white(self, data: Dataset) -> None:
        self.white_, self._black = self.white, 0.0
        if self.white is not None and not self.white > 0:
            raise HybridsError(f"white={self.white} must be above 0.")
        if self.white is None and isinstance(
            data.image, ArrayImages
        ):  # Pictures state their own range.
            brightest = max(float(array.max()) for array in data.image.arrays)
            self.white_ = next((usual for usual in _USUAL_WHITES if brightest <= usual), brightest)
            if (levels := measure_spec(data, np.arange(len(data))).levels) and levels[0] > 0:
                self._black, self.white_ = levels

    def _leveled(self, data: Dataset, raw: bool) -> Dataset:
        """Scaled to 0..1; or if `raw`, for a model that stores its levels, as they are with their levels stated."""
        if not isinstance(data.image, ArrayImages) or not self.white_:
            return data
        black, white, arrays = self._black, self.white_, data.image.arrays
        if raw or ((black, white) == (0, 255) and all(array.dtype == np.uint8 for array in arrays)):
            return replace(data, levels=(black, white))
        if (brightest := max(float(array.max()) for array in arrays)) > white + (white - black) / 4:
            message = f"range: pixel values reach {brightest:g}, but white is {white:g}, so they are clipped."
            warnings.warn(
                f"{message} Scale all images alike, or set white.", DomainShiftWarning, stacklevel=4
            )
        scaled = [
            ((array.astype(np.float32) - black) / np.float32(white - black)).clip(0, 1)
            for array in arrays
        ]
        return replace(data, image=replace(data.image, arrays=scaled), levels=(0, 1))

    def _for(self, model: nn.Module, X: Any) -> Dataset:
        return self._leveled(
            self._data(X, fitting=False), raw=bool(contract(model).preprocessing.levels)
        )


class ImageClassifier(ClassifierMixin, _ImageEstimator):
    """`fit` and `predict` as a scikit-learn classifier.

    X holds one image for each sample: flat rows (an array or a DataFrame), an N×H×W, N×C×H×W or N×H×W×C array, or a
    list or column of Pillow images, paths or arrays of any sizes.

    Args:
        model: What to start from, in any form that `fit` takes; by default `fit` chooses.
        pretrained: Whether a named `model` starts from its weights. By default it does if it has any.
        method: As in `fit`: "auto", "head" or "fine-tune".
        backbones: As in `fit`.
        max_parameters: As in `fit`.
        epochs: As in `fit`.
        lr: As in `fit`.
        balance: Whether uneven classes weigh the same.
        white: The value of a white pixel. By default the first of 1, 16 and 255 that no pixel in `fit` exceeds, or
            else the brightest.
        image_shape: The (height, width) or (height, width, channels) of a flat row; by default a grey square.
        random_state: The seed of `fit`.
        device: Where the model trains and runs.

    Attributes:
        classes_: The sorted labels, which are the columns of `predict_proba`.
        result_: What `fit` returned, with the `model`, its `scores` and `save`.
        white_: The value of a white pixel; None for pictures.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> X, y = load_digits(n_class=2, return_X_y=True)
        >>> ImageClassifier(method="head").fit(X[:40], y[:40]).predict(X[40:44]).tolist() == y[40:44].tolist()
        True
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

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Learns the labels `y`. Images of one of the `groups` stay together in `fit`'s own validation."""
        self._find_white(images := self._data(X, fitting=True))
        images = self._leveled(images, raw=True)
        y = column_or_1d(validate_data(self, y=y, reset=False), warn=True)
        check_consistent_length(images.labels, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2 or self.method == "one-class":
            raise HybridsError(
                "A classifier needs two classes or more; for one class, use timm_hybrids.fit."
            )
        # To scikit-learn every value is a class, even one that a table would mean as "unlabelled".
        names = [str(label) for label in self.classes_.tolist()]
        data = replace(
            as_dataset(images, groups=groups),
            labels=[names[code] for code in codes],
            class_order=names,
            label_type="integer" if self.classes_.dtype.kind in "iu" else "text",
        )
        state = self.random_state
        seed = (
            int(state)
            if isinstance(state, Integral)
            else int(check_random_state(state).randint(2**31))
        )
        options = {name: getattr(self, name) for name in _AS_IN_FIT}
        result = fit(
            data,
            sample_weight=sample_weight,
            seed=seed,
            device=self.device or "auto",
            progress=False,
            **options,
        )
        if result.interrupted:  # A search over many fits must stop, not go on with half a model.
            raise KeyboardInterrupt
        self.result_ = result
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """N×K probabilities, in the order of `classes_`."""
        check_is_fitted(self, "result_")
        model = self.result_.model
        found = predict(model, self._for(model, X), device=self.device, progress=False)
        probabilities = np.zeros((len(found.names), len(self.classes_)))
        names = [
            str(label) for label in self.classes_.tolist()
        ]  # A class whose weights were all 0 was not learnt.
        probabilities[:, [names.index(name) for name in self.result_.labels]] = found.probabilities
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest of `classes_` for each image."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {"result_": _packed(self.result_)} if "result_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"backbones": None, "max_parameters": None} | state
        super().__setstate__(
            state | {"result_": _unpacked(state["result_"])} if "result_" in state else state
        )


class ImageEmbedder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _ImageEstimator):
    """`embed` as a scikit-learn transformer. It takes the same X as `ImageClassifier`, and learns only `white_`.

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
        """Opens the model and learns the value of white; `y` is not used."""
        self._find_white(self._data(X, fitting=True))
        self.model_ = as_model(FOUNDATION if self.model is None else self.model)
        known = contract(self.model_)
        sample = sample_images(known.preprocessing)
        self._n_features_out = embeddings(
            self.model_, sample, known.preprocessing, known.embedding
        ).shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The N×D embeddings."""
        check_is_fitted(self, "model_")
        return embed(self.model_, self._for(self.model_, X), device=self.device, progress=False)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        opened = "model_" in state and not isinstance(
            self.model, nn.Module
        )  # A live model is the caller's own.
        return state | {"model_": to_bytes(self.model_)} if opened else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.get("model_")
        super().__setstate__(
            state | {"model_": from_bytes(stored)} if isinstance(stored, bytes) else state
        )
