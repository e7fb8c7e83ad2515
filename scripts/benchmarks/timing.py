"""Timing that a drifting machine affects alike for all that is compared."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from torch import Tensor

Key = TypeVar("Key")
Job = Callable[[Tensor], object]


def interleave(
    jobs: Mapping[Key, Job], x: Tensor, rounds: int, burst: int = 5
) -> dict[Key, np.ndarray]:
    """Quartiles in milliseconds. The first round, and the first call of a burst, only warm up."""
    times: dict[Key, list[float]] = {key: [] for key in jobs}
    for number in range(rounds + 1):
        for key, job in jobs.items():
            time.sleep(
                0.03
            )  # The last runtime's threads spin for a while, and would take a core from this one.
            for call in range(burst):
                start = time.perf_counter()
                job(x)
                if number and (call or burst == 1):
                    times[key].append(1000 * (time.perf_counter() - start))
    return {key: np.percentile(values, [25, 50, 75]) for key, values in times.items()}
