"""The public Python API."""

import json
import weakref

import numpy as np
import pytest

from pagedmoe.serve import LLM, SamplingParams, UserError
from support.serving import CITY, END_THINK, SETTINGS, THINK, VALID_IDS

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2, prompt_logprobs=0)


def test_text_ids_and_messages_are_answered_in_order(llm, reference):
    completions = llm.generate(["Hi", np.array([5, 6, 7]), [{"role": "user", "content": "Hi"}]], GREEDY)
    prompts = [[256, *b"Hi"], [5, 6, 7], [256, 258, *b"user\nHi", 259, 10, 258, *b"assistant\n"]]
    for completion, prompt in zip(completions, prompts, strict=True):
        ids = prompt + completion.token_ids
        expected = reference(ids)[:-1, :VALID_IDS]
        assert (completion.prompt_token_ids, completion.finish_reason) == (prompt, "length")
        assert completion.token_ids == expected[-8:].argmax(1).tolist()
        assert completion.text == bytes(token for token in completion.token_ids if token < 256).decode(errors="replace")
        logprobs = [token.logprob for token in [*completion.prompt_tokens, *completion.tokens]]
        np.testing.assert_allclose(logprobs, expected[range(len(expected)), ids[1:]], atol=1e-4, rtol=0)
        likeliest = [[other for other, _ in token.alternatives] for token in completion.tokens]
        assert likeliest == np.argsort(-expected[-8:])[:, :2].tolist()


HI = [{"role": "user", "content": "Hi"}]
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "clock")]


def test_a_stream_adds_up_to_the_answer_with_its_thinking_apart(llm):
    bias = {THINK: -100, ord("a"): 100, END_THINK: 80}
    params = SamplingParams(temperature=0, frequency_penalty=2, logit_bias=bias)
    options = {"schema": CITY, "chat_template_kwargs": {"enable_thinking": True}}
    (whole,), pieces = llm.generate([HI], params, **options), list(llm.stream(HI, params, **options))
    assert (set(whole.reasoning), json.loads(whole.content)) == ({"a"}, {"city": "Oslo"})
    assert whole.text == whole.reasoning + whole.content
    for name in ("text", "content", "reasoning"):
        assert "".join(getattr(piece, name) for piece in pieces) == getattr(whole, name)
    assert [piece.finish_reason for piece in pieces] == [None] * (len(whole.tokens) - 1) + ["stop"]
    assert json.loads(llm.generate("Raw", schema=CITY)[0].text) == {"city": "Oslo"}


def test_a_call_can_be_forced_and_sent_back(llm, engine):
    (answer,) = llm.generate([HI], tools=TOOLS, tool_choice="clock", **PLAIN)
    *_, last = llm.stream(HI, tools=TOOLS, tool_choice="clock", **PLAIN)
    (call,), (streamed,) = answer.tool_calls, last.tool_calls
    assert call["function"] == streamed["function"] == {"name": "clock", "arguments": '{"city": "Oslo"}'}
    messages = [*HI, answer.message, {"role": "tool", "tool_call_id": call["id"], "content": "Noon"}]
    prompt = engine.tokenizer.decode(llm.generate([messages], GREEDY, tools=TOOLS)[0].prompt_token_ids)
    assert '"arguments": {"city": "Oslo"}}\ntool\nNoon' in prompt


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("Hi", {"tools": TOOLS}, "list of messages"),
        (HI, {"tools": ["f"]}, "Each of tools"),
        (HI, {"tools": TOOLS, "tool_choice": "other"}, "not in tools"),
        (HI, {"tools": TOOLS, "tool_choice": {"type": "function"}}, "function's name"),
        (HI, {"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (HI, {"schema": "{}"}, "as a dict"),
        ([999], {}, "999"),
    ],
)
def test_a_bad_stream_is_refused_before_it_is_read(llm, prompt, options, cause):
    with pytest.raises(UserError, match=cause):
        llm.stream(prompt, **options)


