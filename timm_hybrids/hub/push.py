"""Uploads a Hub folder."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError

from ..contracts import read_contract
from ..errors import HybridsError, option
from ..weights.fetch import http_status, hub_reason
from ..weights.filenames import CARD, CONTRACT, FOLDER_FILES, PICTURES
from .cards import card


def _open_repository(api: HfApi, repo: str, private: bool) -> tuple[str, list[str]]:
    """The repository's full name, and the files that it already has."""
    try:
        return api.create_repo(repo, private=private).repo_id, []
    except HfHubHTTPError as error:
        if error.response.status_code != 409:
            raise
    info = api.model_info(repo if "/" in repo else f"{api.whoami()['name']}/{repo}")
    if private and not info.private:
        raise HybridsError(f"the repository exists and is public; pass {option('private', False)} to publish there.")
    return info.id, [file.rfilename for file in info.siblings or ()]


def upload(folder: Path, repo: str, private: bool = True) -> str:
    """One commit of the model's own files; whatever else lies in the folder stays local. Returns the repository."""
    names = [name for name in FOLDER_FILES if (folder / name).is_file()]
    try:
        api = HfApi()
        repo, present = _open_repository(api, repo, private)
        pictures = [name for name in PICTURES if name in names]
        readme = str(card(read_contract(folder / CONTRACT), f"hf-hub:{repo}", pictures=pictures)).encode()
        added = [CommitOperationAdd(name, readme if name == CARD else folder / name) for name in names]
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
