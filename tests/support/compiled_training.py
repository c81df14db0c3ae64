"""The training step of a real-size model, compiled for a device that is not here. Runs under `with_compiler`."""

import dataclasses
import re
from functools import partial

from kernel_figures.ptxas import built_kernels
from pagedmoe.models.machine.device import compile_program
from pagedmoe.models.weights.source import open_model
from pagedmoe.train.lora.tuner import compile_step
from pagedmoe.train.methods import method_of
from pagedmoe.train.task import TrainingTask
from support.compilers import report
from support.planning import described, on_one_device


def compile_training(platform, name, device_memory, recipe, length):
    """With the model's first and last layers in turn, since each layer of a repeating group is compiled apart."""
    architecture = open_model(name).architecture
    layers = architecture.layers
    architecture = dataclasses.replace(architecture, layers=(layers[0], layers[-1]) * (len(layers) // 2))
    task = TrainingTask(on_one_device(device_memory=device_memory, pack_experts=False), recipe, length)
    model = described(platform, architecture, task)
    compiled = compile_step(model, recipe, length)
    pattern = r"dynamic-slice-(start|done)\(|%pagedmoe_(expert)_\w+[.\d]* = "
    order = ["".join(found) for found in re.findall(pattern, compiled.as_text())]
    return {"backend": model.backend, "plan": model.plan, "step": report(compiled), "order": " ".join(order)}


def compile_blocks(platform, name, recipe, length):
    """The plan, each program's report with what the device holds beside it, and the kernels that a GPU's built."""
    architecture = open_model(name).architecture
    model = described(platform, architecture, TrainingTask(on_one_device(), recipe, length))
    programs = method_of(recipe, architecture).programs(model, length)
    build = partial(compile_program, backend=model.backend)
    return model.plan, *built_kernels(lambda: [(report(build(lowered)), beside) for lowered, beside in programs])
