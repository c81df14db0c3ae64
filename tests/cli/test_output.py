"""Results that their destination cannot take."""

import os
import subprocess
import sys

import pytest


def run_into(stdout):
    command = [sys.executable, "-P", "-m", "pagedmoe.cli.main", "plan", "--model=qwen3-8b", "--platform=cpu", "--json"]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="Only Linux has a device that is always full")
def test_a_full_disk_gets_one_line():
    with open("/dev/full", "w") as full:
        result = run_into(full)
    assert result.returncode == 1
    assert result.stderr == "pagedmoe: Cannot write the output (No space left on device); make room\n"


def test_a_reader_that_has_gone_is_no_error_to_report():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        result = run_into(pipe)
    assert (result.returncode, result.stderr) == (141, "")


def test_a_command_with_tables_runs_with_no_stdout():
    command = ["sh", "-c", '"$0" -P -m pagedmoe.cli.main plan --model=qwen3-8b --platform=cpu >&-', sys.executable]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (0, "")
