"""The one reading of a conversation, which training, `generate`, the Python API and the server share.

No message is ever looked for by its own text, which a template may also write. A place in a rendering is found by
putting a probe there: a random word that neither a template nor a user can know.
"""

import dataclasses
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...common.errors import UserError
from . import deepseek, late_system
from .chat_template import ChatTemplate, Message
from .messages import REASONING_KEYS, ROLES, read_message, read_tool
from .past_calls import PastCalls

_PROBE = f"probe{uuid.uuid4().hex}"
_QUESTION: Message = {"role": "user", "content": "?"}
_PROBE_ANSWER: Message = {"role": "assistant", "content": _PROBE}


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Messages, and the template's other variables such as `tools`, in the form that the template takes."""

    template: ChatTemplate
    messages: Sequence[Message]
    variables: Mapping[str, Any]
    calls: PastCalls
    joins_system: bool = False

    @classmethod
    def read(
        cls,
        template: ChatTemplate,
        calls: PastCalls,
        messages: Iterable[Any],
        variables: Mapping[str, Any],
        any_role: bool = False,
    ) -> "Conversation":
        """A role that the template does not name is refused. With `any_role`, that is only if it would be dropped."""
        fitted = []
        for number, value in enumerate(messages, 1):
            try:
                message = read_message(value)
                role = message["role"]
                if not (role in ROLES or template.quotes(role) or (any_role and _writes_role(template, role))):
                    raise UserError(f"the role is {role[:40]!r}; use {', '.join(ROLES)}")
                fitted.append(calls.fit(message))
            except UserError as error:
                raise UserError(f"In message {number}, {error}") from error
        if isinstance(tools := variables.get("tools"), list):
            variables = {**variables, "tools": [calls.fit_tool(read_tool(tool)) for tool in tools]}
        variables = {**{own_name(template, name): value for name, value in variables.items()}, **variables}
        return cls(template, fitted, variables, calls, late_system.needs_joining(template, fitted))

    def text(self, count: int | None = None) -> str:
        """The first `count` messages, or all of them, with every turn finished."""
        return self._render(self.messages[:count])

    def prompt(self) -> str:
        """What the model is given to answer."""
        return self._prompt(self.messages)

    def continued(self) -> str:
        """Up to the end of the last message's content, for the model to go on from there."""
        *earlier, last = self.messages
        content = last["content"]
        text, found, rest = self._render([*earlier, {**last, "content": f"{content}{_PROBE} "}]).rpartition(_PROBE)
        if not found:
            raise UserError("continue_final_message needs a last message whose text the chat template keeps")
        is_trimmed = not rest.startswith(" ")
        return text.removesuffix(content[len(content.rstrip()) :]) if is_trimmed and content.strip() else text

    def turn(self, index: int) -> tuple[str, str] | None:
        """The prompt for the assistant's message `index`, and what the model would write to give that message.

        None if the template cannot write the message as an answer to its own prompt.
        """
        earlier, message = self.messages[:index], self.messages[index]
        is_first = all(other["role"] == "system" for other in earlier)
        if not earlier or (is_first and self._prompt(earlier) == self._render(earlier)):
            return self._opening_turn(earlier, message)
        prompt = self._prompt(earlier)
        answer = self._after(prompt, earlier, message)
        if answer is None:  # The template rewrites earlier turns, or its prompt holds more than a finished turn does.
            answer = self._after(self._prompt([_QUESTION]), [_QUESTION], message)
        if answer is None:  # That is an empty thought, which turns thinking off, or DeepSeek's open one.
            plain = {key: value for key, value in message.items() if key not in REASONING_KEYS}
            answer = _rest(self._render([_QUESTION, plain]), self._before_answer([_QUESTION]))
            answer = answer and deepseek.rest_of_thought(prompt, message) + answer
        return None if answer is None else (prompt, answer)

    def turn_as_written(self, index: int) -> tuple[str, str]:
        """The rendering up to message `index`, cut where another answer's would first differ."""
        text = self.text(index + 1)
        start = shared_length(text, self._before_answer(self.messages[:index]))
        return text[:start], text[start:]

    def after_content(self, index: int) -> str:
        """What follows the content of an answer like message `index`, when the user or a tool replies to it."""
        reply = {**_QUESTION, "role": "tool" if "tool_calls" in self.messages[index] else "user"}
        try:
            return self._render([_QUESTION, _PROBE_ANSWER, reply]).partition(_PROBE)[2]
        except UserError:
            return ""

    def answers_with(self, index: int, *keys: str) -> bool:
        """Whether the text under those keys of message `index` is part of its `turn`."""
        probed = [*self.messages[:index], _with_text(self.messages[index], keys, f"{_PROBE}x")]
        turn = dataclasses.replace(self, messages=probed).turn(index)
        return turn is not None and _PROBE in turn[1]

    def shows(self, index: int, key: str) -> bool:
        """Whether a key of message `index` makes a difference to the text."""
        message = self.messages[index]
        without = {name: value for name, value in message.items() if name != key}
        try:
            others = [
                [*self.messages[:index], one, *self.messages[index + 1 :]]
                for one in (without, {**message, key: _PROBE})
            ]
            return any(self._render(messages) != self.text() for messages in others)
        except UserError:
            return True

    def _prompt(self, messages: Sequence[Message]) -> str:
        prompt = self._render(messages, prompt=True)
        return self._with_header(prompt, messages) if _follows_text_and_call(messages) else prompt

    def _with_header(self, prompt: str, messages: Sequence[Message]) -> str:
        """Gemma 4 closes a turn that has both text and a call, yet prompts as if that turn were still open."""
        header = _rest(self._render([_QUESTION], prompt=True), self._render([_QUESTION]))
        if not header or prompt.endswith(header):
            return prompt
        closed = self._render(messages)
        ending = self._render([_QUESTION, _PROBE_ANSWER]).partition(_PROBE)[2]
        added = _rest(prompt, closed)
        if not (ending and closed.endswith(ending)) or added is None:
            return prompt
        return prompt if added.startswith(header.partition("\n")[0]) else closed + header

    def _opening_turn(self, earlier: Sequence[Message], message: Message) -> tuple[str, str] | None:
        """Some templates write no prompt before the first user message."""
        prompt = self._before_answer(earlier)
        answer = _rest(self._render([*earlier, message]), prompt)
        return None if answer is None else (prompt, answer)

    def _after(self, prompt: str, earlier: Sequence[Message], message: Message) -> str | None:
        """What `message` adds to `prompt`. If that opens a thought, a message without one begins by closing it."""
        answer = _rest(self._render([*earlier, message]), prompt)
        if answer is None and "reasoning" not in message:
            answer = _rest(self._render([*earlier, _with_text(message, REASONING_KEYS, _PROBE)]), prompt)
            return answer and answer.replace(_PROBE, "")
        return answer

    def _before_answer(self, earlier: Sequence[Message]) -> str:
        return self._render([*earlier, _PROBE_ANSWER]).partition(_PROBE)[0]

    def _render(self, messages: Sequence[Message], prompt: bool = False) -> str:
        messages = late_system.joined(messages) if self.joins_system else messages
        messages = self.calls.with_tools(messages, self.variables.get("tools") or ())
        return self.template.render(messages, add_generation_prompt=prompt, variables=self.variables)


def own_name(template: ChatTemplate, variable: str) -> str:
    """What the template calls one of the usual variables."""
    if variable == "enable_thinking" and any(deepseek.CALLS in source for source in template.sources.values()):
        return "thinking"
    return variable


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the common prefix."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(at for at in range(length) if first[at] != second[at])


def _writes_role(template: ChatTemplate, role: str) -> bool:
    return _PROBE in template.attempt([{"role": role, "content": _PROBE}])


def _rest(text: str, start: str) -> str | None:
    return text[len(start) :] if text.startswith(start) else None


def _with_text(message: Message, keys: Iterable[str], text: str) -> Message:
    return {**message, **dict.fromkeys(keys, text)}


def _follows_text_and_call(messages: Sequence[Message]) -> bool:
    """Whether the last messages are the results of a turn that has both."""
    caller = next((message for message in reversed(messages) if message["role"] != "tool"), None)
    return caller is not None and caller is not messages[-1] and bool(caller["content"] and "tool_calls" in caller)
