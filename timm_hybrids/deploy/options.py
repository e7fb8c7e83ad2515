"""What `export` is asked for, and whether each option has a use."""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ..contracts import Contract
from ..errors import HybridsError, option
from . import micro, onnx_file, pte_file, tflite_file
from .resize import pixel_dtype
from .result import Precision
from .served import BuiltIn
from .verify import MOST_CHANGED, Flagging, decides

BACKENDS = {".onnx": onnx_file, ".pte": pte_file, ".tflite": tflite_file, ".h": tflite_file}


def has_random_outputs(contract: Contract) -> bool:
    return contract.status in ("untrained", "new-head")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """With `flagging`, the file has the outputs `novelty` and `unfamiliar`."""

    out: Path
    precision: Precision = "fp32"
    built_in: BuiltIn = "nothing"
    max_disagreement: float | None = None
    flagging: Flagging | None = None

    @property
    def backend(self) -> ModuleType:
        return BACKENDS[self.out.suffix.lower()]

    @property
    def as_header(self) -> bool:
        return self.out.suffix.lower() == ".h"

    @property
    def in_int8_litert(self) -> bool:
        return self.backend is tflite_file and self.precision == "int8"

    def for_micro(self, contract: Contract) -> bool:
        small = max(contract.preprocessing.size) <= micro.LARGEST_SIDE
        return self.in_int8_litert and (small or self.as_header)

    def budget(self, contract: Contract) -> float | None:
        """The share of predictions that int8 may be expected to change. None if there are none."""
        if not decides(contract):
            return None
        if self.max_disagreement is not None:
            return self.max_disagreement
        if has_random_outputs(contract):
            return 1
        # Among many classes the best two are often nearly tied, and a swap costs little accuracy.
        return 0.015 if contract.num_classes <= 100 else 0.025

    def most_changed(self, contract: Contract) -> float:
        """A file that changes more of the answers than this is refused."""
        if has_random_outputs(contract):
            return 1
        return max(MOST_CHANGED, 2 * (self.max_disagreement or 0))

    def _require_a_use_for_the_budget(self, budget: float) -> None:
        name = option("max_disagreement")
        if not 0 <= budget <= 1:
            raise HybridsError(f"{option('max_disagreement', budget)} must lie between 0 and 1.")
        if self.backend is tflite_file:
            raise HybridsError(f"In LiteRT every layer is int8 or none is, so leave out {name}.")
        if self.precision != "int8":
            raise HybridsError(f"{name} is for {option('precision', 'int8')}; leave it out.")

    def require_possible(self) -> None:
        """Whatever the model."""
        if self.out.suffix.lower() not in BACKENDS:
            raise HybridsError(
                f"The suffix of {self.out.name} names no runtime; end it in .onnx, "
                ".tflite (LiteRT), .h (a microcontroller) or .pte (ExecuTorch)."
            )
        if self.precision not in ("fp32", "int8"):
            given = option("precision", self.precision)
            raise HybridsError(f"{given} is unknown; choose fp32 or int8.")
        if self.as_header and self.precision != "int8":
            fix = option("precision", "int8")
            raise HybridsError(f"A .h file is for a microcontroller; give {fix}.")
        if self.max_disagreement is not None:
            self._require_a_use_for_the_budget(self.max_disagreement)
        if self.built_in == "everything" and self.backend is not onnx_file:
            raise HybridsError(
                f"A {self.out.suffix} file takes images of one size, so "
                f"{option('preprocess', True)} is for ONNX; use {option('normalize', True)}."
            )
        self.backend.require_packages()

    def require_suited(self, contract: Contract) -> None:
        """To this model."""
        if self.max_disagreement is not None and not decides(contract):
            raise HybridsError(
                f"{option('max_disagreement')} limits how many classes or tags may change, and "
                "this model gives neither; leave it out."
            )
        how = contract.preprocessing
        wide_pixels = pixel_dtype(how).is_floating_point
        if self.in_int8_litert and self.built_in != "nothing" and wide_pixels:
            raise HybridsError(
                f"An int8 input cannot hold raw {how.pixel_type} pixels; "
                f"leave out {option('normalize', True)}."
            )
