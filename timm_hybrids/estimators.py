"""scikit-learn estimators on `fit`, `predict` and `embed`."""

import math
import os
import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_non_negative, column_or_1d, validate_data

from .api.embed import embed
from .api.fit import fit
from .api.predict import predict
from .data.pixels import to_bytes
from .data.reader import as_dataset
from .errors import DomainShiftWarning, HybridsError
from .hub.resolve import ModelLike, as_model
from .inference.run import Device
from .training.foundation import NAME as FOUNDATION

_USUAL_WHITES = (1, 16, 255)


def _are_pictures(X: Any) -> bool:
    """Whether X is a list or a column of Pillow images or paths, which state their own range."""
    if not isinstance(X, list | tuple) and getattr(X, "ndim", None) != 1:
        return False
    return isinstance(next(iter(X), None), Image.Image | str | os.PathLike)


class _ImageEstimator(BaseEstimator):
    white: float | None
    image_shape: tuple[int, ...] | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.input_tags.three_d_array = True
        return tags

    def _unflatten(self, rows: np.ndarray) -> list[Image.Image]:
        """As pictures, whose axes cannot be mistaken however small they are."""
        shape = self.image_shape or (math.isqrt(rows.shape[1]),) * 2
        try:
            return [
                Image.fromarray(row.reshape(shape[:2] if shape[2:] == (1,) else shape)) for row in to_bytes(rows, 1)
            ]
        except (ValueError, TypeError):
            wanted = f"images of image_shape={self.image_shape}" if self.image_shape else "square images"
            raise HybridsError(f"Rows of {rows.shape[1]} feature(s) are no {wanted}; set image_shape.") from None

    def _images(self, X: Any, fitting: bool) -> Any:
        """What the library takes: pictures, or an array in 0..1."""
        if fitting:
            self.white_ = self.white
        if _are_pictures(X):
            return list(X)
        pixels = validate_data(self, X, reset=fitting, allow_nd=True, dtype=np.float32)
        check_non_negative(pixels, f"{type(self).__name__}, which takes pixel values from 0 to white")
        brightest = float(pixels.max())
        white = self.white_
        if white is None:
            white = next((usual for usual in _USUAL_WHITES if brightest <= usual), brightest)
        if not white > 0:
            raise HybridsError(f"white={white} must be above 0.")
        if fitting:
            self.white_ = white
        if brightest > 1.25 * white:
            message = f"range: pixel values reach {brightest:g}, but white is {white:g}, so they are clipped."
            warnings.warn(f"{message} Scale all images alike, or set white.", DomainShiftWarning, stacklevel=3)
        pixels = np.minimum(pixels / np.float32(white), 1)
        return self._unflatten(pixels) if pixels.ndim == 2 else pixels


class ImageClassifier(ClassifierMixin, _ImageEstimator):
    """`fit` and `predict` as a scikit-learn classifier.

    X holds one image for each sample: flat rows (an array or a DataFrame), an N×H×W, N×C×H×W or N×H×W×C array, or a
    list of Pillow images or of paths.

    Args:
        model: What to start from, in any form that `fit` takes; by default the foundation model.
        pretrained: Whether a named `model` starts from its weights.
        method: As in `fit`; "head" is the quickest.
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
        pretrained: bool = True,
        method: str = "auto",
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
        self.epochs = epochs
        self.lr = lr
        self.balance = balance
        self.white = white
        self.image_shape = image_shape
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learns the labels `y`. Images of one of the `groups` stay together in `fit`'s own validation."""
        images = self._images(X, fitting=True)
        y = column_or_1d(validate_data(self, y=y, reset=False), warn=True)
        check_consistent_length(images, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        # To scikit-learn every value is a class, even one that a table would mean as "unlabelled".
        names = [str(label) for label in self.classes_.tolist()]
        data = replace(
            as_dataset(images, codes, groups=groups),
            labels=[names[code] for code in codes],
            class_order=names,
            label_type="integer" if self.classes_.dtype.kind in "iu" else "text",
        )
        seed = self.random_state
        result = fit(
            data,
            model=self.model,
            pretrained=self.pretrained,
            method=self.method,
            epochs=self.epochs,
            lr=self.lr,
            balance=self.balance,
            seed=seed if isinstance(seed, int) else int(check_random_state(seed).randint(2**31)),
            device=self.device or "auto",
            progress=False,
        )
        if result.interrupted:  # A search over many fits must stop, not go on with half a model.
            raise KeyboardInterrupt
        self.result_ = result
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """N×K probabilities, in the order of `classes_`."""
        check_is_fitted(self, "result_")
        found = predict(self.result_.model, self._images(X, fitting=False), device=self.device, progress=False)
        probabilities = found.probabilities.astype(np.float64)
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest of `classes_` for each image."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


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
        images = self._images(X, fitting=True)
        self.model_ = as_model(FOUNDATION if self.model is None else self.model)
        with warnings.catch_warnings(action="ignore"):  # `transform` warns of all the images, not of the first alone.
            self._n_features_out = embed(self.model_, images[:1], device=self.device, progress=False).shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The N×D embeddings."""
        check_is_fitted(self, "model_")
        return embed(self.model_, self._images(X, fitting=False), device=self.device, progress=False)
