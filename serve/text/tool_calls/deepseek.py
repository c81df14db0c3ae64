"""DeepSeek's calls: a list of them, each a name and JSON. Until V3.1, the JSON stands in a Markdown fence."""

import re
from collections.abc import Container, Mapping

from ....models.hf.deepseek import CALL, CALL_END, CALLS, CALLS_END, FENCE, SEPARATOR
from ..lark import Lark, Schema
from .base import Call, Schemas, ToolFormat
from .values import JSON

_HEAD = re.compile(rf"\s*{CALL}(?:function{SEPARATOR}([^\s<]+)\s*{FENCE}|([^\s<]+){SEPARATOR})\s*")
_TAIL = re.compile(rf"\s*(?:```\s*)?{CALL_END}")


class DeepSeekFormat(ToolFormat):
    head = rf"{CALL}(?:function{SEPARATOR})?([^\s<]+)(?:{SEPARATOR}|\n{FENCE}\n)(?=\{{)"
    tail = rf"[\s`]*(?:{CALL_END})?"

    def __init__(self, fenced: bool) -> None:
        super().__init__(openers=(CALLS,), closer=CALLS_END, between="\n" * fenced)

    @property
    def markers(self) -> tuple[str, ...]:
        return *super().markers, CALL, SEPARATOR, CALL_END

    def recognises(self, known: Container[str]) -> bool:
        return CALLS in known and (FENCE in known or not self.between)

    def read_after(self, opener: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
        text, end, calls = opener.string, opener.end(), []
        while head := _HEAD.match(text, end):
            arguments, end = JSON.raw_decode(text, head.end())
            if not (tail := _TAIL.match(text, end)):
                raise ValueError("no end")
            calls, end = [*calls, Call.of(head[1] or head[2], arguments)], tail.end()
        if not calls:
            raise ValueError("not a call")
        return calls, end

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema | None], parallel: bool) -> dict[str, str]:
        one = lark.rule(f"{lark.literal(CALL)} {self.any_call(lark, schemas)} {lark.literal(CALL_END)}")
        more = f"({lark.literal(self.between or '')} {one})*" if parallel else ""
        return {CALLS: lark.rule(f"{one} {more} {lark.literal(CALLS_END)}")}

    def call_term(self, lark: Lark, name: str, schema: Schema | None) -> str:
        head, tail = (
            (("function", SEPARATOR, f"{name}\n{FENCE}\n"), "\n```") if self.between else ((name, SEPARATOR), "")
        )
        return " ".join([*map(lark.literal, head), lark.json(schema or {"type": "object"}), lark.literal(tail)])
