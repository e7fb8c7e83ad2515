"""Model cards: the YAML header that the Hub validates, and what card.md.jinja is filled with."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..contracts import BALANCED, RECALL, UNKNOWN, Branch, Contract, Metric, Preprocessing
from ..errors import printable
from ..output.markup import code, table, text
from ..tasks.base import CardText
from ..tasks.registry import task_named
from ..weights.registry import RECORDS
from .paths import without_paths
from .resolve import is_ours

Row = tuple[object, ...]
# The Hub refuses a card with any id but these:
# https://huggingface.co/docs/hub/repositories-licenses
_LICENCES = re.compile(
    r"unknown|other|apache-2\.0|mit|isc|zlib|unlicense|wtfpl|ncsa|postgresql|ms-pl|c-uda|gfdl|pddl"
    r"|odbl|odc-by|bsd(-2-clause|-3-clause(-clear)?)?|bsl-1\.0|afl-3\.0|osl-3\.0|ofl-1\.1"
    r"|lppl-1\.3c|eupl-1\.[12]|epl-[12]\.0|(artistic|ecl|etalab|mpl)-2\.0|agpl-3\.0"
    r"|gpl(-[23]\.0)?|lgpl(-2\.1|-3\.0|-lr)?"
    r"|cc|cc0-1\.0|cc-by-(2\.5|nd-4\.0)|cc-by(-nc|-nc-sa)?-[234]\.0|cc-by-(sa|nc-nd)-[34]\.0"
    r"|cdla-(sharing-1|permissive-[12])\.0|openmdw-1\.[01]"
    r"|openrail(\+\+)?|(bigscience|creativeml|bigcode)-openrail-m|bigscience-bloom-rail-1\.0"
    r"|llama(2|3(\.[123])?|4)|gemma|grok2-community|apple-(ascl|amlr)|(intel|h)-research"
    r"|deepfloyd-if-license|fair-noncommercial-research-license"
)
_DATASETS = {"ImageNet-1k": "imagenet-1k", "Fashion-MNIST": "zalando-datasets/fashion_mnist"}
_EMBEDDING_TASK = "image-feature-extraction"


class _Paper(NamedTuple):
    """A BibTeX entry."""

    key: str
    title: str
    author: str
    booktitle: str
    year: int
    eprint: str


_PAPERS = {
    "edgevit": _Paper(
        key="pan2022edgevits",
        title="EdgeViTs: Competing Light-weight CNNs on Mobile Devices with Vision Transformers",
        author="Pan, Junting and others",
        booktitle="ECCV",
        year=2022,
        eprint="2205.03436",
    ),
    "ceit": _Paper(
        key="yuan2021ceit",
        title="Incorporating Convolution Designs into Visual Transformers",
        author="Yuan, Kun and others",
        booktitle="ICCV",
        year=2021,
        eprint="2103.11816",
    ),
    "hybrid_vit": _Paper(
        key="dosovitskiy2021vit",
        title="An Image is Worth 16x16 Words: Transformers for Image Recognition at Scale",
        author="Dosovitskiy, Alexey and others",
        booktitle="ICLR",
        year=2021,
        eprint="2010.11929",
    ),
}


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-") or "custom"


def _results(metric: Metric, hub_task: str) -> list[EvalResult]:
    title, comma, split = metric.data.rpartition(", ")
    if not comma:
        title = metric.data
        split = ""
    # Of the details, only those with an interval are scores of the model as a whole.
    scores = [metric, *(detail for detail in metric.details if detail.interval)]
    return [
        EvalResult(
            task_type=hub_task,
            dataset_type=_DATASETS.get(title, _slug(title)),
            dataset_name=printable(metric.data),
            dataset_split=printable(split.partition(" (")[0]) or None,
            metric_type=_slug(score.name).replace("-", "_"),
            metric_name=printable(score.name),
            metric_value=score.value,
        )
        for score in scores
        if not score.name.startswith(RECALL)
    ]


def _header(contract: Contract, words: CardText, name: str) -> ModelCardData:
    licence = contract.license.lower()
    is_listed = _LICENCES.fullmatch(licence)
    dataset = _DATASETS.get(contract.training_data)
    base_model = None
    if contract.parent and contract.parent.startswith("hf-hub:"):
        base_model = contract.parent.removeprefix("hf-hub:").partition("@")[0]
    measured = [metric for metric in contract.metrics if metric.origin == "measured"]
    results = [result for metric in measured for result in _results(metric, words.tags[0])]
    return ModelCardData(
        library_name="timm",
        pipeline_tag=words.pipeline,
        tags=["timm", "timm-hybrids", *words.tags],
        license=licence if is_listed else "other",
        license_name=None if is_listed else _slug(licence),
        datasets=[dataset] if dataset else None,
        base_model=base_model,
        model_name=printable(name) if results else None,
        eval_results=results or None,
    )


def _card_text(contract: Contract) -> CardText:
    channels, height, width = contract.preprocessing.input_size
    colour = {1: "grey", 3: "colour"}.get(channels, f"{channels}-channel")
    images = f"{height}×{width} {colour} images"
    if contract.num_classes:
        return task_named(contract.task).card_text(contract, images)
    return CardText(
        title=f"Embedding of {images}",
        pipeline=_EMBEDDING_TASK,
        tags=(_EMBEDDING_TASK,),
        shown="output.shape",
        shown_in_timm="output.shape",
        outputs_heading=None,
        purpose="For embedding images",
        limits=(
            "It can also be a start for training a classifier. How well it tells your classes "
            "apart shows only on your own labelled images."
        ),
    )


def _title(contract: Contract, title: str) -> str:
    """What the model is, and what it learnt from."""
    if contract.status == "trained" and contract.training_data != UNKNOWN:
        title += f", trained on {contract.training_data}"
    return f"{contract.name}: {title}" if contract.tag or contract.status == "untrained" else title


def _facts(contract: Contract) -> list[Row]:
    facts = {
        "Architecture": contract.architecture,
        "Training data": contract.training_data,
        "Terms of the data": contract.data_terms,
        "Licence of the weights": contract.license,
        "Source": contract.source,
        "Parent": contract.parent or "none recorded",
        "Licence of the parent": contract.parent_license,
        "Checksum": contract.checksum,
    }
    if contract.license == UNKNOWN:
        facts["Licence of the weights"] = "none stated"
    if contract.parent_license == UNKNOWN:
        del facts["Licence of the parent"]
    return [fact for fact in facts.items() if fact[1]]


def _steps(preprocessing: Preprocessing) -> list[Row]:
    resizing = {
        "center": "shorter side, then centre crop",
        "border": "longer side, then pad with the mean",
    }
    mode = preprocessing.crop_mode
    levels = preprocessing.levels
    steps = {
        "Channels": preprocessing.channels,
        "Pixel values in training": preprocessing.pixel_type,
        "Black and white level": levels and f"{levels[0]:.10g} and {levels[1]:.10g}",
        "Size": "{}×{}".format(*preprocessing.size),
        "Resize": f"{resizing.get(mode, 'both sides')} (crop_mode {mode})",
        "crop_pct": preprocessing.crop_pct,
        "Interpolation": preprocessing.interpolation,
        "Value range before normalising": "{:g}..{:g}".format(*preprocessing.value_range),
        "Mean": ", ".join(f"{value:g}" for value in preprocessing.mean),
        "Std": ", ".join(f"{value:g}" for value in preprocessing.std),
        "Behind transparency": preprocessing.background,
    }
    return [step for step in steps.items() if step[1]]


def _branch(branch: Branch) -> Row:
    terms = (branch.license, branch.training_data, branch.data_terms)
    has_terms = branch.levels or branch.license != UNKNOWN  # Plain pixels have no weights.
    return (
        f"{branch.backbone}@{branch.revision}" if branch.revision else branch.backbone,
        branch.view,
        "{}×{}".format(*branch.size),
        ", ".join(map(str, branch.levels)),
        f"{branch.parameters:,}",
        *(terms if has_terms else ("", "", "")),
    )


def _score(metric: Metric, published: bool) -> Row:
    value_format, bound_format = (".2%", ".1%") if metric.is_fraction else (".4g", ".4g")
    value = f"{metric.value:{value_format}}"
    if metric.interval:
        low, high = metric.interval
        value += f" (95% interval {low:{bound_format}} to {high:{bound_format}})"
    if metric.origin == "measured":
        origin = "measured with timm_hybrids"
    elif published:
        origin = "reported by the authors of the weights"
    else:
        origin = "reported by whoever trained it"
    images = f"{metric.images:,}" if metric.images else ""
    return metric.name, value, images, metric.data, origin


def _citation(architecture: str) -> str | None:
    for family, paper in _PAPERS.items():
        if architecture.startswith(family):
            entries = paper._asdict()
            opening = f"@inproceedings{{{entries.pop('key')},"
            lines = [f"  {name} = {{{value}}}," for name, value in entries.items()]
            return "\n".join([opening, *lines, "}"])
    return None


def _python(caller: Callable[[], str]) -> str:
    return code(caller().strip(), "python")


@cache
def _template() -> jinja2.Template:
    return jinja2.Template(Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8"))


def _timm_can_prepare(preprocessing: Preprocessing) -> bool:
    """Whether timm's own transform gives the model's input."""
    is_8_bit = preprocessing.pixel_type in (None, "8-bit")
    return is_8_bit and (preprocessing.levels is None or preprocessing.levels_last)


def card(
    contract: Contract,
    name: str,
    pretrained: bool = True,
    pictures: Sequence[str] = (),
    samples: Sequence[str] = (),
) -> ModelCard:
    """`name` is what the snippets load. `pictures` show results, and `samples` the data."""
    contract = without_paths(contract)
    preprocessing = contract.preprocessing
    words = _card_text(contract)
    title = _title(contract, words.title)
    scores = [score for metric in contract.metrics for score in (metric, *metric.details)]
    taps = [(tap.level, f"{tap.pool}×{tap.pool}", f"{tap.weight:g}") for tap in contract.embedding]
    mode = {1: "L", 3: "RGB"}.get(preprocessing.channels)
    filled = _template().render(
        card_data=_header(contract, words, contract.name if contract.tag else title).to_yaml(),
        contract=contract,
        words=words,
        name=name,
        pretrained=pretrained,
        pictures=pictures,
        samples=samples,
        title=title,
        facts=_facts(contract),
        steps=_steps(preprocessing),
        branches=[_branch(branch) for branch in contract.branches],
        labels=enumerate(contract.labels or ()),
        taps=taps,
        scores=[_score(score, published=bool(contract.tag)) for score in scores],
        balanced=any(score.name == BALANCED for score in scores),
        citation=_citation(contract.architecture),
        mode=mode,
        usable=mode and contract.status not in ("untrained", "new-head"),
        timm_can_prepare=_timm_can_prepare(preprocessing),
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
