"""Bootstrap intervals over groups, and the verdict on a paired difference."""

import numpy as np

from .results import Summary

NO_DIFFERENCE = "no difference shown"


def bootstrap_interval(
    values: np.ndarray, groups: np.ndarray, draws: int = 2000, seed: int = 0
) -> list[float]:
    """A 95% percentile interval for the mean of per-image values, resampling whole groups (numbered from 0)."""
    totals, sizes, random = (
        np.bincount(groups, values),
        np.bincount(groups),
        np.random.RandomState(seed),
    )
    step = max(1, 100_000 // len(sizes))
    picks = (
        random.randint(len(sizes), size=(min(step, left), len(sizes)))
        for left in range(draws, 0, -step)
    )
    means = np.concatenate([totals[pick].sum(1) / sizes[pick].sum(1) for pick in picks])
    return np.percentile(means, [2.5, 97.5]).tolist()


def summarise(values: np.ndarray, groups: np.ndarray) -> Summary:
    """`values` is seeds × images."""
    by_seed = values.mean(1)
    return {
        "mean": float(by_seed.mean()),
        "interval": bootstrap_interval(values.mean(0), groups),
        "by_seed": by_seed.tolist(),
        "seed_std": float(by_seed.std(ddof=1)) if len(by_seed) > 1 else None,
    }


def paired_difference(right: np.ndarray, control: np.ndarray, groups: np.ndarray) -> Summary:
    return summarise(right.astype(float) - control, groups)


def verdict(difference: Summary) -> str:
    evidence = np.array([*difference["interval"], *difference["by_seed"]])
    return "better" if (evidence > 0).all() else "worse" if (evidence < 0).all() else NO_DIFFERENCE
