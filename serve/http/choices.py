"""The reply of the two completion endpoints: a choice for each answer, and the usage."""

import dataclasses
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..request import Update
from .encoding import event, to_json
from .errors import ApiError
from .order import Order

# Turns each update of one answer into the fields of a choice that are its endpoint's own.
type ChoiceWriter = Callable[[Update], dict[str, Any]]


class Choices:
    """A `Reply`. One that is not streamed is written from one merged update, so the two forms cannot differ."""

    def __init__(self, order: Order, id_prefix: str, object_name: str, writer: Callable[[int], ChoiceWriter]) -> None:
        """`writer` makes that of an answer, by its index."""
        self._order = order
        self._new_writer = writer
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_name,
            "created": int(time.time()),
            "model": order.model,
        }
        self._writers: dict[int, ChoiceWriter] = {}  # Of the answers that have started.
        self._prompt_tokens = sum(map(len, order.prompts))
        self._generated = self._cached = 0

    def whole(self, updates: Sequence[Sequence[Update]]) -> bytes:
        return self._body([self._choice(index, _merge(steps)) for index, steps in enumerate(updates)], with_usage=True)

    def events(self, index: int, update: Update) -> Iterator[bytes]:
        options = self._order.options.stream_options
        yield event(self._body([self._choice(index, update)], options.include_usage and options.continuous_usage_stats))

    def ending(self) -> Iterator[bytes]:
        if self._order.options.stream_options.include_usage:
            yield event(self._body([], with_usage=True))
        yield event(b"[DONE]")

    def failure(self, error: ApiError) -> Iterator[bytes]:
        yield event(to_json(error.body))
        yield event(b"[DONE]")

    def _body(self, choices: list[bytes], with_usage: bool) -> bytes:
        """Each choice is encoded by itself, since no other thread runs while JSON is written."""
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
        head = to_json(self._head | ({"usage": usage} if with_usage else {}))
        return b'%b,"choices":[%b]}' % (head.removesuffix(b"}"), b",".join(choices))

    def _choice(self, index: int, update: Update) -> bytes:
        order, options, first = self._order, self._order.options, index not in self._writers
        if first:
            self._writers[index] = self._new_writer(index)
        self._generated += len(update.tokens)
        if first and index % options.n == 0:
            self._cached += update.cached_tokens
        asked_for = isinstance(update.stop_reason, str) or update.stop_reason in order.params.stop_token_ids
        choice = {
            "index": index,
            "finish_reason": update.finish_reason,
            "stop_reason": update.stop_reason if asked_for else None,
        }
        if options.return_token_ids:
            choice["token_ids"] = [token.id for token in update.tokens]
            choice["prompt_token_ids"] = order.prompts[index // options.n].tolist() if first else None
        return to_json(choice | self._writers[index](update))


def _merge(updates: Sequence[Update]) -> Update:
    return dataclasses.replace(
        updates[-1],
        tokens=[token for update in updates for token in update.tokens],
        text="".join(update.text for update in updates),
        prompt_logprobs=updates[0].prompt_logprobs,
    )
