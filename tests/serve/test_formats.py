"""Each family's tool calls and thinking: read from text, forced by a grammar, and written back into a prompt."""

import itertools
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagedmoe.models.hf.config import Config
from pagedmoe.models.hf.tokenizer import Tokenizer
from pagedmoe.serve import UserError
from pagedmoe.serve.http.blocks import whole_arguments
from pagedmoe.serve.http.conversation import render
from pagedmoe.serve.http.protocol import ConversationRequest
from pagedmoe.serve.text.grammar import AfterThinking, Grammars
from pagedmoe.serve.text.reply_forms import find_reply_form
from pagedmoe.serve.text.reply_parser import ReplyParser
from pagedmoe.serve.text.thinking import THINKING_FORMATS, find_thinking
from pagedmoe.serve.text.tool_calls import TOOL_FORMATS, find_tool_format, joined
from pagedmoe.serve.text.vocabulary import Vocabulary
from support.grammars import allows, random_walk
from support.real_templates import GLM_WORDS, write_real_tokenizer
from support.serving import EOS, write_chat_tokenizer

GLM_GAPS = {"glm4.5": "\n", "glm4.7": ""}
TOKENS = {
    **dict.fromkeys(GLM_GAPS, GLM_WORDS),
    "granite": ["<|tool_call|>"],
    "hermes": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "qwen_xml": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "mistral": ["[TOOL_CALLS]"],
    "gemma4": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
}
THINKING = {"gemma4": THINKING_FORMATS["gemma4"]} | dict.fromkeys(
    ["hermes", "qwen_xml", *GLM_GAPS], THINKING_FORMATS["qwen3"]
)
PLAIN_TEMPLATE = "{{ tools | length if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
SCHEMA = {
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "days": {"type": "array", "items": {"type": "boolean"}}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "}</tool_call>"]}},
}
SCHEMAS = {"weather": {"type": "object", **SCHEMA}, "clock": {"type": "object", "additionalProperties": False}}


def vocabulary_of(folder, family, template=PLAIN_TEMPLATE):
    template += "{# <tool_call><function=f><parameter=a> #}" * (family == "qwen_xml")
    template += "{# <tool_call></arg_key>\n<arg_value> #}" * (family == "glm4.5")
    write_chat_tokenizer(folder, template, TOKENS[family], special=family not in ("hermes", "qwen_xml"))
    return Vocabulary(Tokenizer.read(folder, Config({}, "config")))


