"""The trace file against its specification in docs/reference/policies.md."""

import json
import struct

import numpy as np
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.paging.trace import TraceWriter, read_trace

HEADER = {"format": "pagedmoe routing trace", "version": 1, "model": "tiny", "experts": 3}
# Two layers and one choice: a prefill of two tokens, then a decode step.
PREFILL = struct.pack("<4I4H12f", 2, 2, 1, 0, *[2, 0, 1, 1], *range(12))
DECODE = struct.pack("<4I2H6f", 2, 1, 1, 1, *[0, 2], *range(6))


def file_bytes(*steps, **changes):
    return json.dumps(HEADER | changes).encode() + b"\n" + b"".join(steps)


def test_each_step_is_in_the_file_before_it_is_closed(tmp_path):
    writer = TraceWriter(tmp_path / "trace", "tiny", 3)
    writer.add(np.array([2, 0, 1, 1]).reshape(2, 2, 1), np.arange(12.0).reshape(2, 2, 3), decoding=False)
    writer.add(np.zeros((2, 0, 1), int), np.zeros((2, 0, 3)), decoding=True)
    writer.add(np.array([0, 2]).reshape(2, 1, 1), np.arange(6.0).reshape(2, 1, 3), decoding=True)
    assert (tmp_path / "trace").read_bytes() == file_bytes(PREFILL, DECODE)
    writer.close()


@pytest.mark.parametrize("cut", [0, 7, 16, len(DECODE) - 1])
def test_whole_steps_are_read(tmp_path, cut):
    (tmp_path / "trace").write_bytes(file_bytes(PREFILL, DECODE, DECODE[:cut], later_key=1))
    trace = read_trace(tmp_path / "trace")
    assert (trace.model, trace.layers, trace.experts, trace.top_k) == ("tiny", 2, 3, 1)
    assert [step.decoding for step in trace.steps] == [False, True]
    assert trace.steps[0].expert_ids.tolist() == [[[2], [0]], [[1], [1]]]
    assert trace.steps[1].logits.tolist() == [[[0, 1, 2]], [[3, 4, 5]]]
    assert trace.decode_uses().tolist() == [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not a routing trace"),
        (b"\x93NUMPY\x01\x00", "not a routing trace"),
        (file_bytes(DECODE, experts="many"), "not a routing trace"),
        (file_bytes(DECODE, version=2), "version 2"),
        (file_bytes(), "no steps"),
        (file_bytes(DECODE, bytes(16)), "damaged at step 1"),
        (file_bytes(struct.pack("<4IH3f", 1, 1, 1, 1, 3, 0, 0, 0)), "damaged at step 0"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, words):
    (tmp_path / "trace").write_bytes(content)
    with pytest.raises(UserError, match=words):
        read_trace(tmp_path / "trace")


def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"Cannot write .* No such file"):
        TraceWriter(tmp_path / "absent" / "trace", "tiny", 3)
