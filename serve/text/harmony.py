"""Harmony, gpt-oss's form of reply: messages that each have a header, which names a channel and perhaps a function."""

import json
import re
from collections.abc import Iterable

from .grammar import CallRules, Grammar, Grammars, as_grammar, within_limit
from .lark import TEXT, Schema
from .reply_parser import Parts
from .stream import held_back
from .thinking import Stage
from .tool_calls import Call, EnforcedSchemas, Schemas
from .tool_calls.values import JSON

START, CHANNEL, CONSTRAIN, MESSAGE, END = MARKERS = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)

_ENDS = END, "<|call|>", "<|return|>"
_HEADER_STARTS = START, CHANNEL, " to="
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class Harmony:
    """A `ReplyForm`. The model ends its turn with a call, so it never makes two."""

    takes_tools = True

    def stage_after(self, prompt: str) -> Stage:
        return "start"

    def markers(self, with_tools: bool) -> Iterable[str]:
        return *MARKERS, *_ENDS

    def parser(self, stage: Stage, schemas: Schemas, enforced: EnforcedSchemas | None = None) -> "HarmonyParser":
        return HarmonyParser(stage, schemas, enforced or {})

    def grammar(
        self, grammars: Grammars, stage: Stage, answer: Schema | str | None, calls: CallRules | None
    ) -> Grammar:
        lark = grammars.lark()
        start, channel, constrain, message, end = map(lark.literal, MARKERS)
        thought = f'({channel} "analysis" {message} {TEXT} {end} {start} "assistant")?'
        final = f'{channel} "final" {message}'
        if answer is not None and (calls is None or stage == "answer"):
            return Grammar(as_grammar(answer), lead=None if stage == "answer" else lark.source(f"{thought} {final}"))
        assert calls is not None and not isinstance(answer, str)

        def call(name: str, schema: Schema | None) -> str:
            to = json.dumps(f" to=functions.{name}")
            header = f'({channel} "commentary" {to} | {to} {channel} "commentary") " " {constrain}? "json"'
            return f"{header} {message} {lark.json(schema or {'type': 'object'})}"

        ways = [call(*function) for function in calls.schemas.items()]
        ways += [] if calls.required else [f"{final} {TEXT if answer is None else lark.json(answer)}"]
        closing = f'{TEXT} {end} {start} "assistant" ' * (stage == "answer")  # Of a message that is continued.
        return Grammar(within_limit(lark.source(f"{closing}{thought} ({' | '.join(ways)})")))


class HarmonyParser:
    """`analysis` is reasoning, and any other channel content. So is a message to a function that is no valid call."""

    def __init__(self, stage: Stage, schemas: Schemas, enforced: EnforcedSchemas) -> None:
        self._schemas, self._enforced, self._held = schemas, enforced, ""
        self._calling = False  # An enforced call has begun.
        self._header = "" if stage == "answer" else None  # None until a message's body begins.

    def add(self, text: str, last: bool, cut: bool = False) -> Parts:
        self._held += text
        reasoning, content, calls = "", "", list[Call]()
        while self._header is not None or self._read_header():
            header, recipient = self._header or "", _RECIPIENT.search(self._header or "")
            end, marker = min(
                ((at, x) for x in _ENDS if (at := self._held.find(x)) >= 0), default=(len(self._held), "")
            )
            streams = recipient and recipient[1] in self._enforced
            if not (marker or last):
                end = 0 if recipient and not streams else end - held_back(self._held, _ENDS)
            body, self._held = self._held[:end], self._held[end + len(marker) :]
            if recipient and streams:
                calls += [Call("" if self._calling else recipient[1], body)] if body else []
                self._calling |= bool(body)
            elif recipient and (call := self._call(recipient[1], body)):
                calls.append(call)
            elif f"{CHANNEL}analysis" in header and not recipient:
                reasoning += body
            else:
                content += body
            if not marker:
                break
            self._header, self._calling = None, False
        return Parts(reasoning, content, calls)

    def _read_header(self) -> bool:
        """Text that begins as no header does is a body."""
        if not any(self._held.startswith(start) or start.startswith(self._held) for start in _HEADER_STARTS):
            self._header = ""
        elif MESSAGE in self._held:
            self._header, _, self._held = self._held.partition(MESSAGE)
        return self._header is not None

    def _call(self, name: str, body: str) -> Call | None:
        try:
            return Call.of(name, JSON.decode(body)) if self._schemas else None
        except (ValueError, RecursionError):
            return None
