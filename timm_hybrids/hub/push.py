"""Uploads a Hub folder."""

from pathlib import Path

import safetensors.torch
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError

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


def _open_repository(api: HfApi, repo: str, private: bool, force: bool) -> tuple[str, list[str]]:
    """The repository's full name, and the files that it already has."""
    try:
        return api.create_repo(repo, private=private).repo_id, []
    except HfHubHTTPError as error:
        if error.response.status_code != 409:
            raise
    info = api.model_info(repo if "/" in repo else f"{api.whoami()['name']}/{repo}")
    if private and not info.private:
        raise HybridsError(f"the repository exists and is public; pass {option('private', False)} to publish there.")
    present = [file.rfilename for file in info.siblings or ()]
    if not force and (taken := [name for name in present if name in FOLDER_FILES or name.endswith(WEIGHT_SUFFIXES)]):
        raise HybridsError(f"it already holds {some(taken)}; choose another, or pass {option('force', True)}.")
    return info.id, present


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
        rewritten[CARD] = str(card(read_contract(folder / CONTRACT), f"hf-hub:{repo}", pictures=pictures)).encode()
        added = [CommitOperationAdd(name, rewritten.get(name, folder / name)) for name in names]
        removed = [CommitOperationDelete(name) for name in present if name in FOLDER_FILES and name not in names]
        api.create_commit(repo, [*added, *removed], commit_message="Upload with timm_hybrids")
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        refused = http_status(error) in (401, 403) or isinstance(error, LocalTokenNotFoundError)
        login = " Log in with `hf auth login`, with a token that may write there." if refused else ""
        raise HybridsError(
            f"{folder} is saved, but the push to {repo} failed: {hub_reason(error)}.{login} "
            "`timm-hybrids convert FOLDER --push REPO` tries again."
        ) from error
    return repo
