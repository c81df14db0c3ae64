"""The Messages API through the official client, against a real server process."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message

from support.serving import CALL, CITY, scripted, without_ids

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"name": "weather", "input_schema": CITY}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def answer(server, messages=HELLO, **options):
    """The message and its events, once the stream helper has been seen to rebuild it."""
    options = {"model": "tiny", "messages": messages, "max_tokens": 300, **options}
    whole = server.anthropic.messages.create(**options)
    Message.model_validate(whole.to_dict())
    with server.anthropic.messages.stream(**options) as stream:
        events, streamed = list(stream), stream.get_final_message()
    assert without_ids(streamed) | {"usage": None} == without_ids(whole) | {"usage": None}
    usages = [
        (x.usage.input_tokens + x.usage.cache_read_input_tokens, x.usage.output_tokens) for x in (whole, streamed)
    ]
    assert usages[0] == usages[1] and events[-1].type == "message_stop"
    return streamed, events


def test_thinking_text_and_calls_are_blocks(server):
    message, _ = answer(server, tools=[WEATHER], extra_body=scripted(f"<think>Hm.</think>I will look.{CALL}{CALL}"))
    thought, text, first, second = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "I will look.", "tool_use")
    assert (first.name, first.input) == ("weather", {"city": "Oslo"}) and first.id != second.id and thought.signature
    count = server.anthropic.messages.count_tokens(model="tiny", messages=HELLO, tools=[WEATHER]).input_tokens
    assert message.usage.cache_read_input_tokens == (count - 1) // 16 * 16 == count - message.usage.input_tokens
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(answer(server, tools=[WEATHER], tool_choice=single, extra_body=scripted(CALL * 2))[0].content) == 1


def test_a_forced_call_streams_and_may_be_cut_short(server):
    options = {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}}
    message, events = answer(server, **options)
    assert message.content[0].input == {"city": "Oslo"} and sum(event.type == "input_json" for event in events) == 16
    cut, _ = answer(server, max_tokens=47, **options)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("one two", "end_turn", None)),
        ({"stop_sequences": ["two"]}, ("one ", "stop_sequence", "two")),
        ({"max_tokens": 2}, ("on", "max_tokens", None)),
        ({"system": "s" * 2039, "max_tokens": 32000}, ("one", "model_context_window_exceeded", None)),
    ],
)
def test_each_ending_has_its_reason(server, options, expected):
    message, _ = answer(server, extra_body=scripted("one two"), **options)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_a_schema_is_followed(server):
    class Verdict(pydantic.BaseModel):
        right: bool

    reply = server.anthropic.messages.parse(model="tiny", messages=HELLO, max_tokens=50, output_format=Verdict)
    assert isinstance(reply.parsed_output, Verdict)


def test_a_coding_agents_request_reaches_the_model_whole(server):
    """In the shapes of opencode and pi: cache marks, signed thinking, results beside text, and a large bound."""
    cached = {"cache_control": {"type": "ephemeral"}}
    calls = [{"type": "tool_use", "id": name, "name": "weather", "input": {"city": name}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": "b", "content": "Unknown", "is_error": True, **cached},
    ]
    request = {
        "model": "tiny",
        "system": [{"type": "text", "text": "Base", **cached}, {"type": "text", "text": "Rules"}],
        "messages": [
            *HELLO,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}, *calls]},
            {"role": "user", "content": [*results, {"type": "text", "text": "Go on"}]},
        ],
        "tools": [WEATHER | cached | {"eager_input_streaming": True}],
        "thinking": {"type": "enabled", "budget_tokens": 16000},
    }
    past = [{"function": {"name": "weather", "arguments": call["input"]}} for call in calls]
    turns = (
        ("system", "Base\n\nRules"),
        ("user", "Hello"),
        ("assistant", ""),
        ("tool", "Rain"),
        ("tool", "Error: Unknown"),
    )
    messages = [
        {"role": role, "content": text, "tool_calls": past * (not text)} for role, text in [*turns, ("user", "Go on")]
    ]
    chat = {
        "messages": messages,
        "tools": [{"function": {"name": "weather", "parameters": CITY}}],
        "reasoning_effort": "low",
    }
    expected = server.http.post("/tokenize", json=chat).json()["count"]
    assert server.anthropic.beta.messages.count_tokens(**request).input_tokens == expected
    options = {"max_tokens": 32000, "metadata": {"user_id": "me"}, "betas": ["interleaved-thinking-2025-05-14"]}
    assert (
        server.anthropic.beta.messages.create(**request, **options, extra_body=scripted("Wet")).content[0].text == "Wet"
    )


def test_a_deferred_tool_is_defined_where_a_search_finds_it_and_can_then_be_called(server):
    search, found = (
        {"name": "search", "input_schema": {"type": "object"}},
        {"type": "tool_reference", "tool_name": "weather"},
    )
    tools = [search, WEATHER | {"defer_loading": True}]

    def after(result):
        call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
        results = [{"type": "tool_result", "tool_use_id": "a", "content": result}]
        return [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": results}]

    def count(messages, tools):
        return server.anthropic.messages.count_tokens(model="tiny", messages=messages, tools=tools).input_tokens

    shown = [{"name": "weather", "description": "", "parameters": CITY}, {"name": "weather"}]
    text = "\n\n".join(f"This tool can now be called: {json.dumps(one)}" for one in shown)
    assert count(after([found, found]), tools) == count(after(text), [search])
    reply, _ = answer(server, after([found]), tools=tools, tool_choice={"type": "tool", "name": "weather"})
    assert (reply.content[0].name, reply.content[0].input) == ("weather", {"city": "Oslo"})


def test_a_last_message_of_the_assistant_is_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    expected = server.http.post("/tokenize", json={"messages": HELLO}).json()["count"] + len("It is")
    assert server.anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "'image'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}]}]},
            "content.0.content.0",
        ),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        ({"max_tokens": None}, "max_tokens"),
        ({"tool_choice": {"type": "any"}}, "there are no tools"),
        ({"messages": HELLO * 10_001}, "at most 10000"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"metadata": json.loads("[" * 101 + "]" * 101)}, "nesting"),
        ({"system": "a" * 3000}, "maximum context length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(server, fields, cause):
    reply = server.http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 1} | fields)
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert reply.json()["error"]["type"] == "invalid_request_error" and cause in reply.json()["error"]["message"]


def test_other_errors_have_the_vendors_form(server):
    def refusal(client, **options):
        with pytest.raises(anthropic.APIStatusError) as error:
            list(
                client.messages.create(
                    **{"model": "tiny", "messages": HELLO, "max_tokens": 9, "stream": True} | options
                )
            )
        return error.value.status_code, error.value.body["error"]["type"]

    assert refusal(server.anthropic.with_options(api_key="wrong")) == (401, "authentication_error")
    assert refusal(server.anthropic, model="other") == (404, "not_found_error")
    assert refusal(server.anthropic, system="a" * 2**20) == (413, "request_too_large")
    midway = {"structured_outputs": {"regex": "[xy]((z{999}){999}){99}"}}
    assert refusal(server.anthropic, extra_body=midway) == (200, "invalid_request_error")
