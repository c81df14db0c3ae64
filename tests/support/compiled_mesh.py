"""Real-size steps on a mesh, compiled for devices that are not here. Runs under `with_compiler`."""

import math
import re
from typing import NamedTuple

from pagedmoe.cli import finetune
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
    memory: Report  # Of each device.
    largest_gather: int  # The elements in the largest result of an all-gather.
    exchanges: int  # All-to-alls of token rows...
    overlapped: int  # ...and those that are under way while an expert kernel runs.


def compile_training(platform, mesh, flags):
    """The model's back end and plan, and its step, for the flags of `finetune`."""
    parse_flags(finetune.FLAGS, flags)
    recipe, length = finetune.recipe_from_flags(), finetune.FLAGS.max_length
    architecture = open_model(finetune.FLAGS.model).architecture
    options = ModelOptions(mesh=mesh, resident_experts=finetune.FLAGS.resident_experts, pack_experts=False)
    model = described(platform, architecture, TrainingTask(options, recipe, length))
    return model.backend, model.plan, [_read(compile_step(model, recipe, length))]


def compile_serving(platform, mesh, name, options, resident_experts=None):
    """The model's back end and plan, a step that decodes all its sequences, and the largest step."""
    architecture = open_model(name).architecture
    model_options = ModelOptions(mesh=mesh, resident_experts=resident_experts, pack_experts=False)
    model = described(platform, architecture, ServingTask(model_options, EngineOptions(**options)))
    limits = model.deployment.limits
    programs = Programs(model, architecture.vocabulary).at_split(limits.splits[0])
    buckets = next(size for size in limits.buckets if size >= limits.max_num_seqs), limits.max_step_tokens
    return model.backend, model.plan, [_read(programs.compile_step(bucket)) for bucket in buckets]


def _read(compiled):
    """The text is in the order of the schedule."""
    largest, exchanges, in_flight, overlapped = 0, 0, set(), set()
    for name, rest in re.findall(r"^\s*(?:ROOT )?%(\S+) = (.*)", compiled.as_text(), re.MULTILINE):
        if gathered := re.match(r"(.*?) all-gather(-start)?\(", rest):
            shapes = re.findall(r"\w+\[([\d,]+)\]", gathered[1])
            largest = max(largest, *(math.prod(map(int, shape.split(","))) for shape in shapes))
        exchanges += bool(re.search(r" ragged-all-to-all(-start)?\(", rest))
        if name.startswith("ragged-all-to-all-start"):
            in_flight.add(name)
        elif name.startswith("ragged-all-to-all-done"):
            in_flight -= set(re.findall(r"%([\w.-]+)", rest))
        elif name.startswith("pagedmoe_expert"):
            overlapped |= in_flight
    return Step(report(compiled), largest, exchanges, len(overlapped))
