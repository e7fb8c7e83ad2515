"""From a checkpoint to a Hub folder, or to the local store."""

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from ...contracts import Contract
from ...data.dataset import Dataset
from ...data.reader import as_dataset
from ...errors import HybridsError, option
from ...inference.run import Device, on_device, pick_device
from ...inference.shift.statistics import FEWEST_IMAGES
from ...inference.shift.threshold import Calibration
from ...models.first_use import check_first_use
from ...output.files import Inputs, check_output
from ...weights.fetch import store
from ...weights.folders import Weights
from ...weights.key_maps import Tensors
from ...weights.lineage import same_input
from ...weights.provenance import origin_of
from ...weights.registry import RECORDS, Record, records_of
from ...weights.state_dicts import Checkpoint
from ..folder import write_folder
from ..layout import FOLDER
from ..resolve import pretrained_cfg_of
from ..statements import Labels, described, reference_of
from .opening import Opened, ReadingOptions, open_checkpoint
from .train_run import stored_args

_EPOCHS_IN_NAME = re.compile(r"(?<!\d)(?P<epochs>\d{3})[-_ ]?e(p|pochs?)?(?![a-z])")


@dataclass(frozen=True)
class Converted:
    """The contract and the shift reference that were written, and where."""

    contract: Contract
    folders: tuple[Path, ...]
    reference: Tensors | None


def _published_record(contract: Contract, checkpoint: Checkpoint) -> Record | None:
    """The tag whose published file has this layout, these classes and this input."""
    if checkpoint.layout is None:
        return None
    for record in records_of(contract.architecture):
        same_classes = record.summary.num_classes == contract.num_classes
        same_layout = record.layout == checkpoint.layout
        if same_layout and same_classes and same_input(record.summary, contract):
            return record
    return None


def _require_same_epochs(record: Record, checkpoint: Checkpoint, file: Path) -> None:
    """Where a publisher has two files of one shape, refuses the one that says it is the other."""
    if not record.epochs:
        return
    match = _EPOCHS_IN_NAME.search(file.name.lower())
    by_name = int(match["epochs"]) if match else record.epochs
    epochs = stored_args(checkpoint.extras).get("epochs", by_name)
    if epochs != record.epochs:
        raise HybridsError(
            f"{record.summary.name} is the publisher's checkpoint of {record.epochs} epochs, and "
            f"this one is of {epochs}; install the other, or use --out and load it as "
            "local-dir:DIR."
        )


def as_published(opened: Opened) -> Contract:
    """The contract of the tag that the user says this file is, if its layout and shapes agree."""
    contract = origin_of(opened.model).contract
    checkpoint = opened.checkpoint
    record = _published_record(contract, checkpoint) if checkpoint else None
    if checkpoint is None or record is None:
        raise HybridsError(
            "--install is for the publishers' ImageNet files (CeiT's own, or EasyCV's EdgeViT), "
            f"and this {contract.architecture} checkpoint is none of them; use --out and load it "
            "as local-dir:DIR."
        )
    _require_same_epochs(record, checkpoint, opened.sources[0])
    note = f"Installed from {contract.source}, which is taken on trust to be the publisher's file."
    published = record.contract
    return replace(published, notes=(*published.notes, *contract.notes, note))


def flags_images(reference: Tensors | None) -> bool:
    """Whether `predict` can flag single images with it. Some references serve only `check`."""
    return Calibration.stored_in(reference or {}) is not None


def _new_reference(opened: Opened, contract: Contract, data: Dataset, device: Device) -> Tensors:
    model = on_device(opened.model, pick_device(device))
    reference = reference_of(model, data, contract.preprocessing)
    if not flags_images(reference):
        raise HybridsError(
            f"{data.title} has too few distinct images for a shift reference, which takes "
            f"{FEWEST_IMAGES} that the model has not learnt, and as many in any train split; "
            f"give more with {option('reference')}."
        )
    return reference


def _reference(
    opened: Opened, contract: Contract, data: Dataset | None, device: Device
) -> Tensors | None:
    """From the given images, or else a prepared run's, or else the one that the weights have."""
    if data is not None:
        return _new_reference(opened, contract, data, device)
    if opened.run and opened.run.prepared_images:
        try:
            return _new_reference(opened, contract, as_dataset(opened.run.prepared_images), device)
        except HybridsError as error:
            warnings.warn(f"The run's images give no shift reference: {error}", stacklevel=2)
    elif device not in (None, "cpu"):
        raise HybridsError(
            f"{option('device')} is for making a shift reference; "
            f"give {option('reference')} too, or leave it out."
        )
    return origin_of(opened.model).reference


def _require_known_input(file: str | Path, opened: Opened, contract: Contract) -> None:
    """Refuses a model for which a folder's preprocessing would be wrong."""
    if opened.run and opened.run.foreign_image_mode:
        raise HybridsError(
            f"{file} learnt from images in Pillow's mode {opened.run.foreign_image_mode}, and a "
            "Hub folder's model gets RGB or grey; use timm_hybrids.load_checkpoint with your own "
            "transform, or train on RGB."
        )
    channels = contract.preprocessing.channels
    usual_channels = pretrained_cfg_of(contract.architecture)["input_size"][0]
    if contract.preprocessing.assumed and channels != usual_channels:
        raise HybridsError(
            f"{file} takes {channels} channel(s) and does not say how they were normalised; "
            f"give {option('mean')} and {option('std')}."
        )


def convert(
    file: str | Path,
    out: Path | None,
    reading: ReadingOptions,
    *,
    install: bool = False,
    labels: Labels | None = None,
    license: str | None = None,
    reference: Dataset | None = None,
    device: Device = None,
    force: bool = False,
    inputs: Inputs = (),
) -> Converted:
    """Writes a checkpoint as a Hub folder: to `out`, and with `install` to the local store.

    `inputs` are further files that the caller has read, and that must not be replaced.
    """
    opened = open_checkpoint(file, reading, want_labels=labels is None)
    contract = origin_of(opened.model).contract
    _require_known_input(file, opened, contract)
    if install:
        contract = as_published(opened)
    elif contract.preprocessing.assumed:
        warnings.warn(
            "The file states no preprocessing, so its family's is assumed; "
            f"see {option('mean')} and {option('std')}.",
            stacklevel=2,
        )
    contract = described(contract, labels, license=license)

    folders = [out] if out else []
    if install:
        folders.append(store() / contract.name)
    inputs = (*inputs, *opened.sources)
    if reference is not None:
        inputs += reference.sources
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
    return Converted(contract=contract, folders=tuple(folders), reference=statistics)
