"""An answer as a message, or as its events."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ...text.dialect import Reading
from ...text.vocabulary import Vocabulary
from ..blocks import Block, BlockReply, Event, new_id, whole_arguments
from ..errors import ApiError
from ..order import Order, Reply

_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@dataclasses.dataclass(frozen=True)
class MessageStyle:
    reading: Reading

    def reply(self, order: Order, vocabulary: Vocabulary) -> Reply:
        return _Message(order, self.reading)


class _Message(BlockReply):
    def __init__(self, order: Order, reading: Reading) -> None:
        super().__init__(order, reading)
        self._head = {"id": f"msg_{new_id()}", "type": "message", "role": "assistant", "model": order.model}

    def result(self) -> dict[str, Any]:
        return self._head | {"content": list(map(_content, self.blocks)), **self._stop(), "usage": self._usage()}

    def started(self) -> Iterator[Event]:
        message = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield {"type": "message_start", "message": message}

    def opened(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grew(self, block: Block, text: str) -> Iterator[Event]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def closed(self, block: Block) -> Iterator[Event]:
        if block.kind == "thought":
            delta = {"type": "signature_delta", "signature": block.id}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> Iterator[Event]:
        yield error.anthropic_body

    def _stop(self) -> dict[str, Any]:
        sequence = self.last.stop_reason if isinstance(self.last.stop_reason, str) else None
        if self.last.finish_reason == "length":
            reason = "model_context_window_exceeded" if self.order.params.max_tokens is None else "max_tokens"
        elif sequence is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> dict[str, int]:
        """The three counts of input add up to the prompt."""
        return {
            "input_tokens": len(self.order.prompts[0]) - self.last.cached_tokens,
            "cache_read_input_tokens": self.last.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated,
        }


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "thought":  # Clients drop a thought that has no signature. It is never checked.
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.text else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": whole_arguments(block.text)}
