"""Conversations with tools, thinking and several turns. A fixture script uses this too, so it imports none of ours."""

import hashlib

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "description": "Tomorrow's weather in <one> city",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name"}, "hours": {"type": "integer"}},
                "required": ["city"],
            },
        },
    },
    {"type": "function", "function": {"name": "clock"}},
]


def _user(content):
    return {"role": "user", "content": content}


def _answer(content, thought=None, *calls):
    made = [{"id": name, "type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    message = {"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": made or None}
    return {key: value for key, value in message.items() if value is not None}


def _result(name, content):
    return {"role": "tool", "tool_call_id": name, "content": content}


_FORECAST, _CLOCK = ("forecast", {"city": "Tromsø", "hours": 6}), ("clock", {})
_SYSTEM = {"role": "system", "content": "Be brief."}
CONVERSATIONS = {
    "turns": [
        _SYSTEM,
        _user("Hi"),
        _answer("end"),
        _user("assistant"),
        _answer("model"),
        _user("Bye"),
        _answer("user"),
    ],
    "thinking": [_SYSTEM, _user("2+3?"), _answer("5", "Count on."), _user("Twice?"), _answer("10", "Double it.")],
    "calls": [
        *(_SYSTEM, _user("Rain?"), _answer("", None, _FORECAST, _CLOCK), _result("forecast", "wet")),
        *(_result("clock", "noon"), _answer("Yes."), _user("Thanks"), _answer("Welcome.")),
    ],
    "thoughtful calls": [
        *(_SYSTEM, _user("Rain?"), _answer("", "Look it up.", _FORECAST), _result("forecast", "wet")),
        *(_answer("", "And when?", _CLOCK), _result("clock", "noon"), _answer("At noon.", "Say so.")),
    ],
    "text and a call": [
        *(_SYSTEM, _user("Rain?"), _answer("One moment.", None, _FORECAST), _result("forecast", "wet")),
        _answer("Yes."),
    ],
}
_WITHOUT_CALLS = ["turns", "thinking"]
# Granite's is the default model's own, and the others are in the trl wheel. Mixtral's and Granite's write no calls.
TEMPLATES = {
    **dict.fromkeys(["qwen3", "qwen3_v2", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_coder"], CONVERSATIONS),
    **dict.fromkeys(["gemma4_v5", "gemma4_v9", "gemma4_v10"], CONVERSATIONS),
    **dict.fromkeys(["mistral", "granite"], _WITHOUT_CALLS),
}


def requests(template, conversation):
    """The variables of each request for a conversation, with thinking left alone, on and off."""
    tools = {"tools": TOOLS} if conversation not in _WITHOUT_CALLS or template == "granite" else {}
    return [tools, tools | {"enable_thinking": True}, tools | {"enable_thinking": False}]


def answered(messages):
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def digest(text):
    """A rendering holds the template's words, which are not ours to keep."""
    return hashlib.sha256(text.encode()).hexdigest()[:8]
