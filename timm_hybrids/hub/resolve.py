"""From what a user types as MODEL to a contract or a model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from timm.layers import to_2tuple
from torch import nn

from .. import _timm
from ..contracts import PHOTOS, Contract, Preprocessing, derive
from ..errors import HybridsError, suggest
from ..models import ARCHITECTURES
from ..models.builder import load_weights
from ..models.seeding import seeded
from ..weights.checkpoint import read_checkpoint
from ..weights.configs import contract_from_cfg
from ..weights.fetch import hub_file, hub_reason, local_folder, required_hub_file
from ..weights.filenames import CONFIG, SHARD_INDEX, WEIGHT_SUFFIXES, WEIGHTS
from ..weights.find import folder_weights
from ..weights.folders import Folder
from ..weights.key_maps import from_transformers_dinov2
from ..weights.provenance import bare, origin_of, stamp
from ..weights.registry import RECORDS
from .layout import FOLDER

Spec = str | os.PathLike[str]
ModelLike = Spec | nn.Module

# Published in transformers' layout, with no timm config.
_DINOV2 = {
    f"hf-hub:facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2"
    for size in ("small", "base", "large")
}


def is_ours(architecture: str) -> bool:
    return architecture in (*ARCHITECTURES, "grey_adapter", "branched_classifier", "patch_detector")


def timm_name(spec: Spec) -> str:
    """The name that `timm.create_model` takes."""
    name = os.fspath(spec)
    if name.startswith(("hf-hub:", "hf_hub:")) or f"hf-hub:{name}" in _DINOV2:
        return "hf-hub:" + name.rpartition(":")[2]
    path = Path(name.removeprefix("local-dir:"))
    architecture, _, tag = name.partition(".")
    if isinstance(spec, str) and timm.is_model(architecture) and "/" not in name:
        if (path / CONFIG).is_file():
            raise HybridsError(
                f"{name} is both a model's name and a folder here; write ./{name} for the folder."
            )
        tagged = timm.list_models(architecture + ".*", include_tags=True)
        if tag and name not in tagged:
            raise HybridsError(
                f"{architecture} has no weights tagged {tag}.{suggest(name, tagged)}"
            )
        return name
    if (path / CONFIG).is_file():
        return f"local-dir:{path}"
    if name and path.exists():
        raise HybridsError(
            f"{path} is no Hub folder (it has no {CONFIG}); run `timm-hybrids convert` on a checkpoint."
        )
    hint = suggest(name, timm.list_models()) or (
        f" For the Hub, write hf-hub:{name}." if name.count("/") == 1 else ""
    )
    raise HybridsError(f"No such model or folder: {name}.{hint}")


def config_of(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `pretrained_cfg` and the stored constructor arguments behind a timm name."""
    source, _, place = name.partition(":")
    if not place:
        cfg = timm.get_pretrained_cfg(name)
        return {**(cfg.to_dict() if cfg else {}), "architecture": name.partition(".")[0]}, {}
    if source == "hf-hub" and hub_file(place, CONFIG) is None:
        raise HybridsError(f"{place} has no {CONFIG}, so it is no timm model.")
    load = (
        timm.models.load_model_config_from_hf
        if source == "hf-hub"
        else _timm.load_model_config_from_path
    )
    try:
        cfg, architecture, args = load(place)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HybridsError(f"The {CONFIG} of {place} is no timm config ({error!r}).") from error
    if not timm.is_model(architecture):
        raise HybridsError(
            f"{place} needs the architecture {architecture}; upgrade timm and timm_hybrids."
        )
    return {**cfg, "architecture": architecture}, args


def _named_contract(name: str) -> Contract:
    if name in _DINOV2:
        facts: dict[str, Any] = {
            "training_data": "LVD-142M",
            "domain": PHOTOS,
            "license": "apache-2.0",
        }
        return Contract(_DINOV2[name], Preprocessing(), 0, status="trained", source=name, **facts)
    cfg, _ = config_of(name)
    if cfg.get("source"):
        return Folder(cfg).contract()
    if record := RECORDS.get(f"{cfg['architecture']}.{cfg.get('tag')}"):
        folder = local_folder(record)
        return Folder({"file": folder}).contract() if folder else record.contract
    if any(cfg.get(key) for key in ("url", "file", "hf_hub_id")):
        return replace(contract_from_cfg(cfg), status="trained")
    return Contract(
        cfg["architecture"],
        Preprocessing.from_cfg(cfg),
        cfg.get("num_classes", 0),
        status="untrained",
    )


