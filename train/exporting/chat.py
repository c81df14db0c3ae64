"""The files with which other tools prompt and stop a tuned model as it was trained."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...models.hf.adapter_chat import CHAT_FILES, AdapterChat
from ...models.hf.config import Config
from ...models.hf.tokenizer_files import end_ids
from ...models.weights.source import ModelSource

_GENERATION, _SETTINGS, _OLDER = "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"
_NAMES = "tokenizer.json", "added_tokens.json", *CHAT_FILES


def chat_files(chat: AdapterChat, source: ModelSource) -> dict[str, bytes]:
    """By name: the model's tokenizer files and generation config, with the adapter's changes."""
    folder = source.tokenizer_folder
    homes = dict.fromkeys(_NAMES, folder) | {_GENERATION: source.folder}
    files = {name: (home / name).read_bytes() for name, home in homes.items() if home and (home / name).exists()}
    if chat.stop_ids or source.other_tokenizer:
        generation = _read(source.folder, _GENERATION)
        ids = [*end_ids(generation), *sorted(source.tokenizer.stop_ids), *chat.stop_ids]
        files[_GENERATION] = _json({**generation.values, "eos_token_id": list(dict.fromkeys(ids))})
    if chat.special_tokens and _OLDER in files:
        files[_OLDER] = _json({**_read(folder, _OLDER).values, **chat.special_tokens})
    if chat.special_tokens or chat.templates:
        settings = {**_read(folder, _SETTINGS).values, **chat.special_tokens}
        if chat.templates:
            settings.pop("chat_template", None)
            files = {name: files[name] for name in files if "chat_template" not in name}
            if list(chat.templates) == ["default"]:
                files["chat_template.jinja"] = chat.templates["default"].encode()
            else:
                settings["chat_template"] = [{"name": name, "template": text} for name, text in chat.templates.items()]
        files[_SETTINGS] = _json(settings)
    return files


def is_chat_file(name: str) -> bool:
    """Whether `chat_files` answers for a file of the model."""
    return name in _NAMES


def _read(folder: Path | None, name: str) -> Config:
    return Config({}, name) if folder is None else Config.read(folder / name, optional=True)


def _json(values: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(values, indent=2)}\n".encode()
