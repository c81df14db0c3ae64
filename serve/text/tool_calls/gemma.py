"""Gemma 4's calls: `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`."""

import re

from ..lark import TEXT, Lark, Schema
from .base import Call, Schemas, ToolFormat
from .values import LooseReader

_QUOTE = '<|"|>'
_HEAD = re.compile(r"\s*call:([^\s{]+)")


class GemmaFormat(ToolFormat):
    """A schema can only be enforced on JSON, so arguments are read in either notation, or a mix of the two."""

    head = r"call:([^\s{]+)(?=\{)"

    def __init__(self) -> None:
        super().__init__(openers=("<|tool_call>",), closer="<tool_call|>", ends_thought=True)

    @property
    def markers(self) -> tuple[str, ...]:
        return *super().markers, _QUOTE

    def read_after(self, opener: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
        if not (head := _HEAD.match(opener.string, opener.end())):
            raise ValueError("no name")
        arguments, end = LooseReader(opener.string, _QUOTE).value(head.end())
        return [Call.of(head[1], arguments)], end

    def arguments_so_far(self, text: str, start: int, schema: Schema | None) -> tuple[str, int | None]:
        """Its own notation is not enforced, so free arguments wait until they parse."""
        if schema is not None:
            return super().arguments_so_far(text, start, schema)
        arguments, end = LooseReader(text, _QUOTE).value(start)
        return Call.of("", arguments).arguments, end

    def call_term(self, lark: Lark, name: str, schema: Schema | None) -> str:
        if schema is None:
            return f"{lark.literal(f'call:{name}{{')} {TEXT} ({lark.literal(_QUOTE)} {TEXT})*"
        return f"{lark.literal(f'call:{name}')} {lark.json(schema)}"
