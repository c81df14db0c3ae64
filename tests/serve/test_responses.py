"""The Responses API through the official client, against a real server process."""

import json

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from pagedmoe.serve.http.errors import ApiError
from pagedmoe.serve.http.responses.store import ResponseStore, Stored
from support.serving import CALL, CITY, scripted, without_ids

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
PLAIN = {"reasoning": {"effort": "none"}}
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(client, input="Hello", **options):
    """The response and its events, once they have been seen to agree, and to fit the client's types."""
    options = {"model": "tiny", "input": input, "temperature": 0, **options}
    whole = client.responses.create(**options)
    Response.model_validate(whole.to_dict())
    events = list(client.responses.create(stream=True, **options))
    assert [EVENTS.validate_python(event.to_dict()).sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    items = [event.item for event in events if event.type == "response.output_item.done"]
    assert without_ids(items) == without_ids(events[-1].response.output) == without_ids(whole.output)
    for index, item in enumerate(map(without_ids, items)):
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(x.delta for x in events if x.type.endswith(".delta") and x.output_index == index) == text
    return whole, events


def prompt_tokens(server, messages, **fields):
    return server.http.post("/tokenize", json={"messages": messages, **fields}).json()["count"]


def test_thinking_text_and_calls_are_items_that_the_stream_helper_rebuilds(client):
    options = {"tools": [WEATHER], "extra_body": scripted(f"<think>Hm.</think>I will look.{CALL}{CALL}")}
    whole, events = respond(client, **options)
    thought, text, first, second = whole.output
    assert (thought.content[0].text, text.content[0].text) == ("Hm.", "I will look.")
    assert (first.name, json.loads(first.arguments)) == (
        "weather",
        {"city": "Oslo"},
    ) and first.call_id != second.call_id
    assert sum(event.type == "response.function_call_arguments.delta" for event in events) == 2
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens <= len("<think>Hm.</think>")
    with client.responses.stream(model="tiny", input="Hello", **options) as stream:
        streamed = stream.get_final_response()
    assert without_ids(streamed.output) == without_ids(whole.output)
    assert streamed.usage.input_tokens_details.cached_tokens == (whole.usage.input_tokens - 1) // 16 * 16


def test_a_malformed_call_stays_in_the_text(client):
    text = CALL.replace('"Oslo"', "Oslo")
    assert respond(client, tools=[WEATHER], extra_body=scripted(text))[0].output_text == text


def test_a_forced_call_streams_and_one_that_is_cut_short_can_be_followed(client):
    options = {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}, **PLAIN}
    whole, events = respond(client, **options)
    assert whole.output[0].arguments == '{"city": "Oslo"}'
    assert sum(event.type == "response.function_call_arguments.delta" for event in events) == 16
    cut, _ = respond(client, max_output_tokens=42, **options)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output[0].status, cut.output[0].arguments) == ("incomplete", '{"city"')
    assert client.responses.create(input="Go on", previous_response_id=cut.id, max_output_tokens=1).usage.input_tokens


def test_a_schema_is_followed(client):
    class Verdict(pydantic.BaseModel):
        right: bool

    assert isinstance(client.responses.parse(input="Hello", text_format=Verdict, **PLAIN).output_parsed, Verdict)


def test_a_previous_response_stands_for_the_conversation_but_not_its_instructions(server, client):
    first = client.responses.create(input="Hello", instructions="Old", tools=[WEATHER], extra_body=scripted(CALL))
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Rain"}
    second = client.responses.create(input=[result], previous_response_id=first.id, extra_body=scripted("Wet."))
    assert client.responses.retrieve(first.id) == first
    client.responses.delete(first.id)
    third = client.responses.create(
        input="So?", instructions="New", previous_response_id=second.id, max_output_tokens=1, store=False
    )
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    turns = (
        ("system", "New"),
        ("user", "Hello"),
        ("assistant", ""),
        ("tool", "Rain"),
        ("assistant", "Wet."),
        ("user", "So?"),
    )
    messages = [{"role": role, "content": text, "tool_calls": [call] * (not text)} for role, text in turns]
    assert third.usage.input_tokens == prompt_tokens(server, messages)
    for gone in first, third:
        with pytest.raises(openai.BadRequestError, match="not stored") as refusal:
            client.responses.create(input="Hi", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)


