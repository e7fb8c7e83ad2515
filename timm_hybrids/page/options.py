"""The folder that is labelled, and the options with which `suggest` and `fit` would read it."""

from dataclasses import dataclass

from ..data.dataset import Dataset
from ..data.formats.columns import Columns
from ..data.reader import as_dataset, with_unlisted_images
from ..errors import HybridsError


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """`source` is DATA. The others are as for `fit`."""

    source: str
    backbones: list[str] | None = None
    label_column: str | None = None
    group: str | None = None
    background: str | None = None
    device: str = "auto"

    def columns(self) -> Columns:
        return Columns(label=self.label_column, group=self.group)

    def read(self) -> Dataset:
        data = as_dataset(self.source, label_column=self.label_column, group=self.group)
        if data.task != "classes":
            raise HybridsError(
                f"The labels of {data.title} are {data.task}, but the page is for classes; use "
                "suggest and a spreadsheet."
            )
        return with_unlisted_images(data)
