"""Length limits, packing and batches."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.common.errors import UserError
from pagedmoe.train.data import DataOptions, batches, preview, steps_per_epoch
from pagedmoe.train.data.packing import pack
from support import templates
from support.data_files import load, marked, write_jsonl

BOS, EOS = 256, 257


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return templates.tokenizer_with(tmp_path_factory.mktemp("tokenizer"))


def pairs(folder, *texts):
    return write_jsonl(folder, [dict(zip(("prompt", "completion"), text.split("|"), strict=True)) for text in texts])


def test_a_packed_batch(tmp_path, tokenizer):
    options = {"raw": True, "max_length": 10}
    examples = load(pairs(tmp_path, "a|bc", "d|e"), tokenizer, **options)
    [batch] = batches(examples, DataOptions(**options), batch_size=2, seed=None)
    a, b, c, d, e = b"abcde"
    expected = {
        "tokens": [BOS, a, b, c, EOS, BOS, d, e, EOS, 0],
        "targets": [a, b, c, EOS, 0, d, e, EOS, 0, 0],
        "weights": [0, 1, 1, 1, 0, 0, 1, 1, 0, 0],
        "segment_ids": [1, 1, 1, 1, 1, 2, 2, 2, 2, 0],
        "positions": [0, 1, 2, 3, 4, 0, 1, 2, 3, 0],
    }
    assert {name: array.tolist() for name, array in batch._asdict().items()} == {
        name: [row, [0] * 10] for name, row in expected.items()
    }
    assert [array.dtype for array in batch] == [np.int32, np.int32, np.float32, np.int32, np.int32]


def test_epochs_are_reshuffled_and_a_step_depends_only_on_its_number(tmp_path, tokenizer):
    options = {"raw": True, "max_length": 8, "packing": False}
    examples = load(pairs(tmp_path, *(f"{letter}|x" for letter in "abcdefghij")), tokenizer, **options)

    def letters(seed, steps):
        dataset = batches(examples, DataOptions(**options), 4, seed)
        return bytes(np.concatenate([dataset[step].tokens[:, 1] for step in steps]).tolist())

    run = letters(0, range(5))
    assert bytes(sorted(run[:10])) == bytes(sorted(run[10:])) == b"abcdefghij"
    assert len({run[:10], run[10:], letters(-1, range(5))[:10], b"abcdefghij"}) == 4
    assert letters(0, [4, 2]) == run[16:] + run[8:12]
    assert letters(None, range(steps_per_epoch(examples, 4))) == b"abcdefghij\0\0"


def test_a_file_smaller_than_a_batch_fills_it(tmp_path, tokenizer):
    examples = load(pairs(tmp_path, "a|b"), tokenizer, raw=True)
    assert batches(examples, DataOptions(), 3, seed=0)[7].weights.sum(axis=1).tolist() == [2, 2, 2]


@given(st.lists(st.integers(1, 16), max_size=40))
def test_packing_loses_nothing_and_leaves_no_two_sequences_that_fit_in_one(lengths):
    sequences = pack(lengths, 16)
    assert sorted(index for sequence in sequences for index in sequence) == list(range(len(lengths)))
    sizes = sorted(sum(lengths[index] for index in sequence) for sequence in sequences)
    assert all(size <= 16 for size in sizes)
    assert len(sizes) < 2 or sizes[0] + sizes[1] > 16


def test_long_rows_are_cut_or_left_out_and_counted(tmp_path, tokenizer):
    path = pairs(tmp_path, "ab|cd", "abcde|f", "ab|cdef", "abcdefg|h")
    examples = load(path, tokenizer, raw=True, max_length=6)
    assert marked(examples, tokenizer) == ["<bos>ab«cd<eos>»", "<bos>ab«cde»"]
    assert examples.summary == (
        f"{path}: 2 examples in 2 sequences, 12 tokens of which 6 carry loss; "
        "2 rows left out because the prompt fills --max_length (first: line 2); "
        "1 row cut at --max_length (first: line 3)"
    )
    with pytest.raises(UserError, match=r"No token .* carries loss.*--max_length=3.*10 tokens"):
        load(path, tokenizer, raw=True, max_length=3)


@given(st.text("abc", min_size=1, max_size=30), st.integers(2, 12))
def test_long_text_trains_every_token_once(tmp_path_factory, tokenizer, text, max_length):
    examples = load(write_jsonl(tmp_path_factory.getbasetemp(), [{"text": text}]), tokenizer, max_length=max_length)
    assert [token for ids, trained in examples.items for token in ids[trained]] == [*text.encode(), EOS]
    assert max(len(item.ids) for item in examples.items) <= max_length
    assert not examples.remarks


def test_the_preview_shows_the_mask_and_counts(tmp_path, tokenizer):
    text = preview(load(pairs(tmp_path, "Hi|Yo"), tokenizer, max_length=50), tokenizer, DataOptions(max_length=50))
    assert "<bos><turn>user\nHi<end>\n<turn>assistant\n[[Yo<end>]]\n" in text
    assert "26 tokens of which 3 carry loss" in text and "52% full" in text


def test_checking_data_needs_no_jax():
    check = "import sys, pagedmoe.train.data; assert not {'jax', 'grain', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
