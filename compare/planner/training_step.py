"""What a step of fine-tuning costs, on average."""

import math

import numpy as np

from ...models.deployment import Deployment
from ...models.parallel.exchange import TRAINING_CHUNKS, chunk_count
from ...paging.stream.double_buffer import overlaps_copies
from ...paging.stream.training import divide_slots
from ...train.loss import CHUNK_TOKENS
from ...train.methods import method_of
from ..workloads import Finetuning
from .layers import Layers, Part, no_costs
from .roofline import SECONDS, Column, Cost, Roofline, cost, hidden_behind, seconds
from .routing import RoutingModel, coverage_of

# After the forward pass, the backward one runs a layer forward again, and then backward. These count both.
_BACKWARD_ELEMENTWISE = 3
_BACKWARD_ATTENTION = 3.5  # Its backward pass scores again, and makes four more products.
_FACTOR_PASSES = 4  # Of LoRA's factors, in all.
_BACKWARD_MATRICES = 5  # The experts' backward pass makes gate and up again.
_EXPERT_FACTOR_KERNELS = 16
_FLASH_TILE = 128
_LOSS_PASSES = 6  # Over a chunk's logits.
_OPTIMISER_PASSES = 10  # Over what is trained: clipping, and reading and writing it and both moments.


def rank_rows(deployment: Deployment, workload: Finetuning) -> tuple[int, int]:
    """A rank's sequences in one pass, and the passes of a step."""
    recipe, ranks = workload.recipe(), deployment.layout.shape.ranks
    rows = recipe.micro_rows(workload.max_length, ranks)
    return rows, recipe.rank_rows(ranks) // rows


def training_costs(
    deployment: Deployment, roofline: Roofline, routing: RoutingModel, workload: Finetuning
) -> np.ndarray:
    """[Part, Column] of one device, for a whole step."""
    layers, (rows, passes) = Layers(deployment, roofline, training=True), rank_rows(deployment, workload)
    recipe, length = workload.recipe(), workload.sequence_tokens
    tokens, padded, costs = rows * length, rows * workload.max_length, no_costs()
    backward, learnt, head, adapted = method_of(recipe, layers.local).effort()
    forward = 1 + recipe.goal.uses_reference  # The untuned model's is one more pass.

    costs[Part.PROJECTIONS] = (forward + backward) * layers.projections(tokens, padded)
    costs[Part.PROJECTIONS] += (backward + learnt) * layers.projections(tokens, padded, backward=True)
    costs[Part.ELEMENTWISE] = (forward + _BACKWARD_ELEMENTWISE * backward) * layers.elementwise(padded, training=True)
    for (target, rank, _), count in adapted.items():
        if not target.experts:
            low = roofline.product(tokens, padded, target.inputs, rank)
            costs[Part.PROJECTIONS] += (
                count * _FACTOR_PASSES * (low + roofline.product(tokens, padded, rank, target.outputs))
            )
    for mixer, count in layers.mixers:
        pairs, tile = rows * mixer.pairs(0, length), min(_FLASH_TILE, workload.max_length)
        one = layers.training_mixing(mixer, pairs, padded, tile)
        costs[Part.ATTENTION] += (forward + _BACKWARD_ATTENTION * backward) * count * one

    chunk = min(CHUNK_TOKENS, padded)
    chunks = math.ceil((padded if roofline.platform.kind == "gpu" else tokens) / chunk)
    forth, back = (layers.head(tokens / chunks, chunk, direction) for direction in (False, True))
    costs[Part.HEAD] = chunks * ((forward + head) * forth + (1 + 2 * head) * back)
    logits = chunk * layers.whole.vocabulary / layers.mesh.tensor * 4
    costs[Part.ELEMENTWISE] += chunks * roofline.elementwise(_LOSS_PASSES * logits, 10)

    if moe := layers.whole.moe:
        parts = layers.expert_parts
        needed = layers.busiest(coverage_of(routing, moe).needed(rows * parts, tokens * parts), moe.experts)
        pairs = max(layers.busiest(tokens * parts * moe.top_k), needed)
        forth, back = (layers.experts(pairs, needed, padded, n, training=True) for n in (3, _BACKWARD_MATRICES))
        costs[Part.EXPERTS] = layers.moe_layers * ((forward + learnt) * forth + backward * back)
        working = seconds(costs[Part.EXPERTS])
        for (target, rank, _), count in adapted.items():
            if target.experts:
                costs[Part.EXPERTS] += count * _expert_factors(
                    layers, pairs, needed, padded, rank, (target.inputs, target.outputs)
                )
        chunks = chunk_count(deployment.layout, padded, TRAINING_CHUNKS)
        # Tokens go out for the forward pass and again for the backward one, with their cotangents.
        trips = forward + 1.5 * backward
        costs[Part.COLLECTIVES] = trips * layers.exchanges(tokens, chunks, working / trips)
        if deployment.plan.paged:
            costs[Part.COPIES] = _streaming(layers, working, forward + backward)

    kernels = [Part.PROJECTIONS, Part.ATTENTION, Part.EXPERTS, Part.HEAD, Part.ELEMENTWISE]
    costs[kernels, SECONDS] /= roofline.efficiency.training
    costs[Part.COLLECTIVES] += (forward + 2 * backward) * layers.sums(padded)
    costs[Part.COLLECTIVES] += hidden_behind(2 * layers.weight_gathers(), seconds(costs[Part.PROJECTIONS]) / 2)
    costs *= passes

    trained, plan = deployment.plan.demand.optimiser / 3, deployment.plan
    optimiser = (_OPTIMISER_PASSES + 3 * (passes - 1)) * trained
    costs[Part.ELEMENTWISE] += roofline.elementwise(optimiser, 10 * max(len(adapted), 1))
    costs[Part.COLLECTIVES] += roofline.reduce(trained, layers.mesh.ranks // layers.expert_parts)
    if plan.paged:  # Experts that have learnt go back to the pool.
        costs[Part.COPIES] += roofline.copy(learnt * plan.demand.all_experts)
    costs[Part.HOST, Column.HOST] = roofline.efficiency.step_seconds
    return costs


def _expert_factors(
    layers: Layers, pairs: float, needed: float, padded: int, rank: int, sides: tuple[int, ...]
) -> Cost:
    """One layer's grouped products for one target, forward and backward."""
    roofline, (count, rows), total = layers.roofline, layers.blocks(pairs, needed, padded), cost()
    for side in sides:
        traffic = (count * layers.block_rows(padded) + needed * rank) * side * roofline.itemsize
        total += roofline.blocks(pairs, count, rows, side, rank, traffic, roofline.efficiency.experts)
        total += roofline.elementwise(traffic, 1)
    return total * _EXPERT_FACTOR_KERNELS / 4


def _streaming(layers: Layers, working: float, passes: float) -> Cost:
    """Each pass fetches every expert that is not kept. `working` is the seconds of the experts' kernels."""
    roofline, plan = layers.roofline, layers.deployment.plan
    kept, wave = divide_slots(plan)
    streamed = plan.demand.experts - kept
    # A cache that cannot hold them all serves only where the passes turn round, which they do twice.
    held = (plan.cached or 0) / (plan.demand.layers * streamed)
    absent = 0 if held >= 1 else max(1 - 2 * held / passes, 0)
    link = roofline.fetch(passes * plan.demand.layers * streamed * plan.demand.expert_bytes, plan, absent)
    if overlaps_copies(layers.deployment.backend):  # The last wave's arithmetic has no copy beside it.
        link = hidden_behind(link, working * (1 - wave / plan.demand.experts))
    return link + roofline.loop(passes * plan.demand.layers * streamed / wave, 8)
