"""From what a user types as MODEL to a contract or a model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from timm.layers import to_2tuple
from torch import nn

from .. import _timm
from ..contracts import PHOTOS, Contract, Preprocessing
from ..errors import HybridsError, suggest
from ..models import ARCHITECTURES
from ..models.builder import load_weights
from ..models.seeding import seeded
from ..weights.checkpoint import read_checkpoint
from ..weights.configs import contract_from_cfg
from ..weights.fetch import download_for_timm, hub_file, hub_reason, local_folder, required_hub_file
from ..weights.filenames import CONFIG, SHARD_INDEX, WEIGHT_SUFFIXES, WEIGHTS
from ..weights.find import folder_weights
from ..weights.folders import Folder
from ..weights.key_maps import from_transformers_dinov2
from ..weights.lineage import derive
from ..weights.provenance import bare, origin_of, stamp
from ..weights.registry import record_of
from ..weights.timm_types import PretrainedCfg, TimmModel
from .layout import FOLDER

NameOrFolder = str | os.PathLike[str]
ModelLike = NameOrFolder | nn.Module

# Published in transformers' layout, with no timm config. Each maps to timm's architecture.
_DINOV2 = {
    f"hf-hub:facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2"
    for size in ("small", "base", "large")
}


def is_ours(architecture: str) -> bool:
    return architecture in (*ARCHITECTURES, "grey_adapter", "branched_classifier", "patch_detector")


def _require_registered(name: str) -> None:
    """Refuses a registry name that a folder has too, or whose tag does not exist."""
    if Path(name, CONFIG).is_file():
        raise HybridsError(
            f"{name} is both a model's name and a folder here; write ./{name} for the folder."
        )
    architecture, _, tag = name.partition(".")
    tagged_names = timm.list_models(architecture + ".*", include_tags=True)
    if tag and name not in tagged_names:
        raise HybridsError(
            f"{architecture} has no weights tagged {tag}.{suggest(name, tagged_names)}"
        )


def timm_name(model: NameOrFolder) -> str:
    """The name that `timm.create_model` takes."""
    name = os.fspath(model)
    if name.startswith(("hf-hub:", "hf_hub:")) or f"hf-hub:{name}" in _DINOV2:
        return "hf-hub:" + name.rpartition(":")[2]
    architecture = name.partition(".")[0]
    if isinstance(model, str) and timm.is_model(architecture) and "/" not in name:
        _require_registered(name)
        return name

    path = Path(name.removeprefix("local-dir:"))
    if (path / CONFIG).is_file():
        return f"local-dir:{path}"
    if name and path.exists():
        raise HybridsError(
            f"{path} is no Hub folder (it has no {CONFIG}); "
            "run `timm-hybrids convert` on a checkpoint."
        )
    hint = suggest(name, timm.list_models())
    if not hint and name.count("/") == 1:
        hint = f" For the Hub, write hf-hub:{name}."
    raise HybridsError(f"No such model or folder: {name}.{hint}")


def pretrained_cfg_of(name: str) -> PretrainedCfg:
    """The `pretrained_cfg` behind a timm name, with its architecture."""
    source, _, place = name.partition(":")
    if not place:
        registered = timm.get_pretrained_cfg(name)
        fields = registered.to_dict() if registered else {}
        return {**fields, "architecture": name.partition(".")[0]}

    if source == "hf-hub" and hub_file(place, CONFIG) is None:
        raise HybridsError(f"{place} has no {CONFIG}, so it is no timm model.")
    try:
        if source == "hf-hub":
            cfg, architecture, _ = timm.models.load_model_config_from_hf(place)
        else:
            cfg, architecture, _ = _timm.load_model_config_from_path(place)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HybridsError(f"The {CONFIG} of {place} is no timm config ({error!r}).") from error
    if not timm.is_model(architecture):
        raise HybridsError(
            f"{place} needs the architecture {architecture}; upgrade timm and timm_hybrids."
        )
    return {**cfg, "architecture": architecture}


def _named_contract(name: str) -> Contract:
    if name in _DINOV2:
        return Contract(
            architecture=_DINOV2[name],
            preprocessing=Preprocessing(),
            num_classes=0,
            status="trained",
            source=name,
            training_data="LVD-142M",
            domain=PHOTOS,
            license="apache-2.0",
        )
    cfg = pretrained_cfg_of(name)
    if cfg.get("source"):
        return Folder(cfg).contract()
    record = record_of(cfg)
    if record:
        folder = local_folder(record)
        return Folder({"file": folder}).contract() if folder else record.contract
    if any(cfg.get(key) for key in ("url", "file", "hf_hub_id")):
        return replace(contract_from_cfg(cfg), status="trained")
    return Contract(
        architecture=cfg["architecture"],
        preprocessing=Preprocessing.from_cfg(cfg),
        num_classes=cfg.get("num_classes", 0),
        status="untrained",
    )


def contract(model: ModelLike) -> Contract:
    """What a model's weights expect, where they came from and what may be done with them.

    Args:
        model: A registry name, which stands for its pretrained weights; a Hub folder;
            `hf-hub:REPO`; or a model, whose contract says whether it has changed since it was
            loaded.

    Example:
        >>> contract("ceit_nano_24").license
        'apache-2.0'
    """
    if isinstance(model, str | os.PathLike):
        return _named_contract(timm_name(model))
    return origin_of(as_model(model)).contract


def create(name: str, **kwargs: object) -> TimmModel:
    """`timm.create_model`, with random numbers of its own and errors of one line."""
    try:
        with seeded():
            return timm.create_model(name, **kwargs)
    except HybridsError:
        raise
    except Exception as error:  # timm downloads too, and the HTTP client has errors of its own.
        raise HybridsError(f"Cannot build {name}: {hub_reason(error)}.") from error


def _create_dinov2(name: str, pretrained: bool, kwargs: Mapping[str, object]) -> TimmModel:
    model = create(_DINOV2[name], **kwargs)
    if pretrained:
        checkpoint = read_checkpoint(required_hub_file(name.removeprefix("hf-hub:")))
        model.load_state_dict(from_transformers_dinov2(checkpoint.tensors))
    return model


def _create_from_folder(name: str, cfg: PretrainedCfg, kwargs: Mapping[str, object]) -> TimmModel:
    """One of timm's own architectures, loaded as strictly as ours."""
    model = create(name, **kwargs)
    size = to_2tuple(kwargs["img_size"]) if kwargs.get("img_size") else None
    load_weights(model, folder_weights(cfg), size)
    return model


