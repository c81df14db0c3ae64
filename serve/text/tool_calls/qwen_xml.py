"""Qwen3-Coder's calls: `<function=name>`, then each argument as the text of a `<parameter=key>`.

A string is written bare, so only the function's schema tells the text `5` from the number.
"""

import json
import re
from collections.abc import Container, Mapping
from typing import Any

import llguidance

from ....common.errors import UserError
from ..lark import Lark, Schema
from .base import Call, Schemas, ToolFormat
from .schemas import alternatives, json_type, listed_values, part_of, types_of
from .values import LooseReader

_FUNCTION, _END = "<function=", "</parameter>"
_HEAD = re.compile(r"\s*<function=([^\s<>]+)>")
# A value may itself mention the closing tag, so it ends at one that another tag follows.
_PARAMETER = re.compile(r"\s*<parameter=([^\n<>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S)
_TAIL = re.compile(r"\s*</function>")
# Keywords that tie arguments to each other, which a grammar for one argument at a time cannot enforce.
_JOINT = {"allOf", "const", "dependentRequired", "dependentSchemas", "enum", "if", "not", "patternProperties"}
_JOINT |= {"maxProperties", "minProperties", "propertyNames"}


class QwenXmlFormat(ToolFormat):
    def __init__(self) -> None:
        super().__init__(openers=("<tool_call>", _FUNCTION), closer="</tool_call>", padding="\n")

    def recognises(self, known: Container[str]) -> bool:
        return all(sign in known for sign in (*self.openers, "<parameter="))

    def read_after(self, opener: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
        text = opener.string
        if not (head := _HEAD.match(text, opener.start() if opener[0] == _FUNCTION else opener.end())):
            raise ValueError("no name")
        root, arguments, position = schemas.get(head[1], {}), {}, head.end()
        while parameter := _PARAMETER.match(text, position):
            arguments[parameter[1]] = _typed(parameter[2], _options(root, parameter[1]))
            position = parameter.end()
        if not (tail := _TAIL.match(text, position)):
            raise ValueError("no end")
        return [Call.of(head[1], arguments)], tail.end()

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema | None], parallel: bool) -> dict[str, str]:
        call = f"{self.any_call(lark, schemas)} {lark.literal('\n')} {lark.literal(self.closer)}"
        begin = lark.literal(f"\n{_FUNCTION}")
        more = f"({lark.literal('\n')} {lark.literal(self.openers[0])} {begin} {call})*" if parallel else ""
        calls = lark.rule(f"{call} {more}")
        return {self.openers[0]: f"{begin} {calls}", _FUNCTION: calls}

    def call_term(self, lark: Lark, name: str, schema: Schema | None) -> str:
        """It starts after `<function=`, as that may have been the opener."""
        return f'{lark.literal(f"{name}>\n")} {_parameters_term(lark, name, schema or {})} "</function>"'


def _options(root: Schema, key: str) -> list[Schema]:
    """The schemas of which an argument must fit one."""
    found = []
    for whole in alternatives(root, root):
        listed = whole.get("properties")
        own = listed.get(key) if isinstance(listed, dict) else None
        found += alternatives(whole.get("additionalProperties") if own is None else own, root)
    return found


def _typed(text: str, options: list[Schema]) -> Any:
    """The value that the text spells, if the schema takes that type, or no string. Otherwise the text."""
    try:
        value, end = LooseReader(text).value(0)
    except (ValueError, RecursionError):
        return text
    types = {kind for option in options for kind in types_of(option)}
    if text[end:].strip():
        return text
    if isinstance(value, str):
        return value if any("format" in option for option in options) else text
    return value if json_type(value) in types or "string" not in types else text


def _parameters_term(lark: Lark, name: str, root: Schema) -> str:
    terms = []
    for whole in alternatives(root, root):
        if joint := _JOINT.intersection(whole):
            raise UserError(f"This model's calls cannot be held to {min(joint)} at the top of {name}'s parameters")
        listed, required = whole.get("properties", {}), whole.get("required", [])
        if not isinstance(listed, dict) or not isinstance(required, list):
            raise UserError(f"In the parameters of {name}, properties must be an object and required a list")
        other = whole.get("additionalProperties", True)
        parameters = [
            f"({lark.literal(f'<parameter={key}>\n')} {_value_term(lark, listed.get(key, other), root)})"
            + ("" if key in required else "?")
            for key in dict.fromkeys([*listed, *map(str, required)])
        ]
        if not parameters and other is not False:
            parameters = [rf'("<parameter=" /[^\n<>]+/ ">\n" {_value_term(lark, other, root)})*']
        terms.append(" ".join(parameters) or '""')
    return lark.rule(" | ".join(terms) or lark.json(False))


def _value_term(lark: Lark, schema: Any, root: Schema) -> str:
    """A value and its closing tag."""
    terms, end = [], json.dumps(f"\n{_END}")
    for option in alternatives(schema, root):
        types = types_of(option)
        if (values := listed_values(option)) is not None:
            terms += [json.dumps(f"{v if isinstance(v, str) else json.dumps(v)}\n{_END}") for v in values]
            continue
        if "string" in types and "format" not in option:  # A format is known only to JSON's grammar, with its quotes.
            terms.append(_string_term(lark, option))
            types = types - {"string"}
        if types:
            terms.append(f"{lark.json(part_of(root, option | {'type': sorted(types)}))} {end}")
        if "boolean" in types:  # As the template writes them.
            terms.append(f'("True" | "False") {end}')
        if "null" in types:
            terms.append(f'"None" {end}')
    return f'{lark.rule(" | ".join(terms) or lark.json(False))} "\\n"'


def _string_term(lark: Lark, schema: Schema) -> str:
    limits = []
    if "minLength" in schema or "maxLength" in schema:
        limits.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    if pattern := str(schema.get("pattern", "")):  # It may match anywhere, unless it has anchors.
        start, end = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
        limits.append(f"{'' if start else '(?s:.*)'}({pattern[start : len(pattern) - end]}){'' if end else '(?s:.*)'}")
    if not limits:
        return lark.text_until(_END)
    regexes = " & ".join(f"/{llguidance.regex_to_lark(limit, 'dw')}/" for limit in limits)
    return lark.terminal(rf"({regexes} & ~/(?s:.*)<\/parameter>(?s:.*)/) {json.dumps(f'\n{_END}')}")
