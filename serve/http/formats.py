"""The many fields in which a request may ask for structured output, as one schema or grammar."""

import json
from typing import Any

import llguidance

from ...common.errors import UserError
from ..request_limits import check_shape
from ..text.grammar import within_limit
from ..text.lark import Schema
from .protocol import GenerationRequest


def requested_format(request: GenerationRequest) -> Schema | str | None:
    """The JSON schema or the grammar that the answer must follow."""
    form, outputs = request.response_format, request.structured_outputs
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise UserError("response_format needs both the type json_schema and json_schema.schema, or neither")
    given: list[tuple[Any, Any]] = [
        ("json", form.json_schema and form.json_schema.definition),
        ("json", {"type": "object"} if form.type == "json_object" or outputs.json_object else None),
        *(("json", schema) for schema in (outputs.json_schema, request.guided_json)),
        *(("regex", pattern) for pattern in (outputs.regex, request.guided_regex)),
        *(("choice", choices) for choices in (outputs.choice, request.guided_choice)),
        *(("grammar", grammar) for grammar in (outputs.grammar, request.guided_grammar)),
    ]
    given = [(kind, value) for kind, value in given if value is not None]
    if len(given) > 1:
        raise UserError("The request has more than one response_format, schema or grammar; give one")
    if not given:
        return None
    ((kind, value),) = given
    if isinstance(value, str):
        within_limit(value)
    if kind == "choice":  # As one terminal. A rule has room for only 2,000 alternatives.
        return within_limit(
            f"start: CHOICE\nCHOICE: {' | '.join(json.dumps(text, ensure_ascii=False) for text in value)}"
        )
    if kind == "json" and isinstance(value, str):
        check_shape(value.encode())
    try:
        if kind != "json":
            return llguidance.grammar_from(kind, value)
        schema = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the {kind} of the structured output: {error}") from error
    if not isinstance(schema, dict):
        raise UserError("The JSON schema must be an object")
    return schema
