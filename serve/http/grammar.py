"""Structured output: a request's schema, pattern or forced tool call as a token mask, through llguidance."""

import json
from collections.abc import Sequence
from typing import Any

import llguidance
import numpy as np

from ...paging.errors import UserError
from ..vocabulary import Vocabulary
from .protocol import Function, GenerationRequest, Schema
from .tool_calls import ToolFormat

# JSON on one line. Given free white space, a weak model can fill its whole answer with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Matcher:
    """A `Constraint`."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def fill_mask(self, mask: np.ndarray) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(mask)]
        self.check()
        mask[: len(bits)] = bits

    def accept(self, token: int) -> None:
        if not self._matcher.is_stopped():  # After its end, `ignore_eos` goes on drawing stop tokens.
            self._matcher.consume_token(token)
        self.check()

    def check(self) -> None:
        if self._matcher.is_error():
            raise UserError(f"The schema or grammar cannot be enforced: {' '.join(self._matcher.get_error().split())}")


class Grammars:
    """Compiles grammars for one model. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary, valid_ids: int) -> None:
        self._added = vocabulary.added
        stop_ids = sorted(token for token in vocabulary.tokenizer.stop_ids if token < valid_ids)
        self._tokenizer = None
        if stop_ids:
            described = llguidance.TokenizerWrapper(_GrammarTokenizer(vocabulary, valid_ids, stop_ids[0]))
            self._tokenizer = llguidance.LLTokenizer(described, eos_token=stop_ids)

    def compile(self, grammar: str) -> Matcher:
        if self._tokenizer is None:
            raise UserError("This model has no end token, so it cannot follow a schema or a grammar")
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = Matcher(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits))
        matcher.check()
        return matcher

    def for_tools(
        self, form: ToolFormat, functions: Sequence[Function], *, parallel: bool, required: bool, answer: Schema | None
    ) -> str:
        """Calls of the `functions`, or unless they are `required`, an answer: JSON if it has a schema, else text."""
        schemas = [{"type": "object", **(function.parameters or _NO_ARGUMENTS)} for function in functions]
        rules = [f"arguments_{index}: {_json_term(schema)}" for index, schema in enumerate(schemas)]
        arguments = {function.name: f"arguments_{index}" for index, function in enumerate(functions)}
        rules.append(form.rules(arguments, parallel, self._literal))
        if required or answer is not None:
            other = "" if required or answer is None else f" | {_json_term(answer)}"
            return "\n".join([f"start: {self._literal(form.openers[0])} calls{other}", *rules])
        # An opener that is spelt out is text too, so a lazy rule has to end the text at it.
        rules += ["TEXT: /(?s:.*)/", f"spelt[lazy]: TEXT ({' | '.join(map(json.dumps, form.openers))})"]
        tokens = "".join(f" | TEXT {self._literal(opener)} calls" for opener in form.openers if opener in self._added)
        return "\n".join([f"start: TEXT | spelt calls{tokens}", *rules])

    def _literal(self, text: str) -> str:
        return (
            f"<[{self._added[text]}]>" if text in self._added and _is_marker(text) else json.dumps(text) if text else ""
        )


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
    try:
        if kind != "json":
            return llguidance.grammar_from(kind, value)
        schema = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the {kind} of the structured output: {error}") from error
    if not isinstance(schema, dict):
        raise UserError("The JSON schema must be an object")
    return schema


def as_grammar(form: Schema | str) -> str:
    return form if isinstance(form, str) else f"start: {_json_term(form)}"


def _json_term(schema: Schema) -> str:
    return f"%json {json.dumps({'x-guidance': _JSON_STYLE, **schema})}"


def _is_marker(text: str) -> bool:
    """Whether an added token is structure, such as `<think>`, rather than text, such as a run of spaces."""
    return text[0] + text[-1] in ("<>", "[]")


class _GrammarTokenizer:
    """What `llguidance.TokenizerWrapper` reads. The library cannot parse the JSON that tokenizers 1.0 writes."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, valid_ids: int, eos_token_id: int) -> None:
        self.eos_token_id = eos_token_id
        self.tokens = [vocabulary.bytes_of(token) for token in range(valid_ids)]
        markers = {token for text, token in vocabulary.added.items() if _is_marker(text)}
        self._special = vocabulary.special | markers | vocabulary.tokenizer.stop_ids
        self.special_token_ids = sorted(token for token in self._special if token < valid_ids)
        self._byte_ids = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        self._tokenizer = vocabulary.tokenizer

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly the text that a grammar forces: with no space added, and no special token."""
        for lead in ("", "\n"):  # SentencePiece puts a space before the first word.
            ids = self._tokenizer.encode(lead + text.decode(), add_special_tokens=False)
            if self._special.isdisjoint(ids) and all(token < len(self.tokens) for token in ids):
                for start in range(3):
                    if b"".join(self.tokens[token] for token in ids[start:]) == text:
                        return ids[start:]
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]
