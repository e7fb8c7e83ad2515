"""The metadata that Android's `MetadataExtractor` and the task libraries read in a .tflite file.

It is a flatbuffer of TensorFlow Lite Support's schema. The labels are a text file in a zip archive
after the model. Each table's fields are given here by their places in that schema.
"""

import io
import zipfile
from collections.abc import Mapping, Sequence

import flatbuffers
import numpy as np

from .backend import InputScaling

NAME = "TFLITE_METADATA"
_LABELS_FILE = "labels.txt"
_TENSOR_AXIS_LABELS = 2
_FEATURE_PROPERTIES = 1
_IMAGE_PROPERTIES = 2
_NORMALIZATION_OPTIONS = 1
_COLOUR_SPACES = {3: 1, 1: 2}  # By the number of channels: RGB and grey.


class _Builder(flatbuffers.Builder):
    def table(self, offsets: Mapping[int, int], enums: Mapping[int, int] | None = None) -> int:
        """Both mappings are by the field's place."""
        enums = enums or {}
        self.StartObject(max([*offsets, *enums], default=-1) + 1)
        for place, offset in offsets.items():
            self.PrependUOffsetTRelativeSlot(place, offset, 0)
        for place, value in enums.items():
            self.PrependInt8Slot(place, value, 0)
        return self.EndObject()

    def tables(self, offsets: Sequence[int]) -> int:
        self.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.PrependUOffsetTRelative(offset)
        return self.EndVector()

    def floats(self, values: Sequence[float]) -> int:
        return self.CreateNumpyVector(np.array(values, "<f4"))


def _input(builder: _Builder, scaling: InputScaling) -> int:
    """Here the input is (pixel - mean) / std, so both take up the divisor."""
    mean = builder.floats([scaling.divisor * one for one in scaling.mean])
    std = builder.floats([scaling.divisor * one for one in scaling.std])
    options = builder.table({0: mean, 1: std})
    normalization = builder.table({1: options}, enums={0: _NORMALIZATION_OPTIONS})
    image = builder.table({}, enums={0: _COLOUR_SPACES.get(len(scaling.mean), 0)})
    content = builder.table({1: image}, enums={0: _IMAGE_PROPERTIES})
    name = builder.CreateString("images")
    return builder.table({0: name, 3: content, 4: builder.tables([normalization])})


def _output(builder: _Builder, name: str, has_labels: bool) -> int:
    content = builder.table({1: builder.table({})}, enums={0: _FEATURE_PROPERTIES})
    fields = {0: builder.CreateString(name), 3: content}
    if has_labels:
        file_name = builder.CreateString(_LABELS_FILE)
        file = builder.table({0: file_name}, enums={2: _TENSOR_AXIS_LABELS})
        fields[6] = builder.tables([file])
    return builder.table(fields)


def describe(scaling: InputScaling, output_names: Sequence[str], has_labels: bool) -> bytes:
    """The labels, if there are any, belong to the first output."""
    builder = _Builder()
    inputs = [_input(builder, scaling)]
    outputs = [
        _output(builder, name, has_labels and index == 0) for index, name in enumerate(output_names)
    ]
    subgraph = builder.table({2: builder.tables(inputs), 3: builder.tables(outputs)})
    parser_version = builder.CreateString("1.0.0")
    model = builder.table({3: builder.tables([subgraph]), 7: parser_version})
    builder.Finish(model, file_identifier=b"M001")
    return bytes(builder.Output())


def with_labels(content: bytes, labels: Sequence[str]) -> bytes:
    """The model's file with the archive after it. Each label takes one line, whatever it holds."""
    lines = [" ".join(label.splitlines()).strip() or "?" for label in labels]
    text = "".join(f"{line}\n" for line in lines)
    file = io.BytesIO(content)
    # Android reads the entry in place, so it is not compressed.
    with zipfile.ZipFile(file, "a", zipfile.ZIP_STORED) as archive:
        archive.writestr(zipfile.ZipInfo(_LABELS_FILE), text.encode(errors="replace"))
    return file.getvalue()
