"""Formats, layouts, and files as people save them."""

import csv
import datetime
import gzip
import io
import json

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.cli.options import define_options, read_options
from pagedmoe.cli.parsing import command_flags, parse_flags
from pagedmoe.common.errors import UserError
from pagedmoe.train.data import DataOptions, load_examples
from pagedmoe.train.data.files import read_rows
from pagedmoe.train.settings import RunOptions
from support import templates
from support.bucket import mock_bucket
from support.data_files import load, marked, write_jsonl

PAIRS = [{"prompt": "Grüß, dich; du", "completion": 'Say "hi"\nthen go'}, {"prompt": "6 * 7?", "completion": "42"}]
EXPECTED = ['<bos> [INST] Grüß, dich; du [/INST]« Say "hi"\nthen go<eos>»', "<bos> [INST] 6 * 7? [/INST]« 42<eos>»"]
JSONL = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in PAIRS)
CSV = 'prompt,completion\n"Grüß, dich; du","Say ""hi""\nthen go"\n6 * 7?,42\n'
SEMICOLONS = 'Prompt; COMPLETION \n"Grüß, dich; du";"Say ""hi""\nthen go"\n;\n6 * 7?;42\n'
CHATS = [
    [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}] for row in PAIRS
]


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def parquet_with_times():
    """Python's own times hold neither of these."""
    fine, far = pyarrow.timestamp("ns", "UTC"), pyarrow.date32()
    message = pyarrow.struct({"role": pyarrow.string(), "content": pyarrow.string(), "sent": fine})
    columns = {
        "messages": pyarrow.array([[m | {"sent": 10**18 + 1} for m in chat] for chat in CHATS], pyarrow.list_(message)),
        "created": pyarrow.array([10**18 + 1] * 2, fine),
        "expires": pyarrow.array([2**23] * 2, far),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def table(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    return buffer.getvalue()


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return templates.tokenizer_with(tmp_path_factory.mktemp("tokenizer"), templates.MIXTRAL)


SAME_FILES = {
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff", 1),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "fenced.jsonl": f"```json\n{JSONL}```\n",
    "number.jsonl": JSONL.replace('"42"', "42").replace("prompt", "Prompt"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(PAIRS, indent=2),
    "pretty.json": "".join(json.dumps(row, indent=2) for row in PAIRS),
    "wrapped.json": json.dumps({"about": {"data": [1]}, "data": PAIRS, "version": 1}),
    "messages.jsonl": lines({"id": 7, "messages": chat} for chat in CHATS),
    "bare.jsonl": lines(CHATS),
    "bare.json": json.dumps(CHATS),
    "parts.jsonl": lines([m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat] for chat in CHATS),
    "sharegpt.jsonl": lines(
        {"conversations": [{"from": "human", "value": row["prompt"]}, {"from": "gpt", "value": row["completion"]}]}
        for row in PAIRS
    ),
    "alpaca.jsonl": lines(
        {"instruction": row["prompt"], "input": "", "output": row["completion"], "text": "?"} for row in PAIRS
    ),
    "mixed.jsonl": lines([PAIRS[0], {"messages": CHATS[1]}]),
    "pandas.json": json.dumps({key: dict(enumerate(row[key] for row in PAIRS)) for key in PAIRS[0]}),
    "pandas-index.json": json.dumps(dict(enumerate(PAIRS))),
    "pandas-split.json": json.dumps({"columns": [*PAIRS[0]], "index": [0, 1], "data": [[*p.values()] for p in PAIRS]}),
    "columns.json": json.dumps({key: [row[key] for row in PAIRS] for key in PAIRS[0]}),
    "chat-columns.json": json.dumps({"messages": CHATS}),
    "quoted-messages.jsonl": lines({"messages": [*map(json.dumps, chat)]} for chat in CHATS),
    "report.csv": f"Made by,an export\nRows,2\n{CSV}",
    "spaced.csv": CSV.replace("prompt,", "prompt, ").replace(',"Say', ', "Say').replace(",42", ",  42"),
    "spaced-quotes.csv": CSV.replace(',"Say', ', "Say'),
    "times.parquet": parquet_with_times(),
    "plain.csv": CSV,
    "excel.csv": "\ufeffsep=;\r\n" + SEMICOLONS.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "titled.csv": f"My data,\n\n{CSV}",
    "joined.csv": CSV.replace("6 *", "\ufeffprompt,completion\n6 *"),
    "unicode.txt": table([PAIRS[0], *(row.values() for row in PAIRS)], delimiter="\t").encode("utf-16"),
    "messages.csv": table([["messages"], *([json.dumps(chat)] for chat in CHATS)]),
    "pandas.csv": table([["", "messages"], *enumerate(CHATS)]),
    "numpy.csv": table([["messages"], *([numpy.array(chat)] for chat in CHATS)]),
    "pairs.parquet": parquet(PAIRS),
    "messages.parquet": parquet([{"messages": chat, "tools": None} for chat in CHATS]),
}


@pytest.mark.parametrize("name", SAME_FILES)
def test_every_form_trains_like_the_clean_file(tmp_path, tokenizer, name):
    examples = load(write(tmp_path / name, SAME_FILES[name]), tokenizer)
    assert marked(examples, tokenizer) == EXPECTED
    clean = load(write(tmp_path / "clean.jsonl", JSONL), tokenizer)
    assert examples.fingerprint == clean.fingerprint or "message keys not read: 'sent'" in examples.summary


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (
            '{"instruction": "A", "input": "B", "output": "C", "system": "S", "history": [["D", "E"]]}',
            {"system_prompt": "unused"},
            "<bos> [INST] S\n\nD [/INST]« E<eos>» [INST] A\n\nB [/INST]« C<eos>»",
        ),
        (
            "question,Answer\nA,B",
            {"prompt_column": "Question", "completion_column": "answer", "system_prompt": "S"},
            "<bos> [INST] S\n\nA [/INST]« B<eos>»",
        ),
        ('[{"content": "A", "prompt": "B", "output": "C"}]', {"text_column": "content"}, "<bos>«A<eos>»"),
        (json.dumps({"data": CHATS[1], "text": "?"}), {"messages_column": "data"}, EXPECTED[1]),
        ('prompt,completion\n if a:,"  b"', {"raw": True}, "<bos> if a:«  b<eos>»"),
        ("prompt,completion\nif a:,    b(1)", {"raw": True}, "<bos>if a:«    b(1)<eos>»"),
        ("Source,wiki\nDate,today\n,\ntext,id\nA,1", {}, "<bos>«A<eos>»"),
        (table([["prompt", "completion"], [CHATS[1][:1], json.dumps(CHATS[1][1:])]]), {}, EXPECTED[1]),
        ('| prompt | completion |\n|:--|---|\n| A \\| C | "B" |\n', {}, '<bos> [INST] A | C [/INST]« "B"<eos>»'),
        (table([["prompt", "completion"], ["A", CHATS[1][1:]]]), {}, f"<bos> [INST] A [/INST]« {CHATS[1][1:]}<eos>»"),
        (
            json.dumps({"prompt": str(CHATS[1][:1]), "completion": str(CHATS[1][1:])}),
            {},
            f"<bos> [INST] {CHATS[1][:1]} [/INST]« {CHATS[1][1:]}<eos>»",
        ),
        ("text\nA, b; c", {}, "<bos>«A, b; c<eos>»"),
        ("text\n“Café”".encode("cp1252"), {"data_encoding": "cp1252"}, "<bos>«“Café”<eos>»"),
    ],
)
def test_other_columns(tmp_path, tokenizer, content, options, expected):
    assert marked(load(write(tmp_path / "data", content), tokenizer, **options), tokenizer) == [expected]


def test_tool_calls_keep_their_own_arguments_in_parquet_and_sharegpt(tmp_path):
    tokenizer = templates.tokenizer_with(tmp_path, templates.GEMMA4)
    calls = [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"y": 2}}]
    user = {"role": "user", "content": "A", "tool_calls": None}
    write(tmp_path / "a", parquet([{"messages": [user, {"role": "assistant", "tool_calls": [c]}]} for c in calls]))
    write(tmp_path / "b", lines([user, {"from": "function_call", "value": json.dumps(call)}] for call in calls))
    expected = [
        f"<bos><turn>user\nA<end>\n<turn>model\n<turn>thought«call:{call}<eos>»" for call in ('f{"x": 1}', 'g{"y": 2}')
    ]
    assert [marked(load(tmp_path / name, tokenizer), tokenizer) for name in "ab"] == [expected, expected]


