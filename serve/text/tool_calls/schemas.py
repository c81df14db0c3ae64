"""What a format must know of a JSON schema if it writes each argument by itself. llguidance checks the rest."""

import json
from typing import Any

from ..lark import Schema

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_STEPS = 1000  # References may form a loop.


def json_type(value: Any) -> str:
    return _TYPES[type(value)]


def listed_values(schema: Schema) -> list[Any] | None:
    """All that a value may be, if the schema lists them."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Schema) -> set[str]:
    """The types that a value may have."""
    if (values := listed_values(schema)) is not None:
        return set(map(json_type, values))
    given = schema.get("type", list(_TYPES.values()))
    types = set(map(str, given)) if isinstance(given, list) else {str(given)}
    return types | {"integer"} if "number" in types else types


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas of which a value must fit one, with `$ref`, `anyOf`, `oneOf` and a lone `allOf` opened."""
    found, waiting = [], [schema]
    for _ in range(_MAX_STEPS):
        if not waiting:
            break
        schema = waiting.pop()
        if not isinstance(schema, dict):
            found += [] if schema is False else [{}]
        elif opened := _open(schema, root):
            keyword, members = opened
            beside = {key: value for key, value in schema.items() if key != keyword}
            waiting += [_merge(beside, member) for member in reversed(members)]
        else:
            found.append(schema)
    return found


def part_of(root: Schema, part: Schema) -> Schema:
    """A part of `root` as a schema of its own, with its references still right."""
    if '"$ref"' not in json.dumps(part):
        return part
    return json.loads(json.dumps(part | {"$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _open(schema: Schema, root: Schema) -> tuple[str, list[Any]] | None:
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return None if target is None else ("$ref", [target])
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(members := schema.get(keyword), list) and (keyword != "allOf" or len(members) == 1):
            return keyword, members
    return None


def _merge(outer: Schema, inner: Any) -> Any:
    """A schema for what fits both. Properties and required names add up; for other keywords the inner one counts."""
    if not isinstance(inner, dict):
        return inner and outer
    merged = outer | inner
    if all(isinstance(side.get("properties"), dict) for side in (outer, inner)):
        merged["properties"] = outer["properties"] | inner["properties"]
    if all(isinstance(side.get("required"), list) for side in (outer, inner)):
        merged["required"] = outer["required"] + inner["required"]
    return merged
