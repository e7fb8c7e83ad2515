"""Images a second of `predict`, with its flags, beside the bare model."""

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


def contenders(name: str, images: torch.Tensor) -> dict[str, Callable[[], object]]:
    model = timm.create_model(name, pretrained=True).eval()
    inputs, arrays = (
        normalize(images, timm_hybrids.contract(model).preprocessing),
        images[:, 0].numpy(),
    )
    return {
        "eager": torch.no_grad()(lambda: [model(batch) for batch in inputs.split(256)]),
        "predict": lambda: timm_hybrids.predict(model, arrays, progress=False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["edgevit_nano_24", "ceit_nano_24", "hybrid_vit_nano_24"]
    )
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--repeats", type=int, default=1, help="the fastest counts")
    parser.add_argument(
        "--cpu-time", action="store_true", help="in place of wall time, on a busy machine"
    )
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
        speeds = [f"{args.images / own:,.0f}" for own in seconds.values()]
        rows.append([name, *speeds, f"{seconds['eager'] / seconds['predict']:.2f}"])
    print(table(("Model", "eager, batches of 256", "predict", "predict / eager"), rows))


if __name__ == "__main__":
    main()
