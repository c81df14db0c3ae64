"""Which files of a hub dataset make a split: those that its card lists, or else those that are named for it."""

import contextlib
import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ...common.errors import UserError
from ...common.files import text_of
from ...models.hf.hub import fetch_dataset_card, fetch_dataset_files
from .rows import listed

_DATA_FILE = re.compile(r"(.*/)?(?![._]|dataset_infos?\.json|requirements)[^/]*\.(parquet|jsonl?|[ct]sv|txt)(\.gz)?")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}

type Splits = dict[str, list[str]]


def fetch_split(
    repository: str, config: str | None, split: str | None, revision: str | None, held_out: bool
) -> tuple[str, str, Path, list[str]]:
    """The names of the config and the split, the commit's folder, and the split's files, which are downloaded."""
    folder, names = fetch_dataset_card(repository, revision)
    names = sorted(filter(_DATA_FILE.fullmatch, names))
    if not names:
        raise UserError(f"{repository} has no Parquet, JSON, CSV or text file, and a dataset's script is never run")
    try:
        entries = {str(entry.get("config_name", "default")): entry for entry in _card(folder).get("configs") or [{}]}
        usual = [name for name, entry in entries.items() if entry.get("default") or name == "default"]
        config = _choose(repository, "config", config, list(entries), usual or list(entries) * (len(entries) == 1))
        splits = _splits(entries[config], names)
    except (yaml.YAMLError, UnicodeDecodeError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"The configs in the card of {repository} are malformed; download its files instead") from error
    split = _choose(repository, "split", split, list(splits), ["validation", "test"] if held_out else ["train"])
    if not (files := splits[split]):
        raise UserError(f"The split {split} of {repository} has no Parquet, JSON, CSV or text file; give another")
    fetch_dataset_files(repository, folder, files)
    return config, split, folder, files


def _card(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError):
        if found := re.match(r"\s*---[\r\n]+(.*?)[\r\n]---", text_of((folder / "README.md").read_bytes()), re.DOTALL):
            return yaml.safe_load(found[1]) or {}
    return {}


def _choose(repository: str, key: str, given: str | None, names: Sequence[str], usual: Sequence[str]) -> str:
    if chosen := next((name for name in ([given] if given else usual) if name in names), None):
        return chosen
    problem = f"has no {key} {given!r}" if given else f"needs a {key}"
    raise UserError(f"{repository} {problem}; it has {listed(names)}, so write {repository},{key}={names[0]}")


def _splits(entry: dict[str, Any], names: list[str]) -> Splits:
    folder = f"{entry['data_dir'].strip('/')}/" if entry.get("data_dir") else ""

    def matching(patterns: str | list[str]) -> list[str]:
        each = [folder + x.removeprefix("./") for x in ([patterns] if isinstance(patterns, str) else patterns)]
        return list(dict.fromkeys(name for pattern in each for name in names if _matches(name, pattern)))

    files = entry.get("data_files")
    if not files:
        return _by_name([name for name in names if name.startswith(folder)])
    if isinstance(files, list) and isinstance(files[0], dict):
        return {str(one["split"]): matching(one["path"]) for one in files}
    return {"train": matching(files)}


def _matches(name: str, pattern: str) -> bool:
    """A `*` stays within one folder, unlike `**`."""
    if "**" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)


def _by_name(names: list[str]) -> Splits:
    """As the `datasets` library finds them. Of several formats, it takes the one with the most files."""
    kinds = [name.removesuffix(".gz").rpartition(".")[2].replace("jsonl", "json") for name in names]
    most = max(["parquet", "json", "csv", "tsv", "txt"], key=kinds.count)
    names, sharded = [name for name, kind in zip(names, kinds, strict=True) if kind == most], {}
    for name in names:
        if found := re.fullmatch(r"(?:.*/)?data/(\w+)-\d{5}-of-\d{5}.*", name):
            sharded.setdefault(found[1], []).append(name)
    named = {
        split: [name for name in names if re.search(rf"(^|[-._ /\d])({words})[-._ /\d]", name)]
        for split, words in _SPLIT_WORDS.items()
    }
    return sharded or {split: files for split, files in named.items() if files} or {"train": names}
