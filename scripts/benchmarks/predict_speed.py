"""Images a second of `predict` and `embed` beside the bare model, and what flagging unfamiliar images costs."""

import argparse
import time
import warnings
from collections.abc import Callable

import timm
import torch

import timm_hybrids
from timm_hybrids.data.preprocess import decode, normalize
from timm_hybrids.data.reader import read_data
from timm_hybrids.output.markup import table
from timm_hybrids.weights.provenance import origin_of, stamp


def contenders(name: str, images: torch.Tensor) -> dict[str, Callable[[], object]]:
    model, unflagged = (timm.create_model(name, pretrained=True).eval() for _ in range(2))
    origin = origin_of(model)
    stamp(unflagged, origin.contract, {key: value for key, value in origin.reference.items() if "/" not in key})
    inputs, arrays = normalize(images, origin.contract.preprocessing), images[:, 0].numpy()
    return {
        "eager": torch.no_grad()(lambda: [model(batch) for batch in inputs.split(256)]),
        "predict": lambda: timm_hybrids.predict(model, arrays, progress=False),
        "unflagged": lambda: timm_hybrids.predict(unflagged, arrays, progress=False),
        "embed": lambda: timm_hybrids.embed(model, arrays, progress=False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["edgevit_nano_24", "ceit_nano_24", "hybrid_vit_nano_24"])
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--repeats", type=int, default=1, help="the fastest counts")
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, on a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    warnings.simplefilter("ignore")
    data, rows = read_data("fashion-mnist"), []
    for name in args.models:
        images = decode(data, range(args.images), timm_hybrids.contract(name).preprocessing)
        for run in contenders(name, images[:256]).values():  # Imports and kernels.
            run()
        runs, seconds = contenders(name, images), {}
        for what, run in list(runs.items()) * args.repeats:
            start = clock()
            run()
            seconds[what] = min(seconds.get(what, float("inf")), clock() - start)
        speeds = [f"{args.images / seconds[what]:,.0f}" for what in ("eager", "predict", "embed")]
        ratio, cost = seconds["eager"] / seconds["predict"], seconds["predict"] / seconds["unflagged"] - 1
        rows.append([name, *speeds, f"{ratio:.2f}", f"{cost:+.1%}"])
    print(table(("Model", "eager, batches of 256", "predict", "embed", "predict / eager", "time for flags"), rows))


if __name__ == "__main__":
    main()
