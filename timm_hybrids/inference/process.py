"""What every public function owes its caller: the process stays as it was found."""

import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from ..output.progress import showing_progress


@contextmanager
def as_found(progress: bool = True) -> Iterator[None]:
    """Restores the global random generators, torch's threads and the warning filters; `progress=False` hides bars.

    Building a model draws random numbers and importing a library may add filters, so put both inside.
    """
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():  # Asking for the state would start CUDA on every GPU.
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        undo.callback(_restore_threads, torch.get_num_threads())
        undo.enter_context(warnings.catch_warnings())
        undo.enter_context(showing_progress(progress))
        yield


def _restore_threads(count: int) -> None:
    if torch.get_num_threads() != count:  # Setting it also clears oneDNN's caches.
        torch.set_num_threads(count)
