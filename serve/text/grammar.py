"""Structured output: a request's schema, pattern or forced tool call as a token mask, through llguidance."""

import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...common.errors import UserError
from ..request_limits import MAX_GRAMMAR_LENGTH, check_count
from .lark import TEXT, Lark, Schema, is_marker
from .thinking import Stage, Thinking
from .tool_calls import ToolFormat
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

_BLANK_LINE = "\n\n"


class Grammar(NamedTuple):
    """What a request's answers must follow, once they are past the `thinking` that `stage` allows, or past a `lead`."""

    source: str
    thinking: Thinking | None = None
    stage: Stage = "answer"
    call_opener: str | None = None  # A token that also ends the thinking.
    lead: str | None = None  # Another grammar, whose end is never in doubt.


class CallRules(NamedTuple):
    """As `Grammars.for_tools` takes them."""

    schemas: Mapping[str, Schema | None]
    parallel: bool
    required: bool


class Matcher:
    """How far one answer is in its grammar. The server runs one only in a worker."""

    def __init__(self, matcher: "LLMatcher") -> None:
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

    @property
    def has_ended(self) -> bool:
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().removesuffix("<non-verbose/>").split())
            cause = "no text fits it" if cause == "NoExtensionBias" else cause
            raise UserError(f"The schema or grammar cannot be enforced: {cause}")


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, vocabulary: Vocabulary, valid_ids: int) -> None:
        import llguidance  # Late, so that `generate` runs without it.

        self.mask_words = -(-valid_ids // 32)
        self._vocabulary = vocabulary
        stop_ids = sorted(token for token in vocabulary.tokenizer.stop_ids if token < valid_ids)
        self._tokenizer = None
        if stop_ids:
            described = llguidance.TokenizerWrapper(_GrammarTokenizer(vocabulary, valid_ids, stop_ids[0]))
            self._tokenizer = llguidance.LLTokenizer(described, eos_token=stop_ids)

    def compile(self, grammar: str) -> Matcher:
        import llguidance  # Late, so that `generate` runs without it.

        if self._tokenizer is None:
            raise UserError("This model has no end token, so it cannot follow a schema or a grammar")
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = Matcher(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits))
        matcher.check()
        return matcher

    def start(self, grammar: Grammar) -> "Follower":
        """Some grammars show only at their first mask that no text fits them."""
        answer = self.compile(grammar.source)
        answer.fill_mask(np.zeros(self.mask_words, np.int32))
        if grammar.lead:
            return AfterLead(self.compile(grammar.lead), answer)
        if grammar.thinking and (grammar.stage != "answer" or grammar.thinking.lead):
            return AfterThinking(answer, grammar.thinking, grammar.stage, self._vocabulary, grammar.call_opener)
        return answer

    def lark(self) -> Lark:
        return Lark(self._vocabulary.added)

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
        lark = self.lark()
        after, first = form.grammar(lark, schemas, parallel), form.openers[0]
        if required or answer is not None:
            other = "" if required or answer is None else f" | {lark.json(answer)}"
            return within_limit(lark.source(f"{lark.literal(first)} {after[first]}{other}"))
        # An opener that is spelt out is text too, so a lazy rule has to end the text at it.
        starts = [TEXT, *(f"{lark.text_until(opener)} {after[opener]}" for opener in form.openers)]
        starts += [f"{TEXT} {lark.literal(each)} {after[each]}" for each in form.openers if lark.is_token(each)]
        return within_limit(lark.source(" | ".join(starts)))


def as_grammar(form: Schema | str) -> str:
    if isinstance(form, str):
        return form
    lark = Lark({})
    return within_limit(lark.source(lark.json(form)))


def within_limit(source: str) -> str:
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


class AfterLead(NamedTuple):
    lead: Matcher
    answer: Matcher

    def copy(self) -> "AfterLead":
        return AfterLead(self.lead.copy(), self.answer.copy())

    def fill_mask(self, mask: np.ndarray) -> None:
        (self.answer if self.lead.has_ended else self.lead).fill_mask(mask)

    def accept(self, token: int) -> None:
        (self.answer if self.lead.has_ended else self.lead).accept(token)


class AfterThinking:
    """Leaves the thinking free, but for ending the turn, and applies `answer` to what follows it and a blank line."""

    def __init__(
        self, answer: Matcher, thinking: Thinking, stage: Stage, vocabulary: Vocabulary, call_opener: str | None
    ) -> None:
        self._answer = answer
        self._stage = stage
        self._opener, self._closer = vocabulary.added[thinking.opener], vocabulary.added[thinking.closer]
        self._call_opener = vocabulary.added.get(call_opener or "")
        self._stop_ids = vocabulary.tokenizer.stop_ids
        self._newlines = _newline_tokens(vocabulary)
        self._gap = len(thinking.lead)  # The newlines that may still come before the answer.

    def copy(self) -> "AfterThinking":
        other = copy.copy(self)
        other._answer = self._answer.copy()
        return other

    def fill_mask(self, mask: np.ndarray) -> None:
        if self._stage == "thinking":
            mask &= ~_bits(self._stop_ids, len(mask))
        else:
            self._answer.fill_mask(mask)
        if self._stage == "start":
            mask |= _bits([self._opener], len(mask))
        if self._gap and self._stage != "thinking":
            mask |= _bits([token for token, count in self._newlines.items() if count <= self._gap], len(mask))

    def accept(self, token: int) -> None:
        if self._stage == "thinking" and token != self._call_opener:
            if token == self._closer:
                self._stage, self._gap = "answer", len(_BLANK_LINE)
        elif self._stage == "start" and token == self._opener:
            self._stage = "thinking"
        elif 0 < self._newlines.get(token, 0) <= self._gap:
            self._gap -= self._newlines[token]
        else:
            self._stage, self._gap = "answer", 0
            self._answer.accept(token)


type Follower = Matcher | AfterLead | AfterThinking


def _newline_tokens(vocabulary: Vocabulary) -> dict[int, int]:
    """The tokens that spell a blank line or half of one, each with its count of newlines."""
    encode = vocabulary.tokenizer.encode
    tokens = {token for text in (_BLANK_LINE[0], _BLANK_LINE) for token in encode(text, add_special_tokens=False)}
    return {token: len(piece) for token in tokens if set(piece := vocabulary.bytes_of(token)) == set(b"\n")}


def _bits(tokens: Iterable[int], words: int) -> np.ndarray:
    bits = np.zeros(words, np.uint32)
    for token in tokens:
        bits[token // 32 : token // 32 + 1] |= 1 << token % 32
    return bits.view(np.int32)
