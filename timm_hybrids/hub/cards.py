"""Model cards: the YAML header, in the terms that the Hub validates, and what card.md.jinja is filled with."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import jinja2
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..contracts import BALANCED, RECALL, UNKNOWN, Branch, Contract, Metric, Preprocessing
from ..errors import printable
from ..output.markup import code, table, text
from ..weights.registry import RECORDS
from .paths import without_paths
from .resolve import is_ours

Row = tuple[object, ...]
# The ids of https://huggingface.co/docs/hub/repositories-licenses; the Hub refuses a card with any other.
_LICENCES = re.compile(
    r"unknown|other|apache-2\.0|mit|isc|zlib|unlicense|wtfpl|ncsa|postgresql|ms-pl|c-uda|gfdl|pddl|odbl|odc-by"
    r"|bsd(-2-clause|-3-clause(-clear)?)?|bsl-1\.0|afl-3\.0|osl-3\.0|ofl-1\.1|lppl-1\.3c|eupl-1\.[12]|epl-[12]\.0"
    r"|(artistic|ecl|etalab|mpl)-2\.0|agpl-3\.0|gpl(-[23]\.0)?|lgpl(-2\.1|-3\.0|-lr)?"
    r"|cc|cc0-1\.0|cc-by-(2\.5|nd-4\.0)|cc-by(-nc|-nc-sa)?-[234]\.0|cc-by-(sa|nc-nd)-[34]\.0"
    r"|cdla-(sharing-1|permissive-[12])\.0|openmdw-1\.[01]"
    r"|openrail(\+\+)?|(bigscience|creativeml|bigcode)-openrail-m|bigscience-bloom-rail-1\.0"
    r"|llama(2|3(\.[123])?|4)|gemma|grok2-community|apple-(ascl|amlr)|(intel|h)-research"
    r"|deepfloyd-if-license|fair-noncommercial-research-license"
)
_DATASETS = {"ImageNet-1k": "imagenet-1k", "Fashion-MNIST": "zalando-datasets/fashion_mnist"}
_PAPERS = {
    "edgevit": (
        "pan2022edgevits",
        "EdgeViTs: Competing Light-weight CNNs on Mobile Devices with Vision Transformers",
        *("Pan, Junting and others", "ECCV", 2022, "2205.03436"),
    ),
    "ceit": (
        "yuan2021ceit",
        "Incorporating Convolution Designs into Visual Transformers",
        *("Yuan, Kun and others", "ICCV", 2021, "2103.11816"),
    ),
    "hybrid_vit": (
        "dosovitskiy2021vit",
        "An Image is Worth 16x16 Words: Transformers for Image Recognition at Scale",
        *("Dosovitskiy, Alexey and others", "ICLR", 2021, "2010.11929"),
    ),
}


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-") or "custom"


def _results(metric: Metric, task: str) -> list[EvalResult]:
    title, _, part = metric.data.rpartition(", ") if ", " in metric.data else (metric.data, "", "")
    return [
        EvalResult(
            task_type=task,
            dataset_type=_DATASETS.get(title, _slug(title)),
            dataset_name=printable(metric.data),
            dataset_split=printable(part.partition(" (")[0]) or None,
            metric_type=_slug(score.name).replace("-", "_"),
            metric_name=printable(score.name),
            metric_value=score.value,
        )
        # Of the details, only those with an interval are scores of the model as a whole.
        for score in (metric, *(detail for detail in metric.details if detail.interval))
        if not score.name.startswith(RECALL)
    ]


def _header(contract: Contract, name: str) -> ModelCardData:
    licence, parent = contract.license.lower(), contract.parent or ""
    known = _LICENCES.fullmatch(licence)
    task = "image-classification" if contract.num_classes else "image-feature-extraction"
    dataset = _DATASETS.get(contract.training_data)
    results = [
        row
        for metric in contract.metrics
        if metric.origin == "measured"
        for row in _results(metric, task)
    ]
    return ModelCardData(
        library_name="timm",
        pipeline_tag=None if contract.detector else task,  # The Hub has no such task.
        tags=["timm", "timm-hybrids", task, *(["anomaly-detection"] if contract.detector else [])],
        license=licence if known else "other",
        license_name=None if known else _slug(licence),
        datasets=[dataset] if dataset else None,
        base_model=parent.removeprefix("hf-hub:").partition("@")[0]
        if parent.startswith("hf-hub:")
        else None,
        model_name=printable(name) if results else None,
        eval_results=results or None,
    )


def _title(contract: Contract) -> str:
    """What the model does, to which images, and what it learnt from."""
    known, labels = contract.preprocessing, contract.labels or ()
    kind = {1: "grey", 3: "colour"}.get(known.channels, f"{known.channels}-channel")
    images = "{}×{} {} images".format(*known.size, kind)
    if contract.detector:
        title = f"One-class detector of unusual {images}"
    elif not contract.num_classes:
        title = f"Embedding of {images}"
    elif 1 < len(labels) <= 4 and sum(map(len, labels)) <= 60:
        title = f"Classifier of {images} as {', '.join(labels[:-1])} or {labels[-1]}"
    else:
        title = f"Classifier of {images} into {contract.num_classes} classes"
    if contract.status == "trained" and contract.training_data != UNKNOWN:
        title += f", trained on {contract.training_data}"
    return f"{contract.name}: {title}" if contract.tag or contract.status == "untrained" else title


def _facts(contract: Contract) -> list[Row]:
    facts = {
        "Architecture": contract.architecture,
        "Training data": contract.training_data,
        "Terms of the data": contract.data_terms,
        "Licence of the weights": "none stated"
        if contract.license == UNKNOWN
        else contract.license,
        "Source": contract.source,
        "Parent": contract.parent or "none recorded",
        "Licence of the parent": contract.parent_license != UNKNOWN and contract.parent_license,
        "Checksum": contract.checksum,
    }
    return [fact for fact in facts.items() if fact[1]]


def _steps(known: Preprocessing) -> list[Row]:
    resize = {
        "center": "shorter side, then centre crop",
        "border": "longer side, then pad with the mean",
    }
    steps = {
        "Channels": known.channels,
        "Pixel values in training": known.pixel_type,
        "Black and white level": known.levels and "{:.10g} and {:.10g}".format(*known.levels),
        "Size": "{}×{}".format(*known.size),
        "Resize": f"{resize.get(known.crop_mode, 'both sides')} (crop_mode {known.crop_mode})",
        "crop_pct": known.crop_pct,
        "Interpolation": known.interpolation,
        "Value range before normalising": "{:g}..{:g}".format(*known.value_range),
        "Mean": ", ".join(f"{value:g}" for value in known.mean),
        "Std": ", ".join(f"{value:g}" for value in known.std),
        "Behind transparency": known.background,
    }
    return [step for step in steps.items() if step[1]]


def _branch(branch: Branch) -> Row:
    terms = (branch.license, branch.training_data, branch.data_terms)
    shape = (
        "{}×{}".format(*branch.size),
        ", ".join(map(str, branch.levels)),
        f"{branch.parameters:,}",
    )
    return (
        branch.backbone,
        branch.view,
        *shape,
        *(("",) * 3 if branch.backbone in ("statistics", "pixels") else terms),
    )


def _score(metric: Metric, published: bool) -> Row:
    interval = (
        " (95% interval {:.1%} to {:.1%})".format(*metric.interval) if metric.interval else ""
    )
    reported = (
        "reported by the authors of the weights" if published else "reported by whoever trained it"
    )
    origin = "measured with timm_hybrids" if metric.origin == "measured" else reported
    return (
        metric.name,
        f"{metric.value:.2%}{interval}",
        f"{metric.images:,}" if metric.images else "",
        metric.data,
        origin,
    )


def _citation(architecture: str) -> str | None:
    for family, (key, *values) in _PAPERS.items():
        if architecture.startswith(family):
            fields = zip(("title", "author", "booktitle", "year", "eprint"), values, strict=True)
            return "\n".join(
                [
                    f"@inproceedings{{{key},",
                    *(f"  {name} = {{{value}}}," for name, value in fields),
                    "}",
                ]
            )
    return None


def _python(caller: Callable[[], str]) -> str:
    return code(caller().strip(), "python")


@cache
def _template() -> jinja2.Template:
    return jinja2.Template(Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8"))


def card(
    contract: Contract,
    name: str,
    pretrained: bool = True,
    pictures: Sequence[str] = (),
    samples: Sequence[str] = (),
) -> ModelCard:
    """`name` is what the snippets load. `pictures` show results, and `samples` the data."""
    contract = without_paths(contract)
    known, title = contract.preprocessing, _title(contract)
    scores = [score for metric in contract.metrics for score in (metric, *metric.details)]
    filled = _template().render(
        card_data=_header(contract, contract.name if contract.tag else title).to_yaml(),
        contract=contract,
        name=name,
        pretrained=pretrained,
        pictures=pictures,
        samples=samples,
        title=title,
        facts=_facts(contract),
        steps=_steps(known),
        branches=[_branch(branch) for branch in contract.branches],
        labels=enumerate(contract.labels or ()),
        taps=[
            (tap.level, f"{tap.pool}×{tap.pool}", f"{tap.weight:g}") for tap in contract.embedding
        ],
        scores=[_score(score, bool(contract.tag)) for score in scores],
        balanced=any(score.name == BALANCED for score in scores),
        citation=_citation(contract.architecture),
        mode={1: "L", 3: "RGB"}.get(known.channels),
        usable=contract.status not in ("untrained", "new-head") and known.channels in (1, 3),
        own_levels=known.levels or known.pixel_type in ("integer", "float"),
        by_hand=name in RECORDS and RECORDS[name].layout,
        ours=is_ours(contract.architecture),
        text=text,
        table=table,
        code=code,
        python=_python,
        literal=repr,
    )
    # Each branch of the template that is not taken leaves empty lines.
    return ModelCard(re.sub(r"\n{3,}", "\n\n", filled).rstrip() + "\n")
