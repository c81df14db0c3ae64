"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

type Schema = dict[str, Any]

TEXT = "/(?s:.*)/"

# JSON on one line. Given free white space, a weak model can fill its whole answer with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST_BOUND = 2**63 - 1024  # llguidance takes a bound as a float, which must then fit an int64.
_DATA = ("const", "enum", "default", "examples")  # What these hold is no schema.
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # What these hold has names for keys.


class Lark:
    """Collects the rules of one grammar. Each method returns a term: text that may stand in a rule."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added = added_tokens
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"rule_{len(self._names)}")

    def terminal(self, body: str) -> str:
        """A rule with no recursion and no token in it, which is matched as one regular expression."""
        return self._names.setdefault((body, ""), f"TERMINAL_{len(self._names)}")

    def is_token(self, text: str) -> bool:
        return text in self._added and is_marker(text)

    def literal(self, text: str) -> str:
        return f"<[{self._added[text]}]>" if self.is_token(text) else json.dumps(text) if text else ""

    def text_until(self, end: str) -> str:
        """Any text, up to and with the first `end` that is spelt out."""
        return self.rule(f"{TEXT} {json.dumps(end)}", "[lazy]")

    def json(self, schema: Schema | bool) -> str:
        styled = {"x-guidance": _JSON_STYLE, **_narrowed(schema)} if isinstance(schema, dict) else schema
        return self.rule(f"%json {json.dumps(styled)}")


def is_marker(text: str) -> bool:
    """Whether an added token is structure, such as `<think>`, rather than text, such as a run of spaces."""
    return text[0] + text[-1] in ("<>", "[]")


def _narrowed(schema: Any) -> Any:
    """Draws in bounds that llguidance cannot take, such as those of an int64. What fits the result fits `schema`."""
    if isinstance(schema, list):
        return [_narrowed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key in _BOUNDS and type(value) in (int, float):
            value = max(value, -_LARGEST_BOUND) if key.lower().endswith("minimum") else min(value, _LARGEST_BOUND)
        elif key in _BY_NAME and isinstance(value, dict):
            value = {name: _narrowed(item) for name, item in value.items()}
        elif key not in _DATA:
            value = _narrowed(value)
        result[key] = value
    return result
