"""Splits a chat reply into thinking, content and tool calls as it arrives, wherever its text is cut."""

from collections.abc import Sequence
from typing import NamedTuple

from ..text import held_back
from .thinking import Stage, Thinking
from .tool_calls import Call, ToolFormat


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class ReplyParser:
    """Calls come with the last of the text, since one that turns out malformed has to be content instead."""

    def __init__(self, thinking: Thinking | None, stage: Stage, tools: ToolFormat | None) -> None:
        self._thinking = thinking
        self._stage = stage
        self._tools = tools
        self._held = ""
        self._after_marker = stage == "thinking"
        self._calling = False

    def add(self, text: str, last: bool) -> Parts:
        self._held += text
        reasoning = self._read_thinking(self._thinking, last) if self._thinking else ""
        if self._thinking and self._stage != "answer":
            return Parts(reasoning, "", [])
        content = ""
        if not self._calling:
            content, self._calling = self._take_until(self._tools.openers if self._tools else (), last)
        rest, calls = self._tools.read(self._held) if self._tools and self._calling and last else ("", [])
        return Parts(reasoning, content + rest, calls)

    def _read_thinking(self, thinking: Thinking, last: bool) -> str:
        if self._stage == "start":
            opening, start = thinking.opener + thinking.label, self._held.lstrip()
            if opening.startswith(start) and not last:
                return ""
            if start.startswith(thinking.opener):
                self._held = start.removeprefix(thinking.opener).removeprefix(thinking.label)
                self._stage, self._after_marker = "thinking", True
            else:
                self._stage = "answer"
        if self._stage != "thinking":
            return ""
        reasoning, closed = self._take_until([thinking.closer], last)
        if closed:
            self._held = self._held.partition(thinking.closer)[2]
            self._stage, self._after_marker = "answer", True
        return reasoning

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
