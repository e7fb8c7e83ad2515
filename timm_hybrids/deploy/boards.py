"""An int8 LiteRT file on a microcontroller: whether it runs there, and what it needs."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.preprocess import normalize, to_floats
from ..errors import HybridsError, some
from . import arena, kernel_rules, micro, tflite_file
from .backend import OutputTensors
from .header import Arenas, KnownAnswer, KnownOutput
from .result import ExportResult
from .tflite_graph import LiteGraph
from .verify import FLAG, Verifier

_TRIAL_IMAGES = 8


@dataclass(frozen=True)
class BoardReport:
    result: ExportResult
    arenas: Arenas
    known_answer: KnownAnswer


def with_operators(result: ExportResult, path: Path) -> ExportResult:
    operators = LiteGraph.read(path.read_bytes()).operator_names()
    missing = tuple(operator for operator in operators if not micro.method_for(operator))
    return replace(result, operators=operators, missing_operators=missing)


def _trial_images(pixels: Tensor) -> Tensor:
    """Blotches and grain, as bright and as varied as these images. A header holds none of those."""
    pixels = to_floats(pixels)
    _, channels, height, width = pixels.shape
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randn(_TRIAL_IMAGES, channels, 5, 5, generator=generator)
    blotches = F.interpolate(coarse, (height, width), mode="bicubic")
    grain = 0.3 * torch.randn(blotches.shape, generator=generator)
    spread, brightness = torch.std_mean(pixels, (0, 2, 3), keepdim=True)
    return (brightness + spread * (blotches + grain)).clamp(0, 1)


def _known_answer(
    file: tflite_file.Runtime, inputs: Tensor, actual: OutputTensors, expected: OutputTensors
) -> KnownAnswer:
    """Of the trial images, which come last, the one that int8 changes least.

    Kernels may round differently, so each output may be off by as much as int8 moves it.
    """
    errors = [(actual[index] - expected[index]).abs() for index in range(len(actual))[:FLAG]]
    trial_errors = errors[0][-_TRIAL_IMAGES:].flatten(1).amax(1)
    chosen = int(trial_errors.argmin()) - _TRIAL_IMAGES
    outputs = []
    for index, error in enumerate(errors):
        port = file.outputs[index]
        values = actual[index][chosen].flatten()
        tolerance = max(
            float(error[:-_TRIAL_IMAGES].max()),
            2 * float(error[chosen].max()),
            2 * port.step,
            # An odd image's novelty can be far larger than those of the real ones.
            (0.1 if index else 1e-6) * float(values.abs().max()),
        )
        outputs.append(KnownOutput(name=port.name, values=values.tolist(), tolerance=tolerance))
    return KnownAnswer(input=file.to_input(inputs[chosen][None]).tobytes(), outputs=outputs)


def _with_micros_answers(
    result: ExportResult, verifier: Verifier, actual: OutputTensors, expected: OutputTensors
) -> ExportResult:
    """Raises unless Micro gives what PyTorch gives."""
    first_actual = tuple(output[:4] for output in actual)
    first_expected = tuple(output[:4] for output in expected)
    verifier.require_small(verifier.error(first_actual, first_expected), micro.NAME)
    agreement = verifier.agreement(actual, expected)
    verifier.require_agreeing(agreement, micro.NAME)
    if result.flag_agreement is not None and agreement.flags is not None:
        result = replace(result, flag_agreement=min(result.flag_agreement, agreement.flags))
    return replace(result, micro_agreement=agreement.decisions)


def check(result: ExportResult, verifier: Verifier, pixels: Tensor, path: Path) -> BoardReport:
    """Raises if a board would not run the file, or would not give PyTorch's answers."""
    if result.missing_operators:
        raise HybridsError(f"{micro.NAME} lacks the operators {some(result.missing_operators)}.")
    graph = LiteGraph.read(path.read_bytes())
    faults = kernel_rules.faults(graph)
    if faults:
        raise HybridsError(f"A board's kernels cannot run this model: {'; '.join(faults)}.")

    assert verifier.file_input is not None
    file = tflite_file.Runtime(path)
    images = torch.cat([to_floats(pixels), _trial_images(pixels)])
    inputs = normalize(images, verifier.file_input)
    expected = verifier.expected(images)
    if micro.installed():
        actual, reference_arena = micro.run(file, inputs)
    else:
        actual = file(inputs)
        reference_arena = arena.estimate(graph)
    arenas = Arenas(
        cortex_m=reference_arena + arena.extra_on_cortex_m(graph),
        esp32s3=reference_arena + arena.extra_on_esp32s3(graph),
        measured=micro.installed(),
    )
    if micro.installed():
        real_actual = tuple(output[: len(pixels)] for output in actual)
        real_expected = tuple(output[: len(pixels)] for output in expected)
        result = _with_micros_answers(result, verifier, real_actual, real_expected)
        result = replace(result, arena_bytes=arenas.cortex_m, esp32s3_arena_bytes=arenas.esp32s3)
    return BoardReport(result, arenas, _known_answer(file, inputs, actual, expected))
