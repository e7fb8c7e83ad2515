"""From a checkpoint to a Hub folder, or to the local store."""

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from ...contracts import Contract, same_input
from ...data.dataset import Dataset
from ...data.reader import as_dataset
from ...errors import HybridsError, option
from ...inference.run import Device, on_device, pick_device
from ...inference.shift.statistics import FEWEST_IMAGES
from ...inference.shift.threshold import Threshold
from ...models.first_use import check_first_use
from ...output.files import Inputs, check_output
from ...weights.fetch import store
from ...weights.folders import Weights
from ...weights.key_maps import Tensors
from ...weights.provenance import origin_of
from ...weights.registry import RECORDS, records_of
from ..folder import write_folder
from ..layout import FOLDER
from ..resolve import pretrained_cfg_of
from ..statements import Labels, described, reference_of
from .opening import Choices, Opened, open_checkpoint
from .train_run import stored_args


@dataclass(frozen=True)
class Converted:
    contract: Contract
    folders: tuple[Path, ...]
    reference: Tensors | None


def as_published(opened: Opened) -> Contract:
    """The contract of the tag that the user says this file is, if its layout and shapes agree."""
    contract = origin_of(opened.model).contract
    for record in records_of(contract.architecture):
        published, checkpoint = record.contract, opened.checkpoint
        same = published.num_classes == contract.num_classes and same_input(published, contract)
        if not (same and checkpoint and checkpoint.layout and checkpoint.layout == record.layout):
            continue
        named = re.search(
            r"(?<!\d)(\d{3})[-_ ]?e(p|pochs?)?(?![a-z])", opened.sources[0].name.lower()
        )
        epochs = stored_args(checkpoint.extras).get(
            "epochs", int(named[1]) if named else record.epochs
        )
        if record.epochs and epochs != record.epochs:
            raise HybridsError(
                f"{published.name} is the publisher's checkpoint of {record.epochs} epochs, and this one is of "
                f"{epochs}; install the other, or use --out and load it as local-dir:DIR."
            )
        note = (
            f"Installed from {contract.source}, which is taken on trust to be the publisher's file."
        )
        return replace(published, notes=(*published.notes, *contract.notes, note))
    raise HybridsError(
        f"--install is for the publishers' ImageNet files (CeiT's own, or EasyCV's EdgeViT), and this "
        f"{contract.architecture} checkpoint is none of them; use --out and load it as local-dir:DIR."
    )


def flags_images(reference: Tensors | None) -> bool:
    """Whether `predict` can tell unfamiliar images with this reference. Some serve only the test of a whole batch."""
    return Threshold.stored_in(reference or {}) is not None


def _made_reference(opened: Opened, contract: Contract, data: Dataset, device: Device) -> Tensors:
    reference = reference_of(
        on_device(opened.model, pick_device(device)), data, contract.preprocessing
    )
    if not flags_images(reference):
        raise HybridsError(
            f"{data.title} has too few distinct images for a shift reference, which takes {FEWEST_IMAGES} that the "
            f"model has not learnt, and as many in any train split; give more with {option('reference')}."
        )
    return reference


def _reference(
    opened: Opened, contract: Contract, data: Dataset | None, device: Device
) -> Tensors | None:
    """From the given images, or else from those of a prepared run, or else the one that the weights came with."""
    if data is not None:
        return _made_reference(opened, contract, data, device)
    if opened.run and opened.run.prepared_images:
        try:
            return _made_reference(opened, contract, as_dataset(opened.run.prepared_images), device)
        except HybridsError as error:
            warnings.warn(f"The run's images give no shift reference: {error}", stacklevel=2)
    return origin_of(opened.model).reference


def convert(
    file: str | Path,
    out: Path | None,
    choices: Choices,
    *,
    install: bool = False,
    labels: Labels | None = None,
    license: str | None = None,
    reference: Dataset | None = None,
    device: Device = None,
    force: bool = False,
    inputs: Inputs = (),
) -> Converted:
    """`inputs` are further files that the caller has read, and that must not be replaced."""
    opened = open_checkpoint(file, choices, want_labels=labels is None)
    contract = origin_of(opened.model).contract
    known, native_channels = (
        contract.preprocessing,
        pretrained_cfg_of(contract.architecture)["input_size"][0],
    )
    give = f"{option('mean')} and {option('std')}"
    if known.assumed and known.channels != native_channels:
        raise HybridsError(
            f"{file} takes {known.channels} channel(s) and does not say how they were normalised; give {give}."
        )
    if install:
        contract = as_published(opened)
    elif known.assumed:
        warnings.warn(
            f"The file states no preprocessing, so its family's is assumed; see {give}.",
            stacklevel=2,
        )
    contract = described(contract, labels, license=license)

    folders = [out] if out else []
    if install:
        folders.append(store() / contract.name)
    inputs = (*inputs, *opened.sources, *(reference.sources if reference is not None else ()))
    for folder in folders:
        check_output(folder, force, FOLDER, inputs=inputs)
    statistics = _reference(opened, contract, reference, device)
    for folder in folders:
        contract = write_folder(
            opened.model, folder, contract, statistics, force=force, inputs=inputs
        )
    if install:
        weights = Weights(opened.model.state_dict(), contract)
        check_first_use(RECORDS[contract.name], contract.checksum, lambda _: weights)
    return Converted(contract, tuple(folders), statistics)
