"""A cached file that is damaged is made again, once."""

import errno
import logging
import os
import shutil
import subprocess
import uuid
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.common import checksums
from pagedmoe.kernels.native import library
from pagedmoe.models.machine.device import configure_jax

DAMAGES = {
    "cut": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "flipped": lambda content: content[:-9] + bytes([content[-9] ^ 4]) + content[-8:],
}


@given(st.binary(max_size=40), st.data())
def test_a_seal_shows_any_flipped_bit_or_cut(content, data):
    stored = checksums.sealed(content)
    assert checksums.unsealed(stored) == content
    at, bit = data.draw(st.integers(0, len(stored) - 1)), data.draw(st.integers(0, 7))
    for damaged in stored[:at], stored[:at] + bytes([stored[at] ^ 1 << bit]) + stored[at + 1 :]:
        with pytest.raises(ValueError, match="checksum"):
            checksums.unsealed(damaged)


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no compiler")
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_native_library_is_built_again_once(damage, tmp_path, monkeypatch):
    """With one small function in place of the kernels, which take long to build."""
    (tmp_path / "op").mkdir()
    (tmp_path / "op/native.cc").write_text('extern "C" int answer() { return 42; }')
    builds, run = [], subprocess.run
    monkeypatch.setattr(library, "_OPS", tmp_path)
    monkeypatch.setattr(library, "_loaded", [])
    monkeypatch.setattr(subprocess, "run", lambda *arguments, **options: builds.append(1) or run(*arguments, **options))
    library.load.__wrapped__("portable", tmp_path / "first")
    (path,) = shutil.copytree(tmp_path / "first", tmp_path / "second").iterdir()  # The first is mapped into memory.
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    for _ in range(2):
        library.load.__wrapped__("portable", path.parent)
        assert (library.loaded().answer(), len(builds), len(os.listdir(path.parent))) == (42, 2, 1)


class Program:
    """One that no other test has compiled."""

    def __init__(self):
        configure_jax()
        self.name = f"f{uuid.uuid4().hex}"

    def start(self):
        def function(x):
            return x + 1

        function.__name__ = self.name
        with warnings.catch_warnings(action="error"):
            assert jax.jit(function)(np.int32(2)) == 3

    def files(self):
        return list(Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"*{self.name}*"))


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_program_is_compiled_again_once(damage, caplog):
    program = Program()
    program.start()
    (path,) = program.files()
    path.write_bytes(damaged := DAMAGES[damage](path.read_bytes()))
    with caplog.at_level(logging.INFO, "pagedmoe"):
        program.start()
        repaired = path.read_bytes()
        program.start()
    assert caplog.text.count("is damaged") == 1 and damaged != repaired == path.read_bytes()


def test_a_full_disk_leaves_no_half_of_a_program_and_is_told_once(monkeypatch, caplog):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(epath.Path()), "write_bytes", write_half)
    for program in Program(), Program():
        program.start()
        assert program.files() == []
    assert caplog.text.count("No space left") == 1
