"""Model files from the Hugging Face Hub. Once they are cached, the network is not asked again."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from ..paging.errors import UserError
from .tensor_files import INDEX_FILE, SINGLE_FILE, refuse_other_formats, shard_names

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",  # These two only to be copied into a merged model.
    "preprocessor_config.json",
    INDEX_FILE,
]


def fetch_description(repository: str) -> Path:
    """The folder with everything but the weights, so that a model can be refused before they are downloaded."""
    with _explained(repository):
        cached = huggingface_hub.try_to_load_from_cache(repository, "config.json")
        if isinstance(cached, str) and _has_weights(folder := Path(cached).parent) and _has_tokenizer(folder):
            return folder
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=_SMALL_FILES))
        if not (folder / "config.json").exists():
            raise refuse_other_formats(repository, huggingface_hub.list_repo_files(repository))
        return folder


def fetch_weights(repository: str, folder: Path) -> None:
    """Completes the `folder` of `fetch_description`, from the same commit, with a progress bar."""
    if _has_weights(folder):
        return
    with _explained(repository):
        huggingface_hub.snapshot_download(repository, revision=folder.name, allow_patterns=_weight_files(folder))
        if not _has_weights(folder):
            raise refuse_other_formats(repository, huggingface_hub.list_repo_files(repository))


def _weight_files(folder: Path) -> list[str]:
    return shard_names(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else [SINGLE_FILE]


def _has_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in _weight_files(folder))


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() and (folder / "tokenizer_config.json").exists()


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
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
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"There is no folder or hub model {repository}: check the spelling, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # The hub's HTTP client, its transfer library and the disk each have their own types.
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise UserError(
            f"{repository} is not a folder, is not cached, and could not be downloaded ({cause}). Check the spelling, "
            "the network, HF_TOKEN and HF_HUB_OFFLINE, or give a local folder to --model"
        ) from error
