"""Harmony and DeepSeek's calls, from a request to its reply, with their real templates."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.models.hf.config import Config
from pagedmoe.models.hf.tokenizer import Tokenizer
from pagedmoe.serve import UserError
from pagedmoe.serve.text.dialect import Dialect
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
TEMPLATES = [pytest.param(f"deepseekv3{x}", marks=pytest.mark.slow) for x in ("", "_v2", "_v4", "_v5")]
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
    stage = "answer" if name != "gptoss" else stage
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
