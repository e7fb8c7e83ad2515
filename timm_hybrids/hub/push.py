"""Uploads a Hub folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..errors import HybridsError, option, some
from ..weights.contract_file import read_contract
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
from .limits import limited_requests

_LOG_IN = "Log in with `hf auth login`, with a token that may write there."
_UNAUTHORISED = 401
_FORBIDDEN = 403
_ALREADY_EXISTS = 409
_COMMIT_PATIENCE = 6  # The Hub answers a commit only once it has stored the files.


@dataclass(frozen=True)
class Repository:
    """A repository that a push may go to: its full name, and the files that it holds."""

    name: str
    files: tuple[str, ...] = ()


def _existing_repository(api: HfApi, repo: str, private: bool, force: bool) -> Repository:
    """Raises if the push would publish what should stay private, or replace a model unasked."""
    if "/" not in repo:
        repo = f"{api.whoami()['name']}/{repo}"
    info = api.model_info(repo)
    if private and not info.private:
        raise HybridsError(
            "the repository exists and is public; "
            f"pass {option('private', False)} to publish there."
        )
    files = tuple(file.rfilename for file in info.siblings or ())
    model_files = [name for name in files if name in FOLDER_FILES or name.endswith(WEIGHT_SUFFIXES)]
    if model_files and not force:
        raise HybridsError(
            f"it already holds {some(model_files)}; choose another, "
            f"or pass {option('force', True)}."
        )
    return Repository(info.id, files)


def _open_repository(api: HfApi, repo: str, private: bool, force: bool) -> Repository:
    """A new repository, or else the one of that name.

    A token that may only write one repository is refused any creation, even of that one.
    """
    try:
        return Repository(api.create_repo(repo, private=private).repo_id)
    except HfHubHTTPError as error:
        if http_status(error) not in (_ALREADY_EXISTS, _UNAUTHORISED, _FORBIDDEN):
            raise
        refusal = error
    try:
        return _existing_repository(api, repo, private, force)
    except HfHubHTTPError:
        if http_status(refusal) == _ALREADY_EXISTS:
            raise
        raise refusal from None


def _reason(error: Exception) -> str:
    is_refusal = http_status(error) in (_UNAUTHORISED, _FORBIDDEN)
    if is_refusal or isinstance(error, LocalTokenNotFoundError):
        return f"{hub_reason(error)}. {_LOG_IN}"
    return f"{hub_reason(error)}."


@contextmanager
def _failing_only_on(*statuses: int) -> Iterator[None]:
    """A repository may be new, and a Hub that is busy now may not be when the work is done."""
    try:
        yield
    except HfHubHTTPError as error:
        if http_status(error) in statuses:
            raise


def _require_writing_token(api: HfApi) -> None:
    if get_token() is None:
        raise HybridsError(f"you are not logged in. {_LOG_IN}")
    # A token for one repository need not be allowed to ask whose it is.
    with _failing_only_on(_UNAUTHORISED):
        token = api.whoami().get("auth", {}).get("accessToken", {})
        if token.get("role") == "read":
            raise HybridsError(f"your token may only read. {_LOG_IN}")


def check_push(repo: str | None, private: bool, force: bool) -> None:
    """Refuses a push that is bound to fail, before any long work. It creates nothing on the Hub."""
    if repo is None:
        if not private:
            raise HybridsError(
                f"{option('private', False)} is for a push; name the repository with "
                f"{option('push')}, or leave it out."
            )
        return
    api = HfApi()
    try:
        validate_repo_id(repo)
        with limited_requests():
            _require_writing_token(api)
            with _failing_only_on(_UNAUTHORISED, _FORBIDDEN):
                _existing_repository(api, repo, private, force)
    except Exception as error:  # The HTTP client raises errors of its own.
        raise HybridsError(f"Cannot push to {repo}: {_reason(error)}") from error


def _public_part(reference: Path) -> bytes:
    """Up to format 2, the hashes of the training images lie in the reference itself."""
    tensors = safetensors.torch.load(reference.read_bytes())
    public = {key: tensor for key, tensor in tensors.items() if not key.startswith(LEARNT)}
    return safetensors.torch.save(public, {"format": "pt"})


def _public_files(folder: Path) -> dict[str, Path | bytes]:
    files: dict[str, Path | bytes] = {
        name: folder / name
        for name in FOLDER_FILES
        if name != TRAINING_IMAGES and (folder / name).is_file()
    }
    if REFERENCE in files:
        files[REFERENCE] = _public_part(folder / REFERENCE)
    return files


def _card_for(repository: Repository, folder: Path) -> bytes:
    """The folder's card, with examples that load the model from the repository."""
    pictures = [name for name in PICTURES if (folder / name).is_file()]
    contract = read_contract(folder / CONTRACT)
    return str(card(contract, f"hf-hub:{repository.name}", pictures=pictures)).encode()


def _commit(api: HfApi, repository: Repository, files: dict[str, Path | bytes]) -> None:
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    outdated = [name for name in repository.files if name in FOLDER_FILES and name not in files]
    deletions = [CommitOperationDelete(name) for name in outdated]
    api.create_commit(
        repository.name, [*additions, *deletions], commit_message="Upload with timm_hybrids"
    )


def upload(folder: Path, repo: str, private: bool = True, force: bool = False) -> str:
    """One commit of the model's public files, and of no other. Returns the repository's name."""
    api = HfApi()
    try:
        files = _public_files(folder)
        with limited_requests():
            repository = _open_repository(api, repo, private, force)
        if CARD in files:
            files[CARD] = _card_for(repository, folder)
        with limited_requests(_COMMIT_PATIENCE):
            _commit(api, repository, files)
    except Exception as error:  # The HTTP client and the Xet client raise errors of their own.
        raise HybridsError(
            f"{folder} is saved, but the push to {repo} failed: {_reason(error)} "
            "`timm-hybrids convert FOLDER --push REPO` tries again."
        ) from error
    return repository.name
