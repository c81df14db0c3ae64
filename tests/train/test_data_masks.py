"""Which tokens carry loss. Expected texts are written out, with « and » around those that do."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.common.errors import UserError
from pagedmoe.models.hf.config import Config
from pagedmoe.models.hf.tokenizer import Tokenizer
from pagedmoe.models.weights.source import DEFAULT_MODEL, open_model
from support import templates, tiny
from support.data_files import load, marked, trained_turns, write_jsonl

CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [turn if isinstance(turn, dict) else {"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def answer(content, **others):
    return {"role": "assistant", "content": content, **others}


TWO_TURNS = chat("s:Be brief", "u:Hi", "a:Hi", "u:Hi", "a:Hi")
WITH_TOOL = chat("u:Sum?", answer(None, tool_calls=[CALL]), "t:2", "a:Two", "u:Ta", "a:Bye")
GEMMA_CALL = "<bos><turn>user\nSum?<end>\n<turn>model\n"
# A template, a row, and each example that it makes.
CASES = {
    "granite": (
        templates.GRANITE,
        {"messages": TWO_TURNS[1:]},
        "<turn>system:May 09<eos>\n<turn>user:Hi<eos>\n<turn>assistant:«Hi<eos>»\n"
        "<turn>user:Hi<eos>\n<turn>assistant:«Hi<eos>»\n",
    ),
    "granite, the assistant first": (
        templates.GRANITE,
        {"messages": chat("s:Greet", "a:Hello", "u:Bye")},
        "<turn>system:Greet<eos>\n<turn>assistant:«Hello<eos>»\n",
    ),
    "granite, tools": (
        templates.GRANITE_TOOLS,
        {"messages": WITH_TOOL[:4], "tools": [{"name": "add"}]},
        "<|tool_call|> for add\n<turn>system:May 09<eos>\n<turn>user:Sum?<eos>\n"
        '<turn>assistant:«<|tool_call|>[{"name": "add", "arguments": {"x": 1}}]<eos>»\n'
        "<turn>tool_response:2<eos>\n<turn>assistant:«Two<eos>»\n",
    ),
    "granite, a call that is also in the content": (
        templates.GRANITE_TOOLS,
        {"messages": chat("s:S", "u:A", answer('<|tool_call|>["add"]', tool_calls=[CALL]))},
        '<turn>system:S<eos>\n<turn>user:A<eos>\n<turn>assistant:«<|tool_call|>["add"]<eos>»\n',
    ),
    "qwen3": (
        templates.QWEN3,
        {"messages": TWO_TURNS[1:]},
        "<turn>user\nHi<end>\n<turn>assistant\n«<think></think>Hi<end>»\n",
        "<turn>user\nHi<end>\n<turn>assistant\nHi<end>\n<turn>user\nHi<end>\n<turn>assistant\n«<think></think>Hi<end>»\n",
    ),
    "qwen3, reasoning under each of its names": (
        templates.QWEN3,
        {"messages": chat("u:A", answer("B", reasoning="<end>"), "u:C", answer("D", thinking="e"))},
        "<turn>user\nA<end>\n<turn>assistant\n«<think><end></think>B<end>»\n",
        "<turn>user\nA<end>\n<turn>assistant\nB<end>\n<turn>user\nC<end>\n<turn>assistant\n«<think>e</think>D<end>»\n",
    ),
    "qwen3, thinking off": (
        templates.QWEN3,
        {"messages": chat("u:A", "a:B", "u:C", "a:D"), "chat_template_kwargs": {"enable_thinking": False}},
        "<turn>user\nA<end>\n<turn>assistant\n<think></think>«B<end>»\n",
        "<turn>user\nA<end>\n<turn>assistant\nB<end>\n<turn>user\nC<end>\n<turn>assistant\n<think></think>«D<end>»\n",
    ),
    "qwen3, tools": (
        templates.QWEN3,
        {
            "messages": chat("u:Sum?", answer("", tool_calls=[CALL], reasoning_content="r"), "t:2", "a:Two"),
            "tools": "[1]",
        },
        '<turn>tools\n[1]<end>\n<turn>user\nSum?<end>\n<turn>assistant\n«<think>r</think>call:add{"x": 1}<end>»\n'
        "<turn>tool\n2<end>\n<turn>assistant\n«<think></think>Two<end>»\n",
    ),
    "mixtral": (
        templates.MIXTRAL,
        {"messages": TWO_TURNS},
        "<bos> [INST] Be brief\n\nHi [/INST]« Hi<eos>» [INST] Hi [/INST]« Hi<eos>»",
    ),
    "mixtral, tools that move": (
        templates.MIXTRAL_TOOLS,
        {"messages": TWO_TURNS[1:], "tools": ["add"]},
        '<bos>["add"][INST]Hi<turn>« Hi<eos>»',
        '<bos>[INST]Hi<turn> Hi<eos>["add"][INST]Hi<turn>« Hi<eos>»',
    ),
    "gemma4": (
        templates.GEMMA4,
        {"messages": chat("u:A", "a: <b> ", "u:C", "a:D\n")},
        "<bos><turn>user\nA<end>\n<turn>model\n<turn>thought«<b><end>»\n",
        "<bos><turn>user\nA<end>\n<turn>model\n<b><end>\n<turn>user\nC<end>\n<turn>model\n<turn>thought«D<end>»\n",
    ),
    "gemma4, tools": (
        templates.GEMMA4,
        {"messages": WITH_TOOL[:4]},
        GEMMA_CALL + '<turn>thought«call:add{"x": 1}<eos>»',
        GEMMA_CALL + 'call:add{"x": 1}<eos>2;«Two<end>»\n',
    ),
    "gemma4, a turn with both text and a call": (
        templates.GEMMA4,
        {"messages": chat("u:Sum?", answer("Wait.", tool_calls=[CALL]), "t:2", "a:Two")},
        GEMMA_CALL + '<turn>thought«call:add{"x": 1}Wait.<eos>»',
        GEMMA_CALL + 'call:add{"x": 1}<eos>2;Wait.<end>\n<turn>model\n<turn>thought«Two<end>»\n',
    ),
    "weight 0, and a stop token in an answer": (
        templates.MIXTRAL,
        {"messages": chat("u:A", answer("B", weight=0), "u:C", "a:D<eos>E")},
        "<bos> [INST] A [/INST] B<eos> [INST] C [/INST]« D<eos>E<eos>»",
    ),
    "messages as the prompt": (
        templates.MIXTRAL,
        {"prompt": chat("u:A", "a:B", "u:C"), "completion": chat("a:D")},
        "<bos> [INST] A [/INST] B<eos> [INST] C [/INST]« D<eos>»",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_loss_falls_on_every_answer_and_its_terminator(tmp_path, name):
    template, row, *expected = CASES[name]
    tokenizer = templates.tokenizer_with(tmp_path, template)
    examples = load(write_jsonl(tmp_path, [row]), tokenizer)
    assert marked(examples, tokenizer) == expected
    assert not examples.remarks


@pytest.mark.parametrize("name", ["GRANITE", "QWEN3", "MIXTRAL", "GEMMA4"])
def test_any_conversation_trains_its_answers_alone_after_their_served_prompts(tmp_path, name):
    """Only users write digits, and only the assistant writes capitals."""
    tokenizer = templates.tokenizer_with(tmp_path, getattr(templates, name))

    @given(st.lists(st.tuples(st.text("12 \n<", min_size=1), st.text("XÜ", min_size=1)), min_size=1, max_size=4))
    def check(turns):
        messages = chat("s:0", *(turn for user, reply in turns for turn in (f"u:{user}", f"a:{reply}")))
        found = trained_turns(load(write_jsonl(tmp_path, [{"messages": messages}]), tokenizer, max_length=9999))
        stop = "<eos>" if name in ("GRANITE", "MIXTRAL") else "<end>"
        for number, ((prompt, written), (_, reply)) in enumerate(zip(found, turns, strict=True), 1):
            assert prompt == tokenizer.encode_chat(messages[: 2 * number])
            text = tokenizer.decode(written, skip_special_tokens=False)
            assert text.replace("<think></think>", "").replace(" ", "") == reply + stop

    check()


@pytest.mark.parametrize("name", ["bos_from_both", "bos_from_template"])
def test_the_prompt_is_what_transformers_gives_a_served_request(tmp_path, name):
    case = json.loads((tiny.FIXTURES / "chats.json").read_text())[name]
    tokenizer = templates.tokenizer_with(tmp_path, case["settings"]["template"], case["settings"]["adds_bos"])
    [(ids, trained)] = load(write_jsonl(tmp_path, [{"messages": [*case["messages"], answer("Hi")]}]), tokenizer).items
    assert ids[: trained.argmax()].tolist() == case["chat_ids"]


@pytest.mark.parametrize(
    ("row", "adds_bos", "expected"),
    [
        ({"text": "Hello"}, True, "<bos>«Hello<eos>»"),
        ({"text": "Hello"}, False, "H«ello<eos>»"),
        ({"text": "<bos>Hello<end>\n"}, True, "<bos>«Hello<end>\n»"),
        ({"prompt": "1 + 1 =", "completion": " 2"}, True, "<bos>1 + 1 =« 2<eos>»"),
    ],
)
def test_raw_text_has_one_bos_and_one_stop_token(tmp_path, row, adds_bos, expected):
    tokenizer = templates.tokenizer_with(tmp_path, None, adds_bos)
    assert marked(load(write_jsonl(tmp_path, [row]), tokenizer, raw=True), tokenizer) == [expected]


@pytest.mark.parametrize(
    ("template", "messages", "complaint"),
    [
        (templates.GRANITE, WITH_TOOL, "In message 2, there are tool_calls, which .* does not write"),
        (templates.MIXTRAL, chat("u:A", "u:B", "a:C"), "Roles must alternate"),
        (templates.GEMMA4, chat("u:A", "a: "), "message 2 is empty"),
        ("{{ messages[0].content }}", chat("u:A", "a:B"), "message 2 cannot be found"),
        (None, chat("u:A", "a:B"), "no chat template; add --raw"),
    ],
)
def test_a_row_that_would_train_the_wrong_thing_is_refused(tmp_path, template, messages, complaint):
    tokenizer = templates.tokenizer_with(tmp_path, template)
    with pytest.raises(UserError, match=f"data.jsonl, line 1: .*{complaint}"):
        load(write_jsonl(tmp_path, [{"messages": messages}]), tokenizer)


def test_a_template_with_no_stop_token_is_reported(tmp_path):
    tokenizer = templates.tokenizer_with(tmp_path, "{% for m in messages %}{{ m.content }}|{% endfor %}")
    examples = load(write_jsonl(tmp_path, [{"prompt": "A", "completion": "B"}]), tokenizer)
    assert marked(examples, tokenizer) == ["A|«B|»"]
    assert "1 row with no stop token to learn" in examples.summary


def test_the_token_that_ends_a_turn_is_known_though_a_base_model_does_not_stop_at_it(tmp_path):
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    tokenizer = Tokenizer.read(tmp_path, Config({}, "config.json"))
    examples = load(write_jsonl(tmp_path, [{"prompt": "A", "completion": "B<eos>C"}, {"text": "D"}]), tokenizer)
    assert marked(examples, tokenizer)[0].endswith("«B<eos>C<end>»\n")
    assert (examples.end_ids, tokenizer.stop_ids, examples.remarks) == ({259}, {257}, {})


def test_no_token_spans_the_prompt_and_the_answer(tmp_path):
    tiny.write_tokenizer(tmp_path, "{% for m in messages %}{{ m.content }}{{ '<eos>' if loop.index == 2 }}{% endfor %}")
    definition = json.loads((tmp_path / "tokenizer.json").read_text())
    definition["model"] |= {"vocab": definition["model"]["vocab"] | {"ab": 260}, "merges": [["a", "b"]]}
    definition["model"]["vocab"] |= {token: 256 + n for n, token in enumerate(tiny.SPECIAL_TOKENS)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    tokenizer = Tokenizer.read(tmp_path, Config({}, "config.json"))
    examples = load(write_jsonl(tmp_path, [{"prompt": "aba", "completion": "bab"}]), tokenizer)
    assert trained_turns(examples) == [([260, 97], [98, 260, 257])]


def test_reasoning_that_thinking_off_leaves_out_is_reported(tmp_path):
    tokenizer = templates.tokenizer_with(tmp_path, templates.QWEN3)
    path = write_jsonl(tmp_path, [{"messages": chat("u:A", answer("B", reasoning="B"))}])
    examples = load(path, tokenizer, chat_template_kwargs='{"enable_thinking": false}')
    assert marked(examples, tokenizer) == ["<turn>user\nA<end>\n<turn>assistant\n<think></think>«B<end>»\n"]
    assert "1 row with reasoning that the template leaves out" in examples.summary


def test_an_answer_that_cannot_follow_the_served_prompt_is_reported(tmp_path):
    template = (
        "{% for m in messages %}{{ '>' if m.role == 'assistant' }}"
        "{{ '()' if m.role == 'assistant' and '(' not in m.content }}{{ m.content }}<eos>{% endfor %}"
        "{{ '>()' if add_generation_prompt }}"
    )
    tokenizer = templates.tokenizer_with(tmp_path, template)
    examples = load(write_jsonl(tmp_path, [{"prompt": "A", "completion": "(hm)B"}]), tokenizer)
    assert marked(examples, tokenizer) == ["A<eos>>(«hm)B<eos>»"]
    assert "1 row with an answer that cannot follow the served prompt" in examples.summary


@pytest.mark.granite
def test_granite_learns_each_answer_of_the_sample_file():
    path, tokenizer = Path(__file__).parents[2] / "examples/chat.jsonl", open_model(DEFAULT_MODEL).tokenizer
    examples = load(path, tokenizer)
    for line, (ids, trained) in zip(path.read_text().splitlines(), examples.items, strict=True):
        answers = [message["content"] for message in json.loads(line)["messages"] if message["role"] == "assistant"]
        assert ids[trained].tolist() == [token for text in answers for token in [*tokenizer.encode(text), 0]]
