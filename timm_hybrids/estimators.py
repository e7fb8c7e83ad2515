"""scikit-learn estimators on `fit`, `predict` and `embed`."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from PIL import Image
from scipy.sparse import issparse
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import nn

from .api.embed import embed
from .api.fit import fit
from .api.predict import predict
from .api.results import FitResult
from .contracts import Branch, PixelType, Preprocessing
from .data.arrays import ArrayImages
from .data.dataset import Dataset, pixel_order
from .data.levels import leveled
from .data.memory import TITLE, from_memory, to_array
from .data.reader import as_dataset
from .data.spec import measure_spec, usual_size
from .errors import HybridsError
from .hub.backbones import FOUNDATION
from .hub.folder import from_bytes, to_bytes
from .hub.resolve import ModelLike, as_model, contract
from .inference.features import embeddings
from .inference.run import Device, sample_images
from .inference.scores import ClassScores, Scores

Levels = tuple[float, float]


def _holds_flat_rows(X: Any) -> bool:
    """Whether X is a table as scikit-learn knows it, and not images with their own axes."""
    if hasattr(X, "__array__"):
        array = to_array(X)
        is_column_of_objects = array.dtype.kind in "OUT" and array.shape[1:] in ((), (1,))
        if not is_column_of_objects:
            return array.ndim <= 2
        X = array.ravel()[:1].tolist()
    if not isinstance(X, list | tuple):
        return issparse(X)
    if not X:
        return True
    return not isinstance(X[0], Image.Image | str | os.PathLike) and np.ndim(X[0]) < 2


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
    known = contract(model)
    sample = sample_images(known.preprocessing)
    return embeddings(model, sample, known.preprocessing, known.embedding).shape[1]


def _packed(result: FitResult) -> dict[str, Any]:
    """Plain values and the bytes of the model's folder, so that a pickle names no private class."""
    stored: Any = to_bytes(result.model)
    return asdict(replace(result, model=stored, _inputs=()))


def _unpacked_scores(stored: dict[str, Any]) -> Scores:
    per_class = {name: ClassScores(**scores) for name, scores in stored["per_class"].items()}
    return replace(Scores(**stored), per_class=per_class)


def _unpacked(stored: Any) -> FitResult:
    """From what `_packed` gave, or from the object that release 0.2.0 pickled."""
    if not isinstance(stored, dict):
        names = {field.name for field in fields(FitResult)}
        return FitResult(**{name: value for name, value in vars(stored).items() if name in names})
    return replace(
        FitResult(**stored),
        model=from_bytes(stored["model"]),
        scores={split: _unpacked_scores(scores) for split, scores in stored["scores"].items()},
        branches=tuple(Branch(**branch) for branch in stored["branches"]),
    )