def parse(family, pieces, stage="start", schemas=SCHEMAS):
    parser = ReplyParser(THINKING.get(family), stage, TOOL_FORMATS[family], schemas)
    parts = [parser.add(piece, last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def gemma_value(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    return f"[{','.join(map(gemma_value, value))}]" if isinstance(value, list) else json.dumps(value)


def xml_call(name, arguments):
    texts = {key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def glm_call(gap, name, arguments):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    pairs = "".join(f"<arg_key>{key}</arg_key>{gap}<arg_value>{text}</arg_value>{gap}" for key, text in texts.items())
    return f"<tool_call>{name}{gap}{pairs}</tool_call>"


def schemas_of(calls):
    """They tell strings from the rest."""
    others = ["null", "boolean", "number", "array", "object"]
    return {
        name: {"properties": {key: {"type": "string" if isinstance(v, str) else others} for key, v in values.items()}}
        for name, values in calls
    }


def as_the_model_writes(family, calls):
    bodies = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {
        **{family: gap.join(glm_call(gap, *call) for call in calls) for family, gap in GLM_GAPS.items()},
        "granite": f"<|tool_call|>{json.dumps(bodies)}",
        "mistral": f"[TOOL_CALLS] {json.dumps(bodies)}",
        "hermes": "\n".join(f"<tool_call>\n{json.dumps(body)}\n</tool_call>" for body in bodies),
        "qwen_xml": "\n".join(xml_call(*call) for call in calls),
        "gemma4": "".join(f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>" for name, arguments in calls),
    }[family]


AWKWARD = [*'a1 é\n"\\{}[],:', "</tool_call>", "<tool_call|>", "[TOOL_CALLS]", "</parameter>x", "<function=f>", "true"]
awkward_text = st.lists(st.sampled_from(AWKWARD)).map("".join)
keys = st.text("ab_1", min_size=1, max_size=3)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)


@given(
    family=st.sampled_from(list(TOKENS)),
    calls=st.lists(
        st.tuples(keys, st.dictionaries(keys, values, max_size=2)),
        min_size=1,
        max_size=2,
        unique_by=lambda call: call[0],
    ),
    content=st.sampled_from(["", "I will <look>."]),
)
def test_calls_are_read_as_they_were_written(family, calls, content):
    thought = {"hermes": "<think>\nSo <\n</think>\n\n", "gemma4": "<|channel>thought\nSo <<channel|>"}.get(family, "")
    text = f"{thought}{content}\n{as_the_model_writes(family, calls)}"
    for pieces in ([text], list(text)):
        assert parse(family, pieces, schemas=schemas_of(calls)) == ("So <" if thought else "", content, calls)


@pytest.mark.parametrize("family", TOKENS)
@settings(max_examples=150)
@given(data=st.data(), stage=st.sampled_from(["start", "thinking", "answer"]))
def test_cuts_in_any_text_make_no_difference(family, data, stage):
    call = as_the_model_writes(family, [("f", {"a": 1})])
    scraps = [*TOKENS[family], call, call[:15], call[15:], "thought", "tho", *"<[{ \na"]
    text = "".join(data.draw(st.lists(st.sampled_from(scraps), max_size=12)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=5)))
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
    assert parse(family, [*text, ""], stage) == parse(family, pieces, stage) == parse(family, [text], stage)


@pytest.mark.parametrize("family", TOKENS)
def test_a_call_that_is_cut_short_or_malformed_stays_in_the_content(family):
    whole = "Well \n" + as_the_model_writes(family, [("f", {"a": ["b"]})])
    last = "</function>" if family == "qwen_xml" else "</tool_call>" if family in GLM_GAPS else "}"
    broken = [whole[:end] for end in range(whole.rindex(last))]
    for text in [*broken, as_the_model_writes(family, [("f", {"a": [float("nan")]})])]:
        assert parse(family, [text]) == ("", text, [])
    deep = f"{TOKENS[family][0]}{'call:f{a:' * (family == 'gemma4')}{'[' * 100_000}"
    assert parse(family, [deep]) == ("", deep, [])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("{ids:['x7']}", {"ids": ["x7"]}),
        ('{ids=["x7"],all=True}', {"ids": ["x7"], "all": True}),
        ("""{'say': 'it\\'s "so",\\n', n : None,}""", {"say": 'it\'s "so",\n', "n": None}),
        ("""{code:<|"|>a='b', c=\\d<|"|>}""", {"code": "a='b', c=\\d"}),
    ],
)
def test_gemmas_sloppy_arguments_are_read_as_they_were_meant(written, meant):
    assert parse("gemma4", [f"<|tool_call>call:find{written}<tool_call|>"]) == ("", "", [("find", meant)])


@pytest.mark.parametrize("family", THINKING)
def test_a_call_ends_a_thought_only_if_nothing_else_follows(family):
    thinking, call = THINKING[family], as_the_model_writes(family, [("f", {})])
    start = f"{thinking.opener}{thinking.label}\nHm.\n{call}"
    for cut in (list, lambda text: [text]):
        assert parse(family, cut(start)) == ("Hm.", "", [("f", {})])
        assert parse(family, cut(f"{start} Or not")) == (f"Hm.\n{call} Or not", "", [])
        assert parse(family, cut(f"{start}{thinking.closer}No.")) == (f"Hm.\n{call}", "No.", [])


def test_gemmas_thought_is_never_content():
    assert parse("gemma4", ["Yes.<|channel>thought\nSure?<channel|> I am.<channel|>"]) == ("Sure?", "Yes. I am.", [])
    assert parse("hermes", ["Write <think> first"]) == ("", "Write <think> first", [])


TYPED = [
    ({"type": "string"}, "007", "007"),
    ({"type": "string"}, ' {"a": 1}\n', ' {"a": 1}\n'),
    ({"type": "string"}, '"quoted"', '"quoted"'),
    ({"type": "string"}, "null", "null"),
    ({"type": "number"}, "7", 7),
    ({"type": "integer"}, "seven", "seven"),
    ({"type": "boolean"}, "True", True),
    ({"type": "array"}, "['a', None]", ["a", None]),
    ({"enum": ["1", "2"]}, "1", "1"),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
    ({"$ref": "#/$defs/name"}, "12", "12"),
    ({"$ref": "#/properties/a"}, "12", 12),
    ({}, "[1]", [1]),
]


@pytest.mark.parametrize(("schema", "text", "value"), TYPED)
def test_an_xml_value_gets_the_type_of_its_schema(schema, text, value):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"name": {"type": "string"}}}}
    call = xml_call("f", {"a": text})
    for written in (call, call.removeprefix("<tool_call>\n")):  # The model often leaves the opener out.
        assert parse("qwen_xml", [written], schemas=schemas) == ("", "", [("f", {"a": value})])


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


