"""Real-size steps on a mesh, compiled for devices that are not here. Runs under `with_compiler`."""

import math
import re
from typing import NamedTuple

from pagedmoe.cli import finetune
from pagedmoe.cli.parsing import parse_flags
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.budget import Limits
from pagedmoe.serve.memory.limits import EngineOptions, plan_engine
from pagedmoe.serve.step.programs import Programs
from pagedmoe.train.lowering import lower_step
from pagedmoe.train.memory import training_demand, training_target
from support.compilers import Report, report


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
    target = training_target(
        _target(platform, architecture, mesh, finetune.FLAGS.resident_experts), architecture, recipe.lora
    )
    model = target.describe(architecture, training_demand(recipe, length, target))
    return model.backend, model.plan, [_read(lower_step(model, recipe, length).compile())]


def compile_serving(platform, mesh, name, options, resident_experts=None):
    """The model's back end and plan, a step that decodes all its sequences, and the largest step."""
    architecture = open_model(name).architecture
    target = _target(platform, architecture, mesh, resident_experts)
    model, limits = plan_engine(
        target, EngineOptions(**options), lambda target, job: target.describe(architecture, job)
    )
    programs = Programs(model, limits, architecture.vocabulary).at_split(limits.splits[0])
    buckets = next(size for size in limits.buckets if size >= limits.max_num_seqs), limits.max_step_tokens
    return model.backend, model.plan, [_read(programs.compile_step(bucket)) for bucket in buckets]


def _target(platform, architecture, mesh, resident_experts):
    limits = Limits(platform.device_memory, 2**62, resident_experts)
    return platform.target(architecture, "bfloat16", limits, MeshShape.parse(mesh))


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