def test_a_coding_agents_request_reaches_the_model_whole(server, client):
    """In the shapes of Codex and pi: custom and namespaced tools, past items with notes, and a large bound."""
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    tools = [
        WEATHER | {"strict": None},
        patch,
        {"type": "namespace", "name": "mcp", "description": "Far", "tools": [WEATHER]},
    ]
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules"}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Context"}]},
        {"role": "user", "content": "Task"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": None, "encrypted_content": "x"},
        {
            "type": "message",
            "role": "assistant",
            "phase": "commentary",
            "content": [{"type": "output_text", "text": "So"}],
        },
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+1", "status": "completed"},
        {
            "type": "function_call",
            "id": "fc_1",
            "call_id": "b",
            "namespace": "mcp",
            "name": "weather",
            "arguments": "{}",
        },
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Rain"}]},
    ]
    calls = CALL.replace("weather", "mcp.weather") + CALL.replace("weather", "patch").replace("city", "input")
    options = {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "max_output_tokens": 32000}
    options |= {"reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}, "store": False, "tool_choice": "auto"}
    extra = scripted(calls) | {"client_metadata": {"id": "1"}}
    whole, _ = respond(client, items, instructions="Base", tools=tools, extra_body=extra, **options)
    assert [(x.type, x.namespace, x.name) for x in whole.output] == [
        ("function_call", "mcp", "weather"),
        ("custom_tool_call", None, "patch"),
    ]
    assert whole.output[1].input == "Oslo"

    past = [{"function": {"name": "patch", "arguments": {"input": "+1"}}}, {"function": {"name": "mcp.weather"}}]
    turns = (
        ("system", "Base\n\nRules"),
        ("user", "Context\n\nTask"),
        ("assistant", "So"),
        ("tool", "Done"),
        ("tool", "Rain"),
    )
    messages = [{"role": role, "content": text, "tool_calls": past * (role == "assistant")} for role, text in turns]
    text = CITY | {"properties": {"input": {"type": "string"}}, "required": ["input"]}
    functions = ("weather", None, CITY), ("patch", "The input's grammar:\nstart: X", text), ("mcp.weather", "Far", CITY)
    tools = [{"function": dict(zip(("name", "description", "parameters"), x, strict=True))} for x in functions]
    assert whole.usage.input_tokens == prompt_tokens(server, messages, tools=tools, reasoning_effort="none")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools.0 has no name"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [WEATHER]}}, "not in tools"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "input_image"),
        ({"input": [{"type": "function_call_output", "output": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"type": "computer_call_output", "output": {}}]}, "computer_call_output"),
        ({"input": []}, "input is missing"),
        ({"input": [{"role": "user"}] * 10_001}, "at most 10000"),
        ({"input": "a" * 3000}, "context_length_exceeded"),
        ({"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}] * 1025}]}, "1024"),
        ({"temperature": float("inf")}, "infinite"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(server, fields, cause):
    reply = server.http.post("/v1/responses", content=json.dumps({"input": "Hi"} | fields))
    assert reply.status_code == 400 and cause in json.dumps(reply.json()["error"])


def test_a_failure_midway_is_an_event(client):
    extra = scripted("") | {"structured_outputs": {"regex": "[xy]((z{999}){999}){99}"}}
    with pytest.raises(openai.APIError, match="cannot be enforced"):
        list(client.responses.create(input="Hi", stream=True, extra_body=extra))


@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 9)), max_size=20))
def test_the_store_keeps_the_most_recently_used_that_fit(steps):
    store, kept = ResponseStore(3000), {}
    for number, (size, used) in enumerate(steps):
        if str(used) in kept:
            kept[str(used)] = kept.pop(str(used))
            assert store.get(str(used)) == kept[str(used)]
        else:
            with pytest.raises(ApiError):
                store.get(str(used))
        store.put(str(number), entry := Stored(b"", bytes(size)))
        kept |= {str(number): entry} if entry.size <= 3000 else {}
        while sum(x.size for x in kept.values()) > 3000:
            del kept[next(iter(kept))]
        assert store.size == sum(x.size for x in kept.values())
