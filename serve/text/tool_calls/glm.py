"""GLM's calls: the function's name, then an `<arg_key>` and an `<arg_value>` for each argument."""

import re
from collections.abc import Container

from ..lark import Lark, Schema
from .base import Call, Schemas, ToolFormat
from .tagged import Tags, read_arguments

_NAME = re.compile(r"\s*([^\s<>]+)")
# A value may itself mention the closing tag, so it ends at one that another tag follows.
_ARGUMENT = re.compile(
    r"\s*<arg_key>([^\n<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))", re.S
)
_TAIL = re.compile(r"\s*(?=</tool_call>)")
_TAGS = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class GlmFormat(ToolFormat):
    """`gap` follows the name, each key and each value. It is a line break until GLM-4.6, and nothing after."""

    head = r"([^\s<>]+)(?=[\s<])"

    def __init__(self, gap: str) -> None:
        super().__init__(openers=("<tool_call>",), closer="</tool_call>", between=gap)

    @property
    def markers(self) -> tuple[str, ...]:
        return *super().markers, *_TAGS

    def recognises(self, known: Container[str]) -> bool:
        return f"</arg_key>{self.between}<arg_value>" in known if self.between else "<arg_key>" in known

    def read_after(self, opener: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
        if not (name := _NAME.match(opener.string, opener.end())):
            raise ValueError("no name")
        arguments, end = read_arguments(name, _ARGUMENT, _TAIL, schemas)
        return [Call.of(name[1], arguments)], end

    def arguments_so_far(self, text: str, start: int, schema: Schema | None) -> tuple[str, int | None]:
        return self._tags.arguments_so_far(text, start, _ARGUMENT, _TAIL, schema or {})

    def call_term(self, lark: Lark, name: str, schema: Schema | None) -> str:
        return f"{lark.literal(name + self._tags.gap)} {self._tags.arguments_term(lark, name, schema or {})}"

    @property
    def _tags(self) -> Tags:
        gap = self.between or ""
        return Tags("<arg_key>", ("</arg_key>", gap, "<arg_value>"), "", "</arg_value>", gap)
