"""What a step of LoRA fine-tuning costs."""

import math
from collections import Counter

import numpy as np

from ...models.deployment import Deployment
from ...models.parallel.exchange import TRAINING_CHUNKS, chunk_count
from ...paging.stream.double_buffer import overlaps_copies
from ...paging.stream.training import divide_slots
from ...train.loss import CHUNK_TOKENS
from ..workloads import Finetuning
from .layers import Layers, Part, no_costs
from .roofline import SECONDS, Column, Cost, Roofline, cost, hidden_behind, seconds
from .routing import RoutingModel, coverage_of

# A layer runs forward, forward again and backward. Its frozen matrices have no gradients of their own.
_PASSES, _FACTOR_PASSES, _ELEMENTWISE_PASSES = 3, 4, 4
_ATTENTION_PASSES = 4.5  # Its backward pass scores again, and makes four more products.
_BACKWARD_MATRICES = 5  # The experts' backward pass makes gate and up again.
_EXPERT_FACTOR_KERNELS = 16
_FLASH_TILE = 128
_LOSS_PASSES = 6  # Over a chunk's logits.
_OPTIMISER_PASSES = 10  # Over the factors: clipping, and reading and writing them and both moments.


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
    lora, length, local = workload.recipe().lora, workload.sequence_tokens, layers.local
    tokens, padded, costs = rows * length, rows * workload.max_length, no_costs()
    adapted = Counter(one for layer in range(len(local.layers)) for one in lora.adapted(local, layer).values())
    reference = int(workload.recipe().goal.uses_reference)  # One more forward pass, with no factors.

    costs[Part.PROJECTIONS] = (_PASSES - 1 + reference) * layers.projections(tokens, padded)
    costs[Part.PROJECTIONS] += layers.projections(tokens, padded, backward=True)
    costs[Part.ELEMENTWISE] = (_ELEMENTWISE_PASSES + reference) * layers.elementwise(padded, training=True)
    for (target, rank, _), count in adapted.items():
        if not target.experts:
            low = roofline.product(tokens, padded, target.inputs, rank)
            costs[Part.PROJECTIONS] += (
                count * _FACTOR_PASSES * (low + roofline.product(tokens, padded, rank, target.outputs))
            )
    for mixer, count in layers.mixers:
        pairs, tile = rows * mixer.pairs(0, length), min(_FLASH_TILE, workload.max_length)
        # Tiles on the diagonal are computed whole, and padding attends to itself.
        one = layers.mixing(mixer, pairs + padded * tile / 2, pairs / tile + padded, tile)
        one[Column.FLOPS] *= pairs / (pairs + padded * tile / 2)
        costs[Part.ATTENTION] += (_ATTENTION_PASSES + reference) * count * one

    chunk = min(CHUNK_TOKENS, padded)
    chunks = math.ceil((padded if roofline.platform.kind == "gpu" else tokens) / chunk)
    directions = False, True, *[False] * reference
    costs[Part.HEAD] = chunks * sum((layers.head(tokens / chunks, chunk, back) for back in directions), cost())
    logits = chunk * layers.whole.vocabulary / layers.mesh.tensor * 4
    costs[Part.ELEMENTWISE] += chunks * roofline.elementwise(_LOSS_PASSES * logits, 10)

    if moe := layers.whole.moe:
        parts = layers.expert_parts
        needed = layers.busiest(coverage_of(routing, moe).needed(rows * parts, tokens * parts), moe.experts)
        pairs = max(layers.busiest(tokens * parts * moe.top_k), needed)
        matrices = 3, _BACKWARD_MATRICES, *[3] * reference
        each = (layers.experts(pairs, needed, padded, count, training=True) for count in matrices)
        costs[Part.EXPERTS] = layers.moe_layers * sum(each, cost())
        working = seconds(costs[Part.EXPERTS])
        for (target, rank, _), count in adapted.items():
            if target.experts:
                costs[Part.EXPERTS] += count * _expert_factors(
                    layers, pairs, needed, padded, rank, (target.inputs, target.outputs)
                )
        chunks = chunk_count(deployment.layout, padded, TRAINING_CHUNKS)
        # Tokens go out for the forward pass and again for the backward one, with their cotangents.
        costs[Part.COLLECTIVES] = (2.5 + reference) * layers.exchanges(tokens, chunks, working / (2.5 + reference))
        if deployment.plan.paged:
            costs[Part.COPIES] = _streaming(layers, working, 2 + reference)

    kernels = [Part.PROJECTIONS, Part.ATTENTION, Part.EXPERTS, Part.HEAD, Part.ELEMENTWISE]
    costs[kernels, SECONDS] /= roofline.efficiency.training
    costs[Part.COLLECTIVES] += (_PASSES + reference) * layers.sums(padded)
    costs[Part.COLLECTIVES] += hidden_behind(2 * layers.weight_gathers(), seconds(costs[Part.PROJECTIONS]) / 2)
    costs *= passes

    factors = deployment.plan.demand.optimiser / 3
    costs[Part.ELEMENTWISE] += roofline.elementwise((_OPTIMISER_PASSES + 3 * (passes - 1)) * factors, 10 * len(adapted))
    costs[Part.COLLECTIVES] += roofline.reduce(factors, layers.mesh.ranks // layers.expert_parts)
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


def _streaming(layers: Layers, working: float, passes: int) -> Cost:
    """Each pass fetches every expert that is not kept. `working` is the seconds of the experts' kernels."""
    roofline, plan = layers.roofline, layers.deployment.plan
    kept, wave = divide_slots(plan)
    streamed, platform = plan.demand.experts - kept, roofline.platform
    link = roofline.fetch(passes * plan.demand.layers * streamed * plan.demand.expert_bytes, plan, in_turn=True)
    if platform.coherent_host_link:
        link = hidden_behind(link, working)
    elif overlaps_copies(layers.deployment.backend):  # The last wave's arithmetic has no copy beside it.
        link = hidden_behind(link, working * (1 - wave / plan.demand.experts))
    return link + roofline.loop(passes * plan.demand.layers * streamed / wave, 8)
