import gc
import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin, on cores that other workers need.

import jax
import pytest
from hypothesis import settings

from support import optimiser
from support.programs import unload_programs

optimiser.turn_off()

# Otherwise each of the many child processes compiles the Python that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

gc.set_threshold(100_000)  # Tracing makes many objects that last, and each collection would walk them again.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The costliest files go first, so that the workers end together. Granite's download gets a head start."""
    costly, ranks = ["install", "compiler", "granite", "slow"], {}
    for item in items:
        own = [rank for rank, marker in enumerate(costly) if item.get_closest_marker(marker)]
        ranks[item.path] = min([*own, ranks.get(item.path, len(costly))])
    items.sort(key=lambda item: ranks[item.path])


def pytest_collection_finish():
    gc.freeze()  # What the tests import stays, so no collection need walk it.


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory):
    """Tests, workers and subprocesses of one run share compiled programs, and leave the user's cache alone."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "programs"
    for name, value in {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0.0,  # As a child reads it: a step's key holds its repr.
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """What the user's own `pagedmoe check` saved would change the kernels under test. Tests' experts are not kept."""
    folder = tmp_path_factory.mktemp("findings")
    with pytest.MonkeyPatch.context() as patch:
        for module in (
            "models.machine.findings",
            "models.readers.gguf.description",
            "models.weights.disk_experts",
            "models.weights.identity",
            "models.weights.quantising",
            "paging.disk.policy_file",
            "train.data.cache",
        ):
            patch.setattr(f"pagedmoe.{module}.cache_folder", lambda: folder)
        yield


@pytest.fixture(scope="module", autouse=True)
def unloaded_programs():
    yield
    unload_programs()


@pytest.fixture
def optimised():
    with optimiser.turned_on():
        yield


@pytest.fixture(autouse=True)
def skip_without_a_compiler(request, monkeypatch):
    """A package index may not offer a compiler. One that is there and refuses a program still fails its test."""
    if request.node.get_closest_marker("compiler"):
        from pagedmoe.compare import compilers

        flags = optimiser.users_flags()

        def folders(kind, find=compilers._compiler_folders):
            # These two reach only XLA's own GPU kernels: Mosaic builds ours as ever, and memory is planned before.
            hasty = f"{optimiser.OFF} --xla_gpu_disable_gpuasm_optimizations=true"
            monkeypatch.setenv("XLA_FLAGS", f"{hasty} {flags}" if kind == "gpu" else flags)
            try:
                return find(kind)
            except compilers.NoCompiler as error:
                pytest.skip(f"no {kind.upper()} compiler: {error}")

        monkeypatch.setattr(compilers, "_compiler_folders", folders)