def contract(model: ModelLike) -> Contract:
    """What a model's weights expect, where they came from and what may be done with them.

    Args:
        model: A registry name, which stands for its pretrained weights; a Hub folder; `hf-hub:REPO`; or a model,
            whose contract says whether it has changed since it was loaded.

    Example:
        >>> contract("ceit_nano_24").license
        'apache-2.0'
    """
    if isinstance(model, str | os.PathLike):
        return _named_contract(timm_name(model))
    return origin_of(as_model(model)).contract


def create(name: str, **kwargs: Any) -> Any:
    """`timm.create_model`, with random numbers of its own and a one-line error for arguments that are refused."""
    try:
        with seeded():
            return timm.create_model(name, **kwargs)
    except HybridsError:
        raise
    except (
        Exception
    ) as error:  # timm downloads too, and the HTTP client's errors share no base class.
        raise HybridsError(f"Cannot build {name}: {hub_reason(error)}.") from error


def open_model(spec: Spec, pretrained: bool = True, **kwargs: Any) -> Any:
    """Any timm model in eval mode, with its origin recorded."""
    name = timm_name(spec)
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    if name in _DINOV2:
        model = create(_DINOV2[name], **kwargs)
        if pretrained:
            stored = read_checkpoint(required_hub_file(name.removeprefix("hf-hub:")))
            model.load_state_dict(from_transformers_dinov2(stored.tensors))
    else:
        cfg, _ = config_of(name)
        if is_ours(cfg["architecture"]):
            return create(name, pretrained=pretrained, **kwargs).eval()
        if pretrained and cfg.get("source"):
            model = create(name, **kwargs)
            weights = folder_weights(cfg)
            load_weights(model, weights, kwargs.get("img_size") and to_2tuple(kwargs["img_size"]))
            return model.eval()
        model = create(name, pretrained=pretrained, **kwargs)
    known = _named_contract(name)
    if not pretrained:
        known = Contract(
            known.architecture, known.preprocessing, model.num_classes, status="untrained"
        )
    elif model.num_classes != known.num_classes:
        known = derive(known, num_classes=model.num_classes, labels=None, status="new-head")
    stamp(model, known)
    return model.eval()


def as_model(model: ModelLike) -> Any:
    """The timm model for a registry name, a folder, `hf-hub:REPO` or a live model.

    A name gives its pretrained weights in eval mode. A live model is unwrapped, not copied: it is still the caller's.
    """
    if isinstance(model, nn.Module):
        return bare(model)
    if not isinstance(model, str | os.PathLike):
        hint = " Pass its .model." if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise HybridsError(
            f"A model is a name, a folder or a timm model, not a {type(model).__name__}.{hint}"
        )
    return open_model(model)


def model_sources(model: ModelLike) -> tuple[Path, ...]:
    """The local files that a model is read from, for the guard against overwriting an input."""
    if not isinstance(model, str | os.PathLike):
        return ()
    kind, _, place = (name := timm_name(model)).partition(":")
    cfg = None if place else timm.get_pretrained_cfg(name)
    record = cfg and RECORDS.get(f"{name.partition('.')[0]}.{cfg.tag}")
    folder = Path(place) if kind == "local-dir" else record and local_folder(record)
    if not folder:
        return ()
    known = [folder / file for file in FOLDER.renews if (folder / file).is_file()]
    if folder / WEIGHTS in known:
        return tuple(known)
    return (
        *known,
        *(file for file in folder.iterdir() if file.name.endswith((*WEIGHT_SUFFIXES, SHARD_INDEX))),
    )


def require_weights(model: nn.Module, classifier: bool = False) -> Contract:
    """The contract of a model that is fit to be run on real data."""
    known = origin_of(model).contract
    if known.status == "untrained" or (classifier and known.status == "new-head"):
        part = "weights" if known.status == "untrained" else "head"
        raise HybridsError(
            f"{known.name} has untrained {part}, so its outputs are random; run `timm-hybrids fit` first."
        )
    if classifier and not known.num_classes:
        raise HybridsError(
            f"{known.name} has no classifier; give it one with `timm-hybrids fit` or `probe`."
        )
    return known
