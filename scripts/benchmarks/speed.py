"""Our models beside their baselines at 224 pixels, in every runtime, interleaved in one run.

Needs birder, openvino and the export and executorch extras. The weights are random, which does not change the time.
Exporting takes many minutes, so keep the files with --cache, and time them on an idle machine.
"""

import argparse
import io
import os
import platform
from collections.abc import Iterable
from contextlib import redirect_stderr
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from timing import Job, interleave
from torch import Tensor, nn

from timm_hybrids import optimize
from timm_hybrids.deploy import onnx_file, pte_file
from timm_hybrids.deploy.export import int8_graph
from timm_hybrids.deploy.fuse import fused_copy
from timm_hybrids.deploy.quiet import quiet
from timm_hybrids.output import plots
from timm_hybrids.output.markup import table

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Before the first import of openvino, which would report itself.

BIRDER, EDGEVIT, CEIT = "birder", "edgevit_xs", "ceit_tiny_patch16_224"
# Each mode's title, and the ending of the file that it runs.
MODES = {
    "eager": ("eager", None),
    "optimize": ("optimize", None),
    "optimize-bf16": ("optimize, bf16", None),
    "onnx": ("ONNX Runtime, fp32", ".onnx"),
    "onnx-int8": ("ONNX Runtime, int8", ".int8.onnx"),
    "openvino": ("OpenVINO, fp32", ".onnx"),
    "openvino-bf16": ("OpenVINO, bf16", ".onnx"),
    "openvino-int8": ("OpenVINO, int8", ".int8.onnx"),
    "executorch": ("ExecuTorch, fp32", ".pte"),
    "executorch-int8": ("ExecuTorch, int8", ".int8.pte"),
    "training": ("training step", None),
}
_FLOAT = ("eager", "onnx", "openvino", "openvino-bf16", "training")
MODELS = {
    BIRDER: (*_FLOAT, "executorch"),
    EDGEVIT: tuple(MODES),
    "mobilenetv3_large_100": (*_FLOAT, "optimize", "executorch"),
    "efficientnet_b0": (*_FLOAT, "optimize"),
    CEIT: (*_FLOAT, "optimize", "optimize-bf16", "onnx-int8", "openvino-int8"),
    "deit_tiny_patch16_224": (*_FLOAT, "optimize"),
}
Key = tuple[str, str]


def build(name: str) -> nn.Module:
    if name == BIRDER:
        from birder.model_registry import registry

        return registry.net_factory(EDGEVIT, 1000).eval()
    return timm.create_model(name).eval()


def write(name: str, model: nn.Module, path: Path) -> None:
    """As `export` writes it, with every eligible layer in int8. birder's model goes through the stock exporters."""
    example = torch.randn(4, 3, 224, 224)
    backend = pte_file if path.suffix == ".pte" else onnx_file
    if name == BIRDER and backend is pte_file:
        with quiet():
            slow = pte_file.lower(torch.export.export(model, (example[:1],)), path, {})
    else:
        model = model if name == BIRDER else fused_copy(model)
        if ".int8" in path.suffixes:
            model = int8_graph(model, backend, example, None)[0]
        slow = backend.write(model, example, path, {})
    if backend is pte_file:
        print(f"{name}: {len(slow)} calls outside XNNPACK")


def eager(model: nn.Module) -> Job:
    @torch.inference_mode()
    def run(x: Tensor) -> None:
        model(x)
        if x.is_cuda:
            torch.cuda.synchronize()

    return run


def training_step(model: nn.Module) -> Job:
    optimizer = torch.optim.AdamW(model.train().parameters())

    def run(x: Tensor) -> float:
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run


def openvino_job(path: Path, mode: str, batch: int) -> Job:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape([batch, 3, 224, 224])  # A fixed shape gets faster kernels.
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
    if mode != "openvino-int8":  # There, OpenVINO's own choice stands for the layers in between.
        options["INFERENCE_PRECISION_HINT"] = "bf16" if mode == "openvino-bf16" else "f32"
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda x: request.infer(x.numpy())


def executorch_threads() -> None:
    """ExecuTorch would take every core."""
    with quiet(), redirect_stderr(io.StringIO()):
        from executorch.extension.pybindings import portable_lib

        portable_lib._unsafe_reset_threadpool(torch.get_num_threads())


