"""An answer as a response, or as its events."""

import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pydantic_core

from ...text.dialect import Reading
from ...text.vocabulary import Vocabulary
from ..blocks import Block, BlockReply, Event, new_id
from ..encoding import to_json
from ..errors import ApiError
from ..order import Order, Reply
from .store import ResponseStore, Stored

CUSTOM_ARGUMENT = "input"  # The model sees a custom tool as a function with this one argument.


class Callee(NamedTuple):
    """The tool that a function stands for."""

    namespace: str | None
    name: str
    custom: bool = False


@dataclasses.dataclass(frozen=True)
class ResponseStyle:
    reading: Reading
    callees: Mapping[str, Callee]
    settings: bytes  # A JSON object of the fields that are repeated from the request.
    conversation: bytes | None  # If the response is to be stored.
    store: ResponseStore | None = None  # A worker has none.

    def reply(self, order: Order, vocabulary: Vocabulary) -> Reply:
        return _Response(order, self)


class _Shape(NamedTuple):
    """Of one type of item."""

    type: str
    id_prefix: str
    events: str  # Begins the names of those that carry its text.
    key: str  # Of its text.


_THOUGHT = _Shape("reasoning", "rs", "reasoning_text", "text")
_TEXT = _Shape("message", "msg", "output_text", "text")
_CALL = _Shape("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM = _Shape("custom_tool_call", "ctc", "custom_tool_call_input", "input")
_SETTINGS = b'"settings":null'  # Stands for them until a response is encoded, so that they are never parsed here.


class _Response(BlockReply):
    def __init__(self, order: Order, style: ResponseStyle) -> None:
        super().__init__(order, style.reading)
        self._style = style
        self._id, self._created = f"resp_{new_id()}", int(time.time())
        self._numbers = itertools.count()
        self._sent_input = 0  # Characters, of the custom call in progress.

    def to_json(self, fields: dict[str, Any]) -> bytes:
        return to_json(fields).replace(_SETTINGS, self._style.settings[1:-1], 1)

    def encode(self, fields: Event) -> bytes:
        return super().encode(fields | {"sequence_number": next(self._numbers)})

    def result(self) -> dict[str, Any]:
        prompt, cut = len(self.order.prompts[0]), self.last.finish_reason == "length"
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self.last.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.generated,
            "output_tokens_details": {"reasoning_tokens": self.thought_tokens},
            "total_tokens": prompt + self.generated,
        }
        response = self._response(
            "incomplete" if cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            output=list(map(self._item, self.blocks)),
            usage=usage,
        )
        if self._style.store and self._style.conversation:
            self._style.store.put(self._id, Stored(self._style.conversation, self.to_json(response)))
        return response

    def started(self) -> Iterator[Event]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response("in_progress")}

    def opened(self, block: Block) -> Iterator[Event]:
        item = self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        self._sent_input = 0
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(block), "part": _part(block)}

    def grew(self, block: Block, text: str) -> Iterator[Event]:
        if self._shape(block) is _CUSTOM:
            text = (_custom_input(block.text) or "")[self._sent_input :]
            self._sent_input += len(text)
        if text:
            yield self._text_event(block, "delta", delta=text)

    def closed(self, block: Block) -> Iterator[Event]:
        item, key = self._item(block), self._shape(block).key
        yield self._text_event(block, "done", **{key: item.get(key, block.text)})
        if block.kind != "call":
            yield {"type": "response.content_part.done", **self._place(block), "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def ended(self) -> Iterator[Event]:
        response = self.result()
        yield {"type": f"response.{response['status']}", "response": response}

    def failed(self, error: ApiError) -> Iterator[Event]:
        """Clients differ in which of these they read."""
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        yield {"type": "error", **cause, "param": None, **error.body}
        yield {"type": "response.failed", "response": self._response("failed", error=cause)}

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        head = {"id": self._id, "object": "response", "created_at": self._created, "status": status, "settings": None}
        rest = {"model": self.order.model, "error": None, "incomplete_details": None, "output": [], "usage": None}
        return head | rest | fields

    def _callee(self, block: Block) -> Callee:
        """A model may call a function that it was not offered."""
        return self._style.callees.get(block.name, Callee(None, block.name))

    def _shape(self, block: Block) -> _Shape:
        if block.kind == "call":
            return _CUSTOM if self._callee(block).custom else _CALL
        return _THOUGHT if block.kind == "thought" else _TEXT

    def _item(self, block: Block) -> dict[str, Any]:
        shape, status = self._shape(block), "completed" if block.whole else "incomplete"
        item = {"type": shape.type, "id": f"{shape.id_prefix}_{block.id}", "status": status}
        if block.kind != "call":
            return item | {"content": [_part(block)]} | ({"role": "assistant"} if shape is _TEXT else {"summary": []})
        namespace, name, custom = self._callee(block)
        text = block.text if not custom or (given := _custom_input(block.text)) is None else given
        item |= {"call_id": f"call_{block.id}", "name": name, shape.key: text}
        return item | {"namespace": namespace} if namespace else item

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": f"{self._shape(block).id_prefix}_{block.id}", "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, name: str, **fields: str) -> Event:
        logprobs = {"logprobs": []} if block.kind == "text" else {}
        return {"type": f"response.{self._shape(block).events}.{name}", **self._place(block), **fields, **logprobs}


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str | None:
    """As far as it has come. None if the model wrote other arguments, which the tool then gets as they are."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial="trailing-strings").get(CUSTOM_ARGUMENT)
    except ValueError:
        return None
    return value if isinstance(value, str) else None
