"""The builder of every family: cfgs from the records, strict loading, and the weights' origin."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from timm.layers import to_2tuple
from timm.models import (
    DefaultCfg,
    VisionTransformer,
    build_model_with_cfg,
    generate_default_cfgs,
    resolve_pretrained_cfg,
)
from torch import Tensor, nn

from .. import _timm
from ..contracts import Contract, Preprocessing
from ..errors import QUIET_LOADING, DomainShiftWarning, HybridsError
from ..weights.checkpoint import sha256
from ..weights.configs import cfg_fields, sync_cfg
from ..weights.fetch import CacheDir, required_hub_file
from ..weights.filenames import WEIGHTS
from ..weights.find import other_weights, tag_weights
from ..weights.folders import Weights
from ..weights.graft import graft
from ..weights.key_maps import find_layout, translate
from ..weights.lineage import derive, untagged, with_preprocessing
from ..weights.load_state import head_weight, input_channels, load_into, without_unread
from ..weights.provenance import Origin, stamp
from ..weights.registry import GREY_24, IMAGENET, Record, record_of, records_of
from ..weights.state_dicts import require_finite
from ..weights.timm_types import PretrainedCfg, TimmModel
from .first_use import check_first_use
from .guard import InputGuard, contract_mismatches

TAKES_RGB = "takes_rgb"
_OUTSIDE_BUILDER = 6  # The stack level of a warning about the weights that are being loaded.


class Loadable(nn.Module):
    """A model whose `load_state_dict` takes the published layouts too.

    timm's `checkpoint_path=` and `--initial-checkpoint` call that method directly.
    """

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> Any:
        require_finite(state_dict)
        layout = find_layout(state_dict)
        if layout:
            state_dict = translate(state_dict, layout)
        return super().load_state_dict(without_unread(self, state_dict), strict, assign)


def _tag_fields(record: Record) -> PretrainedCfg:
    return {
        **cfg_fields(record.summary),
        "url": record.url,
        "file": str(record.folder / WEIGHTS) if record.folder else None,
        "hf_hub_id": f"timm/{record.graft}" if record.graft else None,
    }


def make_cfgs(
    architectures: Mapping[str, Mapping[str, object]], **shared: object
) -> dict[str, DefaultCfg]:
    """timm's `default_cfgs`: one for each tag, or a bare one where there are no weights."""
    cfgs = {}
    for name, fields in architectures.items():
        cfg = {**shared, **fields}
        if name.endswith("_24"):
            cfg = {**GREY_24.to_cfg(), "num_classes": 10, **cfg}
        records = records_of(name)
        for record in records:
            cfgs[record.summary.name] = {**cfg, **_tag_fields(record)}
        if not records:
            cfgs[name] = cfg
    return generate_default_cfgs(cfgs)


def refuse_unused(
    given: Mapping[str, object], preset: Mapping[str, object], names: Sequence[str], reason: str
) -> None:
    """Raise if the caller sets one of these arguments, which would have no effect.

    A stored model passes all the arguments that it was built with, and must still open. So a
    folder's arguments are let through, and so are values that the variant's `preset` has anyway.
    """
    stored_cfg = given.get("pretrained_cfg")
    if isinstance(stored_cfg, Mapping) and stored_cfg.get("source"):
        return
    for name in names:
        value = given.get(name)
        if isinstance(value, list):  # JSON has no tuples.
            value = tuple(value)
        if value is not None and value != preset.get(name):
            raise HybridsError(f"{name} has no effect {reason}; leave it out.")


def outer_guard(model: nn.Module) -> InputGuard | None:
    """The guard that sees the caller's input. That of an inner backbone sees it preprocessed."""
    return next((module for module in model.modules() if isinstance(module, InputGuard)), None)


def _has_classifier(tensors: Mapping[str, Tensor], cfg: PretrainedCfg) -> bool:
    """False for an architecture whose outputs come from no such layer, and so cannot change."""
    return bool(cfg.get("classifier")) or head_weight(tensors, cfg) is not None


def _stored_contract(weights: Weights, cfg: PretrainedCfg) -> Contract:
    """The weights' contract, with the classes and channels that the tensors really have."""
    contract = weights.contract
    head = head_weight(weights.tensors, cfg)
    classes = 0 if head is None else len(head)
    if classes != contract.num_classes and _has_classifier(weights.tensors, cfg):
        contract = replace(contract, num_classes=classes, labels=None)
    channels = input_channels(weights.tensors, cfg)
    if channels:
        contract = replace(contract, preprocessing=contract.preprocessing.for_input(channels))
    return contract


