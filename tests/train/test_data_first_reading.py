"""A run that the first release began resumes with the examples that it began with."""

import json

import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.train.data import DataOptions, is_first_reading, load_examples
from support.data_files import DATE
from support.reread_files import OPTIONS, TEMPLATES, described, write_files
from support.tiny import FIXTURES

RELEASED = json.loads((FIXTURES / "first_reading.json").read_text())


@pytest.mark.parametrize("template", TEMPLATES)
def test_files_are_read_as_when_the_run_began(tmp_path, template):
    (tokenizer, pattern), options, released = (
        write_files(tmp_path, template),
        DataOptions(**OPTIONS),
        RELEASED[template],
    )
    assert described(load_examples(pattern, tokenizer, options, DATE, resumes=released["fingerprint"])) == released
    new = load_examples(pattern, tokenizer, options, DATE)
    assert described(new)["crc"] != released["crc"] and not is_first_reading(new.fingerprint)
    assert described(load_examples(pattern, tokenizer, options, DATE, resumes=new.fingerprint)) == described(new)


def test_it_keeps_to_the_last_of_a_repeated_flag_and_says_so(tmp_path):
    (tokenizer, pattern), released = write_files(tmp_path, "QWEN3"), RELEASED["QWEN3"]
    examples = load_examples(
        ["more.csv", pattern], tokenizer, DataOptions(**OPTIONS), DATE, resumes=released["fingerprint"]
    )
    assert described(examples) == released
    assert "not read: more.csv, which the run began without" in examples.summary


def test_a_flag_that_it_would_ignore_is_refused(tmp_path):
    tokenizer, pattern = write_files(tmp_path, "QWEN3")
    with pytest.raises(UserError, match="began without --context_columns"):
        load_examples(pattern, tokenizer, DataOptions(context_columns="x"), resumes=RELEASED["QWEN3"]["fingerprint"])
