"""Gets files from the Hub and from URLs, and knows the local store.

huggingface_hub is imported inside the functions, since every `import timm` loads this module.
"""

import hashlib
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.parse import urlparse
from urllib.request import urlopen

import torch

from ..errors import HybridsError, first_line
from .checkpoint import read_checkpoint
from .filenames import CONFIG, CONTRACT, WEIGHT_FILES, WEIGHTS
from .registry import Record

CacheDir = str | Path | None

SECONDS_OF_SILENCE = 30  # After which a download from a URL is given up.


def store() -> Path:
    """The folder of installed and downloaded weights."""
    return Path(os.environ.get("TIMM_HYBRIDS_HOME") or Path(torch.hub.get_dir(), "timm_hybrids"))


@contextmanager
def cache_entry(path: Path) -> Iterator[Path]:
    """Yields a draft that becomes `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.partial-{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise HybridsError(f"Cannot write {path}: {error.strerror}.") from error


def local_folder(record: Record) -> Path | None:
    """The Hub folder of a tag that is shipped or installed."""
    if record.folder:
        return record.folder
    installed = store() / record.summary.name
    return installed if (installed / WEIGHTS).is_file() else None


def local_file(record: Record) -> Path | None:
    """The file on this machine that a record's weights would be read from."""
    folder = local_folder(record)
    if folder:
        return folder / WEIGHTS
    if record.graft:
        return cached_hub_file(f"timm/{record.graft}")
    if record.url and download_path(record.url).is_file():
        return download_path(record.url)
    return None


def download_path(url: str, cache_dir: CacheDir = None) -> Path:
    """Named for the whole URL, since the publishers' files share one base name."""
    digest = hashlib.sha256(url.encode()).hexdigest()
    return Path(cache_dir or store() / "downloads", f"{digest[:24]}.pth")


def _copy_url(url: str, target: Path) -> None:
    # Not torch.hub.download_url_to_file, which would wait for ever on a silent server.
    try:
        with urlopen(url, timeout=SECONDS_OF_SILENCE) as response, target.open("wb") as file:
            shutil.copyfileobj(response, file)
            missing_bytes = getattr(response, "length", None)
    except (OSError, HTTPException) as error:
        raise HybridsError(f"{error}.") from error
    if missing_bytes:
        raise HybridsError("the file was cut short.")


def download(name: str, url: str, remedy: str, cache_dir: CacheDir = None) -> Path:
    """The checkpoint at a URL, which is fetched once."""
    path = download_path(url, cache_dir)
    if path.is_file():
        return path
    try:
        with cache_entry(path) as draft:
            _copy_url(url, draft)
            read_checkpoint(draft)  # An error page must not enter the cache.
    except HybridsError as error:
        raise HybridsError(f"Could not download {name} from {url}: {error} {remedy}") from error
    return path


def download_for_timm(name: str, url: str, cache_dir: CacheDir = None) -> None:
    """Puts a URL's file where timm looks for it, since timm's own download has no time limit."""
    folder = Path(cache_dir or Path(torch.hub.get_dir(), "checkpoints"))
    path = folder / PurePosixPath(urlparse(url).path).name
    if path.exists():
        return
    try:
        with cache_entry(path) as draft:
            _copy_url(url, draft)
    except HybridsError as error:
        raise HybridsError(f"Could not download {name} from {url}: {error}") from error


def http_status(error: BaseException | None) -> int | None:
    """The status that the server answered with, if it answered."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)


def hub_reason(error: BaseException) -> str:
    """The Hub's own words, which huggingface_hub puts several lines down, or else the error's."""
    status = http_status(error)
    if status is None:
        return first_line(error).rstrip(".")
    message = getattr(error, "server_message", None)
    if not message:
        return f"the Hub answered {status}"
    return f"the Hub answered {status} ({' '.join(message.split())})"


def _look_in_cache(repo: str, name: str, cache_dir: CacheDir) -> object:
    """The path as text, a marker if the Hub once said that there is no such file, or None."""
    from huggingface_hub import try_to_load_from_cache

    repo_id, _, revision = repo.partition("@")
    return try_to_load_from_cache(repo_id, name, cache_dir=cache_dir, revision=revision or None)


def cached_hub_file(repo: str, name: str = WEIGHTS, cache_dir: CacheDir = None) -> Path | None:
    """A file of `REPO` or `REPO@REVISION` that is on this machine. It makes no request."""
    cached = _look_in_cache(repo, name, cache_dir)
    return Path(cached) if isinstance(cached, str) else None


def _require_dispensable(repo: str, name: str, cache_dir: CacheDir, error: Exception) -> None:
    """Raises unless a model can open without this file, which neither the Hub nor the cache has."""
    cause = error.__cause__ or error
    known_to_be_absent = _look_in_cache(repo, name, cache_dir) is not None
    if http_status(cause) == 404 or known_to_be_absent:
        return
    if http_status(cause):
        raise HybridsError(
            f"Cannot get {name} of {repo}: {hub_reason(cause)}; try again later."
        ) from error
    has_weights = any(cached_hub_file(repo, file, cache_dir) for file in WEIGHT_FILES)
    if name == CONFIG or not has_weights:
        raise HybridsError(
            f"Cannot reach the Hub for {repo}, and it is not cached; check the network."
        ) from error
    if name == CONTRACT:  # Another library cached the weights, and never asked for this file.
        warnings.warn(
            f"The Hub cannot be reached, so {repo} opens without any {name} that it has.",
            stacklevel=3,
        )


def hub_file(repo: str, name: str, cache_dir: CacheDir = None) -> Path | None:
    """A file of `REPO` or `REPO@REVISION`, or None if it has none. A failure is an error."""
    from huggingface_hub import errors, hf_hub_download

    repo_id, _, revision = repo.partition("@")
    try:
        return Path(hf_hub_download(repo_id, name, revision=revision or None, cache_dir=cache_dir))
    except errors.LocalEntryNotFoundError as error:
        _require_dispensable(repo, name, cache_dir, error)
        return None
    except errors.EntryNotFoundError:
        return None
    except errors.RepositoryNotFoundError as error:
        raise HybridsError(
            f"Cannot get {repo}: {hub_reason(error)}; check the name, "
            "or run `hf auth login` if it is not public."
        ) from error
    except Exception as error:  # The HTTP client and the Xet client raise errors of their own.
        raise HybridsError(
            f"Cannot get {name} of {repo} from the Hub: {hub_reason(error)}."
        ) from error


def required_hub_file(repo: str, name: str = WEIGHTS, cache_dir: CacheDir = None) -> Path:
    path = hub_file(repo, name, cache_dir)
    if path is None:
        raise HybridsError(f"Cannot get {name} of {repo}; check the name and the network.")
    return path
