"""Streamed text against decoding all the tokens at once."""

import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.models.hf.tokenizer import Tokenizer
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve import SamplingParams, Token
from pagedmoe.serve.http.logprobs import LogprobWriter
from pagedmoe.serve.text.grammar import Grammars
from pagedmoe.serve.text.stream import TextStream
from pagedmoe.serve.text.vocabulary import Vocabulary

WORDS = ["▁", "a", "b", "▁a", "ab", "▁ab", "ba"]
DECODERS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]
# As Mixtral's: words with a sign for the space before them, and bytes for the rest.
DEFINITION = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    "decoder": {"type": "Sequence", "decoders": DECODERS},
    "model": {
        "type": "BPE",
        "byte_fallback": True,
        "vocab": {name: n for n, name in enumerate([*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS, "</s>"])},
        "merges": [["▁", "a"], ["a", "b"], ["▁a", "b"], ["b", "a"]],
    },
}
PIECES = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(DEFINITION)), None, {"eos_token": "</s>"}, ())


def streamed(tokenizer, ids, **params):
    stream, text = TextStream(Vocabulary(tokenizer), SamplingParams(**params)), ""
    for token in ids:
        text += stream.add(token)
        if stream.stop_string:
            break
    return text + stream.finish()


@pytest.fixture(scope="module")
def byte_level(chat_model):
    return open_model(str(chat_model)).tokenizer


@given(ids=st.lists(st.integers(0, 263) | st.sampled_from([*"é😀".encode()])), skip=st.booleans())
def test_any_byte_level_tokens_give_the_tokenizers_text(byte_level, ids, skip):
    assert streamed(byte_level, ids, skip_special_tokens=skip) == byte_level.decode(ids, skip_special_tokens=skip)


@given(
    text=st.text("ab é😀", max_size=20),
    stops=st.lists(st.text("ab é", min_size=1, max_size=4), max_size=3),
    keep=st.booleans(),
)
def test_text_ends_at_the_first_stop_string_to_be_completed(text, stops, keep):
    ids, text = PIECES.encode(f"b{text}"), f" b{text}"  # The space that continues a prompt is kept.
    expected = text
    for end in range(len(text), 0, -1):
        if ended := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep else end - max(ended)]
    assert streamed(PIECES, ids, stop=stops, include_stop_str_in_output=keep) == expected


@given(st.lists(st.integers(256, 262)))
def test_an_answer_of_its_own_begins_as_the_tokenizer_decodes_it(ids):
    assert streamed(PIECES, ids, starts_text=True) == PIECES.decode(ids)


def test_a_byte_level_answer_keeps_its_first_space(byte_level):
    assert streamed(byte_level, [*b" a"], starts_text=True) == " a"


def test_a_stray_byte_after_a_whole_character_is_replaced():
    """The tokenizer's own stream raises an error here, as it would take the é back."""
    assert streamed(PIECES, [0xC3, 0xA9, 0xFF, 257, 0xC3]) == "é\ufffda\ufffd"


def test_text_that_a_grammar_forces_gets_no_space_before_it():
    matcher, ids = Grammars(Vocabulary(PIECES), PIECES.size).compile('start: "ab abé"'), []
    while not PIECES.stop_ids & set(ids):
        mask = np.full(9, -1, np.int32)
        matcher.fill_mask(mask)
        ids.append(int(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))[-1]))
        matcher.accept(ids[-1])
    assert streamed(PIECES, ids[:-1]) == "ab abé"


def test_minus_infinity_and_parts_of_characters_make_valid_json():
    token = Token(0xC3, float("-inf"), ((0xA9, -1.0), (257, float("-inf"))))
    writer = LogprobWriter(Vocabulary(PIECES), as_ids=False)
    written = json.loads(
        json.dumps([writer.for_chat([token]), writer.for_completion(None, [token], [0])], allow_nan=False)
    )
    assert written[0]["content"][0]["bytes"] == [0xC3]
    assert written[1]["top_logprobs"] == [{"bytes:\\xa9": -1, "a": -9999, "bytes:\\xc3": -9999}]
