"""The builder that every entry point shares: cfgs from the records, strict loading, and the weights' origin."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from timm.layers import to_2tuple
from timm.models import (
    VisionTransformer,
    build_model_with_cfg,
    generate_default_cfgs,
    resolve_pretrained_cfg,
)
from torch import nn

from .. import _timm
from ..contracts import Contract, Preprocessing, cfg_fields, derive, untagged, with_preprocessing
from ..errors import QUIET_LOADING, DomainShiftWarning
from ..weights.checkpoint import sha256
from ..weights.configs import sync_cfg
from ..weights.fetch import CacheDir, required_hub_file
from ..weights.filenames import WEIGHTS
from ..weights.find import find_weights
from ..weights.folders import Weights
from ..weights.graft import graft
from ..weights.key_maps import find_layout, translate
from ..weights.load_state import head_weight, input_weight, load_into, without_unread
from ..weights.provenance import Origin, stamp
from ..weights.registry import GREY_24, IMAGENET, Record, records_of
from ..weights.state_dicts import require_finite
from .first_use import check_first_use
from .guard import InputGuard, contract_mismatches

TAKES_RGB = "takes_rgb"


class Loadable(nn.Module):
    """`checkpoint_path=` and `--initial-checkpoint` call `load_state_dict` directly, so published layouts end here."""

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        require_finite(state_dict)
        layout = find_layout(state_dict)
        tensors = without_unread(self, translate(state_dict, layout) if layout else state_dict)
        return super().load_state_dict(tensors, strict, assign)


def make_cfgs(architectures: Mapping[str, Mapping[str, Any]], **shared: Any) -> Any:
    """timm's `default_cfgs`: one for each weight tag, or a bare one for an architecture without weights."""
    cfgs = {}
    for name, own in architectures.items():
        cfg = {
            **({**GREY_24.to_cfg(), "num_classes": 10} if name.endswith("_24") else {}),
            **shared,
            **own,
        }
        for record in records_of(name):
            cfgs[record.summary.name] = {
                **cfg,
                **cfg_fields(record.summary),
                "url": record.url,
                "file": record.folder and str(record.folder / WEIGHTS),
                "hf_hub_id": record.graft and f"timm/{record.graft}",
            }
        if not records_of(name):
            cfgs[name] = cfg
    return generate_default_cfgs(cfgs)


def _stored_contract(weights: Weights, cfg: Mapping[str, Any]) -> Contract:
    """The weights' contract, with the classes and channels that the tensors really have."""
    contract, head, first = (
        weights.contract,
        head_weight(weights.tensors, cfg),
        input_weight(weights.tensors, cfg),
    )
    classes = 0 if head is None else len(head)
    if classes != contract.num_classes and not contract.detector:
        contract = replace(contract, num_classes=classes, labels=None)
    if first is not None and first.ndim == 4:
        contract = replace(contract, preprocessing=contract.preprocessing.for_input(first.shape[1]))
    return contract


def outer_guard(model: nn.Module) -> InputGuard | None:
    """The guard that sees the caller's input. That of an adapter's backbone sees it normalised once more."""
    return next((module for module in model.modules() if isinstance(module, InputGuard)), None)


def load_weights(model: Any, weights: Weights, size: tuple[int, int] | None) -> None:
    """Load strictly into any timm model, and record the contract that results."""
    cfg = model.pretrained_cfg
    stored = _stored_contract(weights, cfg)
    has_head = load_into(model, weights.tensors, cfg, stored.preprocessing.size)
    wanted = stored.preprocessing.for_input(model.in_chans, size)
    contract = stored if wanted == stored.preprocessing else with_preprocessing(stored, wanted)
    if not has_head and not stored.detector and (model.num_classes or stored.num_classes):
        status = "new-head" if model.num_classes and stored.status != "untrained" else stored.status
        made = derive if model.num_classes else untagged
        contract = made(contract, status=status, num_classes=model.num_classes, labels=None)
        contract = replace(contract, notes=stored.notes, embedding=stored.embedding)
    if next(model.parameters()).is_meta:
        warnings.warn(
            "The meta device holds no values, so the pretrained weights were not loaded.",
            stacklevel=6,
        )
        contract = derive(contract, labels=None)
    stamp(model, contract, weights.reference if contract is stored else None)
    if stored.status == "untrained" and not QUIET_LOADING.get():
        warnings.warn(
            f"These {stored.architecture} weights were saved untrained: they are random.",
            stacklevel=6,
        )
    elif (
        stored.status != "untrained"
        and not stored.preprocessing.assumed
        and not QUIET_LOADING.get()
    ):
        for message in contract_mismatches(stored, wanted.input_size):
            warnings.warn(
                f"{message} Fine-tune it, or use timm_hybrids.adapt.",
                DomainShiftWarning,
                stacklevel=6,
            )
    if guard := outer_guard(model):
        guard.watch(wanted)
    sync_cfg(model.pretrained_cfg, contract)


