"""Our kernels and their peers through the compiler of a device that is not here. Runs under `with_compiler`."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import re
import tempfile
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.extend.backend

from pagedmoe.common.cache import cache_folder
from pagedmoe.compare.check.contest import MOST_STREAMS, OURS, Entrant, ExpertJob, Job, QuantisedJob, expert_job, jobs
from pagedmoe.compare.check.peers import TOKAMAX, XLA, peer_entries
from pagedmoe.compare.platforms import Platform
from pagedmoe.models.architecture import Architecture
from pagedmoe.models.trials.arrays import Random, Rig, describe

from . import schedule
from .fusions import count_fusions
from .ptxas import built_kernels, with_output
from .transfers import Stretch, Uncountable, count_transfers

_VERSION = 3  # Of the cached figures.


class Row(NamedTuple):
    """A maker's best tiling for a job. Of several kernels, bytes and cycles are summed and the rest is the largest."""

    job: str
    tokens: int
    maker: str
    tiling: str
    bytes_moved: int | None = None
    over_least: float | None = None
    cycles: float | None = None
    matrix_use: float | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    error: str | None = None


def compile_rows(
    platform: Platform, architecture: Architecture, sizes: Sequence[int], makers: Sequence[str], bits: int | None = None
) -> list[Row]:
    """For the `makers` whose names hold one of those words. With `bits`, the one job is quantised experts."""
    with tempfile.TemporaryDirectory() as folder:
        if list(makers) != [XLA]:
            os.environ["LIBTPU_INIT_ARGS"] = schedule.dump_flags(Path(folder))
        os.environ["MOSAIC_GPU_DUMP_RESOURCES"] = "1"
        compiler = _Compiler(platform, platform.rig(architecture, "bfloat16"), Path(folder))
        rows, backend = [], compiler.rig.backend
        for tokens in sizes:
            for job in [QuantisedJob(expert_job(architecture, tokens), bits)] if bits else jobs(architecture, tokens):
                entries = [job.chosen(backend, "bfloat16")] if OURS in makers else []
                entries += peer_entries(job, backend) if list(makers) != [OURS] else []
                for maker in dict.fromkeys(entry.maker for entry in entries):
                    if any(word in maker for word in makers):
                        rows.append(compiler.best(job, tokens, [entry for entry in entries if entry.maker == maker]))
        return rows


class _Compiler(NamedTuple):
    platform: Platform
    rig: Rig
    dumps: Path

    def best(self, job: Job, tokens: int, entries: list[Entrant]) -> Row:
        """The tiling with the fewest cycles in a TPU's prefill, and otherwise the one that moves the fewest bytes."""
        by_cycles = self.platform.kind == "tpu" and tokens > MOST_STREAMS
        if len(entries) > 1 and not by_cycles:
            entries = sorted(entries, key=lambda entry: self._figures(job, entry, False).get("bytes_moved") or 2**62)
        rows = []
        for entry in entries:
            figures = self._figures(job, entry, True)
            if kernels := figures.pop("schedules", None):
                cycles = sum(
                    schedule.count_cycles([schedule.Scheduled(*x) for x in texts], [Stretch(*x) for x in runs])
                    for texts, runs in kernels
                )
                figures |= {"cycles": cycles, "matrix_use": job.flops / schedule.V6E_FLOPS_PER_CYCLE / cycles}
            if figures.get("bytes_moved"):
                figures["over_least"] = figures["bytes_moved"] / job.least_bytes
            rows.append(Row(str(job), tokens, entry.maker, entry.tiling, **figures))
            if not (by_cycles or rows[-1].error):
                return rows[-1]
        return min(rows, key=lambda row: (row.error is not None, row.cycles or 0))

    def _figures(self, job: Job, entry: Entrant, compiled: bool) -> dict[str, Any]:
        """From the cache, where a peer goes by its version and ours by its text."""
        if entry.maker == OURS:
            with self._on_target(entry):
                source = re.sub(r"0x[0-9a-f]+|\S+\.py:\d+", "", str(self._trace(entry).jaxpr))
        else:
            source = importlib.metadata.version("tokamax" if entry.maker == TOKAMAX else "jax")
        key = _VERSION, jax.__version__, self.platform.generation, job, entry.maker, entry.tiling, source, compiled
        path = cache_folder() / "kernel-table" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.json"
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_text())
        try:
            with self._on_target(entry):
                figures = self._work_out(job, entry, compiled)
        except Exception as error:  # Compilers refuse in many ways, and the other entries are still wanted.
            figures = {"error": f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:200]}"}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(figures))
        return figures

    def _trace(self, entry: Entrant) -> Any:
        return jax.jit(entry.function).trace(*describe(entry.arguments, self.rig))

    def _work_out(self, job: Job, entry: Entrant, compiled: bool) -> dict[str, Any]:
        traced = self._trace(entry)
        if entry.maker == XLA:
            share = 1.0
            if self.platform.kind == "tpu" and isinstance(job, ExpertJob):  # On a GPU it multiplies every expert.
                share = job.least_bytes / job.layer.expert_bytes / job.layer.experts
            return {"bytes_moved": count_fusions(traced.lower().compile().as_text(), share)}
        indices = [None if isinstance(x, Random) else x for x in jax.tree.leaves(entry.arguments)]
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            counts = count_transfers(traced.jaxpr, indices)
        figures: dict[str, Any] = {"bytes_moved": sum(count.bytes_moved for count in counts)}
        if figures["bytes_moved"] < job.least_bytes:
            raise Uncountable("it has a kind of copy that is not known here")
        if compiled and self.platform.kind == "tpu":
            device = self.rig.memories.device
            figures["schedules"] = [(schedule.schedule_kernel(x.call, device, self.dumps), x.stretches) for x in counts]
        elif compiled:
            jax.clear_caches()  # A kernel that is not lowered again is not reported.
            lowered, log = with_output(self._trace(entry).lower)
            _, built = built_kernels(lowered.compile)
            figures["shared_bytes"] = max(map(int, re.findall(r"smem_scratch_bytes=(\d+)", log)))
            figures |= {name: max(getattr(x, name) for x in built) for name in ("registers", "spill_bytes") if built}
        return figures

    @contextlib.contextmanager
    def _on_target(self, entry: Entrant) -> Iterator[None]:
        """Peers ask JAX which chip this is, and Tokamax asks the default device."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.sharding.use_abstract_mesh(self.rig.memories.device.mesh.abstract_mesh))  # pyright: ignore[reportAttributeAccessIssue]
            if entry.maker == TOKAMAX and self.platform.kind == "gpu":
                from tokamax._src import config  # pyright: ignore[reportMissingImports]

                chip, (absent, *_) = self.rig.backend.built_for, self.rig.memories.device.device_set
                device = types.SimpleNamespace(
                    platform="gpu",
                    device_kind=absent.device_kind,
                    compute_capability=chip.generation,
                    core_count=chip.cores,
                )
                stack.enter_context(mock.patch.object(jax.extend.backend, "get_default_device", lambda: device))
                stack.enter_context(config.cross_compile(True))
            yield
