"""Arguments that are each written between tags.

A string is written bare, so only the function's schema tells the text `5` from the number.
"""

import json
import re
from typing import Any, NamedTuple

from ....common.errors import UserError
from ..lark import TEXT, Lark, Schema
from ..stream import held_back
from .base import Schemas
from .schemas import alternatives, json_type, listed_values, part_of, types_of
from .values import LooseReader

# Keywords that tie arguments to each other, which a grammar for one argument at a time cannot enforce.
_JOINT = {"allOf", "const", "dependentRequired", "dependentSchemas", "enum", "if", "not", "patternProperties"}
_JOINT |= {"maxProperties", "minProperties", "propertyNames"}


def read_arguments(
    name: re.Match[str], argument: re.Pattern[str], tail: re.Pattern[str], schemas: Schemas
) -> tuple[dict[str, Any], int]:
    """Those after a function's `name`, and the end of the `tail`. An `argument` gives a key and its text."""
    text, root, arguments, position = name.string, schemas.get(name[1], {}), {}, name.end()
    while found := argument.match(text, position):
        arguments[found[1]] = _typed(found[2], _options(root, found[1]))
        position = found.end()
    if not (end := tail.match(text, position)):
        raise ValueError("no end")
    return arguments, end.end()


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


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


class Tags(NamedTuple):
    """In the order in which they are written. Each may be a token."""

    before_key: str
    after_key: tuple[str, ...]
    padding: str  # After the value.
    closer: str
    gap: str

    def arguments_so_far(
        self, text: str, position: int, argument: re.Pattern[str], tail: re.Pattern[str], root: Schema
    ) -> tuple[str, int | None]:
        """As `ToolFormat`'s. Only a value that must be text is certain before its end."""
        opening = re.compile(rf"\s*{re.escape(self.before_key)}([^\n<>]+){re.escape(''.join(self.after_key))}")
        written = "{"
        while key := opening.match(text, position):
            written += f"{', ' * (written != '{')}{_to_json(key[1])}: "
            options = _options(root, key[1])
            if options and all(types_of(option) == {"string"} and "format" not in option for option in options):
                value, closer, _ = text[key.end() :].partition(self.closer)
                if not closer:
                    certain = len(value) - held_back(value, [self.padding + self.closer, self.closer])
                    return written + _to_json(value[:certain]).removesuffix('"'), None
                written += _to_json(value.removesuffix(self.padding))
                position = key.end() + len(value + closer)
            elif found := argument.match(text, position):
                try:
                    written += _to_json(_typed(found[2], options))
                except ValueError:  # It has a number such as 1e999, which is JSON as it stands.
                    written += found[2]
                position = found.end()
            else:
                return written, None
        return (written + "}", end.end()) if (end := tail.match(text, position)) else (written, None)

    def arguments_term(self, lark: Lark, name: str, root: Schema) -> str:
        def argument(key: str, schema: Any) -> str:
            pieces = lark.literal(self.before_key), key, *map(lark.literal, self.after_key)
            return f"({' '.join(pieces)} {self._value_term(lark, schema, root)} {lark.literal(self.gap)})"

        terms = []
        for whole in alternatives(root, root):
            if joint := _JOINT.intersection(whole):
                raise UserError(f"This model's calls cannot be held to {min(joint)} at the top of {name}'s parameters")
            listed, required = whole.get("properties", {}), whole.get("required", [])
            if not isinstance(listed, dict) or not isinstance(required, list):
                raise UserError(f"In the parameters of {name}, properties must be an object and required a list")
            other = whole.get("additionalProperties", True)
            parameters = [
                argument(json.dumps(key), listed.get(key, other)) + ("" if key in required else "?")
                for key in dict.fromkeys([*listed, *map(str, required)])
            ]
            if not parameters and other is not False:
                parameters = [argument(r"/[^\n<>]+/", other) + "*"]
            terms.append(" ".join(parameters) or '""')
        return lark.rule(" | ".join(terms) or lark.json(False))

    def _value_term(self, lark: Lark, schema: Any, root: Schema) -> str:
        """A value and its closer."""
        terms, end = [], f"{lark.literal(self.padding)} {lark.literal(self.closer)}"
        for option in alternatives(schema, root):
            types = types_of(option)
            if (values := listed_values(option)) is not None:
                terms += [f"{json.dumps(v if isinstance(v, str) else json.dumps(v))} {end}" for v in values]
                continue
            if "string" in types and "format" not in option:  # Only JSON's grammar knows formats, and it has quotes.
                terms.append(self._string_term(lark, option))
                types = types - {"string"}
            if types:
                terms.append(f"{lark.json(part_of(root, option | {'type': sorted(types)}))} {end}")
            if "boolean" in types:  # As Qwen's template writes them.
                terms.append(f'("True" | "False") {end}')
            if "null" in types:
                terms.append(f'"None" {end}')
        return lark.rule(" | ".join(terms) or lark.json(False))

    def _string_term(self, lark: Lark, schema: Schema) -> str:
        import llguidance  # Late, so that `generate` runs without it.

        limits, is_token = [], lark.is_token(self.closer)
        if "minLength" in schema or "maxLength" in schema:
            limits.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
        if pattern := str(schema.get("pattern", "")):  # It may match anywhere, unless it has anchors.
            start, end = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
            inner = pattern[start : len(pattern) - end]
            limits.append(f"{'' if start else '(?s:.*)'}({inner}){'' if end else '(?s:.*)'}")
        if not limits and not is_token:
            return lark.text_until(self.closer)
        regexes = " & ".join(f"/{llguidance.regex_to_lark(limit, 'dw')}/" for limit in limits) or TEXT
        text = f"({regexes} & ~/(?s:.*){self.closer.replace('/', r'\/')}(?s:.*)/)"
        if is_token:
            return f"{lark.terminal(text)} {lark.literal(self.closer)}"
        return lark.terminal(f"{text} {json.dumps(self.padding + self.closer)}")
