"""A model's own tokenizer, chat template and stop tokens."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from ...common.errors import UserError
from .chat_template import ChatTemplate, Message
from .config import Config
from .conversation import Conversation
from .past_calls import PastCalls
from .tokenizer_files import TokenizerFiles, end_ids


class Tokenizer:
    """Text to ids and back.

    Attributes:
      definition: The editable tokenizer, for libraries that read its JSON.
      compiled: The one that encodes and decodes.
      size: One more than the largest id, which may be less than the model's vocabulary.
      added: The id of each added token, special or not, by its text.
      special_tokens: Such as `bos_token` and `eos_token`, as text.
      stop_ids: Every id that ends an answer.
      files: Those that it was read from, if any.
    """

    def __init__(
        self,
        definition: tokenizers.Tokenizer,
        template: ChatTemplate | None,
        special_tokens: Mapping[str, str],
        stop_ids: Iterable[int],
        files: TokenizerFiles | None = None,
    ) -> None:
        definition.padding = definition.truncation = None  # A saved tokenizer keeps whatever its last use set.
        self.definition = definition
        self.compiled = definition.compile()
        if files and definition.add_tokens(files.added_tokens(_added(self.compiled))):
            self.compiled = definition.compile()
        self.size = max(self.compiled.get_vocab().values()) + 1
        self.added = _added(self.compiled)
        self.template = template
        self.special_tokens = special_tokens
        self.stop_ids = frozenset([*stop_ids, *self._named("eos_token")])
        self.files = files
        bos = self._named("bos_token") if files and files.switch("add_bos_token") else []
        self._missing_bos = [] if self.compiled.encode("").ids[:1] == bos else bos
        self._splits_special = bool(files and files.switch("split_special_tokens"))

    @classmethod
    def read(cls, folder: Path, model_config: Config) -> "Tokenizer":
        files = TokenizerFiles(folder)
        definition, special = files.definition(), files.special_tokens()
        stop_ids = [*files.end_ids(), *end_ids(model_config), *end_ids(model_config.section("text_config"))]
        try:
            return cls(definition, files.template(special), special, stop_ids, files)
        except UserError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"Cannot read {folder / 'tokenizer.json'}: {error}. Download it again") from error

    def derived(self, folder: Path | None = None, stop_ids: Iterable[int] = ()) -> "Tokenizer":
        """The same vocabulary with further `stop_ids`, and with the template and tokens that `folder` has."""
        other = copy.copy(self)
        other.stop_ids = self.stop_ids | frozenset(stop_ids)
        if folder is None:
            return other
        files = TokenizerFiles(folder)
        own_special, own_ends = files.special_tokens(), files.end_ids()
        other.special_tokens = special = {**self.special_tokens, **own_special}
        other.template = files.template(special) or (self.template and ChatTemplate(self.template.sources, special))
        other.stop_ids |= {*own_ends, *other._named("eos_token")}
        own_eos = own_special.get("eos_token")
        if (own_eos and not other._named("eos_token")) or any(token >= self.size for token in own_ends):
            raise UserError(f"{folder} has an end token that the model lacks; use the model that it was trained from")
        return other

    def _named(self, name: str) -> list[int]:
        """The id of a special token, or none."""
        token = self.compiled.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None
        return [] if token is None else [token]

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
        ids = self.compiled.encode(
            text, add_special_tokens=add_special_tokens, encode_special_tokens=self._splits_special
        ).ids
        return self._missing_bos + ids if add_special_tokens else ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self.compiled.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def conversation(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None, any_role: bool = False
    ) -> Conversation:
        """`variables` are the template's others, such as `tools` or `enable_thinking`."""
        if self.template is None:
            raise UserError("This model has no chat template; give it raw text instead (--raw, or /v1/completions)")
        return Conversation.read(
            self.template, PastCalls(self.template, self.added), messages, variables or {}, any_role
        )

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        conversation = self.conversation(messages, variables, any_role=True)
        return conversation.prompt() if add_generation_prompt else conversation.text()

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt, variables=variables)
        return self.encode(text, add_special_tokens=False)


def _added(compiled: tokenizers.CompiledTokenizer) -> dict[str, int]:
    return {token.content: index for index, token in compiled.added_tokens.items()}
