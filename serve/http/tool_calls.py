"""How each family writes a tool call: to read one, and as a grammar to force one."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..vocabulary import Vocabulary

_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder(strict=False)  # Models leave raw newlines in strings.


class Call(NamedTuple):
    name: str
    arguments: str  # A JSON object.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls as JSON objects with `name` and `arguments`: each between markers, or else all in one list.

    Attributes:
      openers: The first is the family's own token, and any others are what its models also write.
      padding: Follows the opener, and precedes the closer.
      result_role: That of a tool's result, for a template that knows nothing of tool calls.
      id_length: The only length of a call's id that the template takes.
    """

    openers: tuple[str, ...]
    closer: str = ""
    padding: str = ""
    result_role: str = "tool"
    id_length: int | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        return *self.openers, self.closer

    def prompt_id(self, call_id: str) -> str:
        if self.id_length in (None, len(call_id)):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[: self.id_length]

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Past calls, for a template that does not write them itself."""
        bodies = [json.dumps(body, ensure_ascii=False) for body in (calls if self.closer else [calls])]
        closer = self.closer and self.padding + self.closer
        return self.padding.join(self.openers[0] + self.padding + body + closer for body in bodies)

    def read(self, text: str) -> tuple[str, list[Call]]:
        """The text outside the calls, and the calls. One that is malformed or cut short stays in the text."""
        opener = re.compile("|".join(rf"{re.escape(opener)}\s*" for opener in self.openers))
        rest, calls, position = "", [], 0
        while found := opener.search(text, position):
            try:
                read, end = self._read_calls(text, found.end())
            except (ValueError, RecursionError):
                rest, position = rest + text[position : found.end()], found.end()
                continue
            rest, calls = rest + text[position : found.start()].rstrip(), calls + read
            position = _after_space(text, end)
            position += len(self.closer) if text.startswith(self.closer, position) else 0
        return rest + (text[position:].rstrip() if calls else text[position:]), calls

    def rules(self, arguments: Mapping[str, str], parallel: bool, literal: Callable[[str], str]) -> str:
        """Lark rules for `calls`: all that follows the first opener.

        `arguments` has the rule for each function's arguments, and `literal` turns text into a term.
        """
        padding = literal(self.padding)
        call = " | ".join(self._call_rule(name, rule, literal) for name, rule in arguments.items())
        if self.closer:
            one = f"{padding} call {padding} {literal(self.closer)}"
            calls = f"{one} ({padding} {literal(self.openers[0])} {one})*" if parallel else one
        else:
            calls = f'{padding} "[" call {'(", " call)*' if parallel else ""} "]"'
        return f"calls: {calls}\ncall: {call}"

    def _call_rule(self, name: str, arguments: str, literal: Callable[[str], str]) -> str:
        return f'{literal(f'{{"name": "{name}", "arguments": ')} {arguments} "}}"'

    def _read_calls(self, text: str, start: int) -> tuple[list[Call], int]:
        """The calls at `start`, and where they end."""
        value, end = _JSON.raw_decode(text, start)
        bodies = value if isinstance(value, list) else [value]
        if not bodies or not all(isinstance(body, dict) for body in bodies):
            raise ValueError("not a call")
        return [_call(body.get("name"), body.get("arguments", body.get("parameters", {}))) for body in bodies], end


class _GemmaFormat(ToolFormat):
    """`call:name{key:<|"|>text<|"|>,other:[1,true]}`. A grammar forces the arguments as JSON, so that is read too."""

    _QUOTE = '<|"|>'
    _HEAD = re.compile(r"call:([^\s{]+)\s*")
    _KEY = re.compile(r"[^:,{}\[\]]+")

    @property
    def markers(self) -> tuple[str, ...]:
        return *super().markers, self._QUOTE

    def _call_rule(self, name: str, arguments: str, literal: Callable[[str], str]) -> str:
        return f"{literal(f'call:{name}')} {arguments}"

    def _read_calls(self, text: str, start: int) -> tuple[list[Call], int]:
        if not (head := self._HEAD.match(text, start)):
            raise ValueError("no name")
        arguments, end = self._value(text, head.end())
        return [_call(head[1], arguments)], end

    def _value(self, text: str, start: int) -> tuple[Any, int]:
        start = _after_space(text, start)
        if text.startswith(self._QUOTE, start):
            end = text.index(self._QUOTE, start + len(self._QUOTE))
            return text[start + len(self._QUOTE) : end], end + len(self._QUOTE)
        if text.startswith("[", start):
            return self._items(text, start + 1, "]", self._value)
        if text.startswith("{", start):
            pairs, end = self._items(text, start + 1, "}", self._pair)
            return dict(pairs), end
        if text.startswith("None", start):  # As the template writes null.
            return None, start + len("None")
        return _JSON.raw_decode(text, start)

    def _pair(self, text: str, start: int) -> tuple[Any, int]:
        if text.startswith((self._QUOTE, '"'), start):
            key, end = self._value(text, start)
        elif bare := self._KEY.match(text, start):
            key, end = bare[0].strip(), bare.end()
        else:
            raise ValueError("no key")
        value, end = self._value(text, _past(text, end, ":"))
        return (key, value), end

    def _items(self, text: str, start: int, closer: str, item: Callable[[str, int], Any]) -> tuple[list[Any], int]:
        items, position = [], _after_space(text, start)
        while not text.startswith(closer, position):
            value, end = item(text, _past(text, position, ",") if items else position)
            items.append(value)
            position = _after_space(text, end)
        return items, position + 1


TOOL_FORMATS = {
    "gemma4": _GemmaFormat(openers=("<|tool_call>",), closer="<tool_call|>"),
    "granite": ToolFormat(openers=("<|tool_call|>", "<tool_call>"), result_role="tool_response"),
    "mistral": ToolFormat(openers=("[TOOL_CALLS]",), padding=" ", id_length=9),
    "hermes": ToolFormat(openers=("<tool_call>",), closer="</tool_call>", padding="\n"),
}


def find_tool_format(vocabulary: Vocabulary) -> ToolFormat | None:
    """The one whose opener the chat template writes, or else the tokenizer has. None if the template takes no tools."""
    template = vocabulary.tokenizer.template
    source = "".join(template.sources.values()) if template else ""
    found = (form for known in (source, vocabulary.added) for form in TOOL_FORMATS.values() if form.openers[0] in known)
    return next(found, None) if "tools" in source else None


def _call(name: Any, arguments: Any) -> Call:
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _past(text: str, position: int, sign: str) -> int:
    position = _after_space(text, position)
    if not text.startswith(sign, position):
        raise ValueError(f"no {sign}")
    return _after_space(text, position + 1)
