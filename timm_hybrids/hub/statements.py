"""What a user states when saving or converting weights: labels, facts and reference images."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral

import numpy as np
from torch import nn

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset, nfc
from ..errors import HybridsError
from ..inference.shift.reference import reference_for_model
from ..weights.key_maps import Tensors
from ..weights.lineage import with_labels

Labels = Iterable[str] | Iterable[int] | Mapping[int, str] | Mapping[str, int] | Mapping[str, str]


def _by_output(pairs: Iterable[tuple[object, object]]) -> list[object] | None:
    """The names in order, if the pairs give one to each of the outputs 0, 1, 2 and so on."""
    pairs = list(pairs)
    names = {str(output): name for output, name in pairs}
    outputs = [str(output) for output in range(len(pairs))]
    return [names[output] for output in outputs] if names.keys() == set(outputs) else None


def _are_numbers(items: Iterable[object]) -> bool:
    return all(isinstance(item, Integral) and not isinstance(item, bool) for item in items)


def _from_mapping(labels: Mapping[object, object]) -> list[object]:
    by_key = _by_output(labels.items())
    by_value = _by_output((output, name) for name, output in labels.items())
    if by_key and by_value:
        # JSON makes keys text, so the side that holds numbers is the outputs.
        if _are_numbers(labels) != _are_numbers(labels.values()):
            return by_key if _are_numbers(labels) else by_value
        if by_key != by_value:
            raise HybridsError(
                "These labels could map outputs to names or names to outputs; pass a list in order."
            )
    names = by_key or by_value
    if names is None:
        raise HybridsError(
            "labels as a dict must give one name to each output, counting from 0; or pass a list."
        )
    return names


def _in_order(labels: object) -> list[object]:
    if isinstance(labels, Mapping):
        return _from_mapping(labels)
    if isinstance(labels, str | bytes | set | frozenset) or not isinstance(labels, Iterable):
        raise HybridsError(
            "labels must be a list of names in the order of the outputs, "
            f"not a {type(labels).__name__}."
        )
    return list(labels.tolist() if hasattr(labels, "tolist") else labels)


def described(
    contract: Contract,
    labels: Labels | None = None,
    *,
    license: str | None = None,
    training_data: str | None = None,
) -> Contract:
    """The contract with what a user states about it."""
    if labels is not None:
        given = _in_order(labels)
        # A folder's name that is not UTF-8 holds characters that no text file can.
        names = tuple(nfc(str(label)).encode(errors="backslashreplace").decode() for label in given)
        if len(set(names)) != len(names):
            raise HybridsError("labels must be distinct names, one for each output.")
        contract = with_labels(contract, names, "integer" if _are_numbers(given) else "text")
    return replace(
        contract,
        license=license or contract.license,
        training_data=training_data or contract.training_data,
    )


def reference_of(model: nn.Module, data: Dataset, preprocessing: Preprocessing) -> Tensors:
    """A shift reference for weights that were trained elsewhere.

    Its thresholds must come from images that the model has not learnt: the validation split, or
    else the test split, or else all that the user gave.
    """
    splits = np.array(data.splits, object)
    for name in ("val", "test"):
        held_out = np.flatnonzero(splits == name)
        if len(held_out):
            learnt = np.flatnonzero(splits == "train")
            return reference_for_model(model, data, preprocessing, held_out=held_out, learnt=learnt)
    return reference_for_model(model, data, preprocessing, held_out=np.arange(len(data)))
