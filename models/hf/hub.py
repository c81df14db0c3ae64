"""Model files from the Hugging Face Hub. Once they are cached, the network is not asked again."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import huggingface_hub
from huggingface_hub import errors

from ...common.errors import UserError
from .adapter_chat import CHAT_FILES
from .config import Config
from .tensor_files import INDEX_FILE, SINGLE_FILE, refuse_other_formats, shard_names

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SMALL_FILES = ["config.json", "tokenizer.json", *CHAT_FILES, INDEX_FILE]
_PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json"]


def fetch_description(repository: str, revision: str | None) -> Path:
    """The folder with everything but the weights, so that a model can be refused before they are downloaded.

    The folder is named after its commit. With no `revision`, that is the one that `main` was when it was first cached.
    """
    with _explained(repository, revision):
        cached = None if revision else huggingface_hub.try_to_load_from_cache(repository, "config.json")
        folder = _fetch(repository, Path(cached).parent.name if isinstance(cached, str) else revision, _SMALL_FILES)
        if not (folder / "config.json").exists():
            raise _no_model(repository, folder)
        if "added_tokens_decoder" not in Config.read(folder / "tokenizer_config.json", optional=True).values:
            _fetch(repository, folder.name, ["added_tokens.json"])  # Where older releases of transformers put them.
        return folder


def fetch_weights(repository: str, folder: Path) -> None:
    """Completes the `folder` of `fetch_description`, from the same commit, with a progress bar."""
    with _explained(repository, folder.name):
        names = shard_names(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else [SINGLE_FILE]
        sizes = _listed_sizes(repository, folder.name) or {}
        cut = [
            name for name in names if (folder / name).exists() and (folder / name).stat().st_size < sizes.get(name, 0)
        ]
        if cut:
            huggingface_hub.snapshot_download(repository, revision=folder.name, allow_patterns=cut, force_download=True)
        if not _holds(folder, names):
            _fetch(repository, folder.name, names)
        if not _holds(folder, names):
            raise _no_model(repository, folder)


def fetch_processor(repository: str, folder: Path) -> None:
    """Adds the files for images and sound, which only a merged copy of the model needs."""
    with _explained(repository, folder.name):
        _fetch(repository, folder.name, _PROCESSOR_FILES)


def _fetch(repository: str, revision: str | None, names: list[str]) -> Path:
    """Many files are optional, so only the hub's list of a commit's files can show that a download is whole."""
    download = functools.partial(huggingface_hub.snapshot_download, repository, revision=revision, allow_patterns=names)
    if revision and _COMMIT.fullmatch(revision) and _listed_sizes(repository, revision):
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            return Path(cast(str, download(local_files_only=True)))
    return Path(cast(str, download()))


def _listed_sizes(repository: str, commit: str) -> dict[str, int] | None:
    """Of each file, if the list is cached."""
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return {file.path: file.size for file in huggingface_hub.get_cached_repo_tree(repository, revision=commit)}
    return None


def _holds(folder: Path, names: list[str]) -> bool:
    return all((folder / name).exists() for name in names)


def _no_model(repository: str, folder: Path) -> UserError:
    return refuse_other_formats(repository, huggingface_hub.list_repo_files(repository, revision=folder.name))


@contextlib.contextmanager
def _explained(repository: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except errors.HFValidationError as error:
        raise UserError(f"--model={repository} is neither a folder nor a hub id such as owner/name") from error
    except errors.GatedRepoError as error:
        raise UserError(
            f"{repository} is gated: accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError(
            f"{repository} has no revision {revision}; give --revision one of its branches, tags or commits"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"There is no folder or hub model {repository}: check the spelling, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # The hub's HTTP client, its transfer library and the disk each have their own types.
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise UserError(
            f"{repository} is not a folder, is not cached whole, and could not be downloaded ({cause}). Check the "
            "spelling, the network, free space, HF_TOKEN and HF_HUB_OFFLINE, or give a local folder to --model"
        ) from error
