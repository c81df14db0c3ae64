"""Measuring a fine-tuning workload: the first steps of the real trainer."""

import contextlib
import dataclasses
import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from ...common.errors import UserError
from ...common.progress import Progress, no_progress
from ...models.loading.options import ModelOptions
from ...models.weights.source import ModelSource
from ...train.data import DataOptions
from ...train.job import TrainingJob, prepare
from ...train.settings import RunOptions
from ...train.trainer import Trainer
from ..flops import training_flops
from ..platforms import Platform
from ..results import Conditions, Result, Training
from ..workloads import Finetuning
from .machine import run_fields, this_machine
from .prompts import Prompts
from .repeats import intervals

_CACHE_HIT = "/jax/compilation_cache/cache_hits"


def measure_training(
    workload: Finetuning, options: ModelOptions, platform: Platform | None = None, progress: Progress = no_progress
) -> Result:
    """The first step is not timed. Nothing is saved, so the job's hours leave out checkpoints and evaluation."""
    steps, compiling, stage = 1 + workload.measured_steps, _CompileWatch(progress), f"Measuring {workload.name}".strip()
    with tempfile.TemporaryDirectory(prefix="pagedmoe-bench-") as folder:
        job = _job(workload, options.open(), options, Path(folder))
        with compiling.listening(), Trainer.open(job, compiling) as trainer:
            entries = []
            progress(stage, 0, steps)
            for entry in itertools.islice(trainer.train(), steps):
                entries.append(entry)
                progress(stage, len(entries), steps)
            fields = run_fields(trainer.model, options, platform)
    timed = [{"tokens_per_s": e["tokens_per_s"], "step_time_s": e["tokens"] / e["tokens_per_s"]} for e in entries[1:]]
    seconds, examples = float(np.mean([step["step_time_s"] for step in timed])), job.examples
    rate = float(np.mean([entry["tokens"] for entry in entries[1:]])) / seconds
    # Attention costs by the length of the example that a token is in.
    length = sum(len(item.ids) ** 2 for item in examples.items) / examples.tokens
    flops = rate * training_flops(job.source.architecture, job.recipe, length)
    platform = platform or this_machine().platform(fields["devices"])
    ranges = intervals({"tokens_per_s": rate, "step_time_s": seconds}, timed)

    def hours(step_seconds: float) -> float:
        return (workload.steps * step_seconds + compiling.seconds) / 3600

    if ranges:
        ranges["hours"] = hours(ranges["step_time_s"][0]), hours(ranges["step_time_s"][1])
    training = Training(
        tokens_per_s=rate,
        step_time_s=seconds,
        compile_time_s=compiling.seconds,
        hours=hours(seconds),
        model_flops_per_s=flops,
        mfu=flops / (platform.peak_flops(options.dtype) * fields["devices"]) if platform else None,
        losses=tuple(entry["loss"] for entry in entries),
        intervals=ranges,
        repeats=tuple(timed),
    )
    notes = [f"The hours of {workload.steps:,} steps are worked out from {workload.measured_steps} timed ones."]
    if job.recipe.tunes_weights:
        notes.append("They are those of the last layers' turn, which are the cheapest; `plan` averages over all turns.")
    if compiling.from_cache:
        notes.append(
            "Some or all of the step came from the compilation cache; set PAGEDMOE_CACHE to an empty folder to time "
            "compiling."
        )
    if not platform:
        notes.append("MFU needs this machine's peak arithmetic; describe it with --platform.")
    every_token = examples.trained_tokens == examples.tokens - len(examples)
    fields["resolved"]["micro_batch_size"] = job.recipe.micro_rows(workload.max_length, trainer.model.mesh.ranks)
    return Result(
        workload=workload,
        conditions=Conditions.ours(options.dtype, loss_mask="all" if every_token else "assistant"),
        training=training,
        text_sha256=examples.checksum if workload.data else Prompts("text", job.source.tokenizer).sha256,
        notes=tuple(notes),
        **fields,
    )


def _job(workload: Finetuning, source: ModelSource, options: ModelOptions, folder: Path) -> TrainingJob:
    steps, data = 1 + workload.measured_steps, workload.data
    if data is None and workload.recipe().goal.sides > 1:
        raise UserError(f"objective: {workload.objective} is measured on real pairs; add --data=FILE")
    if data is None:
        prompts, generator = Prompts("text", source.tokenizer), np.random.default_rng(workload.seed)
        length = workload.sequence_tokens - bool(source.tokenizer.stop_ids)  # Training adds a stop token.
        rows = [json.dumps({"text": prompts.text(length, generator)}) for _ in range(steps * workload.batch_size)]
        Path(data := str(folder / "text.jsonl")).write_text("\n".join(rows))
    data_options = DataOptions(max_length=workload.max_length, packing=workload.packing and bool(workload.data))
    recipe = dataclasses.replace(workload.recipe(), steps=max(workload.steps, steps))
    run = RunOptions(data, str(folder / "run"), checkpoint_every=0, checkpoint_minutes=0)
    return prepare(options, data_options, recipe, run, source=source)


class _CompileWatch:
    """A `Progress` that times the stage in which the trainer compiles its step."""

    def __init__(self, progress: Progress) -> None:
        self.seconds, self.from_cache = 0.0, False
        self._progress, self._start = progress, None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage == "Compiling" and done == 0:
            self._start = time.perf_counter()
        elif stage == "Compiling" and self._start is not None:
            self.seconds, self._start = time.perf_counter() - self._start, None
        self._progress(stage, done, total)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def hear(event: str, **_: object) -> None:
            self.from_cache |= event == _CACHE_HIT and self._start is not None

        jax.monitoring.register_event_listener(hear)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_listener(hear)
