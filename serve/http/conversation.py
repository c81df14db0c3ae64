"""From a request's messages to the text of a prompt. `models.hf.conversation` reads them, as it does for training."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.errors import UserError
from ...models.hf.chat_template import ChatTemplate
from ...models.hf.conversation import Conversation
from ...models.hf.tokenizer import Tokenizer
from ..text.dialect import check_takes_tools
from ..text.reply_forms import ReplyForm
from .protocol import ConversationRequest, Tool

_EFFORTS = ("max", "xhigh", "high", "medium", "low", "minimal", "none")  # Those of the vendors' APIs.


def render(
    request: ConversationRequest,
    tools: Sequence[Tool],
    tokenizer: Tokenizer,
    form: ReplyForm,
    defaults: Mapping[str, Any] | None = None,
) -> str:
    """`defaults` are the template's variables that the request need not set."""
    if not request.messages:
        raise UserError("messages is missing or empty; give at least one")
    if request.continue_final_message and request.add_generation_prompt:
        raise UserError("continue_final_message and add_generation_prompt exclude each other; set one")
    if tools:
        check_takes_tools(form)
    listed = [tool.model_dump(exclude_none=True) for tool in tools if not tool.deferred]
    given = {"tools": listed, "documents": request.documents}
    variables = {**(defaults or {}), **request.chat_template_kwargs}
    if tokenizer.template and request.reasoning_effort:
        variables = _with_known_effort(tokenizer.template, variables)
    conversation = tokenizer.conversation(
        [message.model_dump(exclude_none=True) for message in request.messages],
        variables | {name: value for name, value in given.items() if value},
    )
    if request.documents and not conversation.template.mentions("documents"):
        raise UserError("This model's chat template takes no documents; put them in a message")
    _refuse_a_dropped_result(conversation)
    if request.continue_final_message:
        return conversation.continued()
    return conversation.text() if request.add_generation_prompt is False else conversation.prompt()


def _refuse_a_dropped_result(conversation: Conversation) -> None:
    """Gemma 4's template writes only the results that come straight after a call. One is tried, as each takes long."""
    messages = conversation.messages
    for index, (before, message) in enumerate(itertools.pairwise([{}, *messages])):
        if message["role"] == "tool" and before.get("role") != "tool" and "tool_calls" not in before:
            if conversation.shows(index, "content"):
                return
            raise UserError(
                f"Message {index + 1} is a tool's result that follows no call, so the chat template would drop it; "
                "put it straight after the message with its tool_calls"
            )


def _with_known_effort(template: ChatTemplate, variables: dict[str, Any]) -> dict[str, Any]:
    """Clients send an effort unasked, and Qwen3.8 refuses `high`. It gets the nearest it takes; of two, the higher."""
    if (effort := variables["reasoning_effort"]) not in _EFFORTS or not template.mentions("reasoning_effort"):
        return variables
    nearest = sorted(_EFFORTS, key=lambda other: abs(_EFFORTS.index(other) - _EFFORTS.index(effort)))
    tries = (variables | {"reasoning_effort": other} for other in nearest)
    return next((one for one in tries if template.attempt([{"role": "user", "content": "?"}], one)), variables)
