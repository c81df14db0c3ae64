"""The default model behind a real server: its own template, tokenizer and way of calling tools."""

import json

import pydantic
import pytest

from pagedmoe.models.weights.source import DEFAULT_MODEL
from support.serving import running_server

pytestmark = pytest.mark.granite

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": CITY}
COMMON = {"model": DEFAULT_MODEL, "temperature": 0, "max_tokens": 60}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    log = tmp_path_factory.mktemp("granite") / "log"
    with running_server(log, max_model_len=1024, max_num_seqs=4, max_num_batched_tokens=64) as server:
        yield server.client


@pytest.mark.parametrize(("tool_choice", "strict"), [("auto", False), ("auto", True), ("required", False)])
def test_it_calls_a_tool_and_uses_the_result(granite, tool_choice, strict):
    tools = [{"type": "function", "function": WEATHER | {"strict": strict}}]
    messages = [{"role": "user", "content": "What is the weather in Boston right now?"}]
    (choice,) = granite.chat.completions.create(
        messages=messages, tools=tools, tool_choice=tool_choice, **COMMON
    ).choices
    assert choice.finish_reason == "tool_calls", choice.message
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Boston"})

    messages += [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "clear"}'},
    ]
    stream = granite.chat.completions.create(messages=messages, tools=tools, stream=True, **COMMON)
    assert "17" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def test_it_fills_in_a_schema(granite):
    class Person(pydantic.BaseModel):
        name: str
        age: int

    messages = [{"role": "user", "content": "Ada is 36 years old. Give her name and age as JSON."}]
    reply = granite.chat.completions.parse(messages=messages, response_format=Person, **COMMON)
    assert reply.choices[0].message.parsed == Person(name="Ada", age=36)
