"""A model's weights, laid out by a memory plan: described first, then loaded."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..kernels import packing
from ..kernels.backend import Backend
from ..paging.budget import Demand, MemoryPlan
from ..paging.buffers import Memories, Piece, assemble
from ..paging.packed import Packing, pack_all, unpacked_at_once
from ..paging.policy import Policy
from ..paging.store import ExpertStore, PagedExperts, fill_store, store_spec
from .architecture import Architecture
from .checkpoint import Checkpoint
from .decoder import Decoder, named_parameters
from .random_weights import RandomWeights

# Called with a stage's name, its work done so far, and its total.
type Progress = Callable[[str, int, int], None]

_PIECE_BYTES = 64 * 2**20


def no_progress(stage: str, done: int, total: int) -> None:
    """The `Progress` of a caller that shows none."""


@dataclasses.dataclass(frozen=True)
class Model:
    """Its arrays are `jax.ShapeDtypeStruct`s if it comes from `describe_model`."""

    decoder: Decoder
    experts: ExpertStore | None
    dtype: np.dtype
    backend: Backend
    plan: MemoryPlan
    memories: Memories

    @property
    def architecture(self) -> Architecture:
        return self.decoder.architecture

    def with_plan(self, plan: MemoryPlan) -> "Model":
        """The same weights with another number of slots."""
        paged = isinstance(self.experts, PagedExperts)
        store = (
            dataclasses.replace(self.experts, least_quota=min(plan.quotas)) if paged and self.experts else self.experts
        )
        return dataclasses.replace(self, plan=plan, experts=store)


def tree_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def weight_demand(architecture: Architecture, dtype: np.dtype) -> Demand:
    """What the weights need. A job adds its KV, scratch and optimiser state."""
    moe = architecture.moe
    return Demand(
        layers=len(architecture.expert_layers),
        experts=moe.experts if moe else 0,
        expert_bytes=3 * moe.width * architecture.hidden * dtype.itemsize if moe else 0,
        weights=tree_bytes(Decoder(architecture, dtype)),
    )


def packed_demand(weights: Demand, architecture: Architecture, fused: bool, raw_experts: int = 0) -> Demand:
    """`weights` with the experts packed, but for `raw_experts` that do not pack. See `Packing.adapt` for `fused`."""
    assert architecture.moe is not None
    size = math.prod(packing.packed_shape(architecture.moe.width, architecture.hidden)) * packing.PACKED_DTYPE.itemsize
    return dataclasses.replace(
        weights,
        expert_bytes=size,
        unpacked_bytes=weights.expert_bytes,
        raw_experts=raw_experts,
        scratch=0 if fused else unpacked_at_once(weights.experts) * weights.expert_bytes,
    )


def describe_model(
    architecture: Architecture,
    dtype: np.dtype,
    backend: Backend,
    plan: MemoryPlan,
    memories: Memories,
    policy: Policy | None = None,
) -> Model:
    """Enough to compile with, on devices that need not exist."""
    storage, moe = backend.storage_dtype(dtype), architecture.moe
    experts = None
    if moe and plan.demand.unpacked_bytes:
        sizes = moe.width, architecture.hidden
        experts = store_spec(
            packing.packed_shape(*sizes), packing.PACKED_DTYPE, plan, memories, policy, Packing(None, None, *sizes)
        )
    elif moe:
        experts = store_spec((3, moe.width, architecture.hidden), storage, plan, memories, policy)
    decoder = Decoder(architecture, storage, memories.device, native=backend.name == "native")
    return Model(decoder, experts, jnp.dtype(dtype), backend, plan, memories)


def load_weights(
    described: Model, weights: Checkpoint | RandomWeights, progress: Progress = no_progress
) -> tuple[Model, dict[int, np.ndarray]]:
    """Reads every weight straight to its place. Beyond the plan's weights, the device holds one piece of scratch.

    Also returns the experts that did not pack, for `with_raw_experts`.
    """
    architecture, dtype, demand = described.architecture, described.dtype, described.plan.demand
    piece_bytes = min(_PIECE_BYTES, demand.scratch or _PIECE_BYTES)
    done, total = 0, tree_bytes(described.decoder) + weight_demand(architecture, dtype).all_experts

    def counted(values: np.ndarray) -> np.ndarray:
        nonlocal done
        done += values.nbytes
        progress("Loading weights", done, total)
        return values

    def pieces(layer: int | None, path: str, shape: tuple[int, ...]) -> Iterator[Piece]:
        step = max(1, piece_bytes // (math.prod(shape[1:]) * dtype.itemsize))
        for row in range(0, shape[0], step):
            values = weights.read_parameter(layer, path, slice(row, min(row + step, shape[0])), shape)
            yield Piece((row, *[0] * len(shape[1:])), counted(values.astype(dtype, copy=False)))

    def stacked_pieces(layers: range, path: str, shape: tuple[int, ...]) -> Iterator[Piece]:
        for place, layer in enumerate(layers):
            for start, values in pieces(layer, path, shape):
                yield Piece((place, *start), values[None])

    def experts() -> Iterator[np.ndarray]:
        for layer in architecture.expert_layers:
            for expert in range(demand.experts):
                yield counted(_stack_expert(weights.read_expert(layer, expert), dtype))

    decoder = nnx.clone(described.decoder)
    for path, parameter in named_parameters(decoder):
        if not path.startswith("groups."):
            spec = parameter.get_value()
            parameter.set_value(assemble(spec, pieces(None, path, spec.shape)))
    for module, layers in decoder.stacks():
        for path, parameter in named_parameters(module):
            spec = parameter.get_value()
            parameter.set_value(assemble(spec, stacked_pieces(layers, path, spec.shape[1:])))
    raw: dict[int, np.ndarray] = {}
    stored = pack_all(experts(), raw) if demand.unpacked_bytes else experts()
    store = described.experts and fill_store(described.experts, stored, described.backend)
    return dataclasses.replace(described, decoder=decoder, experts=store), raw


def with_raw_experts(model: Model, raw: dict[int, np.ndarray], plan: MemoryPlan) -> Model:
    """Puts the experts that did not pack on the device, under a `plan` that has room for them."""
    store, device = model.experts, model.memories.device
    assert store is not None and store.packing is not None
    table = np.full(plan.demand.count, -1, np.int32)
    table[list(raw)] = range(len(raw))
    shape = len(raw), 3, store.packing.width, store.packing.hidden
    spec = jax.ShapeDtypeStruct(shape, model.backend.storage_dtype(model.dtype), sharding=device)
    array = assemble(spec, (Piece((index, 0, 0, 0), expert[None]) for index, expert in enumerate(raw.values())))
    packed = dataclasses.replace(
        store.packing, raw=array, raw_table=jax.device_put(table.reshape(plan.demand.layers, -1), device)
    )
    return dataclasses.replace(model, experts=dataclasses.replace(store, packing=packed)).with_plan(plan)


def _stack_expert(matrices: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    gate, up, down = matrices
    expert = np.empty((3, *gate.shape), dtype)
    expert[0], expert[1] = gate, up
    # NumPy transposes in strips that stay in the cache, and built-in types, several times faster.
    bits = f"u{dtype.itemsize}"
    source, target = down.astype(dtype, copy=False).view(bits), expert[2].view(bits)
    for row in range(0, len(source), 32):
        target[:, row : row + 32] = source[row : row + 32].T
    return expert
