"""What NVIDIA's assembler says of each Mosaic GPU kernel that it builds."""

import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

_REPORT = re.compile(
    r"entry function '(\w+?)_mosaic_gpu_kernel\w*' for '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)


class BuiltKernel(NamedTuple):
    name: str
    architecture: str  # Such as `sm_86`.
    spill_bytes: int  # Stored by each thread.
    registers: int  # Of each thread.


def built_kernels[R](compile_program: Callable[[], R]) -> tuple[R, list[BuiltKernel]]:
    """The function's result, and the kernels that it built. One that this process has built before is left out."""
    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"):
        result, log = with_output(compile_program)
    found = _REPORT.findall(log)
    return result, [BuiltKernel(name, built_for, int(spills), int(used)) for name, built_for, spills, used in found]


def with_output[R](action: Callable[[], R]) -> tuple[R, str]:
    """The result of `action`, and what it wrote to the standard output, from Python or from C++."""
    with tempfile.TemporaryFile("w+") as log:
        sys.stdout.flush()
        stdout = os.dup(1)
        os.dup2(log.fileno(), 1)
        try:
            result = action()
        finally:
            sys.stdout.flush()
            ctypes.CDLL(None).fflush(None)
            os.dup2(stdout, 1)
            os.close(stdout)
        log.seek(0)
        return result, log.read()
