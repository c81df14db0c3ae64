"""What all formats of tool calls share. A format adds how one call is read, and its grammar."""

import abc
import dataclasses
import json
import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from ..lark import Lark, Schema
from .values import after_space

# The schema of each function's arguments, by its name.
type Schemas = Mapping[str, Schema]


class Call(NamedTuple):
    name: str
    arguments: str  # A JSON object.

    @classmethod
    def of(cls, name: Any, arguments: Any) -> "Call":
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("not a call")
        return cls(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolFormat(abc.ABC):
    """Calls that each begin with an opener. In a stream, the text from the first opener on is held for `read`.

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