def job_for(name: str, mode: str, cache: Path, args: argparse.Namespace) -> Job | None:
    if (ending := MODES[mode][1]) is None:
        if args.export_only:
            return None
        model = build(name).to(args.device)
        if mode == "training":
            return training_step(model)
        return eager(model if mode == "eager" else optimize(model, precision="bf16" if "bf16" in mode else "fp32"))
    if not (path := cache / f"{name}{ending}").exists():
        write(name, build(name), draft := cache / f"draft{ending}")
        draft.rename(path)
    if args.export_only:
        return None
    if mode.startswith("openvino"):
        return openvino_job(path, mode, args.batch)
    return pte_file.Runtime(path) if path.suffix == ".pte" else onnx_file.Runtime(path)


def peak_megabytes(job: Job, x: Tensor) -> float:
    """The most that PyTorch allocates during one call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        job(x)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 2**20


def present(order: Iterable[str], found: Iterable[str]) -> list[str]:
    return sorted(set(found), key=list(order).index)


def report(times: dict[Key, np.ndarray]) -> str:
    """Medians, with our EdgeViT's speed against birder's in eager mode."""
    names, base = present(MODELS, (name for name, _ in times)), times.get((BIRDER, "eager"))
    rows = []
    for mode in present(MODES, (mode for _, mode in times)):
        cells = [f"{times[name, mode][1]:.1f}" if (name, mode) in times else "" for name in names]
        ours = times.get((EDGEVIT, mode)) if mode != "training" else None
        rows.append([MODES[mode][0], *cells, "" if base is None or ours is None else f"{base[1] / ours[1]:.2f}×"])
    titles = ["birder's EdgeViT-XS" if name == BIRDER else name for name in names]
    return table(("Milliseconds", *titles, f"{EDGEVIT} against birder's eager"), rows)


def draw(times: dict[Key, np.ndarray], batch: int, path: Path) -> None:
    canvas, (axes,) = plots.figure(size=(8, 1 + len(times) / 5.5))
    low, median, high = np.array(list(times.values())).T
    colours = ["C0" if name in (EDGEVIT, CEIT) else "C1" if name == BIRDER else "C7" for name, _ in times]
    labels = [f"{name}: {MODES[mode][0]}" for name, mode in times]
    axes.barh(labels, median, xerr=[median - low, high - median], color=colours)
    axes.margins(y=0.01)
    axes.invert_yaxis()
    axes.set(xlabel=f"ms for a batch of {batch} (median and quartiles)", title="Ours in blue, birder's in orange")
    plots.write(canvas, path)


def default_modes() -> list[str]:
    native = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return [mode for mode in MODES if mode != "training" and (native or "bf16" not in mode)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=MODES, help="default: inference, in bf16 only where it is native")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the files; empty it when the code changes")
    parser.add_argument("--export-only", action="store_true", help="fill the cache, and time nothing")
    parser.add_argument("--rounds", type=int, default=10, help="of four timed calls each")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--device", default="cpu", help="for the modes that run in PyTorch")
    parser.add_argument("--memory", action="store_true", help="also print what those modes allocate")
    parser.add_argument("--table", type=Path, help="also write the table here")
    parser.add_argument("--plot", type=Path, default=Path("latency.png"))
    args = parser.parse_args()
    modes = args.modes or [mode for mode in default_modes() if args.device == "cpu" or not MODES[mode][1]]
    if any(mode.startswith("executorch") for mode in modes):
        executorch_threads()
    with TemporaryDirectory() as scratch:
        (cache := args.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        keys = [(name, mode) for name in args.models for mode in modes if mode in MODELS[name]]
        jobs = {key: job for key in keys if (job := job_for(*key, cache, args))}
    if not jobs:
        return
    x = torch.randn(args.batch, 3, 224, 224, device=args.device)
    times = interleave(jobs, x, args.rounds)
    runtimes = {"onnx": "onnxruntime", "openvino": "openvino", "executorch": "executorch"}
    used = ["torch", *(package for mode, package in runtimes.items() if any(mode in one for _, one in jobs))]
    spread = np.median([(high - low) / 2 / median for low, median, high in times.values()])
    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads;", ", ".join(f"{one} {version(one)}" for one in used)
    )
    print(f"half the interquartile range is typically {spread:.1%} of the median\n\n{report(times)}")
    if args.table:
        args.table.write_text(report(times) + "\n", encoding="utf-8")
    draw(times, args.batch, args.plot)
    for (name, mode), job in jobs.items():
        if args.memory and not MODES[mode][1]:
            print(f"{name}, {MODES[mode][0]}: {peak_megabytes(job, x):.0f} MB at most")


if __name__ == "__main__":
    main()