def _as_stated(weights: Weights, overlay: Mapping[str, Any]) -> Weights:
    """What the caller states about the preprocessing outranks the contract."""
    origin = Origin(weights.contract, reference=weights.reference)
    origin = origin.with_preprocessing(weights.contract.preprocessing.with_cfg(overlay))
    return Weights(weights.tensors, origin.contract, origin.reference)


def _load_pretrained(
    model: Any,
    found: Weights | Record,
    overlay: Mapping[str, Any],
    size: tuple[int, int] | None,
    cache_dir: CacheDir,
) -> None:
    if isinstance(found, Record):
        record, file = found, required_hub_file(f"timm/{found.graft}", WEIGHTS, cache_dir)
        check_first_use(record, sha256(file), lambda stock: graft(stock, record, file))
        found = graft(model, record, file)
    load_weights(model, _as_stated(found, overlay), size)


def build(
    model_cls: type,
    variant: str,
    pretrained: bool,
    before_format_3: Mapping[str, object] | None = None,
    /,
    **kwargs: Any,
) -> Any:
    """Build through timm, but load the weights here: timm's loader turns lenient when the head changes.

    `before_format_3` holds the constructor arguments that older folders need and do not state.
    """
    implied: Mapping[str, object] = {}
    given_cfg, overlay = (
        kwargs.pop("pretrained_cfg", None),
        kwargs.pop("pretrained_cfg_overlay", None) or {},
    )
    resolved = resolve_pretrained_cfg(variant, given_cfg, dict(overlay))
    cfg, cache_dir = resolved.to_dict(), kwargs.pop("cache_dir", None)
    kwargs.pop("pretrained_strict", None)
    # A folder's config asks for this on behalf of transformers. Opened by timm, the model stays strict.
    takes_rgb = kwargs.pop(TAKES_RGB, False) and not cfg.get("source")
    found, record = find_weights(cfg, cache_dir) if pretrained else (None, None)
    if isinstance(weights := found, Weights):
        if record and record.summary.training_data == IMAGENET:
            check_first_use(record, weights.contract.checksum, lambda _: weights)
        stored = _stored_contract(_as_stated(weights, overlay), cfg)
        if cfg.get("source") and weights.format_version < 3:
            implied = before_format_3 or {}
        kwargs = {
            "num_classes": stored.num_classes,
            "in_chans": stored.preprocessing.channels,
            **implied,
            **kwargs,
        }
        resolved = replace(resolved, input_size=stored.preprocessing.input_size)
    features = {"feature_cls": "getter", "out_indices": kwargs.pop("out_indices", None)}
    if kwargs.get("feature_cls") in ("dict", "list", "hook") and not issubclass(
        model_cls, VisionTransformer
    ):
        features["flatten_sequential"] = True
    live_cfg = {name: value for name, value in cfg.items() if name != "state_dict"}

    def construct(**args: Any) -> nn.Module:
        model = model_cls(**args)
        _timm.note_model_args(model, **implied)
        if hasattr(model, "feature_info") and not isinstance(features["out_indices"], Sequence):
            # Of timm's wrappers, only the getter takes a count or None.
            features["out_indices"], _ = _timm.feature_take_indices(
                len(model.feature_info), features["out_indices"]
            )
        size = to_2tuple(args["img_size"]) if args.get("img_size") else None
        if live_cfg["first_conv"]:  # Another backbone or stem moves it.
            live_cfg["first_conv"] = next(
                name for name, part in model.named_modules() if isinstance(part, nn.Conv2d)
            )
        model.pretrained_cfg = live_cfg
        if takes_rgb and (guard := outer_guard(model)):
            guard.takes_rgb = True
        if found is None:
            preprocessing = Preprocessing.from_cfg(cfg).for_input(model.in_chans, size)
            contract = Contract(variant, preprocessing, model.num_classes, status="untrained")
            stamp(model, contract)
            sync_cfg(live_cfg, contract)
        else:
            _load_pretrained(model, found, overlay, size, cache_dir)
        return model

    model = build_model_with_cfg(
        construct, variant, False, pretrained_cfg=resolved, feature_cfg=features, **kwargs
    )
    if kwargs.get("features_only"):
        if isinstance(model, _timm.FeatureGetterNet):
            model.set_grad_checkpointing = model.model.set_grad_checkpointing
        live_cfg = {
            name: value
            for name, value in live_cfg.items()
            if name not in ("num_classes", "classifier")
        }
    model.pretrained_cfg = model.default_cfg = live_cfg
    return model
