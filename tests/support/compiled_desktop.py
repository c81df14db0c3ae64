"""What `serve` and `finetune` compile for their flags, on a GPU that is not here. Runs under `with_compiler`."""

import dataclasses
import re
from typing import NamedTuple

from kernel_figures.ptxas import built_kernels
from pagedmoe.cli import finetune, serve
from pagedmoe.cli.options import read_options
from pagedmoe.cli.parsing import parse_flags
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.task import ServingTask
from pagedmoe.serve.step.programs import Programs
from pagedmoe.train.lora.tuner import compile_step
from pagedmoe.train.task import TrainingTask
from support.compilers import Report, report
from support.planning import described


class Step(NamedTuple):
    memory: Report
    arrays: set[tuple[str, tuple[int, ...]]]  # The type and the shape of every value in the program.


def compile_serve(platform, flags):
    """The back end, plan and limits, the steps that decode all sequences and prefill most, and their kernels."""
    architecture, options = _parse(platform, serve.FLAGS, flags)
    model = described(platform, architecture, ServingTask(options, read_options(serve.FLAGS, EngineOptions)))
    limits = model.deployment.limits
    programs = Programs(model, architecture.vocabulary).at_split(limits.splits[0])
    buckets = next(size for size in limits.buckets if size >= limits.max_num_seqs), limits.max_step_tokens
    return model.backend, model.plan, limits, *built_kernels(lambda: [_read(programs.compile_step(n)) for n in buckets])


def compile_finetune(platform, flags):
    """The same, with the recipe for the limits."""
    architecture, options = _parse(platform, finetune.FLAGS, flags)
    recipe, length = finetune.recipe_from_flags(), finetune.FLAGS.max_length
    model = described(platform, architecture, TrainingTask(options, recipe, length))
    return model.backend, model.plan, recipe, *built_kernels(lambda: [_read(compile_step(model, recipe, length))])


def _parse(platform, values, flags):
    parse_flags(values, flags)
    options = read_options(values, ModelOptions)
    return open_model(options.model).architecture, dataclasses.replace(options, host_memory=platform.host_memory)


def _read(compiled):
    arrays = set(re.findall(r"\b([a-z]+\d+)\[(\d[\d,]*)\]", compiled.as_text()))
    return Step(report(compiled), {(kind, tuple(map(int, shape.split(",")))) for kind, shape in arrays})
