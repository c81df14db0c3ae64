"""What coding agents send unasked, with the real templates that are strict about it."""

import json

import pytest

from pagedmoe.models.hf.config import Config
from pagedmoe.models.hf.tokenizer import Tokenizer
from pagedmoe.serve import UserError
from pagedmoe.serve.http.messages.request import MessagesRequest, prepare_message
from pagedmoe.serve.http.reader import Reader
from pagedmoe.serve.http.served_models import ServedModels
from support.real_templates import write_real_tokenizer

pytestmark = pytest.mark.slow

QUESTION = {"role": "user", "content": "Which word?"}


def prompt(folder, name, **fields):
    tokenizer = Tokenizer.read(write_real_tokenizer(folder, name), Config({}, "config"))
    reader = Reader(
        models=ServedModels(["tiny"], "tiny", 8192),
        tokenizers={None: tokenizer},
        sampling_defaults={},
        model_ids=272,
        max_model_len=8192,
        capacity=1,
    )
    body = {"messages": [QUESTION], "max_tokens": 32000, "thinking": {"type": "adaptive"}} | fields
    (ids,) = prepare_message(reader, MessagesRequest.parse(json.dumps(body).encode())[0]).prompts
    return bytes(token for token in ids if token < 256).decode()


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "qwen3_8", "gptoss", "glm4_7", "deepseekv3_v3", "gemma4_v10"]
)
def test_a_system_message_after_the_question_reaches_the_model(tmp_path, name):
    messages = [QUESTION, {"role": "system", "content": "The folder is /src"}]
    tools = [{"name": "read", "description": "Reads.", "input_schema": {"type": "object", "properties": {}}}]
    text = prompt(
        tmp_path, name, system="Be an agent", messages=messages, tools=tools, output_config={"effort": "high"}
    )
    assert [text.count(part) for part in ("Be an agent", "Which word?", "The folder is /src")] == [1, 1, 1]


def test_gpt_oss_takes_a_tool_with_no_description_and_a_choice_of_numbers(tmp_path):
    properties = {"depth": {"type": "integer", "enum": [1, 2], "default": 2}, "unit": {"enum": ["C"], "default": "C"}}
    tool = {"name": "read", "input_schema": {"type": "object", "properties": properties}}
    text = prompt(tmp_path, "gptoss", tools=[tool])
    assert "depth?: number, // default: 2," in text and "// default: C," in text


def test_a_result_that_follows_no_call_is_refused_only_if_it_would_be_dropped(tmp_path):
    messages = [QUESTION, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Rain"}]}]
    assert "Rain" in prompt(tmp_path, "qwen3", messages=messages)
    with pytest.raises(UserError, match="Message 2 is a tool's result that follows no call"):
        prompt(tmp_path, "gemma4_v10", messages=messages)


@pytest.mark.parametrize(("asked", "given"), [("max", "xhigh"), ("high", "xhigh"), ("low", "low"), ("minimal", "low")])
def test_an_effort_that_the_template_refuses_becomes_the_nearest(tmp_path, asked, given):
    assert f"effort is set to {given}." in prompt(tmp_path, "qwen3_8", output_config={"effort": asked})


@pytest.mark.parametrize(
    "fields", [{"output_config": {"effort": "huge"}}, {"chat_template_kwargs": {"reasoning_effort": "high"}}]
)
def test_an_unknown_effort_and_one_meant_for_the_template_are_left_to_it(tmp_path, fields):
    with pytest.raises(UserError, match="Unexpected reasoning effort"):
        prompt(tmp_path, "qwen3_8", **fields)
