"""A head against fine-tuning on Fashion-MNIST, at the fewest labels for which `fit` fine-tunes."""

import time
import warnings

from timm_hybrids import fit
from timm_hybrids.api.methods import MANY_LABELS

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for method in ("head", "auto"):
        start = time.perf_counter()
        result = fit("fashion-mnist", method=method, max_labels=MANY_LABELS)
        minutes = (time.perf_counter() - start) / 60
        score = f"{result.test_accuracy:.1%} on the test set"
        print(f"{result.method}: {score}, in {minutes:.1f} minutes", flush=True)
