"""Builds the native kernels for this CPU on first use, and registers them with XLA. Installing needs no compiler."""

import contextlib
import ctypes
import functools
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib.version

from ...common import checksums

_OPS = Path(__file__).parents[1]
_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "fma", "f16c")

# Best first, each with the features that it needs, as Linux names them.
INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "avx512_bf16"),
    "avx512": _AVX512,
    "avx2": ("avx2", "fma", "f16c"),
    "portable": (),
}
# The integer dot instruction of each. It changes no bit of a result, and only a CPU's best set is built with it.
_VNNI = {"avx512_bf16": "avx512_vnni", "avx512": "avx512_vnni", "avx2": "avx_vnni"}

_log = logging.getLogger(__name__)
_loaded: list[ctypes.CDLL] = []


class BuildError(Exception):
    """Says why there are no native kernels."""


def cpu_features() -> set[str]:
    """As Linux names them. Other systems give none."""
    info = Path("/proc/cpuinfo")
    found = re.search(r"^(?:flags|Features)\s*:(.*)", info.read_text(), re.MULTILINE) if info.exists() else None
    return set(found[1].split()) if found else set()


def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first."""
    features = cpu_features()
    return [name for name, needed in INSTRUCTION_SETS.items() if features.issuperset(needed)]


@functools.cache
def load(instruction_set: str, folder: Path) -> None:
    """Registers the kernels, building them in `folder` if they are not there. A process can load one set only."""
    sources = sorted(_OPS.rglob("*.cc"))
    options = ["-std=c++17", "-O2", "-DNDEBUG", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-w"]
    vnni = cpu_features() & {_VNNI.get(instruction_set)} if instruction_set == instruction_sets()[0] else ()
    options += [f"-m{feature.replace('_', '')}" for feature in (*INSTRUCTION_SETS[instruction_set], *vnni)]
    text = "".join(file.read_text() for file in (*sources, *sorted(_OPS.glob("native/*.h"))))
    key = repr((text, options, jaxlib.version.__version__, platform.machine(), platform.libc_ver()))
    stem = folder / f"{instruction_set}-{checksums.of_bytes(key.encode())[:16]}"
    try:
        library = ctypes.CDLL(str(_find_sound(stem) or _build(sources, options, stem)))
    except OSError as error:
        raise BuildError(f"cannot build or load the kernels in {folder}: {error}") from error
    for name in re.findall(r"XLA_FFI_DEFINE_HANDLER_SYMBOL\(\s*(\w+)", text):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    _loaded.append(library)


def loaded() -> ctypes.CDLL | None:
    """The library, once `load` has succeeded. Its plain functions prepare weights, and release Python's lock."""
    return _loaded[-1] if _loaded else None


def _name(stem: Path, file: Path) -> Path:
    """A library is named after its checksum, since loading a damaged one ends the process with no message."""
    return stem.with_name(f"{stem.name}-{checksums.of_bytes(file.read_bytes())}.so")


def _find_sound(stem: Path) -> Path | None:
    for path in sorted(stem.parent.glob(f"{stem.name}-*.so")):
        with contextlib.suppress(FileNotFoundError):  # Another process found the damage first.
            if path == _name(stem, path):
                return path
            _log.warning("%s is damaged, so it is replaced", path)
            path.unlink()
    return None


def _build(sources: list[Path], options: list[str], stem: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX", "")) or list(filter(shutil.which, ("c++", "g++", "clang++")))[:1]
    if not compiler:
        raise BuildError("there is no C++ compiler; install g++ or clang++ for several times the speed")
    _log.info("Building the CPU kernels, once")
    stem.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=stem.parent) as scratch:
        built = Path(scratch, "kernels.so")
        unit = "".join(f'#include "{source}"\n' for source in sources)  # XLA's header is slow to compile.
        command = [*compiler, *options, "-I", jax.ffi.include_dir(), "-o", str(built), "-x", "c++", "-"]
        result = subprocess.run(command, input=unit, capture_output=True, text=True)
        if result.returncode:
            raise BuildError(f"{compiler[0]} exited with status {result.returncode}: {_cause(result.stderr)[-200:]}")
        return built.replace(_name(stem, built))  # Another process never sees half a file.


def _cause(log: str) -> str:
    """A compiler's first error, or else the last line of its linker, which tells of a full disk without that word."""
    lines = [line for line in log.splitlines() if not re.search("ld returned|linker command failed", line)]
    return next((line for line in lines if "error" in line), "".join(lines[-1:]))
