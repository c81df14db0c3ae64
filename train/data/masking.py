"""An example's token ids, and which of them carry loss.

A conversation's ids are always those of its whole rendering. Stock templates do not mark the assistant's text, so
each answer is found by rendering the conversation up to it: it begins where serving's prompt would end, and ends with
its turn's stop token.
"""

import datetime
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...models.tokenizer import Tokenizer
from ...paging.errors import UserError
from .alignment import end_of, last_control, shared_length
from .layouts import Chat, Text, is_trained

_PROBE = "\ue000"  # A private-use character, which stands for an answer.


class Example(NamedTuple):
    ids: np.ndarray  # [T] int32
    trained: np.ndarray  # [T] bool: whether predicting this token carries loss. Never the first.


class Encoder:
    def __init__(self, tokenizer: Tokenizer, date: datetime.date) -> None:
        """`date` is today for templates that write it, as Granite's does."""
        self._tokenizer = tokenizer
        self._clock = {"strftime_now": date.strftime}
        self._controls = [token.content for token in tokenizer.compiled.added_tokens.values() if token.special]
        eos = tokenizer.special_tokens.get("eos_token")
        self._eos = tokenizer.compiled.token_to_id(eos) if eos else min(tokenizer.stop_ids, default=None)

    def encode(self, example: Chat | Text) -> Example:
        ids, spans = self._chat(example) if isinstance(example, Chat) else self._text(example)
        trained = np.zeros(len(ids), bool)
        for start, end in spans:
            trained[max(start, 1) : end] = True
        return Example(np.array(ids, np.int32), trained)

    def _text(self, example: Text) -> tuple[list[int], list[tuple[int, int]]]:
        """Text that was rendered beforehand may have its own BOS and stop token."""
        text, bos = example.prompt + example.completion, self._tokenizer.special_tokens.get("bos_token")
        add_bos = not (bos and text.startswith(bos))
        ids = self._tokenizer.encode(text, add_special_tokens=add_bos)
        start = shared_length(self._tokenizer.encode(example.prompt, add_special_tokens=add_bos), ids)
        if self._eos is not None and self._tokenizer.stop_ids.isdisjoint(self._ids(text.rstrip()[-64:])[-1:]):
            ids.append(self._eos)
        return ids, [(start, len(ids))]

    def _chat(self, chat: Chat) -> tuple[list[int], list[tuple[int, int]]]:
        if self._tokenizer.template is None:
            raise UserError("this model has no chat template; add --raw to train on prompts and completions as text")
        text = self._render(chat, chat.messages)
        ids, spans = self._ids(text), []
        for index, message in enumerate(chat.messages):
            if not is_trained(message):
                continue
            # Comparing ids, not text, puts a token that straddles the boundary inside the answer.
            start = shared_length(self._ids(self._before(chat, index, text)), ids)
            end = len(ids)
            if index + 1 < len(chat.messages):
                end = shared_length(self._ids(text[: self._locate(chat, index + 1, text)]), ids)
            end = next((at + 1 for at in reversed(range(start, end)) if ids[at] in self._tokenizer.stop_ids), end)
            if not (spans[-1][1] if spans else 0) <= start < end:
                raise UserError(f"message {index + 1} cannot be found in what the chat template writes; remove it")
            self._check_answer(message, index, ids[start:end])
            spans.append((start, end))
        return ids, spans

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
        control = last_control(part, self._controls)
        if control and control in json.dumps(chat.messages[:count], ensure_ascii=False, default=str):
            raise UserError(f"a message holds the control token {control}, which the template adds itself; remove it")
        if (end := end_of(part, text, self._controls)) is None:
            raise UserError(f"the end of message {count} cannot be found in what the chat template writes; remove it")
        return end

    def _check_answer(self, message: dict[str, Any], index: int, ids: list[int]) -> None:
        calls = message.get("tool_calls", ())
        if not (calls or message["content"].strip()):
            raise UserError(f"the assistant's message {index + 1} is empty; fill it in")
        written = self._tokenizer.decode(ids, skip_special_tokens=False) if calls else ""
        if not all(call["function"]["name"] in written for call in calls):
            raise UserError(
                f"this model's chat template does not write the tool_calls of message {index + 1}; "
                "put the call in its content, as the model would write it"
            )

    def _render(self, chat: Chat, messages: Sequence[dict[str, Any]], prompt: bool = False) -> str:
        variables = chat.variables | self._clock
        assert self._tokenizer.template
        return self._tokenizer.template.render(messages, add_generation_prompt=prompt, variables=variables)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
