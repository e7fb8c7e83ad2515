"""Working inside someone else's process. All that is set here holds for one thread, and nothing global is touched."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..output.progress import showing_progress


@contextmanager
def torch_defaults(progress: bool = True) -> Iterator[None]:
    """Torch as it is by default, whatever the caller's autocast, inference mode, no_grad and default device.

    `progress=False` hides the bars.
    """
    with ExitStack() as stack:
        for mode in (showing_progress(progress), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(mode)
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if not torch.empty(0).is_cpu:  # The context slows every call, so only where it is needed.
            stack.enter_context(torch.device("cpu"))
        yield
