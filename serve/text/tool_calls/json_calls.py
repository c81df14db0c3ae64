"""Calls as JSON objects with `name` and `arguments`, or `parameters`."""

import re
from collections.abc import Container, Mapping

from ..lark import Lark, Schema
from .base import Call, Schemas, ToolFormat
from .values import JSON, after_space


class JsonFormat(ToolFormat):
    """Each call between an opener and a closer."""

    head = r'\[?\{"name": "([^"]+)", "(?:arguments|parameters)": (?=\{)'
    tail = r"\}[,\]]?"

    def read_after(self, opener: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
        value, end = JSON.raw_decode(opener.string, after_space(opener.string, opener.end()))
        bodies = value if isinstance(value, list) else [value]
        if not bodies or not all(isinstance(body, dict) for body in bodies):
            raise ValueError("not a call")
        calls = []
        for body in bodies:
            arguments = body.get("arguments", body.get("parameters", {}))
            calls.append(Call.of(body.get("name"), JSON.decode(arguments) if isinstance(arguments, str) else arguments))
        return calls, end

    def call_term(self, lark: Lark, name: str, schema: Schema | None) -> str:
        head = lark.literal(f'{{"name": "{name}", "arguments": ')
        return f'{head} {lark.json(schema or {"type": "object"})} "}}"'


class JsonListFormat(JsonFormat):
    """All calls in one list, after one opener."""

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema | None], parallel: bool) -> dict[str, str]:
        call = self.any_call(lark, schemas)
        more = f'(", " {call})*' if parallel else ""
        return dict.fromkeys(self.openers, lark.rule(f'{lark.literal(self.padding)} "[" {call} {more} "]"'))


class LlamaFormat(JsonFormat):
    """One call with no marker around it, so an object that names none of the request's functions stays text."""

    def __init__(self) -> None:
        super().__init__(openers=('{"name": ', "<|python_tag|>"))

    def recognises(self, known: Container[str]) -> bool:
        return self.openers[1] in known

    def read_after(self, opener: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
        if opener[0] == self.openers[1]:
            return super().read_after(opener, schemas)
        body, end = JSON.raw_decode(opener.string, opener.start())
        call = Call.of(body["name"], body.get("parameters", body.get("arguments")))
        if call.name not in schemas:
            raise ValueError("not a call")
        return [call], end

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema | None], parallel: bool) -> dict[str, str]:
        """Its template takes only one call in a turn."""
        (start, tag), call = self.openers, self.any_call(lark, schemas)
        return {start: call, tag: f"{lark.literal(start)} {call}"}

    def call_term(self, lark: Lark, name: str, schema: Schema | None) -> str:
        head = lark.literal(f'"{name}", "parameters": ')
        return f'{head} {lark.json(schema or {"type": "object"})} "}}"'
