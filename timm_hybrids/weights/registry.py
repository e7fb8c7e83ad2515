"""One record per weight tag. It feeds `pretrained_cfg`, contract.json, the card and `list`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from ..contracts import PHOTOS, Contract, Preprocessing, read_contract, share_of_images
from .filenames import CONTRACT

SHIPPED = Path(__file__).parent / "shipped"
IMAGENET = "ImageNet-1k"
IMAGENET_FACTS: dict[str, Any] = {
    "training_data": IMAGENET,
    "domain": PHOTOS,
    "data_terms": "ImageNet's terms allow non-commercial research and education only",
}
GREY_24 = Preprocessing(
    channels=1, size=(24, 24), mean=(0.5,), std=(0.5,), crop_pct=1.0, crop_mode="border"
)
# What a name without a tag loads. Programs rely on it, so a new tag never displaces one.
DEFAULT_TAGS = {
    "ceit_nano_24": "fashion_mnist",
    "edgevit_nano_24": "fashion_mnist",
    "hybrid_vit_nano_24": "fashion_mnist",
    "hybrid_vit_micro_24": "synthetic",
}

_EASYCV = (
    "pai-vision-data-hz.oss-cn-zhangjiakou.aliyuncs.com/EasyCV/modelzoo/classification/edgevit"
)
_CEIT_DRIVE = "https://drive.google.com/file/d/1S19SQUic9ILBGNkcJTOy74MGoj-JRM4x"
_REPOSITORY_LICENCE = (
    "The licence is that of the publisher's repository, which states none for the weights."
)
_UNTESTED = "The link and the published file are untested; the loader is tested on a file of the same layout."


@dataclass(frozen=True)
class Record:
    """A contract and the way to its weights: a URL, a shipped folder, a CNN to graft, or only the local store."""

    summary: Contract
    url: str | None = None
    folder: Path | None = None
    graft: str | None = None
    layout: str | None = None
    epochs: int | None = None  # Where that tells it from another of the publisher's files.

    @property
    def contract(self) -> Contract:
        """The summary with ImageNet's labels, which are too slow to read while timm is imported."""
        if self.summary.training_data == IMAGENET:
            return replace(self.summary, labels=tuple(imagenet_labels().values()))
        return self.summary


@cache
def imagenet_labels() -> dict[str, str]:
    """Class names by WordNet id, in the order of the head."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    names = {synset: info.label_name_to_description(synset) for synset in info.label_names()}
    counts = Counter(names.values())
    return {
        synset: name if counts[name] == 1 else f"{name} ({synset})"
        for synset, name in names.items()
    }


def _imagenet(
    name: str, source: str, scores: tuple[float, ...], notes: tuple[str, ...], size: int = 224
) -> Contract:
    architecture, tag = name.split(".")
    metrics = zip(("top-1 accuracy", "top-5 accuracy"), scores, strict=False)
    return Contract(
        architecture,
        Preprocessing(size=(size, size)),
        1000,
        tag=tag,
        status="trained",
        license="apache-2.0",
        source=source,
        metrics=tuple(
            share_of_images(metric, value, f"{IMAGENET} validation", "reported", 50_000)
            for metric, value in metrics
        ),
        notes=notes,
        **IMAGENET_FACTS,
    )


def _easycv(size: str, *scores: float) -> Record:
    """EasyCV's own address has `http`. A program does not fetch weights so, since anyone on the way could swap them."""
    place = f"{_EASYCV}/edge{size}/ClsEvaluator_neck_top1_best.pth"
    notes = ("Trained and published by Alibaba's EasyCV.", _REPOSITORY_LICENCE, _UNTESTED)
    contract = _imagenet(f"edgevit_{size}.easycv_in1k", f"http://{place}", scores, notes)
    return Record(contract, url=f"https://{place}", layout="EasyCV")


def _ceit(width: str, size: int, *scores: float) -> Record:
    notes: tuple[str, ...] = (
        "Trained and published by the authors of CeiT.",
        _REPOSITORY_LICENCE,
        _UNTESTED,
    )
    epochs = 150 if width == "base" else None
    if epochs:
        notes += (
            "The authors list two base checkpoints: this is the one of 150 epochs, not that of 100 (81.9%).",
        )
    contract = _imagenet(f"ceit_{width}_patch16_{size}.in1k", _CEIT_DRIVE, scores, notes, size)
    return Record(contract, layout="CeiT", epochs=epochs)


def _graft(depth: int) -> Record:
    cnn = f"resnet{depth}.a1_in1k"
    note = f"The transformer blocks are untrained: the model starts as the exact function of {cnn}."
    contract = _imagenet(
        f"hybrid_vit_r{depth}_224.graft_a1_in1k", f"grafted from timm/{cnn}", (), (note,)
    )
    contract = replace(contract, parent=f"hf-hub:timm/{cnn}", parent_license=contract.license)
    return Record(replace(contract, preprocessing=Preprocessing(crop_pct=0.95)), graft=cnn)


RECORDS = {
    record.summary.name: record
    for record in (
        _easycv("xxs", 0.7518, 0.9219),
        _easycv("xs", 0.7762, 0.9347),
        _easycv("s", 0.8030, 0.9530),
        _ceit("tiny", 224, 0.764, 0.934),
        _ceit("small", 224, 0.820, 0.959),
        _ceit("base", 224, 0.825, 0.956),
        _ceit("tiny", 384, 0.788, 0.947),
        _ceit("small", 384, 0.833, 0.965),
        _graft(18),
        _graft(50),
        *(
            Record(read_contract(path), folder=path.parent)
            for path in sorted(SHIPPED.glob(f"*/{CONTRACT}"))
        ),
    )
}


def records_of(architecture: str) -> list[Record]:
    """The default comes first, which is how timm knows it."""
    records = [record for record in RECORDS.values() if record.summary.architecture == architecture]
    if len(records) > 1:
        records.sort(key=lambda record: record.summary.tag != DEFAULT_TAGS[architecture])
    return records


def record_of(cfg: Mapping[str, Any]) -> Record | None:
    """The record of the tag that a `pretrained_cfg` names, if it is one of ours."""
    return RECORDS.get(f"{cfg['architecture']}.{cfg.get('tag')}")
