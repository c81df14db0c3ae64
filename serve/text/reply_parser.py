"""Splits a chat reply into thinking, content and tool calls as it arrives, wherever its text is cut."""

from collections.abc import Sequence
from typing import NamedTuple

from .stream import held_back
from .thinking import Stage, Thinking
from .tool_calls import Call, EnforcedSchemas, Schemas, ToolFormat


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]  # Or pieces of them.


class ReplyParser:
    """A call comes once it has parsed, since a malformed one has to be content instead.

    If a grammar has `enforced` the calls, none can be malformed, and their arguments come as they are written.
    """

    def __init__(
        self,
        thinking: Thinking | None,
        stage: Stage,
        tools: ToolFormat | None,
        schemas: Schemas,
        enforced: EnforcedSchemas | None = None,
    ) -> None:
        self._enforced = enforced
        self._sent: list[Call] = []
        self._thinking = thinking
        self._stage: Stage = stage if thinking else "answer"
        self._tools = tools
        self._schemas = schemas
        self._openers = tools.openers if tools else ()
        self._held = ""
        self._after_marker = self._stage == "thinking"
        self._calling = False

    def add(self, text: str, last: bool, cut: bool = False) -> Parts:
        self._held += text
        reasoning = content = ""
        thinking, moved = self._thinking, True
        if thinking and self._stage == "start":
            self._read_start(thinking, last)
        while moved and self._stage != "start" and not self._calling:
            if thinking and self._stage == "thinking":
                piece, moved = self._read_thought(thinking, last)
                reasoning += piece
            else:
                piece, moved = self._read_answer(last)
                content += piece
        if not (self._tools and (last or self._calling)):
            return Parts(reasoning, content, [])
        rest, calls = self._read_calls(self._tools, len(text), last)
        if self._stage == "thinking" and (cut or rest.strip() or not calls):  # The thought only spoke of a call.
            return Parts(reasoning + self._held, content, [])
        return Parts(reasoning, content + rest, self._unsent(calls))

    def _read_calls(self, tools: ToolFormat, added: int, last: bool) -> tuple[str, list[Call]]:
        """All that are certain, and at the end the text beside them."""
        calls, rest = [], self._held
        if self._enforced and self._stage != "thinking":
            calls, rest = tools.read_enforced(rest, self._enforced)
        if last:
            rest, others = tools.read(rest, self._schemas)
            return rest, calls + others
        if self._enforced:
            return "", calls
        has_closed = tools.closer and tools.closer in rest[-added - len(tools.closer) :]
        return "", tools.read_closed(rest, self._schemas) if has_closed else self._sent

    def _unsent(self, calls: list[Call]) -> list[Call]:
        sent, self._sent = self._sent, calls
        more = calls[len(sent) - 1].arguments[len(sent[-1].arguments) :] if sent else ""
        return [*([Call("", more)] if more else []), *calls[len(sent) :]]

    def _read_start(self, thinking: Thinking, last: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(thinking.opener):
            self._open_thought(thinking, last)
        elif last or not thinking.opener.startswith(start):
            self._stage, self._after_marker = "answer", bool(thinking.lead)

    def _open_thought(self, thinking: Thinking, last: bool) -> bool:
        """The held text is at the opener. Returns False while the label may be yet to come."""
        rest = self._held.partition(thinking.opener)[2]
        if not last and rest != thinking.label and thinking.label.startswith(rest):
            return False
        self._held, self._stage, self._after_marker = rest.removeprefix(thinking.label), "thinking", True
        return True

    def _read_thought(self, thinking: Thinking, last: bool) -> tuple[str, bool]:
        """The text from a call's opener on is held: if the thought is never closed, that was its end."""
        closed = thinking.closer in self._held
        text, met = self._take_until([thinking.closer, *(() if closed else self._openers)], last)
        if closed:
            self._pass(thinking.closer)
        elif met and self._enforced and self._tools and self._tools.ends_thought:
            self._stage, self._calling = "answer", True
        return text, closed

    def _read_answer(self, last: bool) -> tuple[str, bool]:
        thinking = self._thinking if self._thinking and self._thinking.anywhere else None
        text, met = self._take_until([*self._openers, *((thinking.opener, thinking.closer) if thinking else ())], last)
        if thinking and met and self._held.lstrip().startswith(thinking.opener):
            return text, self._open_thought(thinking, last)
        if thinking and met and self._held.lstrip().startswith(thinking.closer):  # Of a thought that never began.
            self._pass(thinking.closer)
        else:
            self._calling = met
        return text, met

    def _pass(self, closer: str) -> None:
        self._held, self._stage, self._after_marker = self._held.partition(closer)[2], "answer", True

    def _take_until(self, markers: Sequence[str], last: bool) -> tuple[str, bool]:
        """The text that is certain to precede the first marker, and whether that has come.

        Newlines after a marker and white space before one belong to the marker.
        """
        if self._after_marker:
            self._held = self._held.lstrip("\n")
            self._after_marker = not self._held
        text = self._held
        if starts := [start for marker in markers if (start := text.find(marker)) >= 0]:
            text = text[: min(starts)].rstrip()
        elif markers and not last:
            text = text[: len(text) - held_back(text, markers)].rstrip()
        self._held = self._held[len(text) :]
        return text, bool(starts)
