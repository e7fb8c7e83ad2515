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

BATCH_SIZE = 256


def contenders(name: str, images: torch.Tensor) -> dict[str, Callable[[], object]]:
    model = timm.create_model(name, pretrained=True).eval()
    inputs = normalize(images, timm_hybrids.contract(model).preprocessing)
    arrays = images[:, 0].numpy()

    @torch.no_grad()
    def eager() -> object:
        return [model(batch) for batch in inputs.split(BATCH_SIZE)]

    def predict() -> object:
        return timm_hybrids.predict(model, arrays, progress=False)

    return {"eager": eager, "predict": predict}


def images_a_second(
    name: str, images: torch.Tensor, repeats: int, clock: Callable[[], float]
) -> dict[str, float]:
    """Each contender's best rate. They take turns, so that a drifting machine slows both."""
    for warm_up in contenders(name, images[:BATCH_SIZE]).values():
        warm_up()
    runs = contenders(name, images)
    best = dict.fromkeys(runs, 0.0)
    for _ in range(repeats):
        for contender, run in runs.items():
            start = clock()
            run()
            best[contender] = max(best[contender], len(images) / (clock() - start))
    return best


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
    data = read_data("fashion-mnist")
    rows = []
    for name in args.models:
        images = decode(data, range(args.images), timm_hybrids.contract(name).preprocessing)
        rates = images_a_second(name, images, args.repeats, clock)
        ratio = rates["predict"] / rates["eager"]
        rows.append([name, f"{rates['eager']:,.0f}", f"{rates['predict']:,.0f}", f"{ratio:.2f}"])
    print(table(("Model", "eager, batches of 256", "predict", "predict / eager"), rows))


if __name__ == "__main__":
    main()
