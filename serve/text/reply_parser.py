"""Splits a chat reply into thinking, content and tool calls as it arrives, wherever its text is cut."""

from collections.abc import Sequence
from typing import NamedTuple

from .stream import held_back
from .thinking import Stage, Thinking
from .tool_calls import Call, Schemas, ToolFormat


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class ReplyParser:
    """Calls come with the last of the text, since one that turns out malformed has to be content instead."""

    def __init__(self, thinking: Thinking | None, stage: Stage, tools: ToolFormat | None, schemas: Schemas) -> None:
        self._thinking = thinking
        self._stage: Stage = stage if thinking else "answer"
        self._tools = tools
        self._schemas = schemas
        self._openers = tools.openers if tools else ()
        self._held = ""
        self._after_marker = self._stage == "thinking"
        self._calling = False

    def add(self, text: str, last: bool) -> Parts:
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
        if not (last and self._tools):
            return Parts(reasoning, content, [])
        rest, calls = self._tools.read(self._held, self._schemas)
        if self._stage == "thinking" and (rest.strip() or not calls):  # The thought only spoke of a call.
            return Parts(reasoning + self._held, content, [])
        return Parts(reasoning, content + rest, calls)

    def _read_start(self, thinking: Thinking, last: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(thinking.opener):
            self._open_thought(thinking, last)
        elif last or not thinking.opener.startswith(start):
            self._stage = "answer"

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
        text, _ = self._take_until([thinking.closer, *(() if closed else self._openers)], last)
        if closed:
            self._pass(thinking.closer)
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
