"""edgevit_xs at 224 pixels and batch 1 in every runtime, beside birder's and a bare stack of as many MACs.

Needs birder and the export, litert and executorch extras. The weights are random, which does not change the time.
Most of a run goes into writing the files, so keep them with --cache.
"""

import argparse
import platform
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from timing import interleave
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from timm_hybrids import optimize
from timm_hybrids.deploy import tflite_file
from timm_hybrids.deploy.backend import Job
from timm_hybrids.deploy.child import Child
from timm_hybrids.deploy.export import BACKENDS
from timm_hybrids.deploy.fuse import fused_copy
from timm_hybrids.deploy.graph import serialized
from timm_hybrids.output.markup import table

BIRDER, EDGEVIT, STACK = "birder", "edgevit_xs", "stack"
IMAGE = torch.randn(1, 3, 224, 224)
# Each mode's title, and the ending of the file that it runs.
MODES = {
    "eager": ("PyTorch, eager", ""),
    "optimize": ("PyTorch, optimize", ""),
    "onnx": ("ONNX Runtime, fp32", ".onnx"),
    "onnx-int8": ("ONNX Runtime, int8", ".int8.onnx"),
    "litert": ("LiteRT, fp32", ".tflite"),
    "litert-int8": ("LiteRT, int8", ".int8.tflite"),
    "executorch": ("ExecuTorch, fp32", ".pte"),
    "executorch-int8": ("ExecuTorch, int8", ".int8.pte"),
}
# Of another timm model, these are timed.
USUAL = ("eager", "optimize", "onnx")
RIVALS = (("onnx", BIRDER), ("litert", BIRDER), ("onnx-int8", STACK))
PEERS = ("mobilenetv3_large_100", "efficientnet_b0")
SPECIAL = {
    BIRDER: ("eager", "onnx", "litert", "executorch"),
    EDGEVIT: tuple(MODES),
    STACK: ("onnx-int8",),
}


def bare_stack() -> nn.Module:
    """1×1 convolutions on a 14×14 map of 240 channels, as in the stage where edgevit_xs does most of its work."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        timm.create_model(EDGEVIT)(torch.zeros(1, 3, 224, 224))
    pairs = round(counter.get_total_flops() / 2 / (14 * 14 * 2 * 240 * 960))
    layers = [nn.Conv2d(*sides, 1) for _ in range(pairs) for sides in ((240, 960), (960, 240))]
    # The first and the last layer stay in float, so they are given next to no work.
    ends = nn.AdaptiveAvgPool2d(1), nn.Conv2d(240, 1, 1)
    return nn.Sequential(nn.Conv2d(3, 240, 1, stride=16), *layers, *ends)


def build(name: str) -> nn.Module:
    if name == BIRDER:
        from birder.model_registry import registry

        model = registry.net_factory(EDGEVIT, 1000)
    else:
        model = bare_stack() if name == STACK else timm.create_model(name)
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:  # Converters would drop the ones and zeros of an untrained norm.
            parameter.add_(0.01 * torch.randn_like(parameter))
    return model.eval()


def write_stock(model: nn.Module, example: Tensor, path: Path) -> None:
    """With each runtime's own exporter, and none of our rewrites."""
    if path.suffix == ".onnx":
        torch.onnx.export(
            model, (example[:1],), path, input_names=["images"], external_data=False, verbose=False
        )
    elif path.suffix == ".tflite":
        tflite_file.convert(model, Job(model, example), path)
    else:
        path.write_bytes(Child("pte_converter.py")("lower", serialized(model, example), {})[0])


def write(name: str, path: Path) -> None:
    """Ours as `export` writes them, with every eligible layer in int8."""
    model, example = build(name), torch.randn(2, 3, 224, 224)
    if name == BIRDER:
        write_stock(model, example, path)
    else:
        calibration = example if ".int8" in path.suffixes else None
        job = Job(
            model if name == STACK else fused_copy(model),
            example,
            calibration=calibration,
            budget=None if name == STACK else 1,
        )
        BACKENDS[path.suffix].write(job, path)


def runner(name: str, mode: str, cache: Path):
    if not (ending := MODES[mode][1]):
        return torch.inference_mode()(build(name) if mode == "eager" else optimize(build(name)))
    if not (path := cache / f"{name}{ending}").exists():
        write(name, draft := cache / f"draft{ending}")
        draft.rename(path)
    # `export` runs these two in another process, and the way there would be timed too.
    if path.suffix == ".pte":
        from executorch.extension.pybindings import portable_lib

        from timm_hybrids.deploy import pte_converter

        portable_lib._unsafe_reset_threadpool(torch.get_num_threads())  # It would take every core.
        return lambda x: pte_converter.run(path, x.numpy())
    if path.suffix == ".tflite":
        from timm_hybrids.deploy import tflite_runner

        images = tflite_file.Runtime(path).to_input(IMAGE)
        return lambda _: tflite_runner.run(path, torch.get_num_threads(), images)
    return BACKENDS[path.suffix].Runtime(path)


def report(times: dict[tuple[str, str], float], names: list[str]) -> str:
    rows, base = [], times.get((BIRDER, "eager"))
    for mode, (title, _) in MODES.items():
        cells = [f"{times[name, mode]:.1f}" if (name, mode) in times else "" for name in names]
        ours = times.get((EDGEVIT, mode))
        if any(cells):
            rows.append([title, *cells, f"{base / ours:.2f}×" if base and ours else ""])
    return table(("Milliseconds", *names, f"{EDGEVIT} against birder's eager"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models",
        nargs="+",
        default=[*SPECIAL, *PEERS],
        help="birder, stack or any of timm's names",
    )
    parser.add_argument(
        "--modes", nargs="+", choices=MODES, default=list(MODES)[:6], help="default: not ExecuTorch"
    )
    parser.add_argument(
        "--cache", type=Path, help="a folder that keeps the files; empty it when the code changes"
    )
    parser.add_argument("--rounds", type=int, default=20, help="of four timed calls each")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        (cache := args.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        keys = [
            (name, mode)
            for name in args.models
            for mode in args.modes
            if mode in SPECIAL.get(name, USUAL)
        ]
        quartiles = interleave({key: runner(*key, cache) for key in keys}, IMAGE, args.rounds)
    times = {key: median for key, (_, median, _) in quartiles.items()}
    packages = {
        "eager": "torch",
        "onnx": "onnxruntime",
        "litert": "ai-edge-litert",
        "executorch": "executorch",
    }
    used = [
        f"{name} {version(name)}"
        for mode, name in packages.items()
        if any(mode in one for one in args.modes)
    ]
    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads; {', '.join(used)}\n\n{report(times, args.models)}"
    )
    for mode, rival in RIVALS:
        if (EDGEVIT, mode) in times and (rival, mode) in times:
            ratio = times[EDGEVIT, mode] / times[rival, mode]
            print(f"\n{MODES[mode][0]}: {EDGEVIT} takes {ratio:.2f} times as long as {rival}.")


if __name__ == "__main__":
    main()
