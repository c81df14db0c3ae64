"""The one chat path: from what a caller wants of a reply, to its grammar and the way to read it."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ...common.errors import UserError
from ...models.hf.tokenizer import Tokenizer
from ..request import Update
from .grammar import CallRules, Grammar, Grammars
from .lark import Schema
from .reply_forms import ReplyForm, find_reply_form
from .reply_parser import Parts
from .thinking import Stage
from .tool_calls import EnforcedSchemas, Schemas
from .vocabulary import Vocabulary

_NO_ARGUMENTS = {"additionalProperties": False}


class Offered(NamedTuple):
    """A function that the model may call."""

    name: str
    parameters: Schema | None
    strict: bool

    @property
    def schema(self) -> Schema:
        return {"type": "object", **(self.parameters or _NO_ARGUMENTS)}


class Wanted(NamedTuple):
    """What a reply may or must hold."""

    form: Schema | str | None = None  # A JSON schema or a grammar.
    functions: Sequence[Offered] = ()
    calls: Literal["auto", "required"] = "auto"
    only: str | None = None  # The function that must be called, once.
    parallel: bool = True
    continued: bool = False  # The reply goes on from the last message's text.

    def call_rules(self) -> CallRules | None:
        """None if the calls are left to the model."""
        functions = [function for function in self.functions if self.only in (None, function.name)]
        required = self.calls == "required" or self.only is not None
        strict = any(function.strict for function in functions)
        if required and not functions:
            if self.only is None:
                raise UserError("tool_choice requires a call, but there are no tools; add some")
            raise UserError("tool_choice asks for a function that is not in tools; add it there")
        if isinstance(self.form, str):
            if required or strict:
                raise UserError(
                    "A regex, choice or grammar cannot be combined with a forced or strict tool; leave one out"
                )
            return None
        enforce_all = required or self.form is not None
        if not (functions and (enforce_all or strict)):
            return None
        schemas = {each.name: each.schema if enforce_all or each.strict else None for each in functions}
        return CallRules(schemas, self.parallel and self.only is None, required)


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to take one prompt's replies apart."""

    replies: ReplyForm
    stage: Stage
    schemas: Schemas
    enforced: EnforcedSchemas | None
    parallel: bool

    @property
    def markers(self) -> list[str]:
        """What a `Splitter` must see, even if it is a special token."""
        return list(self.replies.markers(bool(self.schemas)))


class Splitter:
    """Reads one reply."""

    def __init__(self, reading: Reading) -> None:
        self.calls = 0  # So far.
        self._arguments = ""  # Of the last.
        self._parser = reading.replies.parser(reading.stage, reading.schemas, reading.enforced)
        self._single = not (reading.parallel or reading.enforced)  # A grammar sees to that itself.

    def add(self, update: Update) -> Parts:
        cut = update.finish_reason == "length" or isinstance(update.stop_reason, str)
        parts = self._parser.add(update.text, update.finish_reason is not None, cut)
        calls = parts.calls[: 1 - self.calls] if self._single else parts.calls
        for call in calls:
            self.calls += bool(call.name)
            self._arguments = ("" if call.name else self._arguments) + call.arguments
        return parts._replace(calls=calls)

    def has_whole_calls(self) -> bool:
        """A stop string may have ended the last one early."""
        try:
            json.loads(self._arguments)
        except (ValueError, RecursionError):
            return False
        return True


class Dialect:
    """All that follows from a chat template and its end tokens. An adapter may have its own."""

    def __init__(self, tokenizer: Tokenizer, model_ids: int) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self.replies = find_reply_form(self.vocabulary)
        self._valid_ids = min(tokenizer.size, model_ids)

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.vocabulary, self._valid_ids)

    def expect(self, prompt: str, wanted: Wanted) -> tuple[Grammar | None, Reading]:
        """For the replies to a `prompt` that the template has written."""
        stage, rules, grammar = self.replies.stage_after(prompt), wanted.call_rules(), None
        if stage == "start" and wanted.continued:
            stage = "answer"
        if rules is not None or wanted.form is not None:
            grammar = self.replies.grammar(self.grammars, stage, wanted.form, rules)
        if grammar and stage == "answer" and wanted.continued:  # The template's own newlines have been written.
            grammar = grammar._replace(thinking=None)
        if stage == "answer" and not wanted.continued:  # A model may think although its prompt tells it not to.
            stage = "start"
        schemas = {function.name: function.schema for function in wanted.functions}
        return grammar, Reading(self.replies, stage, schemas, rules and rules.schemas, wanted.parallel)


def check_takes_tools(form: ReplyForm) -> None:
    if not form.takes_tools:
        raise UserError("This model's chat template has no tool calls in a known format; leave tools out")
