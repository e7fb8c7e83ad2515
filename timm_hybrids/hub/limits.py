"""How long the Hub is waited for. The limits follow huggingface_hub's own settings."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from ..errors import HybridsError
from ..weights.fetch import http_status, hub_reason

_BUSY = (408, 429, 500, 502, 503, 504)
_RETRIES = 2
_LONGEST_PAUSE = 60  # Seconds for which a busy Hub may ask us to wait.


class HubUnavailable(HybridsError):
    """The Hub is out of reach or stays busy, so no other file is worth asking for."""


@contextmanager
def limited_requests(patience: int = 1) -> Iterator[None]:
    """Inside, a request fails after `patience` times HF_HUB_DOWNLOAD_TIMEOUT seconds of silence.

    The client limits its downloads, but not the calls of its API. A request that has a limit keeps
    it, and the client, which is the whole program's, is left as it was.
    """
    seconds = patience * constants.HF_HUB_DOWNLOAD_TIMEOUT

    def set_limits(request: Any) -> None:
        limits = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: limits[phase] or seconds for phase in limits}

    hooks = get_session().event_hooks["request"]
    hooks.append(set_limits)
    try:
        yield
    finally:
        hooks.remove(set_limits)


def _failure_within(seconds: float, request: Callable[[], None]) -> BaseException | None:
    """The request's error, if any. The client's own limit does not cover looking up the host."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            request()
        except Exception as error:  # It belongs to the thread that waits.
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=run, daemon=True).start()  # A daemon cannot hold up the exit.
    wait([outcome], timeout=min(seconds, threading.TIMEOUT_MAX))
    return outcome.exception() if outcome.done() else TimeoutError("the Hub did not answer")


def require_answer(repo_id: str, name: str, revision: str) -> None:
    """Raises soon unless the Hub offers this file. A download would go on trying for minutes.

    Without a network it fails at once. A Hub that says it is busy is asked again.
    """
    timeout = constants.HF_HUB_ETAG_TIMEOUT

    def ask(retries: int) -> None:
        response = http_backoff(
            "HEAD",
            hf_hub_url(repo_id, name, revision=revision),
            headers=build_hf_headers(),
            timeout=timeout,
            follow_redirects=False,
            max_retries=retries,
            retry_on_exceptions=(),
            retry_on_status_codes=_BUSY if retries else (),
        )
        if response.is_error:
            hf_raise_for_status(response)

    error = _failure_within(timeout + 1, lambda: ask(retries=0))
    if http_status(error) in _BUSY:
        error = _failure_within(timeout + _LONGEST_PAUSE, lambda: ask(_RETRIES))
    if error is None:
        return
    if isinstance(error, OfflineModeIsEnabled):  # Its message would put a mirror's URL on the card.
        raise HubUnavailable("HF_HUB_OFFLINE is set") from error
    if http_status(error) in (None, *_BUSY):
        raise HubUnavailable(hub_reason(error)) from error
    raise HybridsError(hub_reason(error)) from error
