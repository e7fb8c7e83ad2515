"""The data sets that have a name."""

import os
from dataclasses import replace
from pathlib import Path

from ...errors import HybridsError
from ..arrays import Part, from_arrays
from ..dataset import Dataset
from ..glyphs import glyphs
from ..labels import with_class_names
from .bundles import distinct, holds_labels, read_bundles
from .columns import Columns
from .idx import is_idx

_FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    data = from_arrays("digits", [Part(digits.images / 16, digits.target)])
    return replace(
        data,
        terms="UCI handwritten digits by E. Alpaydin and C. Kaynak, as scikit-learn ships them",
    )


def _fashion_mnist() -> Dataset:
    folder = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
    files = distinct(filter(is_idx, folder.glob("*")), folder)
    images = [file for file in files if not holds_labels(file)]
    if len(images) != 2:
        raise HybridsError(
            f"Fashion-MNIST is not in {folder}; run `apt install dataset-fashion-mnist`, or "
            "point FASHION_MNIST_DIR at the four files from "
            "github.com/zalandoresearch/fashion-mnist."
        )
    data = read_bundles("Fashion-MNIST", images, folder, files, Columns())
    labels, _, classes = with_class_names(
        list(data.labels), "integer", _FASHION_CLASSES.split(","), data.title
    )
    terms = "MIT licence; by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research"
    return replace(data, labels=labels, label_type="text", class_order=classes, terms=terms)


BUILT_IN = {"digits": _digits, "fashion-mnist": _fashion_mnist, "glyphs": glyphs}