def test_a_stream_that_is_left_ends_its_answer(llm, engine):
    for _ in llm.stream("Hi", SamplingParams(ignore_eos=True)):
        break
    assert not engine.scheduler.running and engine.scheduler.kv.usage == 0
    assert len(llm.generate("Hi", GREEDY)[0].tokens) == 8 and not engine.busy


def test_closing_frees_the_model(chat_model):
    with LLM(chat_model, **SETTINGS) as llm:
        weights = weakref.ref(llm._engine.model.decoder.embedding.get_value())
    assert weights() is None
    llm.close()
    with pytest.raises(UserError, match="closed"):
        llm.generate("Hi")


def test_each_prompt_may_have_its_own_params(llm):
    params = [SamplingParams(max_tokens=count, logit_bias={97: 100}) for count in (1, 3)]
    assert [completion.text for completion in llm.generate(["x", "y"], params)] == ["a", "aaa"]
    assert [completion.text for completion in llm.generate("one prompt", params[1])] == ["aaa"]
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "params", "cause"),
    [
        (["a", []], None, "empty"),
        (["a", [999]], None, "999"),
        ([1, 2], None, "list of prompts"),
        (["a"], [GREEDY, GREEDY], "one for each"),
        (["a"], {"max_tokens": 1}, "must be a SamplingParams"),
        (["a" * 2080], GREEDY, "maximum context length"),
    ],
)
def test_a_refused_call_leaves_nothing_queued(llm, engine, prompts, params, cause):
    with pytest.raises(UserError, match=cause):
        llm.generate(prompts, params)
    assert not engine.busy


@pytest.mark.parametrize(
    "settings",
    [{"max_tokens": 2.5}, {"seed": "1"}, {"stop": [1]}, {"logit_bias": {"a": 1}}, {"keep_special_tokens": [2]}],
)
def test_params_of_the_wrong_type_are_refused_by_name(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        SamplingParams(**settings)


def test_params_take_none_for_none_and_one_value_for_a_list():
    assert SamplingParams(stop=None, stop_token_ids=None, logit_bias=None) == SamplingParams()
    lists = SamplingParams(stop_token_ids=[7], keep_special_tokens=["<think>"])
    assert SamplingParams(stop_token_ids=7, keep_special_tokens="<think>") == lists


def test_options_are_read_by_their_types(chat_model, monkeypatch):
    def stop(source, model, engine, **_):
        raise KeyError(engine.prefix_caching, engine.max_model_len, model.resident_experts, model.device_memory)

    monkeypatch.setattr("pagedmoe.serve.api.Engine.load", stop)
    with pytest.raises(KeyError) as error:
        LLM(chat_model, prefix_caching="false", max_model_len=np.int64(64), resident_experts="0.5", device_memory=9.5)
    assert error.value.args == (False, 64, 0.5, 9)
    for wrong in {"prefix_caching": "perhaps"}, {"mesh": {"expert": 1}}, {"adapters": ["a"]}:
        with pytest.raises(UserError, match=next(iter(wrong))):
            LLM(chat_model, **wrong)


def test_a_switch_may_be_written_as_its_flag_takes_it(chat_model, monkeypatch):
    def stop(source, options, *_, **__):
        raise KeyError(options.pack_experts)

    monkeypatch.setattr("pagedmoe.serve.api.Engine.load", stop)
    for word, meaning in ("on", True), ("off", False), ("auto", None):
        with pytest.raises(KeyError, match=str(meaning)):
            LLM(chat_model, pack_experts=word)


def test_the_dtype_may_be_numpys(chat_model, monkeypatch):
    def stop(source, options, *_, **__):
        raise KeyError(type(options.dtype), options.dtype)

    monkeypatch.setattr("pagedmoe.serve.api.Engine.load", stop)
    with pytest.raises(KeyError) as error:
        LLM(chat_model, dtype=np.dtype(np.float32))
    assert error.value.args == (str, "float32")


def test_limits_that_the_model_cannot_meet_are_refused(chat_model):
    with pytest.raises(UserError, match="4096 positions"):
        LLM(chat_model, max_model_len=5000)
    with pytest.raises(UserError, match="max_num_seqs"):
        LLM(chat_model, max_num_seqs=0)
