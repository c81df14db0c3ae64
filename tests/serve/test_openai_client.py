"""Each feature through the official client, against a real server process."""

import json

import jsonschema
import numpy as np
import openai
import pydantic
import pytest

from support.serving import END, END_THINK, EOS, THINK, VALID_IDS

# The client marks its completions endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]
HELLO_IDS = [256, 258, *b"user\nHello", 259, 10, 258, *b"assistant\n"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "unit": {"enum": ["C", "F"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "clock"}},
]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def scripted(text):
    """Makes the model write `text`, a byte at a time."""
    return {"extra_body": {"structured_outputs": {"choice": [text]}}, "logit_bias": {THINK: -100}}


def chat(client, messages=HELLO, **options):
    """The first choice, once the same request has been seen to stream the same."""
    options = {"model": "tiny", "messages": messages, "seed": 1, "max_tokens": 300, **options}
    choice = client.chat.completions.create(**options).choices[0]
    parts = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **options)]
    deltas, message = [part.delta for part in parts], choice.message
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(parts) - 1)
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert "".join(delta.content or "" for delta in deltas) == (message.content or "")
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == (message.reasoning or "")
    streamed = {}
    for call in (call for delta in deltas for call in delta.tool_calls or ()):
        assert bool(call.id) == bool(call.function.name) == (call.index not in streamed)
        function = streamed.setdefault(call.index, {"name": call.function.name, "arguments": ""})
        function["arguments"] += call.function.arguments
    assert streamed == dict(enumerate(call.function.to_dict() for call in message.tool_calls or ()))
    return choice


def complete(client, prompt="Once", extra=None, **options):
    return client.completions.create(model="tiny", prompt=prompt, extra_body=extra, **options)


def prompt_of(server, messages, extra=None, **options):
    reply = server.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=1, extra_body={"return_token_ids": True, **(extra or {})}, **options
    )
    return server.http.post("/detokenize", json={"tokens": reply.choices[0].prompt_token_ids}).json()["prompt"]


def test_greedy_chat_and_its_logprobs_match_a_plain_forward_pass(client, reference):
    choice = chat(
        client, temperature=0, max_tokens=12, logprobs=True, top_logprobs=3, extra_body={"return_token_ids": True}
    )
    assert choice.prompt_token_ids == HELLO_IDS
    expected = reference(HELLO_IDS + choice.token_ids)[len(HELLO_IDS) - 1 : -1, :VALID_IDS]
    assert choice.token_ids == expected.argmax(1).tolist()
    for token, entry, row in zip(choice.token_ids, choice.logprobs.content, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-4)
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-4)
        assert token > 255 or entry.bytes == [token]


def test_logprobs_without_alternatives(client):
    (entry,) = chat(client, max_tokens=1, logprobs=True).logprobs.content
    assert entry.top_logprobs == []
    logprobs = complete(client, max_tokens=1, logprobs=0).choices[0].logprobs
    assert logprobs.top_logprobs == [{logprobs.tokens[0]: logprobs.token_logprobs[0]}]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_a_prompt_of_several_chunks_even_if_it_is_cached(client, reference, max_tokens):
    text = "The quick brown fox jumps over the lazy dog. " * 2
    ids = [256, *text.encode()]
    complete(client, text, max_tokens=1)
    (choice,) = complete(client, text, max_tokens=max_tokens, echo=True, logprobs=2, logit_bias={33: 100}).choices
    ids += [33] * max_tokens
    assert (choice.text, choice.finish_reason) == (text + "!" * max_tokens, "length")
    assert choice.logprobs.tokens == ["<bos>", *choice.text]
    assert choice.logprobs.text_offset == [0, *range(len(choice.text))]
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    expected = reference(ids)[:-1, :VALID_IDS]
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]], abs=1e-4)
    assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(expected.max(1), abs=1e-4)


def test_every_form_of_prompt_with_n_gives_the_answers_of_single_requests(client):
    options = {"max_tokens": 6, "extra": {"ignore_eos": True}}
    alone = [complete(client, text, seed=seed, **options).choices[0].text for text in ("ab", "c") for seed in (5, 6)]
    assert len(set(alone)) == 4
    for prompts in (["ab", "c"], [[256, 97, 98], [256, 99]]):
        reply = complete(client, prompts, n=2, seed=5, **options)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (5, 24, 29)
    assert complete(client, [256, 99], seed=6, **options).choices[0].text == alone[3]
    assert complete(client, [256, 99], echo=True, max_tokens=0).choices[0].text == "c"


