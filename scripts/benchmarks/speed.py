"""edgevit_xs at 224 pixels and batch 1 in every runtime, beside birder's and a bare stack.

The stack has as many MACs. It needs birder and the export, litert and executorch extras. The
weights are random. Most of a run goes into writing the files, so keep them with --cache. A cache
that an earlier release wrote can be timed in the same run, with --earlier.
"""

import argparse
import platform
import time
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import timm
import torch
from timing import Runner, interleave
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from timm_hybrids import optimize
from timm_hybrids.deploy import tflite_file
from timm_hybrids.deploy.backend import Conversion
from timm_hybrids.deploy.child import Child
from timm_hybrids.deploy.fuse import fused_copy
from timm_hybrids.deploy.graph import serialized
from timm_hybrids.deploy.options import BACKENDS
from timm_hybrids.output.markup import table


class Mode(NamedTuple):
    title: str
    package: str
    file_ending: str | None


BIRDER = "birder"
EDGEVIT = "edgevit_xs"
STACK = "stack"
EARLIER = "earlier release"
PEERS = ("mobilenetv3_large_100", "efficientnet_b0")
IMAGE = torch.randn(1, 3, 224, 224)
MODES = {
    "eager": Mode("PyTorch, eager", "torch", None),
    "optimize": Mode("PyTorch, optimize", "torch", None),
    "onnx": Mode("ONNX Runtime, fp32", "onnxruntime", ".onnx"),
    "onnx-int8": Mode("ONNX Runtime, int8", "onnxruntime", ".int8.onnx"),
    "litert": Mode("LiteRT, fp32", "ai-edge-litert", ".tflite"),
    "litert-int8": Mode("LiteRT, int8", "ai-edge-litert", ".int8.tflite"),
    "executorch": Mode("ExecuTorch, fp32", "executorch", ".pte"),
    "executorch-int8": Mode("ExecuTorch, int8", "executorch", ".int8.pte"),
}
MODES_OF = {
    BIRDER: ("eager", "onnx", "litert", "executorch"),
    EDGEVIT: tuple(MODES),
    STACK: ("onnx-int8",),
}
MODES_OF_OTHERS = ("eager", "optimize", "onnx")

Times = dict[tuple[str, str], float]  # Milliseconds, by model and mode.


def bare_stack() -> nn.Module:
    """1×1 convolutions on a 14×14 map of 240 channels, where edgevit_xs does most of its work."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        timm.create_model(EDGEVIT)(IMAGE)
    macs = counter.get_total_flops() / 2
    macs_of_a_pair = 14 * 14 * 2 * 240 * 960
    # The first and the last layer stay in float, so they are given next to no work.
    stack = nn.Sequential(nn.Conv2d(3, 240, 1, stride=16))
    for _ in range(round(macs / macs_of_a_pair)):
        stack.extend([nn.Conv2d(240, 960, 1), nn.Conv2d(960, 240, 1)])
    return stack.extend([nn.AdaptiveAvgPool2d(1), nn.Conv2d(240, 1, 1)])


def build(name: str) -> nn.Module:
    if name == BIRDER:
        from birder.model_registry import registry

        model = registry.net_factory(EDGEVIT, 1000)
    elif name == STACK:
        model = bare_stack()
    else:
        model = timm.create_model(name)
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
        tflite_file.convert(model, Conversion(model, example), path)
    else:
        content, _ = Child("pte_converter.py")("lower", serialized(model, example), {})
        path.write_bytes(content)


def write(name: str, path: Path) -> None:
    """Ours as `export` writes them for random weights, with every eligible layer in int8."""
    model = build(name)
    example = torch.randn(2, 3, 224, 224)
    if name == BIRDER:
        write_stock(model, example, path)
        return
    conversion = Conversion(
        model=model if name == STACK else fused_copy(model),
        example=example,
        calibration=example if ".int8" in path.suffixes else None,
        budget=None if name == STACK else 1,
    )
    BACKENDS[path.suffix].write(conversion, path)


def file_runner(path: Path) -> Runner:
    # `export` runs the first two in another process, and the way there would be timed too.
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


def runner(name: str, mode: str, cache: Path) -> Runner:
    ending = MODES[mode].file_ending
    if ending is None:
        model = build(name) if mode == "eager" else optimize(build(name))
        return torch.inference_mode()(model)
    path = cache / f"{name}{ending}"
    if not path.exists():
        draft = cache / f"draft{ending}"
        write(name, draft)
        draft.rename(path)
    return file_runner(path)


def runners(args: argparse.Namespace, cache: Path) -> dict[tuple[str, str], Runner]:
    chosen = {}
    for mode in args.modes:
        for name in args.models:
            if mode in MODES_OF.get(name, MODES_OF_OTHERS):
                chosen[name, mode] = runner(name, mode, cache)
        ending = MODES[mode].file_ending
        if args.earlier and ending:
            chosen[EARLIER, mode] = file_runner(args.earlier / f"{EDGEVIT}{ending}")
    return chosen


def report(times: Times) -> str:
    names = list(dict.fromkeys(name for name, _ in times))
    rows = []
    ratios = []
    for mode in dict.fromkeys(mode for _, mode in times):
        title = MODES[mode].title
        cells = [f"{times[name, mode]:.1f}" if (name, mode) in times else "" for name in names]
        rows.append([title, *cells])
        for rival in (BIRDER, STACK, EARLIER):
            if (EDGEVIT, mode) in times and (rival, mode) in times:
                ratio = times[EDGEVIT, mode] / times[rival, mode]
                ratios.append(f"{title}: {EDGEVIT} takes {ratio:.3f} times as long as {rival}.")
    return "\n".join([table(("Milliseconds", *names), rows), "", *ratios])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=[*MODES_OF, *PEERS], help="birder, stack or a name of timm's"
    )
    parser.add_argument(
        "--modes", nargs="+", choices=MODES, default=list(MODES)[:6], help="default: not ExecuTorch"
    )
    parser.add_argument(
        "--cache", type=Path, help="a folder that keeps the files; empty it when the code changes"
    )
    parser.add_argument("--earlier", type=Path, help="the cache of an earlier release")
    parser.add_argument("--rounds", type=int, default=20, help="of four timed calls each")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    clock = time.process_time if args.cpu_time else time.perf_counter
    with TemporaryDirectory() as scratch:
        cache = args.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        quartiles = interleave(runners(args, cache), IMAGE, args.rounds, clock=clock)
    packages = dict.fromkeys(MODES[mode].package for mode in args.modes)
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{platform.machine()}, {torch.get_num_threads()} threads; {versions}\n")
    print(report({key: median for key, (_, median, _) in quartiles.items()}))


if __name__ == "__main__":
    main()
