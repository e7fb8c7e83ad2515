"""Rewrites the references of the shipped Fashion-MNIST classifiers.

They are made from the images that `fit` trained and chose on.
"""

import timm

from timm_hybrids import contract
from timm_hybrids.data.reader import read_data
from timm_hybrids.data.splits import given_splits, hold_out
from timm_hybrids.hub.folder import write_tensors
from timm_hybrids.inference.shift.reference import reference_for_model
from timm_hybrids.output.files import staged_file
from timm_hybrids.weights.filenames import REFERENCE
from timm_hybrids.weights.registry import SHIPPED


def main() -> None:
    data = read_data("fashion-mnist")
    rows = hold_out(given_splits(data), seed=0, wanted=["val"]).rows
    for folder in sorted(SHIPPED.glob("*.fashion_mnist")):
        model = timm.create_model(folder.name, pretrained=True)
        preprocessing = contract(folder.name).preprocessing
        reference = reference_for_model(
            model, data, preprocessing, learnt=rows["train"], held_out=rows["val"]
        )
        with staged_file(folder / REFERENCE, force=True) as draft:
            write_tensors(draft, reference)
        print(f"{folder.name}: {(folder / REFERENCE).stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
