"""Stages that ask whether the values are right."""

import logging
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

from ...common.child import call_in_child
from ...common.progress import no_progress
from ...models.loading.options import ModelOptions
from ...models.machine.backends import choose_backend
from ...models.trials.attempt import attempt
from ...models.trials.cases import kernel_cases
from ...models.trials.isolation import FirstDevice
from ...models.weights.source import open_model
from ...serve.api import complete_all
from ...serve.engine import Engine
from ...serve.request import SamplingParams
from ..check.device import DeviceCheck
from .sizes import GRANITE, ONE_CHAT, options
from .stages import STAGE_SECONDS, Setting, StageOutcome

_RESIDENCIES = {
    "resident": {"pack_experts": False},
    "half, packed": {"resident_experts": 0.5, "pack_experts": True},
    "a quarter, unpacked, LRU": {"resident_experts": 0.25, "pack_experts": False, "paging_policy": "lru"},
}
_SANITIZED = ("routed_ffn", "miss_copy")

_log = logging.getLogger(__name__)


def kernels(setting: Setting) -> StageOutcome:
    """Plain `check` at Granite's sizes, which also times the link from the host."""
    check = DeviceCheck(GRANITE, open_model(GRANITE).architecture, setting.hardware, "bfloat16")
    if setting.on_cpu:
        check.sizes = check.sizes._replace(tokens=32, expert_bytes=2**24)
    results, link = list(check.kernels()), check.findings.link_bytes_per_s
    figures = {"backend": str(check.backend), "cases": len(results), "link_gb_per_s": link and link / 1e9}
    return StageOutcome(figures, [f"{x.name} ({x.shape}): {x.error}" for x in results if not x.ok])


def residencies(setting: Setting) -> StageOutcome:
    """Each residency has a process of its own, as it would for a user."""
    outcome, found = StageOutcome(), {}
    for name, flags in _RESIDENCIES.items():
        model = options(setting, GRANITE, **flags)
        found[name], misses = call_in_child(_scores, model, time_limit=STAGE_SECONDS)
        outcome.require(np.isfinite(found[name]).all(), f"{name}: a score is not finite")
        outcome.require(np.array_equal(found[name], found["resident"]), f"{name}: the scores are not the resident ones")
        outcome.require(bool(misses) == (name != "resident"), f"{name}: {misses} experts were copied")
    outcome.figures = {"residencies": len(found), "scores_compared": found["resident"].size}
    return outcome


def _scores(model: ModelOptions) -> tuple[np.ndarray, int]:
    """The likeliest tokens and their log-probabilities at each place of a prompt and its answer, and the misses."""
    engine = Engine.load(open_model(model.model), model, ONE_CHAT)
    engine.executor.warm_up(no_progress, [1, 16], rehearse=False)
    params = SamplingParams(max_tokens=16, temperature=0, logprobs=5, prompt_logprobs=5)
    (answer,) = complete_all(engine, [list(range(7, 7 + 3 * 48, 3))], [params])
    tokens = [*(answer.prompt_tokens or ()), *answer.tokens]
    return np.array([[token[:2], *token.alternatives] for token in tokens]), engine.counters.expert_misses


def sanitizer(setting: Setting) -> StageOutcome:
    """NVIDIA's memory checker on the expert kernel and the miss copy."""
    tool = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no", "--error-exitcode=1"]
    tool += ["--kernel-name", "kns=pagedmoe"]  # Watching XLA's kernels too, as it tunes them, would take minutes.
    settings = {
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",  # In one large region no access is astray.
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip(),
    }
    process = subprocess.run(
        [*tool, sys.executable, "-P", "-c", f"import {__name__} as stage; stage.run_sanitized()"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=STAGE_SECONDS,
    )
    _log.info("%s\n%s", process.stdout, process.stderr)
    last = (process.stdout.strip() or process.stderr.strip()).rpartition("\n")[2]
    return StageOutcome({"kernels": ", ".join(_SANITIZED)}, [last] if process.returncode else [])


def run_sanitized() -> None:
    device, architecture, dtype = jax.local_devices()[0], open_model(GRANITE).architecture, jnp.dtype(jnp.bfloat16)
    backend = choose_backend("gpu", str(device.compute_capability), architecture, dtype)
    cases = {case.name: case for case in kernel_cases(architecture, dtype, backend, 64, 2**24) if not case.stored}
    for name in _SANITIZED:
        if not (result := attempt(cases[name], GRANITE, FirstDevice(dtype, backend), "compared")).ok:
            raise SystemExit(f"{name}: {result.error}")
