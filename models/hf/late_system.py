"""System messages after a conversation's first message, for the templates that refuse or drop them."""

from collections.abc import Sequence

from .chat_template import ChatTemplate, Message

_PROBE = "late system probe"
_TURN: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "."}]


def needs_joining(template: ChatTemplate, messages: Sequence[Message]) -> bool:
    """Coding agents send such messages. The templates of Qwen3.5 and Mixtral refuse them, and gpt-oss's drops them."""
    if not any(message["role"] == "system" for message in messages[1:]):
        return False
    late = [*_TURN, {"role": "system", "content": _PROBE}, _TURN[0]]
    return bool(template.attempt([*_TURN, _TURN[0]])) and _PROBE not in template.attempt(late)


def joined(messages: Sequence[Message]) -> list[Message]:
    """Each one ends the message before it, or opens the user's turn if it follows an answer.

    It stays where it was, so a prompt still begins as the last one did, and the prefix cache serves it.
    """
    result: list[Message] = list(messages[:1])
    opened = False  # The last of `result` is a user's turn that holds only such messages.
    for message in messages[1:]:
        is_system = message["role"] == "system"
        if is_system and result[-1]["role"] == "assistant":
            result.append({"role": "user", "content": message["content"]})
            opened = True
        elif is_system or (opened and message["role"] == "user"):
            text = "\n\n".join(filter(None, [result[-1].get("content"), message["content"]]))
            result[-1] = {**(result[-1] if is_system else message), "content": text}
            opened &= is_system
        else:
            result.append(message)
            opened = False
    return result
