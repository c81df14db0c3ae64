"""The arithmetic that a model needs, whatever its kernels spend: the numerator of MFU."""

from ..models.architecture import Architecture
from ..models.lora.adapter import layer_targets
from ..train.methods import method_of
from ..train.settings import Recipe


def training_flops(architecture: Architecture, recipe: Recipe, length: float) -> float:
    """For one token of training, in examples of `length` tokens. Recomputation and padding do not count.

    A weight costs 2 forward, 2 if the backward pass goes through it, and 2 if it gets a gradient of its own.
    """
    top_k, effort = architecture.moe.top_k if architecture.moe else 0, method_of(recipe, architecture).effort()
    flops = (4.0 + 2 * effort.head) * architecture.hidden * architecture.vocabulary
    for (target, rank, _), count in effort.adapted.items():
        flops += count * (top_k if target.experts else 1) * 6 * rank * (target.inputs + target.outputs)
    for index, layer in enumerate(architecture.layers):
        for target in layer_targets(architecture, index).values():
            weights = (top_k if target.experts else 1) * target.inputs * target.outputs
            flops += 2 * (1 + effort.backward + effort.learnt) * weights
        cost = layer.mixer.cost(training=True)
        flops += (1 + 2 * effort.backward) * cost.pair_flops * cost.pairs(0, length) / length
    return flops
