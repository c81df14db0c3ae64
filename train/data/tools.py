"""Tools and calls that have been through a table, as the `datasets` library saves them.

A table gives each object the keys of all the others, with null for their values, and keeps what varies as JSON text.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from ...common.errors import UserError
from ...models.hf.messages import read_tool
from .messages import structured

_MAY_BE_NULL = ("default", "const")


def read_tools(tools: Any) -> Any:
    """Without quoted schemas and a table's nulls."""
    if not isinstance(tools, list):
        return tools
    tools = [_unquoted(tool) for tool in tools]
    return [read_tool(tool) for tool in (_without_nulls(tools) if _is_padded(tools) else tools)]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def without_null_arguments(call: Mapping[str, Any], tools: Any) -> dict[str, Any]:
    """A null stays if the tool's schema allows it, or if the row does not describe the tool."""
    function = call["function"]
    described = (_field(tool, "function") for tool in (tools if isinstance(tools, list) else ()))
    schemas = (
        _field(one, "parameters") or {"properties": {}} for one in described if _field(one, "name") == function["name"]
    )
    return {**call, "function": {**function, "arguments": _allowed(function["arguments"], next(schemas, None))}}


def _unquoted(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(UserError):
            value = structured(value, "a tool")
    if not isinstance(value, dict):
        return value
    inner = {key: _unquoted(value[key]) for key in ("function", "parameters") if key in value}
    properties = _unquoted(value["properties"]) if isinstance(value.get("properties"), str) else value.get("properties")
    if isinstance(properties, dict):
        inner["properties"] = {name: _unquoted(schema) for name, schema in properties.items()}
    return value | inner


def _is_padded(value: Any) -> bool:
    """Whether it has a null where no schema can."""
    if isinstance(value, dict):
        return any(item is None or _is_padded(item) for key, item in value.items() if key not in _MAY_BE_NULL)
    return isinstance(value, list) and any(map(_is_padded, value))


def _allowed(value: Any, schema: Any) -> Any:
    if isinstance(value, list):
        return [_allowed(item, _field(schema, "items")) for item in value]
    properties = _field(schema, "properties")
    if not isinstance(value, dict) or not isinstance(properties, dict):
        return value
    return {
        name: _allowed(item, properties.get(name))
        for name, item in value.items()
        if item is not None or (name in properties and _takes_null(properties[name]))
    }


def _takes_null(schema: Any) -> bool:
    types = _field(schema, "type")
    if not isinstance(types, str | list):
        return True
    return "null" in types or bool(schema.get("nullable")) or schema.get("default", ...) is None


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
