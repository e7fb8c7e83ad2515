"""A LiteRT file as a header for C and C++, with all that firmware must know of it."""

import math
import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from ..contracts import Contract
from . import micro
from .backend import InputScaling
from .tflite_file import Port

# Without the question mark, which can start a trigraph.
_SAFE_IN_A_LITERAL = (string.ascii_letters + string.digits + " !#$%&'()+,-.:;<=>@[]^_{|}~").encode()
_NUMBERS_PER_LINE = 24


@dataclass(frozen=True)
class Arenas:
    """Bytes of RAM for each family of kernels. They build on an estimate unless `measured`."""

    cortex_m: int
    esp32s3: int
    measured: bool


@dataclass(frozen=True)
class KnownOutput:
    name: str
    values: list[float]
    tolerance: float


@dataclass(frozen=True)
class KnownAnswer:
    """An input as the file takes it, and what a sound build gives for it."""

    input: bytes
    outputs: list[KnownOutput]


@dataclass(frozen=True, kw_only=True)
class Header:
    """`content` is the .tflite file. `picks_a_class` is whether its highest output wins."""

    prefix: str
    content: bytes
    operators: Sequence[str]
    input: Port
    outputs: Sequence[Port]
    scaling: InputScaling
    contract: Contract
    picks_a_class: bool
    arenas: Arenas
    known_answer: KnownAnswer

    @property
    def pixel_type(self) -> str:
        how = self.contract.preprocessing
        if how.levels is None or how.pixel_type == "8-bit":
            return "uint8_t"
        fits_16_bits = how.levels[0] >= 0 and how.levels[1] < 2**16
        return "uint16_t" if how.pixel_type == "integer" and fits_16_bits else "float"

    def text(self) -> str:
        environment = jinja2.Environment(
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters |= {"c_text": _c_text, "c_float": _c_float, "lines": _lines}
        source = Path(__file__).with_name("header.h.jinja").read_text(encoding="ascii")
        return environment.from_string(source).render(
            header=self,
            name=self.prefix,
            NAME=self.prefix.upper(),
            labels=self.contract.labels or (),
            cutoffs=tag_cutoffs(self.contract),
            methods=[micro.method_for(operator) for operator in self.operators],
            known_input=np.frombuffer(self.known_answer.input, np.int8).tolist(),
            prod=math.prod,
        )


def tag_cutoffs(contract: Contract) -> tuple[float, ...]:
    """The logit from which an image has each tag."""
    chances = np.clip(np.array(contract.tag_thresholds), 1e-12, 1 - 1e-12)
    return tuple(np.log(chances / (1 - chances)).tolist())


def _c_text(text: str) -> str:
    """A literal of its UTF-8. An octal escape ends after three digits; a hexadecimal one not."""
    encoded = text.encode(errors="replace")
    characters = (chr(byte) if byte in _SAFE_IN_A_LITERAL else f"\\{byte:03o}" for byte in encoded)
    return f'"{"".join(characters)}"'


def _c_float(value: float) -> str:
    literal = f"{float(value)!r}f"
    return f"({literal})" if value < 0 else literal


def _lines(values: Iterable[object]) -> str:
    """The inside of an array."""
    texts = [str(value) for value in values]
    starts = range(0, len(texts), _NUMBERS_PER_LINE)
    return "\n".join(f"    {','.join(texts[at : at + _NUMBERS_PER_LINE])}," for at in starts)


def prefix_for(path: Path) -> str:
    """The start of every name in the header, so that firmware can hold several models."""
    name = re.sub(r"[^a-z0-9]+", "_", path.stem.lower()).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")