def _with_other_head(contract: Contract, stored: Contract, classes: int) -> Contract:
    """The contract of stored weights under a fresh head of so many classes, or under none."""
    if classes:
        status = "untrained" if stored.status == "untrained" else "new-head"
        contract = derive(contract, status=status, num_classes=classes, labels=None)
    else:
        contract = untagged(contract, status=stored.status, num_classes=0, labels=None)
    return replace(contract, notes=stored.notes, embedding=stored.embedding)


def _warn_if_unsuited(stored: Contract, preprocessing: Preprocessing) -> None:
    if QUIET_LOADING.get():
        return
    if stored.status == "untrained":
        warnings.warn(
            f"These {stored.architecture} weights were saved untrained: they are random.",
            stacklevel=_OUTSIDE_BUILDER,
        )
    elif not stored.preprocessing.assumed:
        for message in contract_mismatches(stored, preprocessing.input_size):
            warnings.warn(
                f"{message} Fine-tune it, or use timm_hybrids.adapt.",
                DomainShiftWarning,
                stacklevel=_OUTSIDE_BUILDER,
            )


def load_weights(model: TimmModel, weights: Weights, size: tuple[int, int] | None) -> None:
    """Load strictly into any timm model, and record the contract that results.

    `size` is the image size that the model was built for, if that was given.
    """
    cfg = model.pretrained_cfg
    stored = _stored_contract(weights, cfg)
    head_was_loaded = load_into(model, weights.tensors, cfg, stored.preprocessing.size)

    contract = stored
    preprocessing = stored.preprocessing.for_input(model.in_chans, size)
    if preprocessing != stored.preprocessing:
        contract = with_preprocessing(stored, preprocessing)
    either_has_head = model.num_classes or stored.num_classes
    if either_has_head and not head_was_loaded and _has_classifier(model.state_dict(), cfg):
        contract = _with_other_head(contract, stored, model.num_classes)
    if next(model.parameters()).is_meta:
        warnings.warn(
            "The meta device holds no values, so the pretrained weights were not loaded.",
            stacklevel=_OUTSIDE_BUILDER - 1,
        )
        contract = derive(contract, labels=None)

    # A shift reference holds only for the very model that it was made with.
    stamp(model, contract, weights.reference if contract is stored else None)
    _warn_if_unsuited(stored, preprocessing)
    guard = outer_guard(model)
    if guard:
        guard.watch(preprocessing)
    sync_cfg(cfg, contract)


def _as_stated(weights: Weights, overlay: Mapping[str, object]) -> Weights:
    """What the caller states about the preprocessing outranks the contract."""
    origin = Origin(weights.contract, reference=weights.reference)
    origin = origin.with_preprocessing(weights.contract.preprocessing.with_cfg(overlay))
    return replace(weights, contract=origin.contract, reference=origin.reference)


@dataclass(frozen=True)
class _Start:
    """What a model starts from: stored weights, a graft of a CNN, or else random weights."""

    weights: Weights | None = None
    graft: Record | None = None


def _pretrained_start(cfg: PretrainedCfg, cache_dir: CacheDir) -> _Start:
    other = other_weights(cfg, cache_dir)
    if other:
        return _Start(weights=other)
    record = record_of(cfg)
    if record is None:
        raise HybridsError(
            f"No pretrained weights exist for {cfg['architecture']}; train it with "
            "`timm-hybrids fit`, or pass pretrained=False for random ones."
        )
    weights = tag_weights(record, cache_dir)
    if weights is None:
        return _Start(graft=record)
    if record.summary.training_data == IMAGENET:
        check_first_use(record, weights.contract.checksum, lambda _: weights)
    return _Start(weights=weights)


def _grafted_weights(model: nn.Module, record: Record, cache_dir: CacheDir) -> Weights:
    cnn_file = required_hub_file(f"timm/{record.graft}", WEIGHTS, cache_dir)
    check_first_use(record, sha256(cnn_file), lambda stock: graft(stock, record, cnn_file))
    return graft(model, record, cnn_file)


def _record_untrained(model: TimmModel, variant: str, size: tuple[int, int] | None) -> None:
    contract = Contract(
        architecture=variant,
        preprocessing=Preprocessing.from_cfg(model.pretrained_cfg).for_input(model.in_chans, size),
        num_classes=model.num_classes,
        status="untrained",
    )
    stamp(model, contract)
    sync_cfg(model.pretrained_cfg, contract)


