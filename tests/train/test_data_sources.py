"""Hub datasets, weights, held-out rows, the cache of tokens, and reading a file in pieces."""

import collections
import csv
import datetime
import errno
import io
import json
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagedmoe.common import cache as shared_cache
from pagedmoe.common.errors import UserError
from pagedmoe.train.data import DataOptions, Purpose, Reading, batches, cache, load_examples, open_sources, text
from pagedmoe.train.data.files import read_rows
from pagedmoe.train.data.findings import DataFindings
from pagedmoe.train.data.json_rows import json_rows
from support import templates
from support.data_files import DATE, marked, write_jsonl
from support.hub import stand_in_hub

RAW = DataOptions(raw=True, max_length=16, packing=False)
CARD = """---
configs:
- config_name: short
  default: true
  data_files:
  - {split: train, path: short/train-*}
  - {split: test, path: [short/held.jsonl]}
- config_name: long
  data_dir: long
---
# A card
"""


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return templates.tokenizer_with(tmp_path_factory.mktemp("tokenizer"))


def rows(letter, count):
    return [{"prompt": f"{letter}{n}", "completion": "x"} for n in range(count)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = {"short/train-0": "a", "short/train-1": "b", "short/held": "c", "long/my_train": "d", "long/dev": "e"}
    for name, letter in files.items():
        (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(tmp_path / "repo", [{"text": letter}], f"{name}.jsonl")
    (tmp_path / "repo/README.md").write_text(CARD)
    with stand_in_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.first = hub.publish("datasets/owner/set", tmp_path / "repo", "v1")
        yield hub


def letters(name, **options):
    [source] = open_sources(name, **options)
    return "".join(row.value["text"] for row in source.rows(DataOptions(), DataFindings(), False))


def test_a_hub_dataset_by_config_and_split_downloads_only_that_and_then_needs_no_network(hub):
    assert letters("owner/set") == "ab"
    assert not [path for path in hub.requests if "held" in path or "long" in path]
    assert letters("owner/set", held_out=True) == letters("owner/set,split=test") == "c"
    assert (letters("owner/set,config=long"), letters("owner/set, config=long", held_out=True)) == ("d", "e")
    hub.reachable = False
    assert letters("owner/set") == "ab"


def test_a_revision_is_pinned_for_a_resume(hub, tmp_path):
    write_jsonl(tmp_path / "repo", [{"text": "z"}], "short/train-1.jsonl")
    hub.publish("datasets/owner/set", tmp_path / "repo")
    [source] = open_sources("owner/set,revision=v1,weight=2")
    assert source.pinned == f"owner/set,config=short,split=train,revision={hub.first},weight=2"
    assert (letters("owner/set"), letters("owner/set", earlier=[source.pinned])) == ("az", "ab")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/set,config=wide", "no config 'wide'; it has 'short', 'long'"),
        ("owner/set,split=dev", "no split 'dev'; it has 'train', 'test'"),
        ("owner/set,revision=v9", "no revision v9"),
        ("owner/absent", "no file or hub dataset owner/absent"),
        ("owner/set,spilt=test", "takes config=, split=, revision=, weight="),
        ("owner/set,weight=0", "above 0"),
        ("rows.jsonl,split=test", "split is for a hub dataset"),
        ("data/absent.jsonl", "There is no file"),
    ],
)
def test_a_bad_source_is_named(name, words, hub):
    with pytest.raises(UserError, match=words):
        letters(name)


def test_weights_set_the_shares_whatever_the_sizes(tmp_path, tokenizer):
    few, many = write_jsonl(tmp_path, rows("a", 3), "few.jsonl"), write_jsonl(tmp_path, rows("b", 10), "many.jsonl")
    examples = load_examples([f"{few},weight=3", str(many)], tokenizer, RAW)
    seen = collections.Counter(
        bytes(row[1:3].tolist()) for step in range(10) for row in batches(examples, RAW, 4, 0)[step].tokens
    )
    assert seen == {f"a{n}".encode(): 10 for n in range(3)} | {f"b{n}".encode(): 1 for n in range(10)}
    assert f"75.0% of the steps take the 3 of {few}" in examples.summary
    others = [f"{few},weight=2", str(many)], [str(few), str(many)]
    assert examples.fingerprint not in [load_examples(data, tokenizer, RAW).fingerprint for data in others]


@settings(max_examples=20)
@given(st.lists(st.integers(0, 30), min_size=20, max_size=40).filter(lambda x: len(set(x)) > 12), st.randoms())
def test_held_out_rows_share_no_prompt_with_the_rest_in_any_order(tokenizer, numbers, random):
    def divided(data):
        examples = load_examples(data, tokenizer, DataOptions(raw=True, max_length=32), purpose=Purpose(1, 0.25))
        assert sorted(x for sequence in examples.sequences for x in sequence) == list(range(len(examples)))
        return [sorted(marked(part, tokenizer)) for part in (examples, examples.held_out)]

    data = [{"prompt": f"{number}:", "completion": str(index)} for index, number in enumerate(numbers)]
    trained, held = divided(data)
    assert sorted(trained + held) == sorted(f"<bos>{row['prompt']}«{row['completion']}<eos>»" for row in data)
    assert {x.partition(":")[0] for x in trained}.isdisjoint(x.partition(":")[0] for x in held)
    assert len(held) >= round(len(data) / 4) and divided(random.sample(data, len(data))) == [trained, held]


