"""With each family's own template: served prompts are transformers', and trained turns follow their served prompts."""

import json

import pytest

from pagedmoe.models.hf.config import Config
from pagedmoe.models.hf.tokenizer import Tokenizer
from pagedmoe.models.weights.source import DEFAULT_MODEL, open_model
from pagedmoe.serve.http.conversation import render
from pagedmoe.serve.http.protocol import ConversationRequest
from pagedmoe.serve.text.reply_forms import find_reply_form
from pagedmoe.serve.text.vocabulary import Vocabulary
from support.conversations import CONVERSATIONS, TEMPLATES, answered, digest, requests
from support.data_files import load, trained_turns, write_jsonl
from support.real_templates import write_real_tokenizer
from support.tiny import FIXTURES

pytestmark = pytest.mark.slow

PROMPTS = json.loads((FIXTURES / "prompts.json").read_text())
NAMES = [pytest.param(name, marks=[pytest.mark.granite] * (name == "granite")) for name in TEMPLATES]
GEMMA_HEADER, EMPTY_THOUGHT = "<|turn>model\n", "<|channel>thought\n<channel|>"


def tokenizer_of(folder, name):
    if name == "granite":
        return open_model(DEFAULT_MODEL).tokenizer
    return Tokenizer.read(write_real_tokenizer(folder, name), Config({}, "config.json"))


def as_a_client_sends(message):
    """With arguments as text, and the reasoning under the key that our server returns."""
    sent = {"reasoning" if key == "reasoning_content" else key: value for key, value in message.items()}
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return sent | ({"tool_calls": calls} if calls else {})


def body_of(messages, variables):
    others = {name: value for name, value in variables.items() if name != "tools"}
    sent = [as_a_client_sends(message) for message in messages]
    return {"messages": sent, "tools": variables.get("tools", []), "chat_template_kwargs": others}


def served(tokenizer, messages, variables, **fields):
    request = ConversationRequest.model_validate(body_of(messages, variables) | fields)
    return render(request, request.tools, tokenizer, find_reply_form(Vocabulary(tokenizer)))


def trained(folder, tokenizer, messages, variables):
    """Each turn's prompt as ids, and its answer as text."""
    examples = load(write_jsonl(folder, [body_of(messages, variables)]), tokenizer, max_length=9999)
    assert examples.end_ids <= tokenizer.stop_ids and set(examples.remarks) <= {"thought"}
    return [(prompt, tokenizer.decode(ids, skip_special_tokens=False)) for prompt, ids in trained_turns(examples)]


@pytest.mark.parametrize("name", NAMES)
def test_prompts_are_those_of_transformers(tmp_path, name):
    tokenizer = tokenizer_of(tmp_path, name)
    for conversation in TEMPLATES[name]:
        messages = CONVERSATIONS[conversation]
        for variables, expected in zip(requests(name, conversation), PROMPTS[f"{name}: {conversation}"], strict=True):
            texts = [served(tokenizer, messages[:index], variables) for index in answered(messages)]
            assert texts == [tokenizer.render_chat(messages[:at], variables=variables) for at in answered(messages)]
            if name.startswith("gemma4") and conversation == "text and a call":  # The template omits the header.
                opened = variables.get("enable_thinking") and name != "gemma4_v9"
                texts[-1] = texts[-1].rpartition(GEMMA_HEADER)[0] + "<|channel>thought\n" * bool(opened)
            texts.append(served(tokenizer, messages, variables, continue_final_message=True))
            assert " ".join(map(digest, texts)) == expected, (conversation, variables)


@pytest.mark.parametrize("name", NAMES)
def test_what_precedes_a_trained_turn_is_its_served_prompt(tmp_path, name):
    tokenizer = tokenizer_of(tmp_path, name)
    for conversation, messages in CONVERSATIONS.items():
        for variables in requests(name, conversation) if conversation in TEMPLATES[name] or name == "granite" else ():
            turns = trained(tmp_path, tokenizer, messages, variables)
            for index, (prompt, answer) in zip(answered(messages), turns, strict=True):
                text = served(tokenizer, messages[:index], variables)
                assert prompt == tokenizer.encode(text, add_special_tokens=False)
                assert messages[index]["content"] in answer and "wet" not in answer
                assert all(call["function"]["name"] in answer for call in messages[index].get("tool_calls", ()))
                assert tokenizer.encode(answer)[-1] in tokenizer.stop_ids


ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
FORECAST = '<|tool_call>call:forecast{city:<|"|>Tromsø<|"|>,hours:6}<tool_call|>'


