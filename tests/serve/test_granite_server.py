"""The default model behind a real server: its own template, tokenizer and way of calling tools."""

import json

import pydantic
import pytest

from pagedmoe.models.weights.source import DEFAULT_MODEL
from support.serving import running_server, without_ids

pytestmark = pytest.mark.granite

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": CITY}
COMMON = {"model": DEFAULT_MODEL, "temperature": 0, "max_tokens": 60}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    log = tmp_path_factory.mktemp("granite") / "log"
    with running_server(log, max_model_len=1024, max_num_seqs=4, max_num_batched_tokens=64) as server:
        yield server


@pytest.mark.parametrize(("tool_choice", "strict"), [("auto", False), ("auto", True), ("required", False)])
def test_it_calls_a_tool_and_uses_the_result(granite, tool_choice, strict):
    tools = [{"type": "function", "function": WEATHER | {"strict": strict}}]
    messages = [{"role": "user", "content": "What is the weather in Boston right now?"}]
    (choice,) = granite.client.chat.completions.create(
        messages=messages, tools=tools, tool_choice=tool_choice, **COMMON
    ).choices
    assert choice.finish_reason == "tool_calls", choice.message
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Boston"})

    messages += [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "clear"}'},
    ]
    stream = granite.client.chat.completions.create(messages=messages, tools=tools, stream=True, **COMMON)
    assert "17" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)


QUESTION = {"role": "user", "content": "What is the weather in Boston right now?"}
RESULT = '{"celsius": 17, "sky": "clear"}'


@pytest.mark.parametrize("strict", [False, True])
def test_a_tool_loop_of_responses_is_the_same_streamed_or_not(granite, strict):
    def turn(**given):
        options = {"model": DEFAULT_MODEL, "temperature": 0, "max_output_tokens": 60, **given}
        options["tools"] = [{"type": "function", **WEATHER, "strict": strict}]
        granite.client.responses.create(**options | {"max_output_tokens": 1})  # Both then find the same prefix.
        whole = granite.client.responses.create(**options)
        with granite.client.responses.stream(**options) as stream:
            streamed = stream.get_final_response()
        assert without_ids(streamed.output) == without_ids(whole.output)
        return whole, streamed

    for first in turn(input=[QUESTION]):
        (call,) = first.output
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Boston"})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        history = (
            {"input": [result], "previous_response_id": first.id} if strict else {"input": [QUESTION, call, result]}
        )
    assert all("17" in last.output_text for last in turn(**history))


@pytest.mark.parametrize("strict", [False, True])
def test_a_tool_loop_of_messages_is_the_same_streamed_or_not(granite, strict):
    def turn(*messages):
        tool = {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": CITY, "strict": strict}
        options = {"model": DEFAULT_MODEL, "messages": messages, "tools": [tool], "extra_body": {"temperature": 0}}
        granite.anthropic.messages.create(max_tokens=1, **options)  # Both then find the same prefix.
        whole = granite.anthropic.messages.create(max_tokens=60, **options)
        with granite.anthropic.messages.stream(max_tokens=60, **options) as stream:
            streamed = stream.get_final_message()
        assert (without_ids(streamed.content), streamed.stop_reason) == (without_ids(whole.content), whole.stop_reason)
        return streamed

    (call,) = (first := turn(QUESTION)).content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Boston"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    last = turn(QUESTION, {"role": "assistant", "content": first.content}, result)
    assert "17" in last.content[0].text and last.usage.cache_read_input_tokens > 0


def test_it_fills_in_a_schema(granite):
    class Person(pydantic.BaseModel):
        name: str
        age: int

    messages = [{"role": "user", "content": "Ada is 36 years old. Give her name and age as JSON."}]
    reply = granite.client.chat.completions.parse(messages=messages, response_format=Person, **COMMON)
    assert reply.choices[0].message.parsed == Person(name="Ada", age=36)
