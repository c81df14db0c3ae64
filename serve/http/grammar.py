"""Structured output: a request's schema, pattern or forced tool call as a token mask, through llguidance."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import llguidance
import numpy as np

from ...paging.errors import UserError
from ..vocabulary import Vocabulary
from .lark import TEXT, Lark, Schema, is_marker
from .limits import MAX_GRAMMAR_LENGTH, check_count, check_shape
from .protocol import GenerationRequest
from .thinking import Stage
from .tool_calls import ToolFormat


class Grammar(NamedTuple):
    """What a request's answers must follow, once they are past the thinking that `stage` allows."""

    source: str
    stage: Stage = "answer"
    call_opener: str | None = None  # A token that also ends the thinking.


class Matcher:
    """How far one answer is in its grammar. Only a worker may run one."""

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
            cause = " ".join(self._matcher.get_error().removesuffix("<non-verbose/>").split())
            cause = "no text fits it" if cause == "NoExtensionBias" else cause
            raise UserError(f"The schema or grammar cannot be enforced: {cause}")


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, vocabulary: Vocabulary, valid_ids: int) -> None:
        self.mask_words = -(-valid_ids // 32)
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
        self,
        form: ToolFormat,
        schemas: Mapping[str, Schema | None],
        *,
        parallel: bool,
        required: bool,
        answer: Schema | None,
    ) -> str:
        """Calls, or unless they are `required`, an answer: JSON if it has a schema, else text.

        `schemas` has each function's, or None for one whose arguments are free.
        """
        lark = Lark(self._added)
        after, first = form.grammar(lark, schemas, parallel), form.openers[0]
        if required or answer is not None:
            other = "" if required or answer is None else f" | {lark.json(answer)}"
            return _checked(lark.source(f"{lark.literal(first)} {after[first]}{other}"))
        # An opener that is spelt out is text too, so a lazy rule has to end the text at it.
        starts = [TEXT, *(f"{lark.text_until(opener)} {after[opener]}" for opener in form.openers)]
        starts += [f"{TEXT} {lark.literal(each)} {after[each]}" for each in form.openers if lark.is_token(each)]
        return _checked(lark.source(" | ".join(starts)))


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
        _checked(value)
    if kind == "choice":  # As one terminal. A rule has room for only 2,000 alternatives.
        return _checked(f"start: CHOICE\nCHOICE: {' | '.join(json.dumps(text, ensure_ascii=False) for text in value)}")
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


def as_grammar(form: Schema | str) -> str:
    if isinstance(form, str):
        return form
    lark = Lark({})
    return _checked(lark.source(lark.json(form)))


def _checked(source: str) -> str:
    check_count("characters of grammar", len(source), MAX_GRAMMAR_LENGTH)
    return source


class _GrammarTokenizer:
    """What `llguidance.TokenizerWrapper` reads. The library cannot parse the JSON that tokenizers 1.0 writes."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, valid_ids: int, eos_token_id: int) -> None:
        self.eos_token_id = eos_token_id
        self.tokens = [vocabulary.bytes_of(token) for token in range(valid_ids)]
        markers = {token for text, token in vocabulary.added.items() if is_marker(text)}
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