@pytest.mark.parametrize(
    ("options", "content", "reason"),
    [
        ({"stop": "STOP"}, "one ST two ", "stop"),
        ({"stop": ["never", "two"]}, "one ST ", "stop"),
        ({"stop": "STOP", "max_tokens": 13}, "one ST two ST", "length"),
        ({"stop": "STOP", "max_completion_tokens": 6}, "one ST", "length"),
        ({}, "one ST two STOP three", "stop"),
    ],
)
def test_stop_strings_leak_nothing_and_lose_nothing(client, options, content, reason):
    choice = chat(client, **scripted("one ST two STOP three"), **options)
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_interleaved_streams_keep_characters_whole(client):
    text = "né 😀\u2028日本"
    chunks = [
        chunk.choices[0] for chunk in complete(client, n=2, stream=True, max_tokens=40, extra={"guided_choice": [text]})
    ]
    assert [chunk.index for chunk in chunks[:4]] == [0, 1, 0, 1]
    assert ["".join(chunk.text for chunk in chunks if chunk.index == index) for index in (0, 1)] == [text, text]


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_ends_with_usage_only_if_asked(client, include_usage):
    options = {"stream_options": {"include_usage": include_usage}, "max_completion_tokens": 3, "logit_bias": {97: 100}}
    chunks = list(client.chat.completions.create(model="tiny", messages=HELLO, stream=True, **options))
    assert [(len(chunk.choices), chunk.usage is None) for chunk in chunks] == [(1, True)] * 3 + [
        (0, False)
    ] * include_usage
    if include_usage:
        assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (len(HELLO_IDS), 3)


def test_stop_tokens(client):
    def ids(bias, **extra):
        (choice,) = complete(client, max_tokens=4, logit_bias=bias, extra={"return_token_ids": True, **extra}).choices
        return choice.token_ids, choice.finish_reason, choice.stop_reason

    assert ids({EOS: 100}) == ([EOS], "stop", None)
    assert ids({END: 100}) == ([END], "stop", None)
    assert ids({EOS: 100}, ignore_eos=True) == ([EOS] * 4, "length", None)
    assert ids({EOS: 100, 97: 60}, min_tokens=2) == ([97, 97, EOS], "stop", None)
    assert ids({97: 100}, stop_token_ids=[97]) == ([97], "stop", 97)


def test_an_unset_top_k_samples_every_id_that_the_tokenizer_has(client):
    def sampled(n, **extra):
        extra |= {"ignore_eos": True, "return_token_ids": True}
        reply = complete(client, max_tokens=100, n=n, seed=0, temperature=100, extra=extra)
        return [token for choice in reply.choices for token in choice.token_ids]

    unset = sampled(32)
    assert set(unset) == set(range(VALID_IDS))
    assert sampled(1, top_k=0) == sampled(1, top_k=-1) == unset[:100]


def test_a_longer_prompt_reuses_the_pages_of_a_shorter_one(server):
    prompt = np.random.RandomState(0).randint(256, size=2020).tolist()
    assert complete(server.client, prompt[:2000]).usage.prompt_tokens_details.cached_tokens == 0
    before = server.wait_for(running=False)["pagedmoe:steps_total"]
    assert complete(server.client, prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 2000
    assert server.metrics()["pagedmoe:steps_total"] - before <= 3  # Two, and maybe the last of the request before.


def test_all_text_of_the_messages_reaches_the_prompt(server):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    start = "<bos><turn>system\nBe brief<end>\n<turn>user\none\ntwo<end>\n<turn>assistant\n"
    assert prompt_of(server, messages) == start
    assert prompt_of(server, messages, NO_THINKING) == start + "<think></think>\n"
    assert prompt_of(server, messages, {"truncate_prompt_tokens": 10}) == "assistant\n"
    continued = [*messages, {"role": "assistant", "content": "It is "}]
    assert prompt_of(server, continued, {"continue_final_message": True}) == start + "It is "


def test_reasoning_effort_turns_thinking_on_or_off(server):
    assert prompt_of(server, HELLO, reasoning_effort="low").endswith("assistant\n<think>\n")
    assert prompt_of(server, HELLO, reasoning_effort="none").endswith("assistant\n<think></think>\n")
    assert prompt_of(server, HELLO, NO_THINKING, reasoning_effort="high").endswith("<think></think>\n")


def test_a_thought_while_thinking_is_off_is_still_reasoning(client):
    options = {"logit_bias": {THINK: 100, ord("a"): 99}, "frequency_penalty": 2, "temperature": 0, "max_tokens": 6}
    message = chat(client, extra_body=NO_THINKING, **options).message
    assert "a" in message.reasoning and message.content is None


def test_an_int64_and_thousands_of_choices_can_be_enforced(client):
    schema = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    text = complete(client, max_tokens=30, logit_bias={ord("7"): 100}, extra={"guided_json": schema}).choices[0].text
    assert text == "7" * 19
    choices = [f"é{n}" for n in range(5000)]
    assert complete(client, extra={"guided_choice": choices}).choices[0].text in choices


def test_only_a_strict_tool_must_have_a_schema_that_can_be_enforced(client):
    loose = {"name": "tags", "parameters": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}}
    tools = [{"type": "function", "function": function} for function in (loose, {"name": "clock", "strict": True})]
    assert chat(client, tools=tools, max_tokens=1).finish_reason == "length"
    loose["strict"] = True
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat(client, tools=tools, max_tokens=1)