def _feature_cfg(model_cls: type, kwargs: Mapping[str, object]) -> dict[str, object]:
    """How timm is to wrap the model under `features_only`."""
    if kwargs.get("out_indices") is not None and not kwargs.get("features_only"):
        raise HybridsError("out_indices has no effect without features_only=True; leave it out.")
    feature_cfg = {"feature_cls": "getter", "out_indices": kwargs.get("out_indices")}
    rebuilds_model = kwargs.get("feature_cls") in ("dict", "list", "hook")
    if rebuilds_model and not issubclass(model_cls, VisionTransformer):
        feature_cfg["flatten_sequential"] = True
    return feature_cfg


def _spell_out_indices(feature_cfg: dict[str, object], model: TimmModel) -> None:
    """Of timm's wrappers, only the getter takes a count or None."""
    wanted = feature_cfg["out_indices"]
    if hasattr(model, "feature_info") and not isinstance(wanted, Sequence):
        feature_cfg["out_indices"], _ = _timm.feature_take_indices(len(model.feature_info), wanted)


def _first_conv(model: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if isinstance(module, nn.Conv2d))


def build(
    model_cls: type,
    variant: str,
    pretrained: bool,
    before_format_3: Mapping[str, object] | None = None,
    /,
    **kwargs: Any,
) -> Any:
    """Build through timm, but load here, since timm's loader turns lenient when the head changes.

    `before_format_3` holds the constructor arguments that older folders need and do not state.
    """
    overlay = kwargs.pop("pretrained_cfg_overlay", None) or {}
    timm_cfg = resolve_pretrained_cfg(variant, kwargs.pop("pretrained_cfg", None), dict(overlay))
    cfg = timm_cfg.to_dict()
    is_folder = bool(cfg.get("source"))
    cache_dir = kwargs.pop("cache_dir", None)
    if not kwargs.pop("pretrained_strict", True):
        raise HybridsError("pretrained_strict cannot be False: weights load whole or not at all.")
    # A folder's config asks for this on behalf of transformers. Opened by timm, it stays strict.
    takes_rgb = kwargs.pop(TAKES_RGB, False) and not is_folder
    feature_cfg = _feature_cfg(model_cls, kwargs)
    kwargs.pop("out_indices", None)

    start = _pretrained_start(cfg, cache_dir) if pretrained else _Start()
    implied_args: Mapping[str, object] = {}
    if start.weights:
        if is_folder and start.weights.format_version < 3:
            implied_args = before_format_3 or {}
        stored = _stored_contract(_as_stated(start.weights, overlay), cfg)
        stored_args = {"num_classes": stored.num_classes, "in_chans": stored.preprocessing.channels}
        kwargs = {**stored_args, **implied_args, **kwargs}
        timm_cfg = replace(timm_cfg, input_size=stored.preprocessing.input_size)
    cfg.pop("state_dict", None)  # The model keeps the cfg, and must not keep these tensors alive.

    def construct(**args: object) -> nn.Module:
        """timm calls this in place of the class, and wraps what it returns for `features_only`."""
        model = model_cls(**args)
        _timm.note_model_args(model, **implied_args)
        _spell_out_indices(feature_cfg, model)
        if cfg["first_conv"]:  # Another backbone or stem moves it.
            cfg["first_conv"] = _first_conv(model)
        model.pretrained_cfg = cfg
        guard = outer_guard(model)
        if guard and takes_rgb:
            guard.takes_rgb = True

        size = to_2tuple(args["img_size"]) if args.get("img_size") else None
        weights = _grafted_weights(model, start.graft, cache_dir) if start.graft else start.weights
        if weights:
            load_weights(model, _as_stated(weights, overlay), size)
        else:
            _record_untrained(model, variant, size)
        return model

    model = build_model_with_cfg(
        construct, variant, False, pretrained_cfg=timm_cfg, feature_cfg=feature_cfg, **kwargs
    )
    if kwargs.get("features_only"):
        if isinstance(model, _timm.FeatureGetterNet):
            model.set_grad_checkpointing = model.model.set_grad_checkpointing
        cfg = {name: cfg[name] for name in cfg if name not in ("num_classes", "classifier")}
    model.pretrained_cfg = model.default_cfg = cfg
    return model