@pytest.mark.parametrize("family", TOKENS)
def test_whatever_a_grammar_allows_is_read_as_valid_calls(tmp_path, family):
    vocabulary = vocabulary_of(tmp_path, family)
    form, grammars = find_tool_format(vocabulary), Grammars(vocabulary, vocabulary.tokenizer.size)
    assert (form, find_thinking(vocabulary)) == (TOOL_FORMATS[family], THINKING.get(family))

    def matcher(parallel=True, required=False, answer=None):
        return grammars.compile(grammars.for_tools(form, SCHEMAS, parallel=parallel, required=required, answer=answer))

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


def tool_matcher(vocabulary, schemas, required=False):
    grammars, form = Grammars(vocabulary, vocabulary.tokenizer.size), find_tool_format(vocabulary)
    return grammars.compile(grammars.for_tools(form, schemas, parallel=True, required=required, answer=None))


@pytest.mark.parametrize("family", TOKENS)
def test_a_function_with_no_schema_is_free_beside_one_with_a_schema(tmp_path, family):
    vocabulary = vocabulary_of(tmp_path, family)
    matcher = tool_matcher(vocabulary, {"clock": SCHEMAS["clock"], "clock_2": None})
    free = ("clock_2", {"z": "text", "a": [1, "b"]})
    assert allows(matcher, vocabulary, as_the_model_writes(family, [free, ("clock", {}), ("clock_2", {})]))
    assert not allows(matcher, vocabulary, as_the_model_writes(family, [free, ("clock", {"z": 1})]))


MIXED = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-C]{2}/\\d$"},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "count": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "day": {"type": "string", "format": "date"},
        "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "required": ["code", "count"],
    "$defs": SCHEMA["$defs"],
}