@pytest.mark.parametrize(
    ("name", "conversation", "variables", "answers"),
    [
        ("qwen3", "thinking", {}, ["<think>\nCount on.\n</think>\n\n5", "<think>\nDouble it.\n</think>\n\n10"]),
        ("qwen3", "turns", OFF, ["end", "model", "user"]),
        ("qwen3_thinking_2507", "thinking", {}, ["Count on.\n</think>\n\n5", "Double it.\n</think>\n\n10"]),
        ("gemma4_v10", "thinking", {}, ["5", "10"]),
        (
            "gemma4_v10",
            "thinking",
            ON,
            [f"<|channel>thought\n{a}" for a in ("Count on.\n<channel|>5", "Double it.\n<channel|>10")],
        ),
        ("gemma4_v10", "text and a call", OFF, [f"{FORECAST}One moment.<|tool_response>", "Yes."]),
        (
            "gemma4_v10",
            "calls",
            ON,
            [f"{FORECAST}<|tool_call>call:clock{{}}<tool_call|><|tool_response>", "\n<channel|>Yes.", "Welcome."],
        ),
        ("mistral", "turns", {}, [" end", " model", " user"]),
    ],
)
def test_a_trained_turn_is_what_the_model_would_write(tmp_path, name, conversation, variables, answers):
    tokenizer = tokenizer_of(tmp_path, name)
    end = {"q": "<|im_end|>", "g": "<turn|>", "m": "</s>"}[name[0]]
    turns = trained(tmp_path, tokenizer, CONVERSATIONS[conversation], variables)
    assert [answer.removesuffix(end) for _, answer in turns] == answers


def test_glm_learns_to_stop_at_the_token_that_opens_the_next_turn(tmp_path):
    tokenizer, messages = tokenizer_of(tmp_path, "glm4moe"), CONVERSATIONS["calls"]
    prompts, answers = zip(*trained(tmp_path, tokenizer, messages, {}), strict=True)
    texts = [served(tokenizer, messages[:index], {}) for index in answered(messages)]
    assert list(prompts) == [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    assert answers[0].endswith("<tool_call>clock\n</tool_call><|observation|>")
    assert answers[1:] == tuple(f"\n<think></think>\n{text}<|user|>" for text in ("Yes.", "Welcome."))


@pytest.mark.parametrize("name", ["gemma4_v9", "gemma4_v10"])
@pytest.mark.parametrize(("variables", "thought"), [(ON, ""), (OFF, EMPTY_THOUGHT)])
def test_gemma_is_prompted_with_its_header_after_text_and_a_call(tmp_path, name, variables, thought):
    prompt = served(tokenizer_of(tmp_path, name), CONVERSATIONS["text and a call"][:-1], variables)
    assert prompt.endswith(f"<tool_response|>One moment.<turn|>\n{GEMMA_HEADER}{thought}")


@pytest.mark.parametrize("content", ["end", "|", ""])
@pytest.mark.parametrize(("name", "start"), [("qwen3", "</think>\n\n"), ("gemma4_v10", GEMMA_HEADER)])
def test_a_continued_prompt_ends_with_the_message(tmp_path, name, start, content):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": content}]
    assert served(tokenizer_of(tmp_path, name), messages, {}, continue_final_message=True).endswith(start + content)


@pytest.mark.parametrize(("name", "rows"), [("llama3_1", 1), ("gptoss", 0), ("qwen3", 0)])
def test_text_beside_a_call_is_reported_where_the_template_has_no_place_for_it(tmp_path, name, rows):
    call = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
    messages = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "Adding.", "tool_calls": [call]}]
    tokenizer = tokenizer_of(tmp_path, name)
    examples = load(write_jsonl(tmp_path, [{"messages": messages}]), tokenizer, max_length=9999)
    ((_, answer),) = trained_turns(examples)
    assert ("Adding." not in tokenizer.decode(answer)) == rows
    assert ("1 row with text beside a tool call" in examples.summary) == rows
