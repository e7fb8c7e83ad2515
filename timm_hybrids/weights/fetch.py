"""Gets files from the Hub and from URLs, and knows the local store."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import torch

from ..errors import HybridsError, first_line
from .checkpoint import read_checkpoint
from .filenames import CONFIG, CONTRACT, WEIGHT_FILES, WEIGHTS
from .registry import Record

CacheDir = str | Path | None


def store() -> Path:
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
    installed = store() / record.summary.name
    return record.folder or (installed if (installed / WEIGHTS).is_file() else None)


def download_path(url: str, cache_dir: CacheDir = None) -> Path:
    """Named for the whole URL, since the publishers' files share one base name."""
    return Path(
        cache_dir or store() / "downloads", hashlib.sha256(url.encode()).hexdigest()[:24] + ".pth"
    )


def local_file(record: Record) -> Path | None:
    """The file on this machine that a record's weights would be read from."""
    from huggingface_hub import try_to_load_from_cache

    if folder := local_folder(record):
        return folder / WEIGHTS
    if record.graft:
        cached = try_to_load_from_cache(f"timm/{record.graft}", WEIGHTS)
        return Path(cached) if isinstance(cached, str) else None
    return download_path(record.url) if record.url and download_path(record.url).is_file() else None


def download(name: str, url: str, remedy: str, cache_dir: CacheDir = None) -> Path:
    path = download_path(url, cache_dir)
    if path.is_file():
        return path
    try:
        with cache_entry(path) as draft:
            try:
                # Not torch.hub.download_url_to_file, which would wait for ever on a silent server.
                with urlopen(url, timeout=30) as response, draft.open("wb") as file:
                    shutil.copyfileobj(response, file)
            except (OSError, HTTPException) as error:
                raise HybridsError(f"{error}.") from error
            read_checkpoint(draft)  # Neither an error page nor half a file may enter the cache.
    except HybridsError as error:
        raise HybridsError(f"Could not download {name} from {url}: {error} {remedy}") from error
    return path


def http_status(error: BaseException | None) -> int | None:
    """The status that the server answered with, if it answered."""
    return getattr(getattr(error, "response", None), "status_code", None)


def hub_reason(error: BaseException) -> str:
    """The Hub's own words, which huggingface_hub puts several lines down, or else the error's."""
    said, status = getattr(error, "server_message", None), http_status(error)
    if status is None:
        return first_line(error).rstrip(".")
    return f"the Hub answered {status}" + (f" ({' '.join(said.split())})" if said else "")


def hub_file(repo: str, name: str, cache_dir: CacheDir = None) -> Path | None:
    """A file of a Hub repository, or None if the repository lacks it. A failure is never taken for that."""
    import huggingface_hub as hub

    repo_id, _, revision = repo.partition("@")
    options: dict[str, Any] = {"revision": revision or None, "cache_dir": cache_dir}

    def cached(file: str) -> object:
        """The path, a marker if the Hub once said that there is no such file, or None."""
        return hub.try_to_load_from_cache(repo_id, file, **options)

    try:
        return Path(hub.hf_hub_download(repo_id, name, **options))
    except hub.errors.LocalEntryNotFoundError as error:
        cause = error.__cause__ or error
        if http_status(cause) == 404 or cached(name) is hub._CACHED_NO_EXIST:
            return None
        if http_status(cause):
            raise HybridsError(
                f"Cannot get {name} of {repo}: {hub_reason(cause)}; try again later."
            ) from error
        if name == CONFIG or not any(isinstance(cached(file), str) for file in WEIGHT_FILES):
            raise HybridsError(
                f"Cannot reach the Hub for {repo}, and it is not cached; check the network."
            ) from error
        if name == CONTRACT:  # Another library cached the weights, and never asked for this file.
            warnings.warn(
                f"The Hub cannot be reached, so {repo} opens without any {name} that it has.",
                stacklevel=2,
            )
        return None
    except hub.errors.EntryNotFoundError:
        return None
    except hub.errors.RepositoryNotFoundError as error:
        raise HybridsError(
            f"Cannot get {repo}: {hub_reason(error)}; check the name, or run `hf auth login` if it is not public."
        ) from error
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        raise HybridsError(
            f"Cannot get {name} of {repo} from the Hub: {hub_reason(error)}."
        ) from error


def required_hub_file(repo: str, name: str = WEIGHTS, cache_dir: CacheDir = None) -> Path:
    if (path := hub_file(repo, name, cache_dir)) is None:
        raise HybridsError(f"Cannot get {name} of {repo}; check the name and the network.")
    return path
