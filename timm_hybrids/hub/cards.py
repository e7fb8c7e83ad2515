"""Model cards, written from the contract alone."""

from collections.abc import Sequence

from huggingface_hub import ModelCard

from ..contracts import BALANCED, UNKNOWN, Contract, Metric
from ..output.markup import code, table, text
from .metadata import metadata
from .paths import without_paths
from .resolve import is_ours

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


def _embedding_snippet(contract: Contract, name: str) -> str:
    height, width = contract.preprocessing.size
    return "\n".join(
        [
            "import timm_hybrids",
            "from PIL import Image",
            "",
            f"images = [Image.new('L', ({width}, {height}), 128)]  # yours: images, paths, a folder or an array",
            f"output = timm_hybrids.embed({name!r}, images)",
            "print(output.shape)",
        ]
    )


def _use(contract: Contract, name: str, pretrained: bool) -> str:
    place = " Run this inside the model's folder." if name == "local-dir:." else ""
    needs = f"Needs timm and timm_hybrids.{place}"
    if not contract.embedding:
        return f"{needs}\n\n" + code(_snippet(contract, name, pretrained), "python")
    classifier = f"timm.create_model({name!r}, pretrained=True, num_classes=5)"
    return (
        f"{needs}\n\n{code(_embedding_snippet(contract, name), 'python')}\n\n"
        f"To classify, train on labelled images with `timm-hybrids fit`, or fine-tune `{classifier}` yourself."
    )


def _labels(contract: Contract) -> str | None:
    if not contract.num_classes:
        return None
    if not contract.labels:
        return f"{contract.num_classes} outputs, whose names are unknown."
    if len(contract.labels) > 50:
        return f"{len(contract.labels)} classes; `timm_hybrids.contract(model).labels` has them in order."
    return table(("Output", "Label"), enumerate(contract.labels))


def _embedding(contract: Contract) -> str | None:
    if not contract.embedding:
        return None if contract.num_classes else "These weights have no classifier: the output is an embedding."
    rows = [(tap.level, f"{tap.pool}×{tap.pool}", f"{tap.weight:g}") for tap in contract.embedding]
    return (
        "`timm_hybrids.embed` takes these maps of `forward_intermediates`, averages each to its grid, scales it to "
        "its length and joins them. Calling the model gives its last level alone.\n\n"
    ) + table(("Level", "Grid", "Length"), rows)


def _score(metric: Metric) -> str:
    interval = " (95% interval {:.1%} to {:.1%})".format(*metric.interval) if metric.interval else ""
    return f"{metric.value:.2%}{interval}"


def _results(contract: Contract, pictures: Sequence[str]) -> str:
    origins = {"reported": "reported by whoever trained it", "measured": "measured with timm_hybrids"}
    rows = [
        (score.name, _score(score), score.data, origins[score.origin])
        for metric in contract.metrics
        for score in (metric, *metric.details)
    ]
    parts = [table(("Metric", "Value", "Data", "Origin"), rows) if rows else f"Scores are {UNKNOWN}."]
    if any(name == BALANCED for name, *_ in rows):
        parts.append("Balanced accuracy is the mean recall of the classes. Recalls are given for the worst ones only.")
    return "\n\n".join([*parts, *(f"![{picture.partition('.')[0]}]({picture})" for picture in pictures)])


def _limits(contract: Contract) -> str:
    domain = text(contract.domain)
    if contract.num_classes:
        limits = (
            f"For classifying images like the training data (domain: {domain}), and as a start for fine-tuning. "
            "Other channels, sizes, polarity or subjects can give confident wrong answers; "
            "`timm-hybrids check` looks for that."
        )
    else:
        limits = (
            f"For embedding images (domain: {domain}), and as a start for training a classifier. "
            "How well it tells your classes apart shows only on your own labelled images."
        )
    limits += " It is not validated for medical or safety decisions."
    if contract.preprocessing.channels != 1:
        return limits
    if is_ours(contract.architecture):
        pipeline = "transformers' `pipeline` feeds RGB to every model; loaded there, this one turns it grey again."
    else:
        pipeline = "transformers' `pipeline` feeds RGB to every model and fails on this one."
    auto_model = "AutoModelForImageClassification" if contract.num_classes else "AutoModel"
    return (
        f"{limits}\n\n{pipeline} For a saved folder, `AutoImageProcessor.from_pretrained(folder)(image.convert('L'))` "
        f"gives the input for `{auto_model}.from_pretrained(folder)`."
    )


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


def card(
    contract: Contract, name: str, pretrained: bool = True, pictures: Sequence[str] = (), samples: Sequence[str] = ()
) -> ModelCard:
    """`name` is what the snippet passes to `timm.create_model`. `pictures` show results, and `samples` the data."""
    contract = without_paths(contract)
    facts = {
        "Architecture": contract.architecture,
        "Training data": contract.training_data,
        "Licence of the weights": contract.license,
        "Terms of the data": contract.data_terms,
        "Source": contract.source,
        "Parent": contract.parent or "none recorded",
        "Checksum": contract.checksum,
    }
    sections = {
        "Use": _use(contract, name, pretrained),
        "Preprocessing": _preprocessing(contract),
        "Labels": _labels(contract),
        "Embedding": _embedding(contract),
        "Results": _results(contract, pictures),
        "Reproduce": contract.command and code(contract.command, "sh"),
        "Intended use and limits": _limits(contract),
        "Citation": _citation(contract.architecture),
    }
    parts = [
        f"---\n{metadata(contract).to_yaml()}\n---",
        f"# {text(contract.name)}",
        _STATUS.get(contract.status),
        *map(text, contract.notes),
        *(f"![Samples of the training data]({path})" for path in samples),
        table(("Fact", "Value"), facts.items()),
        *(f"## {heading}\n\n{body}" for heading, body in sections.items() if body),
    ]
    return ModelCard("\n\n".join(filter(None, parts)) + "\n")
