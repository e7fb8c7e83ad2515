"""Our models beside their baselines at 224 pixels, interleaved in one run. Needs birder and the export extra.

The weights are random, which does not change the time. Run it on an idle machine.
"""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from birder.model_registry import registry
from torch import Tensor, nn

from timm_hybrids import optimize, plots
from timm_hybrids.deploy.export import Runtime, write_int8, write_onnx
from timm_hybrids.deploy.fuse import fused_copy
from timm_hybrids.markup import table

BIRDER, DEIT = "birder edgevit_xs", "deit_tiny_patch16_224"
BASELINES = {
    BIRDER: BIRDER,
    "edgevit_xs": BIRDER,
    "efficientnet_b0": BIRDER,
    "mobilenetv3_large_100": BIRDER,
    DEIT: DEIT,
    "ceit_tiny_patch16_224": DEIT,
}
OURS = ("edgevit_xs", "ceit_tiny_patch16_224")
Key = tuple[str, str]
Job = Callable[[Tensor], object]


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


def inference_jobs(name: str, model: nn.Module, device: str, path: Path) -> dict[Key, Job]:
    jobs, example = {"eager": eager(model)}, torch.randn(4, 3, 224, 224)
    if name != BIRDER:
        jobs["optimize"] = eager(optimize(model))
    if name in OURS:
        jobs["optimize bf16"] = eager(optimize(model, precision="bf16"))
    if device == "cpu":
        write_onnx(fused_copy(model) if name in OURS else model, example, path)
        jobs["ONNX fp32"] = Runtime(path)
        if name in OURS:
            write_int8(fused_copy(model), example, path, None)
            jobs["ONNX int8"] = Runtime(path)
    return {(name, mode): job for mode, job in jobs.items()}


def interleave(jobs: dict[Key, Job], x: Tensor, rounds: int, burst: int) -> dict[Key, np.ndarray]:
    """Quartiles in milliseconds. The first round, and the first call of a burst, only warm up."""
    times: dict[Key, list[float]] = {key: [] for key in jobs}
    for number in range(rounds + 1):
        for key, job in jobs.items():
            for call in range(burst):
                start = time.perf_counter()
                job(x)
                if number and (call or burst == 1):
                    times[key].append(1000 * (time.perf_counter() - start))
    return {key: np.percentile(values, [25, 50, 75]) for key, values in times.items()}


def peak_megabytes(job: Job, x: Tensor) -> str:
    """The most that PyTorch allocates during one call. It cannot see into ONNX Runtime."""
    if isinstance(job, Runtime):
        return ""
    with torch.profiler.profile(profile_memory=True) as profile:
        job(x)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return (
        f"{max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 2**20:.0f}"
    )


def cells(times: dict[Key, np.ndarray], key: Key) -> list[str]:
    low, median, high = times[key]
    return [f"{median:.1f} ± {(high - low) / 2:.1f}", f"{times[BASELINES[key[0]], 'eager'][1] / median:.2f}×"]


def draw(times: dict[Key, np.ndarray], path: Path) -> None:
    canvas, (axes,) = plots.figure(size=(8, 5.5))
    low, median, high = np.array(list(times.values())).T
    colours = ["C0" if name in OURS else "C1" if name in (BIRDER, DEIT) else "C7" for name, _ in times]
    axes.barh([", ".join(key) for key in times], median, xerr=[median - low, high - median], color=colours)
    axes.invert_yaxis()
    axes.set(xlabel="ms per image, batch 1 (median and quartiles)", title="Ours in blue, baselines in orange")
    plots.write(canvas, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="at batch 1; a quarter as many at batch 32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", type=Path, default=Path("latency.png"))
    args = parser.parse_args()
    jobs, steps = {}, {}
    with TemporaryDirectory() as scratch:
        for name in BASELINES:
            model = registry.net_factory("edgevit_xs", 1000) if name == BIRDER else timm.create_model(name)
            jobs |= inference_jobs(name, model.eval().to(args.device), args.device, Path(scratch, "model.onnx"))
            steps[name, "eager"] = training_step(deepcopy(model))
    one, many = (torch.randn(batch, 3, 224, 224, device=args.device) for batch in (1, 32))
    slow = partial(interleave, x=many, rounds=max(1, args.rounds // 4), burst=1)
    single, batched, trained = interleave(jobs, one, args.rounds, 5), slow(jobs), slow(steps)
    rows = [[*key, *cells(single, key), *cells(batched, key), peak_megabytes(job, many)] for key, job in jobs.items()]
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads\n")
    print(table(("Model", "Mode", "Batch 1, ms", "Speed", "Batch 32, ms", "Speed", "Peak MB"), rows), end="\n\n")
    rows = [[key[0], *cells(trained, key), peak_megabytes(job, many)] for key, job in steps.items()]
    print(table(("Model", "Training step, batch 32, ms", "Speed", "Peak MB"), rows))
    draw(single, args.plot)


if __name__ == "__main__":
    main()
