"""A progress bar on a terminal's stderr or in a notebook, and nothing elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from ..errors import printable

_WANTED = ContextVar("progress_wanted", default=True)


@contextmanager
def showing_progress(wanted: bool) -> Iterator[None]:
    """False hides every bar inside, whatever an inner call asks for."""
    token = _WANTED.set(wanted and _WANTED.get())
    try:
        yield
    finally:
        _WANTED.reset(token)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields a function that advances the bar. Only the outermost bar shows."""
    console = Console(stderr=True)
    wanted = _WANTED.get()
    with showing_progress(False):
        if wanted and console.is_jupyter:
            # Without ipywidgets rich draws nothing here; the Hub's bar falls back to text.
            from huggingface_hub.utils.tqdm import tqdm

            with tqdm(desc=title, total=total, leave=False) as counter:
                yield counter.update
        elif wanted and console.is_terminal:
            with Progress(console=console, transient=True, redirect_stdout=False) as bar:
                task = bar.add_task(escape(printable(title)), total=total)
                yield lambda steps: bar.advance(task, steps)
        else:
            yield lambda steps: None
