"""Calls and thinking, above all Harmony's and DeepSeek's, from a request to its reply, with their real templates."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.models.hf.config import Config
from pagedmoe.models.hf.tokenizer import Tokenizer
from pagedmoe.serve import UserError
from pagedmoe.serve.request import Update
from pagedmoe.serve.text.dialect import Dialect, Offered, Splitter, Wanted
from pagedmoe.serve.text.grammar import CallRules
from pagedmoe.serve.text.harmony import MARKERS, Harmony
from pagedmoe.serve.text.tool_calls import joined
from support.data_files import load, trained_turns, write_jsonl
from support.grammars import allows, random_walk
from support.real_templates import write_real_tokenizer

SCHEMA = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
SCHEMAS = {"weather": SCHEMA | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}]
CALL = {"function": {"name": "weather", "arguments": {"unit": "C"}}}
QUESTION = {"role": "user", "content": "Go"}
THOUGHT = "<|channel|>analysis<|message|>Hm <|<|end|><|start|>assistant"
TEMPLATES = [pytest.param(f"deepseekv3{x}", marks=pytest.mark.slow) for x in ("", "_v2", "_v3", "_v4", "_v5")]
TEMPLATES += [pytest.param("gptoss", marks=pytest.mark.slow)]


def parse(form, pieces, stage="start", schemas=SCHEMAS, enforced=None):
    parser = form.parser(stage, schemas, enforced)
    parts = [parser.add(piece, last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    calls = [(call.name, json.loads(call.arguments)) for call in joined(x for part in parts for x in part.calls)]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def dialect_of(folder, name):
    return Dialect(Tokenizer.read(write_real_tokenizer(folder, name), Config({}, "config")), 272)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("<|channel|>final<|message|>Yes. to=x", "Yes. to=x", []),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", "{}", []),
        ('<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}', "", [("f", {"a": 1})]),
        (" to=functions.f<|channel|>commentary json<|message|>{}<|call|>", "", [("f", {})]),
        ("<|channel|>commentary<|message|>So<|end|><|start|>assistant to=functions.f<|message|>{}", "So", [("f", {})]),
        ('<|channel|>commentary to=functions.f<|message|>{"a": ', '{"a": ', []),
        ("<|channel|>fin", "", []),
    ],
)
def test_harmonys_messages_are_read_by_their_headers(text, content, calls):
    for pieces in ([THOUGHT + text], list(THOUGHT + text)):
        assert parse(Harmony(), pieces) == ("Hm <|", content, calls)


def test_text_without_a_header_is_content():
    assert parse(Harmony(), list(" too plain")) == ("", " too plain", [])
    assert parse(Harmony(), [" to=go on"], "answer") == ("", " to=go on", [])


@given(st.lists(st.sampled_from([*MARKERS, "analysis", "final", " to=functions.f", "{}", "<|", " ", "a"]), max_size=12))
def test_cuts_in_any_text_make_no_difference(scraps):
    text = "".join(scraps)
    assert parse(Harmony(), [*text, ""]) == parse(Harmony(), [*scraps, ""]) == parse(Harmony(), [text])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_as_the_template_writes_it_is_read_and_can_be_forced(tmp_path, name):
    dialect = dialect_of(tmp_path, name)
    form, vocabulary, answer = dialect.replies, dialect.vocabulary, {"role": "assistant", "tool_calls": [CALL]}
    conversation = dialect.tokenizer.conversation([QUESTION, answer], {"tools": TOOLS})
    prompt, written = conversation.turn(1)
    assert "Tells it." in prompt and "weather" in prompt
    written = dialect.tokenizer.decode(
        dialect.tokenizer.encode(written, add_special_tokens=False)[:-1], skip_special_tokens=False
    )
    stage = form.stage_after(prompt)
    assert parse(form, list(written), stage) == parse(form, [written], stage) == ("", "", [("weather", {"unit": "C"})])
    stage, written = "answer" if name != "gptoss" else stage, written.rpartition("</think>\n\n")[2]
    forced = dialect.grammars.start(form.grammar(dialect.grammars, stage, None, CallRules(SCHEMAS, True, True)))
    assert allows(forced, vocabulary, written) and not allows(forced, vocabulary, written.replace('"C"', '"K"'))
    begun = form.parser(stage, SCHEMAS, SCHEMAS).add(written[: written.index('"C"')], last=False)
    assert begun.calls == [("weather", '{"unit": ')]
    for seed in range(8):
        _, content, calls = parse(form, [text := random_walk(forced, vocabulary, seed)], stage)
        assert calls and not content
        assert parse(form, list(text), stage, enforced=SCHEMAS)[1:] == ("", calls)
        for function, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[function])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseekv3_v3", "deepseek_r1_distill"])
def test_deepseeks_first_templates_write_past_calls_as_its_later_ones_do(tmp_path, name):
    for content, count in ("", 1), ("Looking", 2):
        answer = {"role": "assistant", "content": content, "tool_calls": [CALL] * count}
        first, later = (
            dialect_of(tmp_path, each).tokenizer.conversation([QUESTION, answer]).text()
            for each in (name, "deepseekv3_v4")
        )
        assert first == later and first.count("weather") == count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "answer", "trained"),
    [
        ("deepseekv3", {"reasoning": "Hm", "content": "Cold"}, "Hm\n</think>\n\nCold"),
        ("deepseekv3", {"content": "<think>\nHm\n</think>\n\nCold"}, "Hm\n</think>\n\nCold"),
        ("deepseekv3_v5", {"reasoning": "Hm", "content": "Cold"}, "Hm</think>Cold"),
        ("deepseekv3_v5", {"content": "Cold"}, "</think>Cold"),
    ],
)
def test_the_thought_that_deepseeks_prompt_opens_is_trained_and_closed(tmp_path, name, answer, trained):
    tokenizer, row = dialect_of(tmp_path, name).tokenizer, {"messages": [QUESTION, {"role": "assistant", **answer}]}
    thinks = '{"enable_thinking": true}' if name.endswith("v5") else None
    examples = load(write_jsonl(tmp_path, [row]), tokenizer, chat_template_kwargs=thinks)
    ((_, ids),) = trained_turns(examples)
    assert tokenizer.decode(ids[:-1], skip_special_tokens=False) == trained and not examples.notes


@pytest.mark.slow
def test_the_usual_switch_turns_deepseeks_thinking_on(tmp_path):
    dialect = dialect_of(tmp_path, "deepseekv3_v5")
    given = {}, {"enable_thinking": True}, {"enable_thinking": False}, {"enable_thinking": False, "thinking": True}
    stages = [dialect.replies.stage_after(dialect.tokenizer.render_chat([QUESTION], variables=x)) for x in given]
    assert stages == ["answer", "thinking", "answer", "thinking"]


@pytest.mark.slow
@pytest.mark.parametrize(("thinks", "start"), [(True, "\n<think>Hm</think>\n"), (False, "\n")])
def test_the_newline_that_begins_glms_turn_is_allowed_and_is_no_content(tmp_path, thinks, start):
    dialect = dialect_of(tmp_path, "glm4moe")
    prompt = dialect.tokenizer.render_chat([QUESTION], variables={"enable_thinking": thinks})
    grammar, reading = dialect.expect(prompt, Wanted(form={"const": [1]}))
    assert allows(dialect.grammars.start(grammar), dialect.vocabulary, f"{start}[1]")
    assert Splitter(reading).add(Update(text=f"{start}[1]", finish_reason="stop")) == ("Hm" * thinks, "[1]", [])
    continued, _ = dialect.expect(f"{prompt}So", Wanted(form={"const": [1]}, continued=True))
    assert not allows(dialect.grammars.start(continued), dialect.vocabulary, "\n[1]")


@pytest.mark.slow
@pytest.mark.parametrize(("finish", "stop", "calls"), [("stop", 256, 1), ("stop", "but", 0), ("length", None, 0)])
def test_a_call_in_a_thought_is_made_only_if_the_model_ends_its_turn_there(tmp_path, finish, stop, calls):
    _, reading = dialect_of(tmp_path, "qwen3").expect("", Wanted(functions=[Offered("weather", SCHEMA, False)]))
    text = f"<think>I could <tool_call>{json.dumps(CALL['function'])}</tool_call>"
    parts = Splitter(reading).add(Update(text=text, finish_reason=finish, stop_reason=stop))
    assert (len(parts.calls), "weather" in parts.reasoning) == (calls, not calls)


@pytest.mark.slow
def test_harmony_leaves_the_thought_free_and_holds_the_final_message_to_a_schema(tmp_path):
    dialect = dialect_of(tmp_path, "gptoss")
    final, rules = "<|channel|>final<|message|>", CallRules(SCHEMAS, True, False)
    for calls in None, rules:
        matcher = dialect.grammars.start(dialect.replies.grammar(dialect.grammars, "start", {"const": [1]}, calls))
        texts = f"{THOUGHT}{final}[1]", f"{final}[1]", f"{THOUGHT}{final}[2]", "[1]", THOUGHT
        assert [allows(matcher, dialect.vocabulary, text) for text in texts] == [True, True, False, False, False]


@pytest.mark.slow
def test_harmonys_template_takes_back_what_the_server_gave(tmp_path):
    tokenizer, result = dialect_of(tmp_path, "gptoss").tokenizer, {"role": "tool", "content": "5"}
    answer = {"role": "assistant", "reasoning": "Hm", "content": "Looking", "tool_calls": [CALL]}
    assert "analysis<|message|>Hm\n\nLooking<|end|>" in tokenizer.conversation([QUESTION, answer, result]).prompt()
    with pytest.raises(UserError, match="several tool_calls"):
        tokenizer.conversation([QUESTION, answer | {"tool_calls": [CALL] * 2}])


@pytest.mark.slow
def test_each_of_harmonys_turns_is_trained_up_to_its_own_end_token(tmp_path):
    tokenizer = dialect_of(tmp_path, "gptoss").tokenizer
    call = {"role": "assistant", "thinking": "Hm", "tool_calls": [CALL]}
    last = {"role": "assistant", "thinking": "So", "content": "Cold"}
    row = {"messages": [QUESTION, call, {"role": "tool", "content": "5"}, last], "tools": TOOLS}
    examples = load(write_jsonl(tmp_path, [row]), tokenizer, max_length=2048)
    first, second = (tokenizer.decode(ids, skip_special_tokens=False) for _, ids in trained_turns(examples))
    assert first.startswith("<|channel|>analysis<|message|>Hm") and first.endswith('{"unit": "C"}<|call|>')
    assert second.endswith("So<|end|><|start|>assistant<|channel|>final<|message|>Cold<|return|>")
