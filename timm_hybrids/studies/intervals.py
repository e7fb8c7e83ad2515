"""Bootstrap intervals over groups, and the verdict on a paired difference."""

import numpy as np

from .results import Summary

NO_DIFFERENCE = "no difference shown"
_MOST_PICKS_AT_ONCE = 100_000


def bootstrap_interval(
    values: np.ndarray, groups: np.ndarray, draws: int = 2000, seed: int = 0
) -> list[float]:
    """A 95% percentile interval for the mean of per-image values.

    Whole groups are resampled. They are numbered from 0.
    """
    totals = np.bincount(groups, values)
    sizes = np.bincount(groups)
    random = np.random.RandomState(seed)
    draws_at_once = max(1, _MOST_PICKS_AT_ONCE // len(sizes))
    means = []
    for done in range(0, draws, draws_at_once):
        count = min(draws_at_once, draws - done)
        picks = random.randint(len(sizes), size=(count, len(sizes)))
        means.append(totals[picks].sum(1) / sizes[picks].sum(1))
    return np.percentile(np.concatenate(means), [2.5, 97.5]).tolist()


def summarise(values: np.ndarray, groups: np.ndarray) -> Summary:
    """`values` is seeds × images."""
    by_seed = values.mean(1)
    return Summary(
        mean=float(by_seed.mean()),
        interval=bootstrap_interval(values.mean(0), groups),
        by_seed=by_seed.tolist(),
        seed_std=float(by_seed.std(ddof=1)) if len(by_seed) > 1 else None,
    )


def paired_difference(hits: np.ndarray, control_hits: np.ndarray, groups: np.ndarray) -> Summary:
    return summarise(hits.astype(float) - control_hits, groups)


def verdict(difference: Summary) -> str:
    """Both ends of the interval, and every seed, must lie on one side of zero."""
    evidence = np.array([*difference["interval"], *difference["by_seed"]])
    if (evidence > 0).all():
        return "better"
    if (evidence < 0).all():
        return "worse"
    return NO_DIFFERENCE
