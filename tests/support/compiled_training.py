"""The training step of a real-size model, compiled for a device that is not here. Runs under `with_compiler`."""

import dataclasses
import re

from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.budget import Limits
from pagedmoe.train.lowering import lower_step
from pagedmoe.train.memory import training_demand, training_target
from support.compilers import report


def compile_training(platform, name, device_memory, recipe, length):
    """With the model's first and last layers in turn, since each layer of a repeating group is compiled apart."""
    architecture = open_model(name).architecture
    layers = architecture.layers
    architecture = dataclasses.replace(architecture, layers=(layers[0], layers[-1]) * (len(layers) // 2))
    target = platform.target(architecture, "bfloat16", Limits(device_memory, host=2**40))
    target = training_target(target, architecture, recipe.lora)
    model = target.describe(architecture, training_demand(recipe, length, target))
    compiled = lower_step(model, recipe, length).compile()
    pattern = r"dynamic-slice-(start|done)\(|%pagedmoe_(expert)_\w+[.\d]* = "
    order = ["".join(found) for found in re.findall(pattern, compiled.as_text())]
    return {"backend": model.backend, "plan": model.plan, "step": report(compiled), "order": " ".join(order)}
