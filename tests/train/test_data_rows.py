"""What a row's columns and keys mean, and that each is either used or named."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from pagedmoe.common.errors import UserError
from support import templates
from support.data_files import load, marked, write_jsonl

USER, ANSWER = {"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}
PAIR = {"prompt": "A", "completion": "B"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return templates.tokenizer_with(tmp_path_factory.mktemp("tokenizer"), templates.MIXTRAL)


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        (PAIR | {"context": "C"}, {}, "A\n\nC"),
        (PAIR | {"Input": "C", "context": ["D", "E"]}, {}, "A\n\nC\n\nD\n\nE"),
        ({"input": "A", "context": {"c": 1}, "output": "B"}, {}, 'A\n\n{"c": 1}'),
        ({"q": "A", "context": "C", "input": "B"}, {"prompt_column": "q", "completion_column": "input"}, "A\n\nC"),
        (PAIR | {"title": "C", "body": "D"}, {"context_columns": "Body, title"}, "A\n\nD\n\nC"),
        ({"messages": [USER, ANSWER], "page": "C"}, {"context_columns": "page"}, "A\n\nC"),
        (PAIR | {"label": True, "note": "", "tags": [], "other": None}, {}, "A"),
        ({"messages": [{"who": "user", "says": "A"}, ANSWER]}, {"message_keys": "who:role,says:content"}, "A"),
    ],
)
def test_columns_that_belong_to_the_prompt_are_used(tmp_path, tokenizer, row, options, prompt):
    examples = load(write_jsonl(tmp_path, [row]), tokenizer, **options)
    assert marked(examples, tokenizer) == [f"<bos> [INST] {prompt} [/INST]« B<eos>»"]
    assert not examples.notes


@pytest.mark.parametrize(
    ("row", "options", "note"),
    [
        (PAIR | {"id": 0, "Source": "x"}, {}, "columns not read: 'id', 'source' (--context_columns=id would"),
        (PAIR | {"context": "C"}, {"context_columns": ""}, "columns not read: 'context'"),
        (PAIR | {"instruction": "A", "input": "A"}, {}, "columns not read: 'instruction', 'input'"),
        (PAIR | {"label": 0}, {}, "columns not read: 'label'"),
        (PAIR | {"system": "S"}, {"raw": True}, "columns not read: 'system'"),
        (
            {"text": "A", "label": False},
            {},
            "columns not read: 'label' (--prompt_column=text --completion_column=label",
        ),
        ({"messages": [USER | {"role": "system"}, USER, ANSWER], "system": "S"}, {}, "columns not read: 'system'"),
        ({"messages": [USER, ANSWER | {"cot": "C"}]}, {}, "message keys not read: 'cot' (--message_keys=cot:reasoning"),
        ({"messages": [USER | {"own": "a word of the template"}, ANSWER]}, {}, "message keys not read: 'own'"),
        (PAIR | {"tools": [{"name": "f"}]}, {}, "not used, as the chat template does not take it: 'tools'"),
        ({"data": [PAIR], "system": "S"}, {}, "not read: 'system' in "),
    ],
)
def test_what_is_not_read_is_named_with_the_flag_that_would_read_it(tmp_path, tokenizer, row, options, note):
    assert f"; {note}" in load(write_jsonl(tmp_path, [row]), tokenizer, **options).summary


def test_the_flags_in_the_summary_do_what_it_says(tmp_path):
    tokenizer = templates.tokenizer_with(tmp_path, templates.QWEN3)
    (tmp_path / "tickets.csv").write_text("Exported,today\n\ntext,label\nA,B\n")
    named = load(tmp_path / "tickets.csv", tokenizer, prompt_column="text", completion_column="label")
    assert marked(named, tokenizer) == ["<turn>user\nA<end>\n<turn>assistant\n«<think></think>B<end>»\n"]
    assert named.notes == [f"not read: what is above the header on line 3 of {tmp_path / 'tickets.csv'}"]
    path = write_jsonl(tmp_path, [[USER, ANSWER | {"cot": "C"}]])
    assert "«<think>C</think>B<end>»" in marked(load(path, tokenizer, message_keys="cot:reasoning"), tokenizer)[0]


def test_a_key_that_the_template_writes_is_not_named(tmp_path):
    tokenizer = templates.tokenizer_with(
        tmp_path, "{% for m in messages %}{{ m.name }}{{ m.content }}<eos>{% endfor %}"
    )
    examples = load(write_jsonl(tmp_path, [[USER | {"name": "N"}, ANSWER]]), tokenizer)
    assert (marked(examples, tokenizer), examples.notes) == (["NA<eos>«B<eos>»"], [])


def test_a_context_column_that_no_row_has_is_refused(tmp_path, tokenizer):
    with pytest.raises(UserError, match=r"no 'pasage' for --context_columns; the columns are .*'passage'"):
        load(write_jsonl(tmp_path, [PAIR | {"passage": "C"}]), tokenizer, context_columns="pasage")


@pytest.mark.parametrize("mark", [{"loss": False}, {"train": 0}, {"label": "False"}, {"weight": 0.0}])
def test_an_answer_marked_as_not_to_be_learnt_carries_no_loss(tmp_path, tokenizer, mark):
    rows = [{"messages": [USER, ANSWER | mark, USER, ANSWER | {"loss": True}]}, PAIR | mark]
    examples = load(write_jsonl(tmp_path, rows), tokenizer)
    assert marked(examples, tokenizer) == ["<bos> [INST] A [/INST] B<eos> [INST] A [/INST]« B<eos>»"]
    advice = "if a column only looks like such a mark, add --norow_marks"
    assert examples.notes == [f"1 row marked as not to be learnt; {advice} (first: line 2)"]
    assert len(marked(load(write_jsonl(tmp_path, rows), tokenizer, row_marks=False), tokenizer)) == 2


def test_a_file_whose_every_answer_is_marked_is_refused(tmp_path, tokenizer):
    with pytest.raises(UserError, match="is marked as not to be learnt"):
        load(write_jsonl(tmp_path, [[USER, ANSWER | {"loss": False}]]), tokenizer)


def test_a_label_that_is_the_answer_is_no_mark(tmp_path, tokenizer):
    examples = load(write_jsonl(tmp_path, [{"prompt": "A", "label": False}]), tokenizer, completion_column="label")
    assert marked(examples, tokenizer) == ["<bos> [INST] A [/INST]« false<eos>»"]


def tool_row(name, properties, arguments):
    function = {"name": name, "parameters": {"type": "object", "properties": properties}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    return {"messages": [USER, call], "tools": [{"type": "function", "function": function}]}


CITY, DAYS = {"type": "string"}, {"type": "integer"}
TOOL_ROWS = [
    tool_row("find", {"city": CITY}, {"city": "Oslo"}),
    tool_row("wait", {"days": DAYS, "city": CITY}, {"days": 2}),
]


def padded(folder):
    rows = [
        tool_row("find", {"days": None, "city": CITY | {"default": None}}, {"city": "Oslo", "days": None}),
        tool_row("wait", {"days": DAYS, "city": CITY}, {"city": None, "days": 2}),
    ]
    return write_jsonl(folder, rows, "padded.jsonl")


def quoted(folder):
    rows = json.loads(json.dumps(TOOL_ROWS))
    first, second = (row["tools"][0]["function"] for row in rows)
    first["parameters"] = json.dumps(first["parameters"])
    second["parameters"]["properties"] = json.dumps(second["parameters"]["properties"])
    return write_jsonl(folder, rows, "quoted.jsonl")


def bare(folder):
    return write_jsonl(folder, [row | {"tools": [row["tools"][0]["function"]]} for row in TOOL_ROWS], "bare.jsonl")


def json_typed(folder):
    def column(key):
        texts = pyarrow.array([[json.dumps(item) for item in row[key]] for row in TOOL_ROWS])
        return pyarrow.ListArray.from_arrays(texts.offsets, texts.values.cast(pyarrow.json_()))

    pyarrow.parquet.write_table(pyarrow.table({key: column(key) for key in TOOL_ROWS[0]}), folder / "typed.parquet")
    return folder / "typed.parquet"


@pytest.mark.parametrize("saved", [padded, quoted, bare, json_typed])
def test_tools_that_have_been_through_a_table_train_as_they_were_written(tmp_path, saved):
    tokenizer = templates.tokenizer_with(tmp_path, templates.QWEN3)
    clean = marked(load(write_jsonl(tmp_path, TOOL_ROWS), tokenizer), tokenizer)
    assert json.dumps(TOOL_ROWS[1]["tools"]) in clean[1] and 'call:wait{"days": 2}' in clean[1]
    assert marked(load(saved(tmp_path), tokenizer), tokenizer) == clean


def test_a_null_that_the_schema_allows_is_trained(tmp_path):
    tokenizer = templates.tokenizer_with(tmp_path, templates.QWEN3)
    row = tool_row("find", {"city": {"type": ["string", "null"], "default": None}}, {"city": None})
    [text] = marked(load(write_jsonl(tmp_path, [row]), tokenizer), tokenizer)
    assert '"default": null' in text and 'call:find{"city": null}' in text
