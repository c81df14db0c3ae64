"""What a device will hold. The product reserves an upper bound for temporaries; this estimates what is used."""

import dataclasses

from ...models.deployment import Deployment
from ...models.parallel.exchange import SERVING_CHUNKS, TRAINING_CHUNKS, chunk_count, expert_rows
from ...paging.pools.packed import unpacked_at_once
from ...paging.stream.serving import wave_size
from ...paging.stream.training import divide_slots
from ...train.loss import CHUNK_TOKENS
from ..workloads import Finetuning, Workload
from .training_step import rank_rows


@dataclasses.dataclass(frozen=True)
class Memory:
    """In bytes, on each device but for the last."""

    kind: str  # `predicted` or `compiled`.
    device: int  # The sum of the next five.
    weights: int  # All but the experts.
    experts: int
    kv: int
    optimiser: int  # LoRA's factors and Adam's moments.
    temporaries: int
    reserved: int  # What the real command sets aside, and checks against its budget.
    host: int  # The pool of experts, for all devices.


def predicted_memory(deployment: Deployment, workload: Workload) -> Memory:
    plan, demand, experts = deployment.plan, deployment.plan.demand, deployment.plan.slot_bytes
    training = isinstance(workload, Finetuning)
    temporaries = _training_temporaries(deployment, workload) if training else _serving_temporaries(deployment)
    if training and plan.paged:  # Every layer keeps as many experts, so some slots go unused.
        kept, wave = divide_slots(plan)
        experts = (kept * demand.layers + 2 * wave) * demand.expert_bytes
    if demand.unpacked_bytes and not deployment.format.read_in_kernel(deployment.backend, training):
        temporaries += unpacked_at_once(demand.experts) * demand.unpacked_bytes
    parts = demand.weights + demand.raw_bytes, experts, demand.kv, demand.optimiser, min(temporaries, demand.scratch)
    return Memory("predicted", sum(parts), *parts, reserved=plan.device_bytes, host=plan.host_bytes)


def _serving_temporaries(deployment: Deployment) -> int:
    """A layer's dense part, its experts and the sampler come one after another, and so share their memory."""
    limits, demand, own = deployment.limits, deployment.plan.demand, deployment.layout.local
    assert limits is not None
    tokens, size, (queries, mlp) = limits.max_step_tokens, deployment.dtype.itemsize, _widths(deployment)
    dense = tokens * 3 * max(queries, mlp) * size
    experts = _expert_bytes(deployment, tokens, SERVING_CHUNKS, hiddens=2, widths=0)
    sampling = 3 * limits.sequences(tokens) * (1 + limits.speculative_tokens) * own.vocabulary * 4
    lasting = 2 * limits.max_num_seqs * own.vocabulary * 4 + 2 * tokens * own.hidden * size  # The sampler's tables.
    if limits.paging_mode != "cache":
        lasting += 3 * wave_size(demand.experts) * demand.expert_bytes
    return lasting + _copied_weights(deployment) + max(dense, experts, sampling)


def _training_temporaries(deployment: Deployment, workload: Finetuning) -> int:
    """The gradients and each layer's input last through a pass. A layer's backward pass, or the loss, is on top."""
    layout, own, size = deployment.layout, deployment.layout.local, deployment.dtype.itemsize
    (rows, passes), (queries, mlp) = rank_rows(deployment, workload), _widths(deployment)
    tokens, factors = rows * workload.max_length, deployment.plan.demand.optimiser // 3
    gradients = factors * (1 + (passes > 1)) + factors * size // 4  # With the factors in the model's type.
    kept = tokens * (len(own.layers) + own.sandwich_norms * len(own.expert_layers)) * own.hidden * size
    layer = tokens * (6 * own.hidden + 6 * queries + 4 * mlp) * 4
    layer += _expert_bytes(deployment, tokens, TRAINING_CHUNKS, hiddens=5, widths=8)
    loss = 2 * min(CHUNK_TOKENS, tokens) * own.vocabulary // layout.shape.tensor * 4
    return gradients + kept + _copied_weights(deployment) + max(layer, loss)


def _widths(deployment: Deployment) -> tuple[int, int]:
    """Of a device's widest queries and dense MLP."""
    own = deployment.layout.local
    queries = max(mixer.cost.width for mixer in own.mixers)
    return queries, max(layer.mlp_width or 0 for layer in own.layers)


def _expert_bytes(deployment: Deployment, tokens: int, most_chunks: int, hiddens: int, widths: int) -> int:
    """So many arrays over the blocks' rows, and the rows on their way between devices. Two chunks are live at once."""
    layout, own = deployment.layout, deployment.layout.local
    if own.moe is None:
        return 0
    parts, chunks = layout.parts("experts"), chunk_count(layout, tokens, most_chunks)
    values = expert_rows(layout, tokens, most_chunks, deployment.backend) * (
        hiddens * own.hidden + widths * own.moe.width
    )
    values += (parts > 1) * parts * tokens * own.hidden
    return values * deployment.dtype.itemsize * min(chunks, 2) // chunks


def _copied_weights(deployment: Deployment) -> int:
    """`fsdp` gathers the vocabulary's matrix and a layer's, and the XLA path slices a layer's and an expert."""
    layout, own, (queries, mlp) = deployment.layout, deployment.layout.local, _widths(deployment)
    rows = 0
    if layout.parts("hidden") > 1:
        rows = own.vocabulary // layout.shape.tensor + 3 * queries + 3 * mlp
    elif deployment.backend.name == "xla":
        rows = 3 * queries + 3 * mlp + 3 * (own.moe.width if own.moe else 0)
    return rows * own.hidden * deployment.dtype.itemsize