def streamed(family, pieces, enforced, stage="answer"):
    parser = ReplyParser(THINKING.get(family), stage, TOOL_FORMATS[family], SCHEMAS, enforced)
    parts = [parser.add(piece, last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    return "".join(part.content for part in parts), [call for part in parts for call in part.calls]


@pytest.mark.parametrize("family", TOKENS)
def test_enforced_calls_stream_as_what_the_whole_text_means_wherever_it_is_cut(tmp_path, family):
    vocabulary, schemas = vocabulary_of(tmp_path, family), {"f": MIXED | {"additionalProperties": False}, **SCHEMAS}
    matcher = tool_matcher(vocabulary, schemas, required=True)
    for seed in range(3):
        text = random_walk(matcher, vocabulary, seed)
        content, pieces = streamed(family, [*text, ""], schemas)
        calls = joined(pieces)
        assert (content, calls) == streamed(family, [text], schemas)
        assert ("", content, [(x.name, json.loads(x.arguments)) for x in calls]) == parse(
            family, [text], schemas=schemas
        )
        for end in range(0, len(text), 7):
            begun = streamed(family, [text[:end]], schemas)[1]
            assert all(whole.arguments.startswith(x.arguments) for whole, x in zip(calls, begun, strict=False))


@pytest.mark.parametrize("family", TOKENS)
def test_an_enforced_string_comes_before_it_has_ended(family):
    code, schemas = 'say("}")\n</p> é and so on', {"f": {"properties": {"code": {"type": "string"}}}}
    text = as_the_model_writes(family, [("f", {"code": code})])
    text = f"<|tool_call>call:f{json.dumps({'code': code})}<tool_call|>" if family == "gemma4" else text
    ((name, begun),) = joined(streamed(family, text[: text.index(" so on")], schemas)[1])
    assert (name, json.loads(begun + '"}')) == ("f", {"code": code.removesuffix(" so on")})


def test_an_enforced_number_beyond_a_float_is_still_json():
    ((_, arguments),) = streamed("qwen_xml", [xml_call("f", {"a": "1e999"})], {"f": {}})[1]
    assert arguments == '{"a": 1e999}'
    assert whole_arguments(arguments) == whole_arguments(arguments[:-1] + ', "b": "cut') == {"a": "Infinity"}


def test_gemmas_free_call_waits_beside_an_enforced_one_that_ends_the_thought():
    text, schemas = 'Hm<|tool_call>call:f{"a": 1}<tool_call|><|tool_call>call:g{b:2}<tool_call|>', {"f": {}, "g": None}
    content, pieces = streamed("gemma4", [*text, ""], schemas, "thinking")
    assert (content, len(pieces), pieces[-1]) == ("", 9, ("g", '{"b": 2}'))
    assert streamed("gemma4", text[:-14], schemas, "thinking")[0] == "<|tool_call>call:g{b:"


@pytest.mark.parametrize("family", ["hermes", "qwen_xml", "gemma4", *GLM_GAPS])
def test_a_free_call_comes_whole_once_it_has_closed(family):
    parser, text = ReplyParser(None, "answer", TOOL_FORMATS[family], SCHEMAS), as_the_model_writes(family, [("f", {})])
    assert [parser.add(piece, last=False).calls for piece in text] == [[]] * (len(text) - 1) + [[("f", "{}")]]
    assert parser.add(text[:15], last=True) == ("", text[:15].rstrip(), [])


@pytest.mark.parametrize("family", ["qwen_xml", "glm4.5"])
def test_forced_xml_values_fit_their_schemas(tmp_path, family):
    vocabulary = vocabulary_of(tmp_path, family)
    matcher, seen = tool_matcher(vocabulary, {"f": MIXED}, required=True), set()
    for seed in range(15):
        _, content, calls = parse(family, [random_walk(matcher, vocabulary, seed)], schemas={"f": MIXED})
        assert calls and not content
        for _, arguments in calls:
            jsonschema.validate(arguments, MIXED, format_checker=jsonschema.FormatChecker())
            seen |= set(arguments)
    assert seen == set(MIXED["properties"])
    with pytest.raises(UserError, match="minProperties"):
        tool_matcher(vocabulary, {"f": MIXED | {"minProperties": 3}})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("qwen3_coder", "qwen_xml"),
        ("qwen3_5_nothink", "qwen_xml"),
        ("qwen3", "hermes"),
        ("gemma4_v10", "gemma4"),
        ("glm4moe", "glm4.5"),
    ],
)
def test_a_call_as_the_real_template_writes_it_is_read_and_allowed(tmp_path, name, family):
    vocabulary = Vocabulary(Tokenizer.read(write_real_tokenizer(tmp_path, name), Config({}, "config")))
    form, arguments = find_tool_format(vocabulary), {"all": True, "ids": ["a", 1], "n": 5, "text": "5\n 6"}
    assert form is TOOL_FORMATS[family]
    answer = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    text = vocabulary.tokenizer.render_chat([{"role": "user", "content": "Go"}, answer], add_generation_prompt=False)
    call, schemas = text[text.rindex(form.openers[0]) : text.rindex(form.closer)], schemas_of([("f", arguments)])
    assert parse(family, [call + form.closer], schemas=schemas) == ("", "", [("f", arguments)])
    enforced = {"f": None if family == "gemma4" else {"type": "object", **schemas["f"]}}
    assert allows(tool_matcher(vocabulary, enforced, required=True), vocabulary, call + form.closer)


