"""How a model's replies set thinking and tool calls apart from their content."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from .grammar import CallRules, Grammar, Grammars, as_grammar
from .harmony import MARKERS, Harmony
from .lark import Schema
from .reply_parser import Parts, ReplyParser
from .thinking import Stage, Thinking, find_thinking
from .tool_calls import EnforcedSchemas, Schemas, ToolFormat, find_tool_format
from .vocabulary import Vocabulary


class Parser(Protocol):
    def add(self, text: str, last: bool, cut: bool = False) -> Parts:
        """If the `last` text is `cut`, the model did not end its turn there."""
        ...


class ReplyForm(Protocol):
    @property
    def takes_tools(self) -> bool: ...

    def stage_after(self, prompt: str) -> Stage: ...

    def markers(self, with_tools: bool) -> Iterable[str]:
        """What its parser must see, even if it is a special token."""
        ...

    def parser(self, stage: Stage, schemas: Schemas, enforced: EnforcedSchemas | None = None) -> Parser:
        """With no `schemas`, it finds no calls. `enforced` are those of the `CallRules` that a grammar keeps."""
        ...

    def grammar(
        self, grammars: Grammars, stage: Stage, answer: Schema | str | None, calls: CallRules | None
    ) -> Grammar:
        """For an answer with that schema or grammar, for calls, or for either. A grammar comes with no calls."""
        ...


class Marked(NamedTuple):
    """Text in which markers enclose a thought and each call."""

    thinking: Thinking | None
    tools: ToolFormat | None

    @property
    def takes_tools(self) -> bool:
        return self.tools is not None

    def stage_after(self, prompt: str) -> Stage:
        return self.thinking.stage_after(prompt) if self.thinking else "answer"

    def markers(self, with_tools: bool) -> Iterable[str]:
        thinking = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        return *(self.tools.markers if self.tools and with_tools else ()), *thinking

    def parser(self, stage: Stage, schemas: Schemas, enforced: EnforcedSchemas | None = None) -> Parser:
        return ReplyParser(self.thinking, stage, self.tools if schemas else None, schemas, enforced)

    def grammar(
        self, grammars: Grammars, stage: Stage, answer: Schema | str | None, calls: CallRules | None
    ) -> Grammar:
        if calls is None:
            assert answer is not None
            return Grammar(as_grammar(answer), self.thinking, stage)
        assert self.tools is not None and not isinstance(answer, str)
        source = grammars.for_tools(self.tools, **calls._asdict(), answer=answer)
        return Grammar(source, self.thinking, stage, self.tools.openers[0] if self.tools.ends_thought else None)


def find_reply_form(vocabulary: Vocabulary) -> ReplyForm:
    if vocabulary.added.keys() >= set(MARKERS):
        return Harmony()
    return Marked(find_thinking(vocabulary), find_tool_format(vocabulary))