def test_cached_tokens_are_read_once_until_something_changes(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    path, purpose = write_jsonl(tmp_path, [*rows("a", 9), {"prompt": "long", "completion": "y" * 20}]), Purpose(1, 0.2)

    def read(options=RAW, date=DATE):
        count = []
        examples = Reading(tokenizer, options, date, lambda: count.append(1)).cached(open_sources(path), purpose)
        held = examples.held_out
        return len(count), (examples.summary, examples.fingerprint, marked(examples, tokenizer), held.row(1))

    fresh = load_examples(path, tokenizer, RAW, purpose=purpose)
    expected = fresh.summary, fresh.fingerprint, marked(fresh, tokenizer), fresh.held_out.row(1)
    assert (read(), read(), read(date=DATE + datetime.timedelta(1))) == ((10, expected), (0, expected), (0, expected))
    [entry] = shared_cache.entries(tmp_path)
    (entry.path / "ids").write_bytes(b"cut")
    assert (read(), read()) == ((10, expected), (0, expected))
    assert read(DataOptions(raw=True, max_length=12))[0] == 10
    path.write_text(path.read_text().replace("x", "z"))
    assert read()[1][1] != fresh.fingerprint


def test_a_cache_that_cannot_be_written_leaves_the_tokens_in_memory(tmp_path, tokenizer, monkeypatch, caplog):
    path = write_jsonl(tmp_path, rows("a", 2))
    monkeypatch.setattr(cache, "cache_folder", lambda: path)
    assert len(Reading(tokenizer, RAW).cached(open_sources(path), Purpose())) == 2 and "in memory" in caplog.text


def test_a_full_disk_leaves_the_tokens_in_memory_and_nothing_in_the_cache(tmp_path, tokenizer, monkeypatch, caplog):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(np, "save", no_room)
    path = write_jsonl(tmp_path, rows("a", 9))
    examples, fresh = Reading(tokenizer, RAW).cached(open_sources(path), Purpose()), load_examples(path, tokenizer, RAW)
    assert (examples.summary, marked(examples, tokenizer)) == (fresh.summary, marked(fresh, tokenizer))
    assert "(No space left on device); set PAGEDMOE_CACHE" in caplog.text
    assert not list((tmp_path / shared_cache.TOKENS).iterdir())


@pytest.mark.parametrize("form", ["jsonl", "json", "csv"])
def test_a_large_file_is_never_whole_in_memory(form, tmp_path):
    cell, path = "word " * 2000, tmp_path / f"large.{form}"
    lines = [json.dumps({"text": cell})] * 3000
    path.write_text(
        {"jsonl": "\n".join(lines), "json": f"[{','.join(lines)}]", "csv": "text\n" + f"{cell}\n" * 3000}[form]
    )
    tracemalloc.start()
    count = sum(row.value == {"text": cell} for row in read_rows(str(path), DataOptions()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < path.stat().st_size / 2


WORDS = st.lists(st.text('ab"\n\r,é😀 ', max_size=8), min_size=1, max_size=6)


@given(WORDS, st.sampled_from(["lines", "broken", "array", "indented", "wrapped"]), st.integers(1, 9))
def test_json_in_pieces_of_any_size_gives_the_same_rows(words, form, size):
    values = [{"text": word, "n": 12.5} for word in words]
    whole = {
        "lines": "\n".join(map(json.dumps, values)),
        "broken": "\n".join(json.dumps(value)[: -(index % 2 * 5) or None] for index, value in enumerate(values)),
        "array": json.dumps(values),
        "indented": json.dumps(values, indent=1),
        "wrapped": json.dumps({"version": 100, "data": values}) + "\n" * 12,
    }[form]
    pieces = [whole[start : start + size] for start in range(0, len(whole), size)]
    found, expected = (list(json_rows(each, "f", DataOptions(), DataFindings())) for each in (pieces, [whole]))
    assert found == expected and [row.value for row in found if not row.problem] == values[:: 1 + (form == "broken")]


@given(WORDS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.integers(4, 9))
def test_text_in_pieces_of_any_size_gives_the_same_lines(words, encoding, size):
    csv.writer(written := io.StringIO()).writerows([["text"], *([word] for word in words)])
    expected = written.getvalue().replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "PIECE_BYTES", size)
        patch.setattr(text, "HEAD_CHARACTERS", 1)
        file = text.TextFile(text.decoded(io.BytesIO(written.getvalue().encode(encoding)), "f", None))
        assert list(file.lines()) == list(io.StringIO(expected))


def test_rows_in_memory_equal_their_file(tmp_path, tokenizer):
    data = [{"prompt": "a", "completion": np.int64(4)}]
    given_rows, file = iter(data), write_jsonl(tmp_path, [{"prompt": "a", "completion": 4}])
    assert load_examples(given_rows, tokenizer, RAW).fingerprint == load_examples(file, tokenizer, RAW).fingerprint
    with pytest.raises(UserError, match="to_dict"):
        load_examples({"prompt": ["a"], "completion": ["b"]}, tokenizer, RAW)