def _migrated(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """The state that releases 0.2.0 and 0.3.0 pickled, which scaled arrays by `white_` itself."""
    state = dict(state)
    black = state.pop("_black", 0.0)
    took_floats = state.pop("_floats", True)
    state["_took_rows"] = "n_features_in_" in state
    state["_row_length"] = None
    if state["white_"] is None:
        return state
    levels = (black, state["white_"])
    state["_stated_levels"] = levels
    if not contract(model).preprocessing.levels:
        took_bytes = levels == (0, 255) and not took_floats
        state["_reading"] = {"levels": levels, "pixel_type": "8-bit" if took_bytes else None}
        state["_reading_is_for_arrays"] = True
    return state


class _ImageEstimator(BaseEstimator):
    """Turns X into a Dataset. What its values mean is left to `ImageSpec` and the model."""

    white: float | None
    image_shape: tuple[int, ...] | None

    # Whether `fit` took flat rows, and the positions of their columns in the order of the pixels.
    _took_rows: bool
    _column_order: list[int] | None = None
    # After a fit on whole images, the length that a flat row of one would have.
    _row_length: int | None
    # The levels that `white` states.
    _stated_levels: Levels | None = None
    # Fields of a `Preprocessing`, by which images are read for a model that has learnt none.
    _reading: dict[str, Any] | None = None
    _reading_is_for_arrays = False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _unflattened(self, rows: np.ndarray) -> Dataset:
        """With the axes stated, so that they cannot be mistaken however small the images are."""
        if self._column_order:
            rows = rows[:, self._column_order]
        side = math.isqrt(rows.shape[1])
        shape = (side, side) if self.image_shape is None else self.image_shape
        try:
            images = rows.reshape(len(rows), *shape)
        except (ValueError, TypeError):
            images = rows
        if images.ndim == 3:
            images = images[..., None]
        if images.ndim != 4 or images.shape[3] not in (1, 3):
            wanted = f"images of image_shape={shape}" if self.image_shape else "square images"
            raise HybridsError(
                f"Rows of {rows.shape[1]} feature(s) are no {wanted}; set image_shape."
            )
        return Dataset(
            title=TITLE,
            names=[str(row) for row in range(len(rows))],
            image=ArrayImages([images], starts=np.array([0, len(rows)])),
            labels=[None] * len(rows),
            splits=[None] * len(rows),
        )

    def _whole_images(self, X: Any, y: Any = None) -> Dataset:
        if isinstance(X, str | os.PathLike):
            raise HybridsError("X holds one image for each sample; pass a list of paths.")
        return from_memory(X, y)

    def _require_image_shape(self, size: tuple[int, int]) -> None:
        """`image_shape` cannot change images that have axes, so it must agree with them."""
        if self.image_shape is None:
            return
        stated = np.ravel(self.image_shape).tolist()
        sides = zip(stated, size, strict=False)
        if len(stated) not in (2, 3) or any(given not in (side, -1) for given, side in sides):
            raise HybridsError(
                f"image_shape={self.image_shape} is for flat rows, but X holds images of "
                f"{size[0]}×{size[1]}; leave it out."
            )

    def _training_data(self, X: Any, y: Any = None) -> Dataset:
        """The images of `fit`. Notes their form, which later X must be told by."""
        white = self.white
        if white is not None and not (isinstance(white, Real) and 0 < white < math.inf):
            raise HybridsError(f"white={white!r} must be a number above 0.")
        self._stated_levels = None if white is None else (0.0, float(white))
        self._reading = None
        self._reading_is_for_arrays = False
        self._column_order = None
        self._row_length = None
        for stale in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(stale, None)

        self._took_rows = _holds_flat_rows(X)
        if self._took_rows:
            rows = validate_data(self, X)
            if hasattr(self, "feature_names_in_"):
                self._column_order = pixel_order(self.feature_names_in_.tolist())
            data = self._unflattened(rows)
        else:
            data = self._whole_images(X, y)
            size = usual_size(data, np.arange(len(data)))
            self._require_image_shape(size)
            self._row_length = math.prod(size)
        return replace(data, levels=self._stated_levels)

    def _new_rows(self, X: Any) -> Dataset:
        if self._took_rows:
            return self._unflattened(validate_data(self, X, reset=False))
        rows = validate_data(self, to_array(X), reset=False)
        if self.image_shape is None and self._row_length not in (None, rows.shape[1]):
            raise HybridsError(
                f"X of {rows.shape[0]}×{rows.shape[1]} could be one image or flat rows; "
                "pass X[None] for one image, or reshape the rows to N×H×W."
            )
        headings = [str(heading) for heading in getattr(X, "columns", ())]
        return self._unflattened(rows[:, pixel_order(headings)] if headings else rows)

    def _new_data(self, X: Any) -> Dataset:
        """The images of any call after `fit`."""
        data = self._new_rows(X) if _holds_flat_rows(X) else self._whole_images(X)
        are_arrays = isinstance(data.image, ArrayImages)
        if self._reading_is_for_arrays and not are_arrays:
            return data
        data = replace(data, levels=self._stated_levels)
        return leveled(data, Preprocessing(**self._reading)) if self._reading else data


class ImageClassifier(ClassifierMixin, _ImageEstimator):
    """`fit` and `predict` as a scikit-learn classifier.

    X holds one image for each sample: flat rows (an array or a DataFrame), an N×H×W, N×C×H×W or
    N×H×W×C array, or a list or column of Pillow images, paths or arrays of any sizes.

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
        classes_: The sorted labels, which are the columns of `predict_proba`.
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

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _class_names(self) -> list[str]:
        return [str(label) for label in self.classes_.tolist()]

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Learns the labels `y`. Each of the `groups` stays together in `fit`'s own validation."""
        # A fit that fails must not leave half of an earlier one.
        self.__dict__.pop("result_", None)
        y = column_or_1d(validate_data(self, y=y), warn=True)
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
        data = replace(
            as_dataset(data, groups=groups),
            labels=[names[code] for code in codes],
            class_order=names,
            label_type="integer" if self.classes_.dtype.kind in "iu" else "text",
        )
        result = fit(
            data,
            model=self.model,
            pretrained=self.pretrained,
            method=self.method,
            backbones=self.backbones,
            max_parameters=self.max_parameters,
            epochs=self.epochs,
            lr=self.lr,
            balance=self.balance,
            sample_weight=sample_weight,
            seed=self._seed(),
            device=self.device or "auto",
            progress=False,
        )
        if result.interrupted:  # A search over many fits must stop, not go on with half a model.
            raise KeyboardInterrupt
        learnt = contract(result.model).preprocessing
        self.white_ = _white_of(learnt.levels, learnt.pixel_type)
        self.result_ = result
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """N×K probabilities, in the order of `classes_`."""
        check_is_fitted(self, "result_")
        found = predict(self.result_.model, self._new_data(X), device=self.device, progress=False)
        # A class whose weights were all 0 was not learnt.
        names = self._class_names()
        columns = [names.index(name) for name in self.result_.labels]
        probabilities = np.zeros((len(found.names), len(names)), np.float32)
        probabilities[:, columns] = found.probabilities
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest of `classes_` for each image."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "result_" in state:
            state["result_"] = _packed(self.result_)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"backbones": None, "max_parameters": None} | state  # Release 0.2.0 lacked these.
        if "result_" in state:
            state["result_"] = _unpacked(state["result_"])
            if "_row_length" not in state:
                state = _migrated(state, state["result_"].model)
        super().__setstate__(state)


class ImageEmbedder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _ImageEstimator):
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
            state = _migrated(state, state["model_"])
        super().__setstate__(state)
