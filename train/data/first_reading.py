"""How the first release read data, kept so that a run begun with it resumes with the same examples. Do not mend it.

It gave messages to the template as they came, and trained each conversation as one text. An answer was found there by
counting control tokens, as the rendering of the first messages is not always a prefix of the rendering of them all.
"""

import datetime
import json
from collections.abc import Sequence
from typing import Any

from ...common.errors import UserError
from ...models.hf.chat_template import ChatTemplate
from ...models.hf.conversation import shared_length
from ...models.hf.messages import ROLES
from ...models.hf.tokenizer import Tokenizer
from .findings import DataFindings
from .layouts import Chat, Text, find_cells, is_trained, read_example
from .masking import Encoder, Example, check_answer, with_loss
from .options import DataOptions

_PROBE = "\ue000"


def first_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """With the tokens of `tokenizer.json` alone, and one template from a folder that has them as files."""
    if tokenizer.files is None:
        return tokenizer
    template, special = tokenizer.template, tokenizer.special_tokens
    if template and (tokenizer.files.folder / "chat_template.jinja").exists():
        template = ChatTemplate({"default": template.sources["default"]}, special)
    return Tokenizer(tokenizer.files.definition(), template, special, tokenizer.stop_ids)


def first_example(value: Any, options: DataOptions) -> Chat | Text:
    cells, layout = find_cells(value, options)
    is_alpaca = layout.prompt == "instruction" and not isinstance(cells["instruction"], list)
    example = read_example(cells, layout, options, ("input", "context") if is_alpaca else ())
    if isinstance(example, Chat) and any(message["role"] not in ROLES for message in example.messages):
        raise UserError("a message's role is not system, user, assistant or tool")
    return example


class FirstEncoder(Encoder):
    def __init__(self, tokenizer: Tokenizer, date: datetime.date, findings: DataFindings) -> None:
        super().__init__(tokenizer, date, findings)
        self._controls = [token.content for token in tokenizer.compiled.added_tokens.values() if token.special]

    def _chat(self, chat: Chat) -> list[Example]:
        text = self._render(chat, chat.messages)
        ids, spans = self._ids(text), []
        for index, message in enumerate(chat.messages):
            if not is_trained(message):
                continue
            start = shared_length(self._ids(self._before(chat, index, text)), ids)
            end = len(ids)
            if index + 1 < len(chat.messages):
                end = shared_length(self._ids(text[: self._locate(chat, index + 1, text)]), ids)
            end = next((at + 1 for at in reversed(range(start, end)) if ids[at] in self._tokenizer.stop_ids), end)
            if not (spans[-1][1] if spans else 0) <= start < end:
                raise UserError(f"message {index + 1} cannot be found in what the chat template writes; remove it")
            check_answer(message, index, self._tokenizer.decode(ids[start:end], skip_special_tokens=False))
            spans.append((start, end))
        return [with_loss(ids, spans)]

    def _before(self, chat: Chat, index: int, text: str) -> str:
        """`text` up to message `index`, with the generation prompt. Gemma's holds more than a finished turn does."""
        earlier = chat.messages[:index]
        if all(message["role"] == "system" for message in earlier):  # Templates write no prompt after these alone.
            probe = [*earlier, {"role": "assistant", "content": _PROBE}, *chat.messages[index + 1 :]]
            return self._render(chat, probe).partition(_PROBE)[0]
        prompt = self._render(chat, earlier, prompt=True)
        if text.startswith(prompt):
            return prompt
        header = prompt[shared_length(prompt, self._render(chat, earlier)) :]
        return text[: self._locate(chat, index, text)] + header

    def _locate(self, chat: Chat, count: int, text: str) -> int:
        """Where the first `count` messages end in `text`."""
        part = self._render(chat, chat.messages[:count])
        if text.startswith(part):
            return len(part)
        control = _last_control(part, self._controls)
        if control and control in json.dumps(chat.messages[:count], ensure_ascii=False, default=str):
            raise UserError(f"a message holds the control token {control}, which the template adds itself; remove it")
        if (end := _end_of(part, text, self._controls)) is None:
            raise UserError(f"the end of message {count} cannot be found in what the chat template writes; remove it")
        return end

    def _render(self, chat: Chat, messages: Sequence[dict[str, Any]], prompt: bool = False) -> str:
        assert self._tokenizer.template
        variables = chat.variables | self._clock
        return self._tokenizer.template.render(messages, add_generation_prompt=prompt, variables=variables)


def _last_control(text: str, controls: Sequence[str]) -> str | None:
    control = max(controls, key=text.rfind, default=None)
    return control if control and control in text else None


def _end_of(part: str, whole: str, controls: Sequence[str]) -> int | None:
    """Where `part` ends in `whole`, if that can be told."""
    closer = _last_control(part, controls)
    if closer is None:
        return None
    closed, _ = _after_last_control(part, whole, controls)
    unclosed, is_all_there = _after_last_control(part.rpartition(closer)[0], whole, controls)
    if unclosed is not None and is_all_there and not whole.startswith(closer, unclosed):
        return unclosed if closed is None else min(unclosed, closed)
    return closed


def _after_last_control(part: str, whole: str, controls: Sequence[str]) -> tuple[int | None, bool]:
    """The end of what both have after that control token, and whether that is all the rest of `part`."""
    control = _last_control(part, controls)
    if control is None or whole.count(control) < part.count(control):
        return None, False
    tail, rest = part.rpartition(control)[2], whole.split(control, part.count(control))[-1]
    return len(whole) - len(rest) + shared_length(tail, rest), rest.startswith(tail)
