"""Qwen3-Coder's calls: `<function=name>`, then each argument as the text of a `<parameter=key>`."""

import re
from collections.abc import Container, Mapping

from ..lark import Lark, Schema
from .base import Call, Schemas, ToolFormat
from .tagged import Tags, read_arguments

_FUNCTION = "<function="
_TAGS = Tags("<parameter=", (">\n",), "\n", "</parameter>", "\n")
_HEAD = re.compile(r"\s*<function=([^\s<>]+)>")
# A value may itself mention the closing tag, so it ends at one that another tag follows.
_PARAMETER = re.compile(r"\s*<parameter=([^\n<>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S)
_TAIL = re.compile(r"\s*</function>")


class QwenXmlFormat(ToolFormat):
    head = _HEAD.pattern

    def __init__(self) -> None:
        super().__init__(openers=("<tool_call>", _FUNCTION), closer="</tool_call>", padding="\n")

    def recognises(self, known: Container[str]) -> bool:
        return all(sign in known for sign in (*self.openers, "<parameter="))

    def read_after(self, opener: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
        text = opener.string
        if not (head := _HEAD.match(text, opener.start() if opener[0] == _FUNCTION else opener.end())):
            raise ValueError("no name")
        arguments, end = read_arguments(head, _PARAMETER, _TAIL, schemas)
        return [Call.of(head[1], arguments)], end

    def arguments_so_far(self, text: str, start: int, schema: Schema | None) -> tuple[str, int | None]:
        return _TAGS.arguments_so_far(text, start, _PARAMETER, _TAIL, schema or {})

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema | None], parallel: bool) -> dict[str, str]:
        call = f"{self.any_call(lark, schemas)} {lark.literal('\n')} {lark.literal(self.closer)}"
        begin = lark.literal(f"\n{_FUNCTION}")
        more = f"({lark.literal('\n')} {lark.literal(self.openers[0])} {begin} {call})*" if parallel else ""
        calls = lark.rule(f"{call} {more}")
        return {self.openers[0]: f"{begin} {calls}", _FUNCTION: calls}

    def call_term(self, lark: Lark, name: str, schema: Schema | None) -> str:
        """It starts after `<function=`, as that may have been the opener."""
        return f'{lark.literal(f"{name}>\n")} {_TAGS.arguments_term(lark, name, schema or {})} "</function>"'