@pytest.mark.slow
def test_llamas_one_call_is_read_and_forced_as_its_template_writes_it(tmp_path):
    vocabulary = Vocabulary(Tokenizer.read(write_real_tokenizer(tmp_path, "llama3_1"), Config({}, "config")))
    assert find_tool_format(vocabulary) is TOOL_FORMATS["llama3"]
    call = "weather", {"unit": "C", "days": [True]}
    answer = {"role": "assistant", "tool_calls": [{"function": {"name": call[0], "arguments": call[1]}}]}
    text = vocabulary.tokenizer.render_chat([{"role": "user", "content": "Go"}, answer], add_generation_prompt=False)
    written = text.rpartition("\n\n")[2].removesuffix("<|eot_id|>")
    for each in (written, f"<|python_tag|>{written}"):
        assert parse("llama3", [each]) == parse("llama3", list(each)) == ("", "", [call])
        assert allows(tool_matcher(vocabulary, SCHEMAS), vocabulary, each)
    forced = tool_matcher(vocabulary, SCHEMAS, required=True)
    assert allows(forced, vocabulary, written) and not allows(forced, vocabulary, written * 2)
    for seed in range(10):
        _, content, ((name, arguments),) = parse("llama3", [random_walk(forced, vocabulary, seed)])
        jsonschema.validate(arguments, SCHEMAS[name])
        assert not content
    content, pieces = streamed("llama3", written, SCHEMAS)
    assert len(pieces) > 9 and (content, joined(pieces)) == ("", [(call[0], json.dumps(call[1]))])


@pytest.mark.parametrize("text", ['{"name": "Ada", "parameters": {}}', 'So: {"name": "clock"}', '{"name": 5', "{"])
def test_llamas_other_json_stays_in_the_content(text):
    assert parse("llama3", list(text)) == ("", text, [])


def test_a_blank_line_may_stand_between_the_thinking_and_a_schema(tmp_path):
    vocabulary = vocabulary_of(tmp_path, "hermes")
    answer = Grammars(vocabulary, vocabulary.tokenizer.size).compile('start: "[1]"')
    matcher = AfterThinking(answer, THINKING["hermes"], "start", vocabulary, None)
    allowed = [allows(matcher, vocabulary, f"<think>Hm</think>{'\n' * count}[1]") for count in range(4)]
    assert allowed == [True, True, True, False]
    assert not allows(matcher, vocabulary, "\n[1]") and not allows(matcher, vocabulary, "<think></think>[\n1]")


def test_a_forced_call_may_end_gemmas_thought(tmp_path):
    vocabulary = vocabulary_of(tmp_path, "gemma4")
    calls = tool_matcher(vocabulary, SCHEMAS, required=True)
    matcher = AfterThinking(calls, THINKING["gemma4"], "thinking", vocabulary, "<|tool_call>")
    assert allows(matcher, vocabulary, "Hm<|tool_call>call:clock{}<tool_call|>")
    assert not allows(matcher, vocabulary, "Hm<|tool_call>call:other{}<tool_call|>")


def rendered(vocabulary):
    call = {"id": "call_123", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "call_123"},
    ]
    request = ConversationRequest(messages=messages, tools=[{"function": {"name": "f"}}])
    return render(request, request.tools, vocabulary.tokenizer, find_reply_form(vocabulary))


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
