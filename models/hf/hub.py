"""Model and dataset files from the Hugging Face Hub. Once they are cached, the network is not asked again."""

import contextlib
import functools
import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import huggingface_hub
from huggingface_hub import errors, utils

from ...common.errors import UserError
from .adapter_chat import CHAT_FILES
from .config import Config
from .gguf_names import only_gguf
from .tensor_files import INDEX_FILE, SINGLE_FILE, refuse_other_formats, shard_names

_COMMIT = re.compile(r"[0-9a-f]{40}")
_TOKENIZER_FILES = ["tokenizer.json", *CHAT_FILES]
_SMALL_FILES = ["config.json", "hf_quant_config.json", *_TOKENIZER_FILES, INDEX_FILE]
_DATA = "--data"
_PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json"]


def fetch_description(repository: str, revision: str | None) -> Path:
    """The folder with everything but the weights, so that a model can be refused before they are downloaded.

    The folder is named after its commit. With no `revision`, that is the one that `main` was when it was first cached.
    """
    with _explained(repository, revision):
        folder = _fetch_small(repository, revision, _SMALL_FILES)
        if not (folder / "config.json").exists() or only_gguf(_listed_sizes(repository, folder.name) or ()):
            raise _no_model(repository, folder)
        return folder


def fetch_tokenizer(repository: str) -> Path:
    with _explained(repository, None, "--tokenizer"):
        folder = _fetch_small(repository, None, _TOKENIZER_FILES)
    if not (folder / "tokenizer.json").exists():
        raise UserError(f"--tokenizer={repository} has no tokenizer.json; give the hub id of the unquantised model")
    return folder


def list_files(repository: str, revision: str | None) -> tuple[Path, dict[str, int]]:
    """The commit's folder, as `fetch_description` chooses it, and the size of every file. It downloads none."""
    with _explained(repository, revision):
        return _list_files(repository, revision)


def fetch_dataset_card(repository: str, revision: str | None) -> tuple[Path, list[str]]:
    """As `list_files`, for a dataset. The folder has its README.md, if there is one."""
    with _explained(repository, revision, _DATA):
        folder, sizes = _list_files(repository, revision, "dataset")
        return _fetch(repository, folder.name, ["README.md"], "dataset"), list(sizes)


def fetch_dataset_files(repository: str, folder: Path, names: list[str]) -> None:
    with _explained(repository, folder.name, _DATA):
        if not _holds(folder, names):
            _fetch(repository, folder.name, names, "dataset")


def _list_files(repository: str, revision: str | None, kind: str = "model") -> tuple[Path, dict[str, int]]:
    if revision is None:
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            cached = huggingface_hub.snapshot_download(
                repository, repo_type=kind, allow_patterns=[], local_files_only=True
            )
            revision = Path(cast(str, cached)).name
    folder = _fetch(repository, revision, [], kind)
    folder.mkdir(parents=True, exist_ok=True)  # The library finds a cached commit only by its folder.
    tree = huggingface_hub.get_cached_repo_tree(repository, repo_type=kind, revision=folder.name)
    return folder, {file.path: file.size for file in tree}


def fetch_range(repository: str, folder: Path, name: str, start: int, stop: int) -> bytes:
    """Some bytes of a file, which are not cached."""
    url = huggingface_hub.hf_hub_url(repository, name, revision=folder.name)
    headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    with (
        _explained(repository, folder.name),
        utils.http_stream_backoff("GET", url, headers=headers, follow_redirects=True) as response,
    ):
        utils.hf_raise_for_status(response)
        content, place = bytearray(), start if response.status_code == 206 else 0  # A mirror may send the whole file.
        for piece in response.iter_bytes():
            content += piece[max(start - place, 0) : stop - place]
            if (place := place + len(piece)) >= stop:
                return bytes(content)
        raise OSError(f"{name} ended early")


def fetch_weights(repository: str, folder: Path) -> None:
    """Completes the `folder` of `fetch_description`."""
    fetch_files(
        repository, folder, shard_names(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else [SINGLE_FILE]
    )


def fetch_files(repository: str, folder: Path, names: list[str]) -> None:
    """Into `folder`, from its commit, with a progress bar."""
    with _explained(repository, folder.name):
        sizes = _listed_sizes(repository, folder.name) or {}
        cut = [
            glob.escape(name)
            for name in names
            if (folder / name).exists() and (folder / name).stat().st_size < sizes.get(name, 0)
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


def _fetch_small(repository: str, revision: str | None, names: list[str]) -> Path:
    cached = None if revision else huggingface_hub.try_to_load_from_cache(repository, names[0])
    folder = _fetch(repository, Path(cached).parent.name if isinstance(cached, str) else revision, names)
    if "added_tokens_decoder" not in Config.read(folder / "tokenizer_config.json", optional=True).values:
        _fetch(repository, folder.name, ["added_tokens.json"])  # Where older releases of transformers put them.
    return folder


def _fetch(repository: str, revision: str | None, names: list[str], kind: str = "model") -> Path:
    """Many files are optional, so only the hub's list of a commit's files can show that a download is whole."""
    download = functools.partial(
        huggingface_hub.snapshot_download,
        repository,
        repo_type=kind,
        revision=revision,
        allow_patterns=[*map(glob.escape, names)],
    )
    if revision and _COMMIT.fullmatch(revision) and _listed_sizes(repository, revision, kind):
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            return Path(cast(str, download(local_files_only=True)))
    return Path(cast(str, download()))


def _listed_sizes(repository: str, commit: str, kind: str = "model") -> dict[str, int] | None:
    """Of each file, if the list is cached."""
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        tree = huggingface_hub.get_cached_repo_tree(repository, repo_type=kind, revision=commit)
        return {file.path: file.size for file in tree}
    return None


def _holds(folder: Path, names: list[str]) -> bool:
    return all((folder / name).exists() for name in names)


def _no_model(repository: str, folder: Path) -> UserError:
    return refuse_other_formats(repository, huggingface_hub.list_repo_files(repository, revision=folder.name))


@contextlib.contextmanager
def _explained(repository: str, revision: str | None, flag: str = "--model") -> Iterator[None]:
    local, kind, page, key = ("folder", "model", "", "--revision")
    if flag == _DATA:
        local, kind, page, key = ("file", "dataset", "datasets/", "revision=")
    try:
        yield
    except UserError:
        raise
    except errors.HFValidationError as error:
        raise UserError(f"{flag}={repository} is neither a {local} nor a hub id such as owner/name") from error
    except errors.GatedRepoError as error:
        raise UserError(
            f"{repository} is gated: accept its terms at https://huggingface.co/{page}{repository}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError(
            f"{repository} has no revision {revision}; give {key} one of its branches, tags or commits"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"There is no {local} or hub {kind} {repository}: check the spelling, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # The hub's HTTP client, its transfer library and the disk each have their own types.
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise UserError(
            f"{repository} is not a {local}, is not cached whole, and could not be downloaded ({cause}). Check the "
            f"spelling, the network, free space, HF_TOKEN and HF_HUB_OFFLINE, or give a local {local} to {flag}"
        ) from error
