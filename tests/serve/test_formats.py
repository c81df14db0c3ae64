"""Each family's tool calls and thinking: read from text, forced by a grammar, and written back into a prompt."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.models.config import Config
from pagedmoe.models.tokenizer import Tokenizer
from pagedmoe.serve import UserError
from pagedmoe.serve.http.conversation import render
from pagedmoe.serve.http.grammar import Grammars
from pagedmoe.serve.http.protocol import Conversation, Function
from pagedmoe.serve.http.reply_parser import ReplyParser
from pagedmoe.serve.http.thinking import THINKING_FORMATS, find_thinking
from pagedmoe.serve.http.tool_calls import TOOL_FORMATS, find_tool_format
from pagedmoe.serve.vocabulary import Vocabulary
from support.serving import EOS, write_chat_tokenizer

TOKENS = {
    "granite": ["<|tool_call|>"],
    "hermes": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "mistral": ["[TOOL_CALLS]"],
    "gemma4": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
}
THINKING = {"hermes": THINKING_FORMATS["qwen3"], "gemma4": THINKING_FORMATS["gemma4"]}
PLAIN_TEMPLATE = "{{ tools | length if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
SCHEMA = {
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "days": {"type": "array", "items": {"type": "boolean"}}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "}</tool_call>"]}},
}
FUNCTIONS = [Function(name="weather", parameters=SCHEMA), Function(name="clock")]


def vocabulary_of(folder, family, template=PLAIN_TEMPLATE):
    write_chat_tokenizer(folder, template, TOKENS[family], special=family != "hermes")
    return Vocabulary(Tokenizer.read(folder, Config({}, "config")))


def parse(family, pieces, stage="start"):
    parser = ReplyParser(THINKING.get(family), stage, TOOL_FORMATS[family])
    parts = [parser.add(piece, last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def gemma_value(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    return f"[{','.join(map(gemma_value, value))}]" if isinstance(value, list) else json.dumps(value)


def as_the_model_writes(family, calls):
    bodies = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {
        "granite": f"<|tool_call|>{json.dumps(bodies)}",
        "mistral": f"[TOOL_CALLS] {json.dumps(bodies)}",
        "hermes": "\n".join(f"<tool_call>\n{json.dumps(body)}\n</tool_call>" for body in bodies),
        "gemma4": "".join(f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>" for name, arguments in calls),
    }[family]


awkward_text = st.lists(st.sampled_from([*'a é\n"\\{}[],:', "</tool_call>", "<tool_call|>", "[TOOL_CALLS]"])).map(
    "".join
)
keys = st.text("ab_1", min_size=1, max_size=3)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)


@given(
    family=st.sampled_from(list(TOKENS)),
    calls=st.lists(st.tuples(keys, st.dictionaries(keys, values, max_size=2)), min_size=1, max_size=2),
    content=st.sampled_from(["", "I will <look>."]),
)
def test_calls_are_read_as_they_were_written(family, calls, content):
    thought = {"hermes": "<think>\nSo <\n</think>\n\n", "gemma4": "<|channel>thought\nSo <<channel|>"}.get(family, "")
    text = f"{thought}{content}\n{as_the_model_writes(family, calls)}"
    assert parse(family, [text]) == parse(family, list(text)) == ("So <" if thought else "", content, calls)


@pytest.mark.parametrize("family", TOKENS)
@given(data=st.data(), stage=st.sampled_from(["start", "thinking", "answer"]))
def test_cuts_in_any_text_make_no_difference(family, data, stage):
    scraps = [*TOKENS[family], as_the_model_writes(family, [("f", {})]), "thought", *"<[{ \na"]
    text = "".join(data.draw(st.lists(st.sampled_from(scraps), max_size=10)))
    assert parse(family, [*text, ""], stage) == parse(family, [text], stage)


@pytest.mark.parametrize("family", TOKENS)
def test_a_call_that_is_cut_short_or_malformed_stays_in_the_content(family):
    whole = "Well \n" + as_the_model_writes(family, [("f", {"a": ["b"]})])
    broken = [whole[:end] for end in range(whole.rindex("}"))]
    for text in [*broken, as_the_model_writes(family, [("f", {"a": float("nan")})])]:
        assert parse(family, [text]) == ("", text, [])
    deep = f"{TOKENS[family][0]}{'call:f{a:' * (family == 'gemma4')}{'[' * 100_000}"
    assert parse(family, [deep]) == ("", deep, [])


def test_granite_may_spell_its_opener_out():
    assert parse("granite", ['<tool_call>[{"arguments": {"a": 1}, "name": "f"}]']) == ("", "", [("f", {"a": 1})])


@pytest.mark.parametrize(
    ("family", "end", "stage"),
    [
        ("hermes", "assistant\n", "start"),
        ("hermes", "assistant\n<think>\n", "thinking"),
        ("hermes", "assistant\n<think>\n\n</think>\n\n", "answer"),
        ("gemma4", "<|turn>model\n", "start"),
        ("gemma4", "<|turn>model\n<|channel>thought\n<channel|>", "answer"),
    ],
)
def test_the_end_of_the_prompt_says_whether_the_model_may_think(family, end, stage):
    assert THINKING[family].stage_after(end) == stage


def random_walk(matcher, vocabulary, seed, start=()):
    """A text that the grammar allows, and that begins with the tokens `start`."""
    matcher, ids, draw = matcher.copy(), [], random.Random(seed)
    while not vocabulary.tokenizer.stop_ids & set(ids):
        mask = np.full(9, -1, np.int32)
        matcher.fill_mask(mask)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        ids.append(start[len(ids)] if len(ids) < len(start) else draw.choice(allowed))
        assert ids[-1] in allowed
        matcher.accept(ids[-1])
    return vocabulary.tokenizer.decode(ids[:-1], skip_special_tokens=False)


@pytest.mark.parametrize("family", TOKENS)
def test_whatever_a_grammar_allows_is_read_as_valid_calls(tmp_path, family):
    vocabulary = vocabulary_of(tmp_path, family)
    form, grammars = find_tool_format(vocabulary), Grammars(vocabulary, vocabulary.tokenizer.size)
    assert (form, find_thinking(vocabulary)) == (TOOL_FORMATS[family], THINKING.get(family))

    def matcher(parallel=True, required=False, answer=None):
        return grammars.compile(
            grammars.for_tools(form, FUNCTIONS, parallel=parallel, required=required, answer=answer)
        )

    def counts(matcher, start=(), content=""):
        replies = [parse(family, [random_walk(matcher, vocabulary, seed, start)]) for seed in range(20)]
        for _, text, calls in replies:
            assert text == content
            for name, arguments in calls:
                jsonschema.validate(arguments, {"weather": SCHEMA, "clock": {"const": {}}}[name])
        return {min(len(calls), 2) for *_, calls in replies}

    assert counts(matcher(required=True)) == {1, 2}
    assert counts(matcher(required=True, parallel=False)) == {1}
    assert counts(matcher(), [260]) == {1, 2}
    assert counts(matcher(), [*b"Hi\n", 260], "Hi") == {1, 2}
    assert counts(matcher(), [*b"Hi", *form.openers[-1].encode()], "Hi") == {1, 2}
    assert counts(matcher(), [*b"Hi", EOS], "Hi") == {0}
    assert counts(matcher(answer={"const": [1]}), [260]) == {1, 2}
    assert counts(matcher(answer={"const": [1]}), [*b"[1"], "[1]") == {0}


def rendered(vocabulary):
    call = {"id": "call_123", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "call_123"},
    ]
    request = Conversation(messages=messages, tools=[{"function": {"name": "f"}}])
    return render(request, request.tools, vocabulary.tokenizer, find_tool_format(vocabulary))


def test_past_calls_reach_a_template_that_would_drop_them(tmp_path):
    expected = '1[assistant]<|tool_call|>[{"name": "f", "arguments": {"a": 1}}][tool_response]2'
    assert rendered(vocabulary_of(tmp_path, "granite")) == expected


def test_mixtral_gets_ids_of_nine_letters_and_digits(tmp_path):
    template = "{# tools #}{{ messages[0].tool_calls[0].id }} {{ messages[1].tool_call_id }}"
    call_id, result_id = rendered(vocabulary_of(tmp_path, "mistral", template)).split()
    assert call_id == result_id and len(call_id) == 9 and call_id.isalnum()


def test_tools_are_refused_if_the_template_would_ignore_them(tmp_path):
    with pytest.raises(UserError, match="leave tools out"):
        rendered(vocabulary_of(tmp_path, "mistral", "{{ messages }}"))
