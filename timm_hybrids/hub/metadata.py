"""A card's YAML header, in the terms that the Hub validates."""

import re

from huggingface_hub import EvalResult, ModelCardData

from ..contracts import RECALL, Contract, Metric
from ..errors import printable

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


def metadata(contract: Contract, name: str) -> ModelCardData:
    licence, parent = contract.license.lower(), contract.parent or ""
    known = _LICENCES.fullmatch(licence)
    task = "image-classification" if contract.num_classes else "image-feature-extraction"
    dataset = _DATASETS.get(contract.training_data)
    results = [row for metric in contract.metrics if metric.origin == "measured" for row in _results(metric, task)]
    return ModelCardData(
        library_name="timm",
        pipeline_tag=None if contract.detector else task,  # The Hub has no such task.
        tags=["timm", "timm-hybrids", task, *(["anomaly-detection"] if contract.detector else [])],
        license=licence if known else "other",
        license_name=None if known else _slug(licence),
        datasets=[dataset] if dataset else None,
        base_model=parent.removeprefix("hf-hub:").partition("@")[0] if parent.startswith("hf-hub:") else None,
        model_name=printable(name) if results else None,
        eval_results=results or None,
    )
