"""Preference pairs in TRL's layouts. Each side becomes a prompt and a completion, and is read as any other."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

from ...common.errors import UserError
from ...models.hf.tokenizer import Tokenizer
from .findings import DataFindings
from .layouts import MESSAGES, PROMPTS, Chat, Text, find_column, pair_layout
from .messages import by_key, is_message, read_messages, structured
from .options import DataOptions
from .reading import RowReader
from .rows import listed


class Pair(NamedTuple):
    chosen: Chat | Text
    rejected: Chat | Text


class PairReader:
    def __init__(self, tokenizer: Tokenizer, options: DataOptions, findings: DataFindings) -> None:
        if options.completion_column or options.text_column:
            raise UserError("Preference pairs have no one completion or text; use --chosen_column, --rejected_column")
        self._options, self._findings = options, findings
        self._named_prompt = options.prompt_column or options.messages_column
        self._readers = {
            side: RowReader(
                tokenizer,
                dataclasses.replace(options, messages_column=None, prompt_column="prompt", completion_column=side),
                findings,
            )
            for side in Pair._fields
        }

    def read(self, value: Any) -> Pair | None:
        """None for a row that is marked as not to be learnt."""
        if not isinstance(value, dict):
            raise UserError("a row must be a JSON object")
        row = by_key(value)
        layout = pair_layout(row, self._options)
        if not (layout and layout.chosen and layout.rejected):
            raise UserError(
                f"a preference pair needs both chosen and rejected, but the row fills {listed(row)}; "
                "name them with --chosen_column and --rejected_column"
            )
        sides = [_text_or_messages(row.pop(key), key) for key in (layout.chosen, layout.rejected)]
        key = find_column(row, self._named_prompt, (*PROMPTS, *MESSAGES))
        if self._named_prompt and not key:
            raise UserError(f"there is no {self._named_prompt!r} for the prompt; the columns are {listed(value)}")
        prompt, sides = self._divide(_text_or_messages(row.pop(key), key) if key else None, *sides)
        hidden = [name for name in ("prompt", *Pair._fields) if row.pop(name, None) is not None]
        self._findings.not_read("column", hidden)
        chosen, rejected = (
            reader.read(row | {"prompt": prompt, name: side})
            for (name, reader), side in zip(self._readers.items(), sides, strict=True)
        )
        return chosen and rejected and Pair(chosen, rejected)

    def _divide(self, prompt: Any, chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
        """The prompt and both answers. Conversations may each begin with the prompt, as may raw text."""
        if isinstance(chosen, list) and isinstance(rejected, list):
            chosen, rejected = self._messages(chosen, "chosen"), self._messages(rejected, "rejected")
            shared = _shared(chosen, rejected)
            given = self._messages(prompt, "prompt") if isinstance(prompt, list) else []
            if any(message["role"] == "user" for message in chosen[:shared]) and chosen[: len(given)] == given:
                return chosen[:shared], [chosen[shared:], rejected[shared:]]
            if any(side and side[0]["role"] != "assistant" for side in (chosen, rejected)):
                raise UserError("chosen and rejected begin differently; give both the same prompt")
        elif prompt is None and self._options.raw and isinstance(chosen, str) and isinstance(rejected, str):
            shared = len(chosen[: _shared(chosen, rejected)].removesuffix(" "))  # A space goes with its word.
            return chosen[:shared], [chosen[shared:], rejected[shared:]]
        if prompt is None:
            raise UserError(
                "the pair has no prompt; name it with --prompt_column, or add --raw if both texts begin with it"
            )
        return prompt, [chosen, rejected]

    def _messages(self, messages: list[Any], name: str) -> list[dict[str, Any]]:
        return read_messages(self._readers["chosen"].respelt(messages, name), name)


def _shared(chosen: Any, rejected: Any) -> int:
    """How much both begin with. Each keeps something of its own."""
    pairs = list(zip(chosen[:-1], rejected[:-1], strict=False))
    return next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs))


def _text_or_messages(value: Any, name: str) -> Any:
    """Messages may come as text, as in a CSV cell, or as one without its list, as LLaMA-Factory has them."""
    parsed = value
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(UserError):
            parsed = structured(value, name)
    parsed = [parsed] if isinstance(parsed, dict) else parsed
    is_messages = isinstance(parsed, list) and parsed and all(map(is_message, parsed))
    return value if isinstance(value, str) and not is_messages else parsed