def _create_by_timm(
    name: str, cfg: PretrainedCfg, pretrained: bool, kwargs: Mapping[str, Any]
) -> TimmModel:
    cfg = {**cfg, **kwargs.get("pretrained_cfg_overlay", {})}
    has_other_source = any(cfg.get(key) for key in ("hf_hub_id", "file", "state_dict"))
    url = cfg.get("url")
    if pretrained and url and not has_other_source:
        download_for_timm(name, url, kwargs.get("cache_dir"))
    return create(name, pretrained=pretrained, **kwargs)


def _stamped(model: TimmModel, name: str, pretrained: bool) -> TimmModel:
    """Records the origin of a model that timm has loaded, since timm keeps none."""
    contract = _named_contract(name)
    if not pretrained:
        contract = Contract(
            architecture=contract.architecture,
            preprocessing=contract.preprocessing,
            num_classes=model.num_classes,
            status="untrained",
        )
    elif model.num_classes != contract.num_classes:
        contract = derive(contract, num_classes=model.num_classes, labels=None, status="new-head")
    stamp(model, contract)
    return model


def open_model(model: NameOrFolder, pretrained: bool = True, **kwargs: Any) -> TimmModel:
    """Any timm model in eval mode, with its origin recorded."""
    name = timm_name(model)
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    if name in _DINOV2:
        return _stamped(_create_dinov2(name, pretrained, kwargs), name, pretrained).eval()
    cfg = pretrained_cfg_of(name)
    if is_ours(cfg["architecture"]):
        return create(name, pretrained=pretrained, **kwargs).eval()
    if pretrained and cfg.get("source"):
        return _create_from_folder(name, cfg, kwargs).eval()
    return _stamped(_create_by_timm(name, cfg, pretrained, kwargs), name, pretrained).eval()


def as_model(model: ModelLike) -> nn.Module:
    """The timm model for a registry name, a folder, `hf-hub:REPO` or a live model.

    A name gives its pretrained weights in eval mode. A live model is unwrapped, not copied: it is
    still the caller's.
    """
    if isinstance(model, nn.Module):
        return bare(model)
    if isinstance(model, str | os.PathLike):
        return open_model(model)
    holds_model = isinstance(getattr(model, "model", None), nn.Module)
    hint = " Pass its .model." if holds_model else ""
    raise HybridsError(
        f"A model is a name, a folder or a timm model, not a {type(model).__name__}.{hint}"
    )


def _folder_on_disk(name: str) -> Path | None:
    """The Hub folder behind a timm name, unless it lies on the Hub or there is none."""
    source, _, place = name.partition(":")
    if place:
        return Path(place) if source == "local-dir" else None
    record = record_of(pretrained_cfg_of(name))
    return local_folder(record) if record else None


def model_sources(model: ModelLike) -> tuple[Path, ...]:
    """The local files that a model is read from, for the guard against overwriting an input."""
    if not isinstance(model, str | os.PathLike):
        return ()
    folder = _folder_on_disk(timm_name(model))
    if folder is None:
        return ()
    files = [folder / name for name in FOLDER.renews if (folder / name).is_file()]
    if folder / WEIGHTS not in files:
        endings = (*WEIGHT_SUFFIXES, SHARD_INDEX)
        files += sorted(file for file in folder.iterdir() if file.name.endswith(endings))
    return tuple(files)


def require_weights(model: nn.Module, classifier: bool = False) -> Contract:
    """The contract of a model that is fit to be run on real data."""
    contract = origin_of(model).contract
    if contract.status == "untrained" or (classifier and contract.status == "new-head"):
        part = "weights" if contract.status == "untrained" else "head"
        raise HybridsError(
            f"{contract.name} has untrained {part}, so its outputs are random; "
            "run `timm-hybrids fit` first."
        )
    if classifier and not contract.num_classes:
        raise HybridsError(
            f"{contract.name} has no classifier; give it one with `timm-hybrids fit` or `probe`."
        )
    return contract
