"""A model's own tokenizer, chat template and stop tokens."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from ..paging.errors import UserError
from .chat_template import ChatTemplate, Message
from .config import Config


class Tokenizer:
    """Text to ids and back.

    Attributes:
      definition: The editable tokenizer, for libraries that read its JSON.
      compiled: The one that encodes and decodes.
      size: One more than the largest id, which may be less than the model's vocabulary.
      special_tokens: Such as `bos_token` and `eos_token`, as text.
      stop_ids: Every id that ends an answer.
    """

    def __init__(
        self,
        definition: tokenizers.Tokenizer,
        template: ChatTemplate | None,
        special_tokens: Mapping[str, str],
        stop_ids: Iterable[int],
    ) -> None:
        definition.padding = definition.truncation = None  # A saved tokenizer keeps whatever its last use set.
        self.definition = definition
        self.compiled = definition.compile()
        self.size = max(self.compiled.get_vocab().values()) + 1
        self.template = template
        self.special_tokens = special_tokens
        eos = self.compiled.token_to_id(special_tokens["eos_token"]) if "eos_token" in special_tokens else None
        self.stop_ids = frozenset(stop_ids) | ({eos} if eos is not None else set())

    @classmethod
    def read(cls, folder: Path, model_config: Config) -> "Tokenizer":
        path = folder / "tokenizer.json"
        if not path.exists():
            raise UserError(f"{folder} has no tokenizer.json; save the model's tokenizer there with save_pretrained")
        settings = Config.read(folder / "tokenizer_config.json", optional=True)
        older = Config.read(folder / "special_tokens_map.json", optional=True)
        special = _special_tokens(older.values) | _special_tokens(settings.values)
        configs = Config.read(folder / "generation_config.json", optional=True), model_config
        stop_ids = [token for config in (*configs, model_config.section("text_config")) for token in _end_ids(config)]
        template = ChatTemplate.find(folder, settings, special)
        try:
            return cls(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")), template, special, stop_ids)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"Cannot read {path}: {error}. Download it again") from error

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        """One token for each byte, and no stop token: for a model that is only described."""
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        definition = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
        definition.decoder = tokenizers.decoders.ByteFallback()
        source = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
        source += "{% if add_generation_prompt %}assistant: {% endif %}"
        return cls(definition, ChatTemplate({"default": source}, {}), {}, ())

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Raw text gets the BOS that the tokenizer adds; text from the chat template has its own."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"The text is not valid Unicode at character {error.start}; encode it as UTF-8") from error
        return self.compiled.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self.compiled.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if self.template is None:
            raise UserError("This model has no chat template; give it raw text instead (--raw, or /v1/completions)")
        return self.template.render(messages, add_generation_prompt=add_generation_prompt, variables=variables)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt, variables=variables)
        return self.encode(text, add_special_tokens=False)


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """transformers 4 saves a token either as text or as an object with `content`."""
    extra = settings.get("extra_special_tokens")
    named = {**(extra if isinstance(extra, dict) else {}), **settings}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def _end_ids(config: Config) -> list[int]:
    value = config.values.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise UserError(f"eos_token_id in {config.origin} is {value!r}, but must be an id or a list of ids")
    return ids
