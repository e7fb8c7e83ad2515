"""Working inside someone else's process. All that is set here holds for one thread alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..output.progress import showing_progress


@contextmanager
def torch_defaults(progress: bool = True) -> Iterator[None]:
    """Torch as it is by default, whatever the caller's autocast, gradient mode and device.

    `progress=False` hides the bars.
    """
    with ExitStack() as stack:
        stack.enter_context(showing_progress(progress))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if not torch.empty(0).is_cpu:  # The context slows every call, so only where it is needed.
            stack.enter_context(torch.device("cpu"))
        yield
