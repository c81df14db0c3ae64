"""An example's token ids, and which of them carry loss.

Each trained turn follows exactly the prompt that the server would send for it, and ends with its turn's end token.
Turns share an example for as long as each prompt begins with all that came before. Where the template rewrites an
earlier turn, as Qwen3's drops its thought, the conversation goes on in a new example.
"""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import UserError
from ...models.hf.conversation import Conversation, shared_length
from ...models.hf.messages import REASONING_KEYS
from ...models.hf.tokenizer import Tokenizer
from .findings import DataFindings, Remark
from .layouts import Chat, Text, is_trained

type Span = tuple[int, int]


class Example(NamedTuple):
    ids: np.ndarray  # [T] int32
    trained: np.ndarray  # [T] bool: whether predicting this token carries loss. Never the first.


class Encoder:
    def __init__(self, tokenizer: Tokenizer, date: datetime.date, findings: DataFindings) -> None:
        """`date` is today for templates that write it, as Granite's does."""
        self._tokenizer = tokenizer
        self._clock = {"strftime_now": date.strftime}
        self._findings = findings
        eos = tokenizer.special_tokens.get("eos_token")
        self._eos = tokenizer.compiled.token_to_id(eos) if eos else min(tokenizer.stop_ids, default=None)
        written = " ".join([*(tokenizer.template.sources if tokenizer.template else {}).values()])
        written += " ".join(tokenizer.special_tokens.values())
        self._closers = {index for text, index in tokenizer.added.items() if text.strip() and text in written}

    def encode(self, example: Chat | Text) -> list[Example]:
        if isinstance(example, Text):
            return [self._text(example)]
        if self._tokenizer.template is None:
            raise UserError("this model has no chat template; add --raw to train on prompts and completions as text")
        return self._chat(example)

    def end_tokens(self, example: Example) -> Iterator[int | None]:
        """The token that ends each trained turn of a chat, or None for a turn that has none."""
        edges = np.flatnonzero(np.diff(example.trained, append=False)) + 1
        for start, end in edges.reshape(-1, 2):
            answer = example.ids[start:end].tolist()
            place = self._end_place(answer)
            yield None if place is None else answer[place]

    def _end_place(self, answer: Sequence[int]) -> int | None:
        """That of the last stop token. A base model may have none there: its turn ends with the template's token."""
        stop_ids, closer = self._tokenizer.stop_ids, None
        for at in reversed(range(len(answer))):
            if answer[at] in stop_ids:
                return at
            if answer[at] in self._closers:
                closer = at if closer is None else closer
            elif self._tokenizer.decode([answer[at]], skip_special_tokens=False).strip():
                break
        if closer is not None:
            return closer
        return next((at for at in reversed(range(len(answer))) if answer[at] in stop_ids), None)

    def _text(self, example: Text) -> Example:
        """Text that was rendered beforehand may have its own BOS and stop token."""
        text, bos = example.prompt + example.completion, self._tokenizer.special_tokens.get("bos_token")
        add_bos = not (bos and text.startswith(bos))
        ids = self._tokenizer.encode(text, add_special_tokens=add_bos)
        start = shared_length(self._tokenizer.encode(example.prompt, add_special_tokens=add_bos), ids)
        if self._eos is not None and self._tokenizer.stop_ids.isdisjoint(self._ids(text.rstrip()[-64:])[-1:]):
            ids.append(self._eos)
        return with_loss(ids, [(start, len(ids))])

    def _chat(self, chat: Chat) -> list[Example]:
        conversation = self._tokenizer.conversation(chat.messages, chat.variables | self._clock)
        examples: list[Example] = []
        ids: list[int] = []
        spans: list[Span] = []
        remarks: set[Remark] = set()
        for index in (index for index, message in enumerate(chat.messages) if is_trained(message)):
            prompt_text, answer_text = self._turn(conversation, index, remarks)
            check_answer(chat.messages[index], index, answer_text)
            prompt = self._ids(prompt_text)
            if spans and prompt[: spans[-1][1]] != ids[: spans[-1][1]]:
                examples.append(with_loss(ids, spans))
                spans = []
            answer = self._answer_ids(prompt, prompt_text, answer_text)
            if (stop_ids := self._tokenizer.stop_ids).isdisjoint(answer):  # GLM stops at the next turn's first token.
                answer += stop_ids.intersection(self._ids(conversation.after_content(index))[:1])
            end = self._end_place(answer)
            ids = prompt + answer
            spans.append((len(prompt), len(ids) if end is None else len(prompt) + end + 1))
        for kind in sorted(remarks):
            self._findings.remark(kind)
        return [*examples, with_loss(ids, spans)]

    def _turn(self, conversation: Conversation, index: int, remarks: set[Remark]) -> tuple[str, str]:
        """The text before message `index`, and its own. Adds to `remarks` where that is not what the row says."""
        message = conversation.messages[index]
        if (turn := conversation.turn(index)) is None:
            remarks.add("unlike")
            turn = conversation.turn_as_written(index)
        else:
            if "reasoning" in message and not conversation.answers_with(index, *REASONING_KEYS):
                remarks.add("thought")
            if (
                "tool_calls" in message
                and message["content"].strip()
                and not conversation.answers_with(index, "content")
            ):
                remarks.add("aside")
        if not turn[1]:
            raise UserError(f"message {index + 1} cannot be found in what the chat template writes; remove it")
        return turn

    def _answer_ids(self, prompt: list[int], prompt_text: str, answer: str) -> list[int]:
        """No token may span both, as the model is given the prompt's tokens before it writes any."""
        ids = self._ids(prompt_text + answer)
        if ids[: len(prompt)] == prompt:
            return ids[len(prompt) :]
        anchor, ids = self._ids("\n"), self._ids(f"\n{answer}")  # Alone, it could get a text's opening space.
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else self._ids(answer)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def check_answer(message: Mapping[str, Any], index: int, written: str) -> None:
    calls = message.get("tool_calls", ())
    if not (calls or message["content"].strip()):
        raise UserError(f"the assistant's message {index + 1} is empty; fill it in")
    if not all(call["function"]["name"] in written for call in calls):
        raise UserError(
            f"this model's chat template does not write the tool_calls of message {index + 1}; "
            "put the call in its content, as the model would write it"
        )


def with_loss(ids: Sequence[int], spans: Sequence[Span]) -> Example:
    trained = np.zeros(len(ids), bool)
    for start, end in spans:
        trained[max(start, 1) : end] = True
    return Example(np.array(ids, np.int32), trained)
