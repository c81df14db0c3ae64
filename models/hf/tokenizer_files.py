"""What a folder's files say about its tokenizer. `tokenizer.json` is not all of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from ...common.errors import UserError
from .chat_template import ChatTemplate
from .config import Config

_TOKEN_SWITCHES = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._settings = self._read("tokenizer_config.json")
        self._older = self._read("special_tokens_map.json")

    def definition(self) -> tokenizers.Tokenizer:
        """`tokenizer.json` alone."""
        path = self.folder / "tokenizer.json"
        if not path.exists():
            raise UserError(
                f"{self.folder} has no tokenizer.json; save the model's tokenizer there with save_pretrained"
            )
        try:
            return tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"Cannot read {path}: {error}. Download it again") from error

    def switch(self, name: str) -> bool:
        return self._settings.values.get(name) is True

    def special_tokens(self) -> dict[str, str]:
        """By name, such as `eos_token`."""
        return _named_tokens(self._older.values) | _named_tokens(self._settings.values)

    def added_tokens(self, known: Mapping[str, int]) -> list[tokenizers.AddedToken]:
        """Those that the settings describe, then the special ones that they only name, as transformers adds them.

        `known` has the added tokens of `tokenizer.json`.
        """
        lists = [
            config.values.get(key)
            for config in (self._settings, self._older)
            for key in ("additional_special_tokens", "extra_special_tokens")
        ]
        listed = [_text(token) for tokens in lists if isinstance(tokens, list) for token in tokens]
        special = [text for text in dict.fromkeys([*self.special_tokens().values(), *listed]) if text]
        try:
            described = {
                token["content"]: tokenizers.AddedToken(
                    token["content"], **{name: token[name] for name in _TOKEN_SWITCHES if name in token}
                )
                for _, token in sorted(self._described(special, known).items())
            }
        except (TypeError, KeyError, ValueError) as error:
            raise UserError(f"The added tokens in {self.folder} are malformed ({error!r}); save them again") from error
        only_named = [text for text in special if text not in described and text not in known]
        return [*described.values(), *(tokenizers.AddedToken(text, special=True) for text in only_named)]

    def _described(self, special: list[str], known: Mapping[str, int]) -> dict[int, Mapping[str, Any]]:
        if "added_tokens_decoder" in self._settings.values:
            return {int(index): token for index, token in self._settings.section("added_tokens_decoder").values.items()}
        older = self._read("added_tokens.json").values
        return {older[text]: {"content": text, "special": text in special} for text in older if text not in known}

    def end_ids(self) -> list[int]:
        return end_ids(self._read("generation_config.json"))

    def template(self, special_tokens: Mapping[str, str]) -> ChatTemplate | None:
        if (file := self.folder / "chat_template.jinja").exists():
            tool_use = self.folder / "additional_chat_templates" / "tool_use.jinja"
            files = {"default": file} | ({"tool_use": tool_use} if tool_use.exists() else {})
            sources = {name: _read_template(path) for name, path in files.items()}
            return ChatTemplate(sources, special_tokens) if sources["default"] else None
        found = self._settings.values.get("chat_template")
        found = found or self._read("chat_template.json").values.get("chat_template")
        if not found:
            return None
        sources = {item["name"]: item["template"] for item in found} if isinstance(found, list) else {"default": found}
        return ChatTemplate(sources, special_tokens)

    def _read(self, name: str) -> Config:
        return Config.read(self.folder / name, optional=True)


def end_ids(config: Config) -> list[int]:
    value = config.values.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise UserError(f"eos_token_id in {config.origin} is {value!r}, but must be an id or a list of ids")
    return ids


def _read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {file}: {error}. Save it as UTF-8") from error


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    named = {**(extra if isinstance(extra, dict) else {}), **settings}
    return {key: text for key, value in named.items() if key.endswith("_token") and (text := _text(value)) is not None}


def _text(token: Any) -> str | None:
    """transformers 4 saves a token either as text or as an object with `content`."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
