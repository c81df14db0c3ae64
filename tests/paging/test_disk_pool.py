import os
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.common.errors import UserError
from pagedmoe.compare.check.disk import disk_rate
from pagedmoe.paging.disk.mesh_pool import MeshPool
from pagedmoe.paging.disk.pool import ALIGNMENT, DiskPool
from pagedmoe.paging.disk.row_file import RowFile

ROWS = 12
_INDICES = st.lists(st.integers(0, ROWS - 1), max_size=ROWS)


def opened(read, cached=3):
    pool = DiskPool((ROWS, 5), np.uint16, cached)
    pool.open(read)
    return pool


def numbered(index, row):
    row.view(np.uint16)[:] = index


def copied(pool, indices):
    targets = np.full((len(indices), 5), 99, np.uint16)
    pool.copy(indices, list(targets))
    return targets[:, -1].tolist()


@given(st.integers(1, ROWS), st.lists(st.tuples(_INDICES, _INDICES), max_size=8))
def test_whatever_is_expected_the_rows_are_those_asked_for(cached, calls):
    pool = opened(numbered, cached)
    for expected, asked in calls:
        pool.expect(expected)
        assert copied(pool, asked) == asked
    assert pool.row(7).tolist() == [7] * 5


def test_a_row_is_read_once_while_it_stays_and_the_least_recently_used_leaves():
    reads = []
    pool = opened(lambda index, row: (reads.append(index), numbered(index, row)))
    for indices in ([0], [1], [2], [0], [3], [0, 2], [1]):
        pool.expect(indices)
        copied(pool, indices)
    assert reads == [0, 1, 2, 3, 1] and pool.bytes_read == 5 * 10


def test_expected_rows_are_read_together_before_they_are_asked_for():
    together = threading.Barrier(4, timeout=30)
    pool = opened(lambda index, row: (together.wait(), numbered(index, row)))
    pool.expect([4, 5, 6])
    together.wait()
    assert copied(pool, [6, 4, 5]) == [6, 4, 5]


def test_a_read_that_failed_is_never_served_and_is_tried_again():
    failures = [UserError("once")]

    def read(index, row):
        if failures:
            raise failures.pop()
        numbered(index, row)

    pool = opened(read)
    with pytest.raises(UserError, match="once"):
        copied(pool, [3])
    assert copied(pool, [3, 1, 2, 0]) == [3, 1, 2, 0]


@pytest.mark.parametrize("fetch", [copied, lambda pool, indices: [pool.row(index)[-1] for index in indices]])
def test_devices_read_their_own_rows_and_outlive_a_failure_which_stays(fetch):
    def read(index, row):
        if index == 105:
            raise UserError("a file")
        numbered(index, row)

    pool = MeshPool([DiskPool((ROWS, 5), np.uint16, 3) for _ in range(2)], ("expert",), shares_memory=True)
    pool.open(read, {0: 20, 1: 100})
    assert (fetch(pool, [1, 2]), fetch(pool, [ROWS + 1])) == ([21, 22], [101]) and pool.bytes_read == 3 * 10
    pool.check()
    assert fetch(pool, [ROWS + 5]) == [0]
    for _ in range(2):
        with pytest.raises(UserError, match="a file"):
            pool.check()


@pytest.fixture
def path(tmp_path):
    np.arange(ROWS, dtype=np.uint16).repeat(ALIGNMENT // 2).tofile(tmp_path / "rows")
    os.utime(tmp_path / "rows", (1, 1))
    return tmp_path / "rows"


def test_a_file_that_is_removed_can_still_be_read(path):
    pool = opened(RowFile(path).read)
    path.unlink()
    assert copied(pool, [11, 0]) == [11, 0]


@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 100), lambda path: path.write_bytes(bytes(ROWS * ALIGNMENT))]
)
def test_a_file_that_changes_is_named(path, change):
    pool = opened(RowFile(path).read)
    change(path)
    with pytest.raises(UserError, match=f"{path} changed"):
        copied(pool, [0])


def test_a_disk_that_fails_is_named(path, monkeypatch):
    def fail(*_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(UserError, match=f"{path}: Input/output error"):
        copied(opened(RowFile(path).read), [0])


def test_timing_the_disk_leaves_nothing_and_names_a_folder_that_cannot_be_written(path):
    assert disk_rate(path.parent) > 0 and list(path.parent.iterdir()) == [path]
    with pytest.raises(UserError, match=f"Cannot time the disk of {path}"):
        disk_rate(path)
