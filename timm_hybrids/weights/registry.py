"""One record per weight tag. It feeds `pretrained_cfg`, contract.json, the card and `list`."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ..contracts import PHOTOS, Contract, Metric, Preprocessing, share_of_images
from .contract_file import read_contract
from .filenames import CONTRACT
from .timm_types import PretrainedCfg

SHIPPED = Path(__file__).parent / "shipped"
IMAGENET = "ImageNet-1k"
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
_PUBLISHED_NOTES = (
    "The licence is that of the publisher's repository, which states none for the weights.",
    "The link and the published file are untested; "
    "the loader is tested on a file of the same layout.",
)


@dataclass(frozen=True)
class Record:
    """A tag's contract and the way to its weights. Without any way, they are installed by hand.

    Args:
        summary: The contract, less ImageNet's labels, which are too slow to read on import.
        url: Where the weights are downloaded from.
        folder: The Hub folder that ships them.
        graft: timm's name of the CNN that they are made from.
        layout: The name of the layout of the publisher's file.
        epochs: How long they were trained, where that tells them from another published file.
    """

    summary: Contract
    url: str | None = None
    folder: Path | None = None
    graft: str | None = None
    layout: str | None = None
    epochs: int | None = None

    @property
    def contract(self) -> Contract:
        if self.summary.training_data == IMAGENET:
            return replace(self.summary, labels=tuple(imagenet_labels().values()))
        return self.summary


@cache
def imagenet_labels() -> dict[str, str]:
    """Class names by WordNet id, in the order of the head. A name that two share gets the id."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    names = {synset: info.label_name_to_description(synset) for synset in info.label_names()}
    counts = Counter(names.values())
    return {
        synset: name if counts[name] == 1 else f"{name} ({synset})"
        for synset, name in names.items()
    }


def _reported(top1: float, top5: float) -> tuple[Metric, ...]:
    data = f"{IMAGENET} validation"
    return (
        share_of_images("top-1 accuracy", top1, data, "reported", 50_000),
        share_of_images("top-5 accuracy", top5, data, "reported", 50_000),
    )


def trained_on_imagenet(contract: Contract) -> Contract:
    """The contract with ImageNet's name, domain and terms."""
    return replace(
        contract,
        training_data=IMAGENET,
        domain=PHOTOS,
        data_terms="ImageNet's terms allow non-commercial research and education only",
    )


def _imagenet_contract(architecture: str, preprocessing: Preprocessing) -> Contract:
    contract = Contract(
        architecture=architecture,
        preprocessing=preprocessing,
        num_classes=1000,
        status="trained",
        license="apache-2.0",
    )
    return trained_on_imagenet(contract)


def _easycv(size: str, top1: float, top5: float) -> Record:
    place = f"{_EASYCV}/edge{size}/ClsEvaluator_neck_top1_best.pth"
    contract = replace(
        _imagenet_contract(f"edgevit_{size}", Preprocessing()),
        tag="easycv_in1k",
        source=f"http://{place}",
        metrics=_reported(top1, top5),
        notes=("Trained and published by Alibaba's EasyCV.", *_PUBLISHED_NOTES),
    )
    # EasyCV's own address has `http`, over which anyone on the way could swap the weights.
    return Record(contract, url=f"https://{place}", layout="EasyCV")


def _ceit(width: str, side: int, top1: float, top5: float) -> Record:
    notes = ["Trained and published by the authors of CeiT.", *_PUBLISHED_NOTES]
    epochs = None
    if width == "base":
        epochs = 150
        notes.append(
            "The authors list two base checkpoints: "
            "this is the one of 150 epochs, not that of 100 (81.9%)."
        )
    contract = replace(
        _imagenet_contract(f"ceit_{width}_patch16_{side}", Preprocessing(size=(side, side))),
        tag="in1k",
        source=_CEIT_DRIVE,
        metrics=_reported(top1, top5),
        notes=tuple(notes),
    )
    return Record(contract, layout="CeiT", epochs=epochs)


def _graft(depth: int) -> Record:
    cnn = f"resnet{depth}.a1_in1k"
    note = f"The transformer blocks are untrained: the model starts as the exact function of {cnn}."
    contract = replace(
        _imagenet_contract(f"hybrid_vit_r{depth}_224", Preprocessing(crop_pct=0.95)),
        tag="graft_a1_in1k",
        source=f"grafted from timm/{cnn}",
        parent=f"hf-hub:timm/{cnn}",
        parent_license="apache-2.0",
        notes=(note,),
    )
    return Record(contract, graft=cnn)


def _shipped() -> list[Record]:
    contract_files = sorted(SHIPPED.glob(f"*/{CONTRACT}"))
    return [Record(read_contract(file), folder=file.parent) for file in contract_files]


RECORDS = {
    record.summary.name: record
    for record in (
        _easycv("xxs", top1=0.7518, top5=0.9219),
        _easycv("xs", top1=0.7762, top5=0.9347),
        _easycv("s", top1=0.8030, top5=0.9530),
        _ceit("tiny", 224, top1=0.764, top5=0.934),
        _ceit("small", 224, top1=0.820, top5=0.959),
        _ceit("base", 224, top1=0.825, top5=0.956),
        _ceit("tiny", 384, top1=0.788, top5=0.947),
        _ceit("small", 384, top1=0.833, top5=0.965),
        _graft(18),
        _graft(50),
        *_shipped(),
    )
}


def records_of(architecture: str) -> list[Record]:
    """The default comes first, which is how timm knows it."""
    records = [record for record in RECORDS.values() if record.summary.architecture == architecture]
    if len(records) > 1:
        records.sort(key=lambda record: record.summary.tag != DEFAULT_TAGS[architecture])
    return records


def record_of(cfg: PretrainedCfg) -> Record | None:
    """The record of the tag that a `pretrained_cfg` names, if it is one of ours."""
    return RECORDS.get(f"{cfg['architecture']}.{cfg.get('tag')}")