BAD_FILES = {
    "cut.jsonl": (JSONL + '\n{"prompt": "A", "compl\n' + JSONL, "line 4: the row is not valid JSON"),
    "cut.json": (json.dumps(PAIRS, indent=1)[:-2], "line 9: expected ']' but found the end of the file"),
    "null.json": (json.dumps([*PAIRS, {"prompt": "A", "completion": None}], indent=1), "line 10: completion is null"),
    "wrapped.json": (json.dumps({"a": 1, "rows": [PAIRS[0], 3]}, indent=1), "line 8: a row must be a JSON object"),
    "twice.jsonl": ('{"text": "A", "text": "B"}', "line 1: .*'text' appears twice"),
    "case.jsonl": ('{"text": "A", "Text": "B"}', "line 1: .*differ only in letter case"),
    "array.csv": (
        "prompt,completion\nA,[{'role': 'assistant' 'tool_calls': array([])}]",
        "line 2: .*NumPy's arrays",
    ),
    "hole.jsonl": (JSONL + '{"prompt": "A", "text": "B"}', "line 3: the columns"),
    "nan.jsonl": ('{"prompt": "A", "completion": NaN}', "line 1: completion must be text, but is NaN"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: The text is not valid Unicode"),
    "gsm8k.jsonl": ('{"question": "A", "answer": "B"}', "line 1: .*'question', 'answer'.*--prompt_column"),
    "role.jsonl": (
        lines([[{"role": "narrator", "content": "A"}, *CHATS[0]]]),
        "line 1: In message 1, the role is 'narrator'",
    ),
    "image.jsonl": (lines([[{"role": "user", "content": [{"type": "image"}]}]]), "line 1: .*type 'image'"),
    "silent.jsonl": (lines([CHATS[0], CHATS[0][:1]]), "line 2: there is no assistant message"),
    "comma.csv": (CSV + "A, B,C\n", "line 5: the row has 3 cell"),
    "break.csv": (CSV + "A,B\nand C\n", "line 6: the row has 1 cell"),
    "quote.csv": (CSV + 'A,"B\nC,D\n', "line 5: the row is not valid CSV"),
    "empty.csv": (CSV + "A, \n", "line 5: completion is empty"),
    "unnamed.csv": ("question,answer\nWhich format?,text\nA,B\n", "line 1: the columns .'question', 'answer'."),
    "unnamed.txt": ("question\tanswer\nA?\tB\n", "line 1: the columns .'question', 'answer'."),
    "objects.json": (json.dumps({"prompt": CHATS[0][0], "completion": CHATS[0][1]}), "prompt must be text"),
    "twice.csv": ("text,Text\nA,B\n", "two columns named 'text'"),
    "latin.csv": (CSV.encode("cp1252"), "line 2: the text is not UTF-8.*--data_encoding"),
    "header.csv": ("prompt,completion\n", "has no rows"),
    "null.parquet": (parquet([*PAIRS, {"prompt": "A", "completion": None}]), "row 3: "),
    "cut.parquet": (parquet(PAIRS)[:-20], "truncated or damaged"),
    "cut.gz": (gzip.compress(JSONL.encode())[:-20], "truncated or damaged"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "book.xlsx": (b"PK\x03\x04", "a workbook"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_row_is_named_with_its_file_and_line(tmp_path, tokenizer, name):
    content, complaint = BAD_FILES[name]
    with pytest.raises(UserError, match=f"{name}.*{complaint}"):
        load(write(tmp_path / name, content), tokenizer)


def test_bad_rows_can_be_skipped_and_are_counted(tmp_path, tokenizer):
    path = write(tmp_path / "data.jsonl", JSONL.replace("\n", '\n{"prompt": \n{"prompt": "A"}\n', 1))
    examples = load(path, tokenizer, skip_bad_rows=True)
    assert marked(examples, tokenizer) == EXPECTED
    assert "2 rows skipped as bad (first: line 2: the row is not valid JSON" in examples.summary


def test_a_bad_row_costs_no_pass_over_the_rows_before_it(tmp_path, monkeypatch):
    counted, construct = [], json.JSONDecodeError.__init__

    def watched(error, *arguments):
        construct(error, *arguments)
        counted.append(error.lineno - 1)

    monkeypatch.setattr(json.JSONDecodeError, "__init__", watched)
    rows = list(read_rows(str(write(tmp_path / "data.jsonl", '{"text": "a"}\n{"text" 1}\n' * 100)), DataOptions()))
    assert counted == [0] * 100
    assert "line 200 column 9" in rows[-1].problem


@pytest.mark.parametrize("name", ["tale.txt", "tale.md"])
@pytest.mark.parametrize("text", ["At dawn, we left.\n  By noon, it rained.\n\nThe end", "[Scene 1]\nA room", "Word"])
def test_a_text_file_is_one_text(tmp_path, tokenizer, name, text):
    assert marked(load(write(tmp_path / name, text), tokenizer), tokenizer) == [f"<bos>«{text}<eos>»"]


def test_every_file_of_a_repeated_flag_is_read(tmp_path, tokenizer):
    define_options(values := command_flags(), DataOptions, RunOptions)
    parse_flags(values, [f"--data={write_jsonl(tmp_path, [row], f'{n}.jsonl')}" for n, row in enumerate(PAIRS)])
    assert marked(load_examples(values.data, tokenizer, DataOptions()), tokenizer) == EXPECTED


def test_patterns_folders_and_missing_files(tmp_path, tokenizer):
    for name, rows in {"train-1": PAIRS[1:], "train-0": PAIRS[:1], "test": PAIRS}.items():
        write_jsonl(tmp_path, rows, name)
    assert marked(load(tmp_path / "train-*", tokenizer), tokenizer) == EXPECTED
    with pytest.raises(UserError, match="is a folder"):
        load(tmp_path, tokenizer)
    with pytest.raises(UserError, match="There is no file"):
        load(tmp_path / "other*", tokenizer)


def test_a_url_is_read_through_its_file_system(monkeypatch, tokenizer):
    mock_bucket(monkeypatch).pipe("gs://bucket/data.csv", CSV.encode())
    assert marked(load("gs://bucket/data.csv", tokenizer), tokenizer) == EXPECTED


def test_the_fingerprint_follows_content_but_not_the_date(tmp_path):
    tokenizer, path = templates.tokenizer_with(tmp_path, templates.GRANITE), write_jsonl(tmp_path, PAIRS)
    first, later = load(path, tokenizer), load_examples(str(path), tokenizer, DataOptions(), datetime.date(2026, 9, 1))
    assert "May 09" in marked(first, tokenizer)[0] and "September 01" in marked(later, tokenizer)[0]
    assert first.fingerprint == later.fingerprint
    assert first.fingerprint != load(write_jsonl(tmp_path, PAIRS[::-1]), tokenizer).fingerprint


def test_flags():
    define_options(values := command_flags(), DataOptions, RunOptions)
    parse_flags(values, [])
    assert read_options(values, DataOptions) == DataOptions(max_length=512, packing=True)
    parse_flags(values, ["--nopacking", "--max_length=64", "--prompt_column=q"])
    assert read_options(values, DataOptions) == DataOptions(max_length=64, packing=False, prompt_column="q")
    for bad in ["--max_length=1"], ["--data_encoding=klingon"], ["--chat_template_kwargs=[]"], ["--message_keys=a"]:
        parse_flags(values, bad)
        with pytest.raises(UserError, match=bad[0].partition("=")[0]):
            read_options(values, DataOptions)


CELL = st.text(st.sampled_from('ab ,;|\t"\n\\{[ü\u2028'), min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.booleans())
def test_whatever_python_writes_is_read_back(tmp_path_factory, cells, delimiter, windows):
    folder, header = tmp_path_factory.getbasetemp(), ("prompt", "completion")
    rows = [dict(zip(header, pair, strict=True)) for pair in cells]
    for name, text in {
        "any.csv": table([header, *cells], delimiter=delimiter),
        "any.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "any.json": json.dumps(rows, indent=1),
    }.items():
        path = write(folder / name, text.encode("utf-8-sig" if windows else "utf-8"))
        assert [row.value for row in read_rows(str(path), DataOptions())] == rows


ROW_KEYS = ["messages", "prompt", "completion", "text", "history", "tools"]
KEYS = st.sampled_from([*ROW_KEYS, "role", "content", "weight", "tool_calls", "function", "name", "arguments", "type"])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "user", "assistant", "text", "[1]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.data(), st.sampled_from(list(SAME_FILES)), st.dictionaries(KEYS, VALUES, max_size=3))
def test_damage_is_never_a_traceback(tmp_path_factory, tokenizer, data, name, extra):
    path = write(tmp_path_factory.getbasetemp() / name, SAME_FILES[name])
    content = path.read_bytes()
    at = data.draw(st.integers(0, len(content)))
    for damaged in (
        content[:at] + data.draw(st.binary(max_size=2)) + content[at + data.draw(st.integers(0, 9)) :],
        lines([PAIRS[0] | extra]),
        lines([[CHATS[0][0], CHATS[0][1] | extra]]),
    ):
        try:
            load(write(path, damaged), tokenizer)
        except UserError as error:
            assert name in str(error)
