"""Runs a function in a process that has the real TPU or GPU compiler and no accelerator.

A compiler is installed on first use into a folder of its own, so it never changes the user's environment. A process of
its own lets a compile that hangs or aborts be reported.
"""

import importlib.metadata
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from ..common.cache import COMPILERS, cache_folder
from ..common.child import ChildError, call_in_child
from ..common.errors import UserError
from ..common.files import replacing

type Kind = Literal["cpu", "gpu", "tpu"]

_log = logging.getLogger(__name__)


class CompilerError(Exception):
    """The compiler's process failed or ran out of time."""


class NoCompiler(UserError):
    """The compiler is not here, and cannot be installed."""


def with_compiler[R](
    kind: Kind, function: Callable[..., R], *arguments: Any, time_limit: float = 900, xla_flags: str = ""
) -> R:
    """`function(*arguments)`. The function must be importable, and its arguments and result must pickle."""
    environment = {
        "PYTHONPATH": os.pathsep.join([*filter(None, sys.path), *map(str, _compiler_folders(kind))]),
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # A program for an absent device cannot be loaded again.
        "TPU_SKIP_MDS_QUERY": "1",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        environment["TPU_LOG_DIR"] = scratch
        try:
            return call_in_child(function, *arguments, time_limit=time_limit, environment=environment)
        except ChildError as error:
            raise CompilerError(f"The {kind.upper()} compiler failed: {error}\n{error.log}".strip()) from error


def _compiler_folders(kind: Kind) -> list[Path]:
    """None if this environment has the compiler already."""
    version = importlib.metadata.version("jaxlib")
    if kind == "gpu" and version.startswith("0.11."):  # Its CUDA plugin carries no descriptions of GPUs.
        raise NoCompiler(f"Compiling for a GPU that is not here needs JAX 0.12 or newer, not {version}; upgrade jax")
    if kind == "cpu" or importlib.util.find_spec("libtpu" if kind == "tpu" else "jax_cuda13_plugin"):
        return []
    folder = cache_folder() / COMPILERS / f"{kind}-{version}-{sys.implementation.cache_tag}"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                _install(_requirements(kind, version), folder)
    except OSError as error:
        raise UserError(
            f"Cannot install the {kind.upper()} compiler: {error}. PAGEDMOE_CACHE moves its folder"
        ) from error
    return [folder]


def _requirements(kind: Kind, version: str) -> list[str]:
    if kind == "tpu":
        return [next(line for line in importlib.metadata.requires("jax") or () if "libtpu" in line).partition(";")[0]]
    # Compiling needs none of the libraries that make up most of jax[cuda13].
    return [f"jax-cuda13-plugin=={version}", "nvidia-cuda-nvcc==13.*", "nvidia-cuda-runtime==13.*", "nvidia-nvvm==13.*"]


def _install(requirements: list[str], folder: Path) -> None:
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install", "--no-compile"]
    elif uv := shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", sys.executable]
    else:
        raise NoCompiler(f"Installing {requirements[0]} needs pip or uv; run `python -m ensurepip`")
    _log.info("Installing %s into %s, once", requirements[0], folder)
    with replacing(folder) as target:
        process = subprocess.run([*installer, "--target", str(target), *requirements], capture_output=True, text=True)
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2]
            raise NoCompiler(f"Cannot install {requirements[0]} ({cause}); it needs a package index and x86-64 Linux")
