"""Timing that a drifting machine affects alike for all that is compared."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from torch import Tensor

Key = TypeVar("Key")
Runner = Callable[[Tensor], object]
# The last runtime's threads spin for a while, and would take a core from the next one.
_PAUSE_SECONDS = 0.03


def interleave(
    runners: Mapping[Key, Runner],
    x: Tensor,
    rounds: int,
    burst: int = 5,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Key, np.ndarray]:
    """Quartiles in milliseconds. The first round, and the first call of a burst, only warm up."""
    times: dict[Key, list[float]] = {key: [] for key in runners}
    for number in range(rounds + 1):
        for key, run in runners.items():
            time.sleep(_PAUSE_SECONDS)
            for call in range(burst):
                start = clock()
                run(x)
                seconds = clock() - start
                if number > 0 and (call > 0 or burst == 1):
                    times[key].append(1000 * seconds)
    return {key: np.percentile(values, [25, 50, 75]) for key, values in times.items()}
