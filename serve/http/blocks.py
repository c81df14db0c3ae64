"""What the Responses and Messages APIs share: a turn is a series of blocks, each a thought, some text or a call."""

import abc
import dataclasses
import itertools
import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import pydantic_core

from ..request import Update
from ..text.dialect import Reading, Splitter
from .encoding import event, to_json
from .errors import ApiError
from .order import Order

type Event = dict[str, Any]
type Kind = Literal["thought", "text", "call"]


def as_messages(blocks: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """From a chat message for each block, to one for each turn. Many templates take no role twice in a row."""
    messages = []
    for role, group in itertools.groupby(blocks, lambda block: block["role"]):
        turn = list(group)
        if role == "tool":
            messages += turn
            continue
        texts = {key: "\n\n".join(filter(None, (x.get(key) for x in turn))) for key in ("content", "reasoning")}
        calls = [block["call"] for block in turn if "call" in block]
        messages.append({"role": role, **texts, "tool_calls": calls})
    return messages


def past_call(identity: str, name: str, arguments: Any) -> dict[str, Any]:
    """A block for `as_messages`."""
    return {"role": "assistant", "call": {"id": identity, "function": {"name": name, "arguments": arguments}}}


def whole_arguments(text: str) -> Any:
    """Of a call that was cut short, those that had ended, as Anthropic's client makes of a stream."""
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        arguments = pydantic_core.from_json(text, allow_partial=True)
    return json.loads(json.dumps(arguments), parse_constant=str)  # A grammar allows 1e999, which no float holds.


def new_id() -> str:
    return uuid.uuid4().hex


@dataclasses.dataclass
class Block:
    kind: Kind
    index: int
    name: str  # Of a call's function.
    text: str = ""  # Or a call's arguments.
    id: str = dataclasses.field(default_factory=new_id)
    whole: bool = False  # It has ended, and was not cut short.


class BlockReply(abc.ABC):
    """A `Reply` of one answer. One that is not streamed takes the same steps, so the two forms cannot differ."""

    def __init__(self, order: Order, reading: Reading) -> None:
        self.order = order
        self.blocks: list[Block] = []
        self.last = Update()
        self.generated = self.thought_tokens = 0
        self._splitter = Splitter(reading)
        self._started = False
        self._unsorted = 0  # Tokens whose text is still held back.

    def whole(self, updates: Sequence[Sequence[Update]]) -> bytes:
        for update in updates[0]:
            list(self._advance(update))
        return self.to_json(self.result())

    def events(self, index: int, update: Update) -> Iterator[bytes]:
        return map(self.encode, self._advance(update))

    def ending(self) -> Iterator[bytes]:
        return map(self.encode, self.ended())

    def failure(self, error: ApiError) -> Iterator[bytes]:
        return map(self.encode, self.failed(error))

    def encode(self, fields: Event) -> bytes:
        return event(self.to_json(fields), fields["type"])

    def to_json(self, fields: dict[str, Any]) -> bytes:
        return to_json(fields)

    def _advance(self, update: Update) -> Iterator[Event]:
        self.last = update
        if not self._started:
            self._started = True
            yield from self.started()
        reasoning, content, calls = self._splitter.add(update)
        self.generated += len(update.tokens)
        self._unsorted += len(update.tokens)
        self.thought_tokens += self._unsorted * bool(reasoning)
        self._unsorted *= not (reasoning or content or calls)
        if calls and not calls[0].name:
            yield from self._write("call", calls.pop(0).arguments)
        yield from self._write("thought", reasoning)
        yield from self._write("text", content)
        for call in calls:
            yield from self._write("call", call.arguments, call.name)
        if update.finish_reason:
            yield from self._close(whole=update.finish_reason == "stop")

    def _write(self, kind: Kind, text: str, name: str = "") -> Iterator[Event]:
        if not text:
            return
        if name or not self.blocks or self.blocks[-1].kind != kind:
            yield from self._close(whole=True)
            self.blocks.append(Block(kind, len(self.blocks), name))
            yield from self.opened(self.blocks[-1])
        self.blocks[-1].text += text
        yield from self.grew(self.blocks[-1], text)

    def _close(self, whole: bool) -> Iterator[Event]:
        if self.blocks:
            self.blocks[-1].whole = whole
            yield from self.closed(self.blocks[-1])

    @abc.abstractmethod
    def result(self) -> dict[str, Any]:
        """The whole reply, once the answer has ended."""

    @abc.abstractmethod
    def started(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def opened(self, block: Block) -> Iterable[Event]: ...

    @abc.abstractmethod
    def grew(self, block: Block, text: str) -> Iterable[Event]: ...

    @abc.abstractmethod
    def closed(self, block: Block) -> Iterable[Event]: ...

    @abc.abstractmethod
    def ended(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def failed(self, error: ApiError) -> Iterable[Event]: ...
