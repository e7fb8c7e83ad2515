"""Uploads a Hub folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..contracts import read_contract
from ..errors import HybridsError, option, some
from ..weights.fetch import http_status, hub_reason
from ..weights.filenames import (
    CARD,
    CONTRACT,
    FOLDER_FILES,
    LEARNT,
    PICTURES,
    REFERENCE,
    TRAINING_IMAGES,
    WEIGHT_SUFFIXES,
)
from .cards import card

_LOG_IN = "Log in with `hf auth login`, with a token that may write there."


@contextmanager
def _only_refusals() -> Iterator[None]:
    """A repository may be new, and a Hub that is busy now may not be when the work is done."""
    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise


def _present(api: HfApi, repo: str, private: bool, force: bool) -> tuple[str, list[str]]:
    """The full name and the files of a repository that exists, if the push may go there."""
    info = api.model_info(repo if "/" in repo else f"{api.whoami()['name']}/{repo}", timeout=30)
    if private and not info.private:
        raise HybridsError(
            f"the repository exists and is public; pass {option('private', False)} to publish there."
        )
    present = [file.rfilename for file in info.siblings or ()]
    if not force and (
        taken := [
            name for name in present if name in FOLDER_FILES or name.endswith(WEIGHT_SUFFIXES)
        ]
    ):
        raise HybridsError(
            f"it already holds {some(taken)}; choose another, or pass {option('force', True)}."
        )
    return info.id, present


def _open_repository(api: HfApi, repo: str, private: bool, force: bool) -> tuple[str, list[str]]:
    try:
        return api.create_repo(repo, private=private).repo_id, []
    except HfHubHTTPError as error:
        if error.response.status_code != 409:
            raise
    return _present(api, repo, private, force)


def _reason(error: Exception) -> str:
    refused = http_status(error) in (401, 403) or isinstance(error, LocalTokenNotFoundError)
    return f"{hub_reason(error)}.{f' {_LOG_IN}' if refused else ''}"


def check_push(repo: str, private: bool, force: bool) -> None:
    """Refuses a push that is bound to fail, before any long work. It creates nothing on the Hub."""
    api = HfApi()
    try:
        validate_repo_id(repo)
        if get_token() is None:
            raise HybridsError(f"you are not logged in. {_LOG_IN}")
        with _only_refusals():
            if api.whoami().get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise HybridsError(f"your token may only read. {_LOG_IN}")
        with _only_refusals():
            _present(api, repo, private, force)
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        raise HybridsError(f"Cannot push to {repo}: {_reason(error)}") from error


def _public_part(reference: Path) -> bytes:
    """Up to format 2, the hashes of the training images lie in the reference itself."""
    tensors = safetensors.torch.load(reference.read_bytes())
    return safetensors.torch.save(
        {key: tensors[key] for key in tensors if not key.startswith(LEARNT)}, {"format": "pt"}
    )


def upload(folder: Path, repo: str, private: bool = True, force: bool = False) -> str:
    """One commit of the model's public files; whatever else lies in the folder stays local. Returns the repository."""
    names = [name for name in FOLDER_FILES if name != TRAINING_IMAGES and (folder / name).is_file()]
    try:
        rewritten = {REFERENCE: _public_part(folder / REFERENCE)} if REFERENCE in names else {}
        api = HfApi()
        repo, present = _open_repository(api, repo, private, force)
        pictures = [name for name in PICTURES if name in names]
        rewritten[CARD] = str(
            card(read_contract(folder / CONTRACT), f"hf-hub:{repo}", pictures=pictures)
        ).encode()
        added = [CommitOperationAdd(name, rewritten.get(name, folder / name)) for name in names]
        removed = [
            CommitOperationDelete(name)
            for name in present
            if name in FOLDER_FILES and name not in names
        ]
        api.create_commit(repo, [*added, *removed], commit_message="Upload with timm_hybrids")
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        raise HybridsError(
            f"{folder} is saved, but the push to {repo} failed: {_reason(error)} "
            "`timm-hybrids convert FOLDER --push REPO` tries again."
        ) from error
    return repo
