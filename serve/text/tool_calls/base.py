"""What all formats of tool calls share. A format adds how one call is read, and its grammar."""

import abc
import contextlib
import dataclasses
import json
import re
import uuid
from collections.abc import Container, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from ..lark import Lark, Schema
from .values import after_space, object_end

# The schema of each function's arguments, by its name.
type Schemas = Mapping[str, Schema]
type EnforcedSchemas = Mapping[str, Schema | None]  # None for a function whose arguments are free.


class Call(NamedTuple):
    """In a stream, one with no name continues the arguments of the one before."""

    name: str
    arguments: str  # A JSON object.

    @classmethod
    def of(cls, name: Any, arguments: Any) -> "Call":
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("not a call")
        return cls(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))

    def as_tool_call(self) -> dict[str, Any]:
        """As OpenAI's chat API writes it, with a new id."""
        if not self.name:
            return {"function": {"arguments": self.arguments}}
        return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": self._asdict()}


def joined(pieces: Iterable[Call]) -> list[Call]:
    """The calls that were streamed as `pieces`."""
    calls: list[Call] = []
    for piece in pieces:
        calls.append(
            piece if piece.name else (last := calls.pop())._replace(arguments=last.arguments + piece.arguments)
        )
    return calls


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolFormat(abc.ABC):
    """Calls that each begin with an opener. In a stream, the text from the first opener on is held and read again.

    Attributes:
      openers: The first is the family's own token, and any others are what its models also write.
      padding: Follows the opener, and precedes the closer.
      between: Stands between calls, if that is not the padding.
      ends_thought: Its models may go from a thought straight to a call, without closing the thought.
    """

    openers: tuple[str, ...]
    closer: str = ""
    padding: str = ""
    between: str | None = None
    ends_thought: bool = False

    # Patterns of what the grammar puts between the opener and the arguments, and between those and the closer.
    head: ClassVar[str] = "(?!)"  # Its one group is the name. A format with none streams no arguments.
    tail: ClassVar[str] = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """What `read` must see, even if it is a special token."""
        return *self.openers, self.closer

    def recognises(self, known: Container[str]) -> bool:
        """`known` is the text of a chat template, or a tokenizer's added tokens."""
        return self.openers[0] in known

    def read(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """The text outside the calls, and the calls. One that is malformed or cut short stays in the text."""
        opener = re.compile("|".join(map(re.escape, self.openers)))
        rest, calls, position = "", [], 0
        while found := opener.search(text, position):
            try:
                read, end = self.read_after(found, schemas)
            except (ValueError, RecursionError):
                rest, position = rest + text[position : found.end()], found.end()
                continue
            rest, calls = rest + text[position : found.start()].rstrip(), calls + read
            position = after_space(text, end)
            position += len(self.closer) if text.startswith(self.closer, position) else 0
        return rest + (text[position:].rstrip() if calls else text[position:]), calls

    def read_closed(self, text: str, schemas: Schemas) -> list[Call]:
        """The first calls of `read`, as far as no further text can change them."""
        opener = re.compile("|".join(map(re.escape, self.openers)))
        calls, end = [], 0
        with contextlib.suppress(ValueError, RecursionError):
            while found := opener.search(text, end):
                read, end = self.read_after(found, schemas)
                if not text.startswith(self.closer, after_space(text, end)):
                    break
                calls += read
        return calls

    def read_enforced(self, text: str, schemas: EnforcedSchemas) -> tuple[list[Call], str]:
        """The calls that a grammar has let the model begin, and the text after them. More text only adds to them."""
        head = re.compile(rf"\s*(?:{'|'.join(map(re.escape, self.openers))})?\s*{self.head}")
        tail = re.compile(rf"(?:{self.tail})?\s*(?:{re.escape(self.closer)})?")
        calls, position = [], 0
        while (found := head.match(text, position)) and found[1] in schemas:
            try:
                arguments, end = self.arguments_so_far(text, found.end(), schemas[found[1]])
            except (ValueError, RecursionError):
                break
            calls.append(Call(found[1], arguments))
            position = after.end() if end is not None and (after := tail.match(text, end)) else len(text)
        return calls, text[position:]

    def arguments_so_far(self, text: str, start: int, schema: Schema | None) -> tuple[str, int | None]:
        """The start of their JSON, and their end in `text` if they are whole. `ValueError` if none is certain yet."""
        end = object_end(text, start)
        return text[start:end], end

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema | None], parallel: bool) -> dict[str, str]:
        """For each opener, the term for all that follows it. A function with no schema may have any arguments."""
        padding = lark.literal(self.padding)
        one = f"{padding} {self.any_call(lark, schemas)} {padding} {lark.literal(self.closer)}"
        between = padding if self.between is None else lark.literal(self.between)
        calls = lark.rule(f"{one} ({between} {lark.literal(self.openers[0])} {one})*" if parallel else one)
        return dict.fromkeys(self.openers, calls)

    def any_call(self, lark: Lark, schemas: Mapping[str, Schema | None]) -> str:
        return lark.rule(" | ".join(self.call_term(lark, name, schema) for name, schema in schemas.items()))

    @abc.abstractmethod
    def read_after(self, opener: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
        """The calls that this opener begins, and where they end, before the closer. `ValueError` if it begins none."""

    @abc.abstractmethod
    def call_term(self, lark: Lark, name: str, schema: Schema | None) -> str:
        """The grammar of one call, without its opener, closer and padding."""
