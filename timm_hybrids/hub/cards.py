"""Model cards, written from the contract alone."""

import re
from collections.abc import Sequence

from huggingface_hub import ModelCard, ModelCardData

from ..contracts import UNKNOWN, Contract
from ..markup import code, table, text

_HUB_LICENCES = re.compile(
    r"unknown|other|apache-2\.0|mit|bsd(-[23]-clause)?|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|[al]?gpl-3\.0|gpl-2\.0"
    r"|mpl-2\.0|isc|unlicense|openrail"
)
_HUB_DATASETS = {"ImageNet-1k": "imagenet-1k", "Fashion-MNIST": "zalando-datasets/fashion_mnist"}
_STATUS = {
    "untrained": "**These weights are untrained.** The outputs are random until the model is trained.",
    "new-head": "**The classifier is untrained.** Its outputs are random until the model is fine-tuned.",
    "changed": "**These weights were changed after the model was built.** How they were trained is not recorded.",
    "unknown": "**How these weights were trained is not recorded.**",
}
_PAPERS = {
    "edgevit": (
        "pan2022edgevits",
        "EdgeViTs: Competing Light-weight CNNs on Mobile Devices with Vision Transformers",
        ("Pan, Junting", "ECCV", 2022, "2205.03436"),
    ),
    "ceit": (
        "yuan2021ceit",
        "Incorporating Convolution Designs into Visual Transformers",
        ("Yuan, Kun", "ICCV", 2021, "2103.11816"),
    ),
    "hybrid_vit": (
        "dosovitskiy2021vit",
        "An Image is Worth 16x16 Words: Transformers for Image Recognition at Scale",
        ("Dosovitskiy, Alexey", "ICLR", 2021, "2010.11929"),
    ),
}


def _metadata(contract: Contract) -> ModelCardData:
    licence = contract.license.lower()
    named = None if _HUB_LICENCES.fullmatch(licence) else re.sub(r"[^a-z0-9.]+", "-", licence).strip("-") or "custom"
    task = "image-classification" if contract.num_classes else "image-feature-extraction"
    dataset = _HUB_DATASETS.get(contract.training_data)
    return ModelCardData(
        library_name="timm",
        pipeline_tag=task,
        tags=["timm", "timm-hybrids", task],
        license="other" if named else licence,
        license_name=named,
        datasets=[dataset] if dataset else None,
        base_model=contract.parent and contract.parent.removeprefix("hf-hub:").partition("@")[0],
    )


def _snippet(contract: Contract, name: str, pretrained: bool) -> str:
    height, width = contract.preprocessing.size
    mode = {1: "L", 3: "RGB"}.get(contract.preprocessing.channels)
    lines = ["import timm", "import timm_hybrids", "import torch", *(["from PIL import Image"] if mode else []), ""]
    lines.append(f"model = timm.create_model({name!r}, pretrained={pretrained}).eval()")
    if mode:
        lines += [
            "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
            f"image = Image.new({mode!r}, ({width}, {height}))  # yours: Image.open(path).convert({mode!r})",
            "batch = transform(image)[None]",
        ]
    else:
        lines.append(f"batch = torch.zeros(1, *{contract.preprocessing.input_size})  # yours, normalised as below")
    lines += ["with torch.no_grad():", "    output = model(batch)"]
    if contract.labels:
        return "\n".join([*lines, "print(timm_hybrids.contract(model).labels[output.argmax()])"])
    return "\n".join([*lines, "print(output.shape)"])


def _preprocessing(contract: Contract) -> str:
    known = contract.preprocessing
    resize = {"center": "shorter side, then centre crop", "border": "longer side, then pad with the mean"}
    rows = [
        ("Channels", known.channels),
        ("Size", "{}×{}".format(*known.size)),
        ("Resize", f"{resize.get(known.crop_mode, 'both sides')} (crop_mode {known.crop_mode})"),
        ("crop_pct", known.crop_pct),
        ("Interpolation", known.interpolation),
        ("Value range before normalising", "{:g}..{:g}".format(*known.value_range)),
        ("Mean", ", ".join(f"{value:g}" for value in known.mean)),
        ("Std", ", ".join(f"{value:g}" for value in known.std)),
        ("Behind transparency", known.background),
    ]
    assumed = "**Assumed from the model's family:** the checkpoint does not state it.\n\n" if known.assumed else ""
    return assumed + table(("Step", "Value"), rows)


def _labels(contract: Contract) -> str:
    if not contract.labels:
        return f"{contract.num_classes} outputs, whose names are unknown." if contract.num_classes else "No classifier."
    if len(contract.labels) > 50:
        return f"{len(contract.labels)} classes; `timm_hybrids.contract(model).labels` has them in order."
    return table(("Output", "Label"), enumerate(contract.labels))


def _limits(contract: Contract) -> str:
    limits = (
        f"For classifying images like the training data (domain: {text(contract.domain)}), and as a start for "
        "fine-tuning. Other channels, sizes, polarity or subjects can give confident wrong answers; "
        "`timm-hybrids check` looks for that. It is not validated for medical or safety decisions."
    )
    if contract.preprocessing.channels == 1:
        limits += (
            "\n\ntransformers' `pipeline` feeds RGB to every model and fails on this one. Use `AutoImageProcessor`: "
            "`AutoImageProcessor.from_pretrained(folder)(image.convert('L'))` gives the input for "
            "`AutoModelForImageClassification.from_pretrained(folder)`."
        )
    return limits


def _citation(architecture: str) -> str | None:
    for family, (key, title, (author, venue, year, arxiv)) in _PAPERS.items():
        if architecture.startswith(family):
            fields = {
                "title": title,
                "author": f"{author} and others",
                "booktitle": venue,
                "year": year,
                "eprint": arxiv,
            }
            entries = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
            return code(f"@inproceedings{{{key},\n{entries}}}", "bibtex")
    return None


def card(contract: Contract, name: str, pretrained: bool = True, pictures: Sequence[str] = ()) -> ModelCard:
    """`name` is what the snippet passes to `timm.create_model`."""
    facts = {
        "Architecture": contract.architecture,
        "Training data": contract.training_data,
        "Licence of the weights": contract.license,
        "Terms of the data": contract.data_terms,
        "Source": contract.source,
        "Parent": contract.parent or "none recorded",
        "Checksum": contract.checksum,
    }
    origins = {"reported": "reported by the publisher", "measured": "measured with timm_hybrids"}
    scores = [(metric.name, f"{metric.value:.2%}", metric.data, origins[metric.origin]) for metric in contract.metrics]
    place = " Run this inside the model's folder." if name == "local-dir:." else ""
    results = [table(("Metric", "Value", "Data", "Origin"), scores) if scores else f"Scores are {UNKNOWN}."]
    sections = {
        "Use": f"Needs timm and timm_hybrids.{place}\n\n" + code(_snippet(contract, name, pretrained), "python"),
        "Preprocessing": _preprocessing(contract),
        "Labels": _labels(contract),
        "Results": "\n\n".join([*results, *(f"![{picture.partition('.')[0]}]({picture})" for picture in pictures)]),
        "Reproduce": contract.command and code(contract.command, "sh"),
        "Intended use and limits": _limits(contract),
        "Citation": _citation(contract.architecture),
    }
    parts = [
        f"---\n{_metadata(contract).to_yaml()}\n---",
        f"# {text(contract.name)}",
        _STATUS.get(contract.status),
        *map(text, contract.notes),
        table(("Fact", "Value"), facts.items()),
        *(f"## {heading}\n\n{body}" for heading, body in sections.items() if body),
    ]
    return ModelCard("\n\n".join(filter(None, parts)) + "\n")