def test_a_json_schema_is_followed(client):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    for seed in range(3):
        choice = chat(client, response_format=form, seed=seed, extra_body=NO_THINKING)
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)

    class Verdict(pydantic.BaseModel):
        right: bool

    reply = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, extra_body=NO_THINKING)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    choice = chat(client, response_format={"type": "json_object"}, logit_bias={ord("}"): 100}, extra_body=NO_THINKING)
    assert choice.message.content == "{}"


def test_patterns_and_grammars_are_followed(client):
    assert complete(client, extra={"structured_outputs": {"regex": "[0-9]{5}"}}).choices[0].text.isdecimal()
    assert complete(client, extra={"guided_grammar": 'root ::= "yes" | "no"'}).choices[0].text in ("yes", "no")
    assert complete(client, extra={"guided_choice": ["a"], "ignore_eos": True}).choices[0].text == "a"


@pytest.mark.parametrize("template_opens", [False, True])
def test_a_schema_applies_after_the_thinking(client, template_opens):
    # The penalty makes the closer win once the opener and a few letters have been used.
    choice = chat(
        client,
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [[1], [2]]}}},
        logit_bias={THINK: -100 if template_opens else 60, ord("a"): 100, END_THINK: 80},
        frequency_penalty=2,
        temperature=0,
        extra_body={"chat_template_kwargs": {"enable_thinking": True} if template_opens else {}},
    )
    assert set(choice.message.reasoning) == {"a"}
    assert json.loads(choice.message.content) in ([1], [2])


def test_thinking_and_calls_are_taken_out_of_the_content(client):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    text = f"<think>\nHm.\n</think>\n\nI will look.\n{call}\n{call}"
    choice = chat(client, tools=TOOLS, **scripted(text))
    message = choice.message
    assert (message.reasoning, message.content, choice.finish_reason) == ("Hm.", "I will look.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"city": "Oslo"}] * 2
    assert message.tool_calls[0].id != message.tool_calls[1].id
    assert len(chat(client, tools=TOOLS, parallel_tool_calls=False, **scripted(text)).message.tool_calls) == 1
    unparsed = chat(client, tools=TOOLS, tool_choice="none", **scripted(call))
    assert (unparsed.message.content, unparsed.message.tool_calls, unparsed.finish_reason) == (call, None, "stop")


def test_a_forced_call_fits_its_schema_and_can_be_sent_back(server):
    named = {"type": "function", "function": {"name": "weather"}}
    message = chat(server.client, tools=TOOLS, tool_choice=named, extra_body=NO_THINKING).message
    (call,) = message.tool_calls
    assert (call.function.name, message.content) == ("weather", None)
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    written = f'<tool_call>{{"name": "weather", "arguments": {call.function.arguments}}}</tool_call>'
    assert f"{written}<end>\n<turn>tool\nRain<end>" in prompt_of(server, history, tools=TOOLS)

    bias = {ord("c"): 100, EOS: 100}
    required = chat(server.client, tools=TOOLS, tool_choice="required", logit_bias=bias, extra_body=NO_THINKING)
    assert [call.function.to_dict() for call in required.message.tool_calls] == [{"name": "clock", "arguments": "{}"}]


def test_a_forced_call_streams_its_arguments_and_may_be_cut_short(client):
    options = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "seed": 1, "extra_body": NO_THINKING}
    options["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    with client.chat.completions.stream(**options) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert len(pieces) > 10 and "".join(pieces) == call.function.arguments
    cut = chat(client, **options, max_tokens=42)
    assert (cut.finish_reason, cut.message.content) == ("length", None)
    assert cut.message.tool_calls[0].function.arguments == call.function.arguments[:7]
    stopped = chat(client, **options, stop=[call.function.arguments[2:6]])
    assert (stopped.finish_reason, stopped.message.tool_calls[0].function.arguments) == ("stop", '{"')


def test_models_go_by_their_served_names(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 2080), ("org/alias", 2080)]
    assert client.models.retrieve("org/alias").id == "org/alias"
    assert client.completions.create(model="org/alias", prompt="a").model == "org/alias"
    with pytest.raises(openai.NotFoundError, match="tiny, org/alias"):
        client.completions.create(model="other", prompt="a")


def test_tokenize_and_detokenize(server):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    assert post("/tokenize", prompt="é") == {
        "count": 3,
        "max_model_len": 2080,
        "tokens": [256, 195, 169],
        "token_strs": None,
    }
    assert post("/tokenize", prompt="a", add_special_tokens=False, return_token_strs=True)["token_strs"] == ["a"]
    assert post("/tokenize", messages=HELLO)["tokens"] == HELLO_IDS
    assert post("/detokenize", tokens=[256, 195, 169]) == {"prompt": "<bos>é"}
