"""What the kernels of a forward pass cost on one device. Serving and fine-tuning put their steps together from these.

A step's costs are an array [`Part`, `Column`].
"""

import enum
import functools
import math
from collections import Counter

import numpy as np

from ...kernels.expert_ffn.routed import choose_plan
from ...kernels.formats.coded import Encoding
from ...kernels.indexed_attention.xla import TILE_QUERIES
from ...models.architecture import EXPERT_MATRICES, MixerCost
from ...models.deployment import Deployment
from ...models.lora.adapter import layer_targets
from ...models.parallel.exchange import expert_rows, own_block_rows
from ...models.step.experts import own_layer, routes_in_kernel
from .coded import Reading, reading, together
from .roofline import Column, Cost, Roofline, cost, hidden_behind, seconds


class Part(enum.IntEnum):
    PROJECTIONS = 0  # Attention's, dense MLPs, routers and LoRA's factors.
    ATTENTION = 1
    EXPERTS = 2
    HEAD = 3
    ELEMENTWISE = 4  # Norms, rotations, routing, dispatch, the sampler and the optimiser.
    COPIES = 5
    COLLECTIVES = 6
    HOST = 7


def no_costs() -> np.ndarray:
    return np.zeros((len(Part), len(Column)))


# Kernels that a compiler is left with after fusing, beside the products.
_ATTENTION_LAUNCHES, _MLP_LAUNCHES, _ROUTING_LAUNCHES = 8, 3, 20
_ROUTED_LAUNCHES = 2  # In the place of the last, with the kernel for routing and no exchange to plan.
_KEY_CHUNK = 128
_LOOP_LAUNCHES = 6  # In a turn of the XLA path's loops.

type Matrix = tuple[int, int, Encoding | None]  # Its inputs, its outputs and how it is coded.


class Layers:
    def __init__(self, deployment: Deployment, roofline: Roofline, training: bool = False) -> None:
        self.deployment, self.roofline = deployment, roofline
        layout = deployment.layout
        self.mesh, self.whole, self.local = layout.shape, layout.architecture, layout.local
        self.expert_parts = layout.parts("experts") if self.whole.moe else 1
        self.moe_layers, self.layer_counts = len(self.whole.expert_layers), Counter(self.local.layers)
        self.mixers = self.prompt_mixers = self._mixer_kernels(training)
        self._shifted = bool(self.whole.moe and self.whole.moe.biased)
        self.looped = deployment.backend.name in ("xla", "reference")
        encoding_of, layers = self.whole.encoding_of, range(len(self.local.layers))
        self._matrices = Counter(matrix for layer in layers for matrix in self._products(layer).values())
        table = self.whole.hidden, -(-self.whole.vocabulary // self.mesh.tensor)
        self._embedding: Matrix = *table, encoding_of.get((None, "embedding"))
        self._head: Matrix = self._embedding if self.whole.tied_head else (*table, encoding_of.get((None, "head")))
        self._expert = functools.cache(self._expert_reading)

    def projections(self, tokens: float, padded: int, backward: bool = False) -> Cost:
        matrices = self._matrices.items()
        total = sum((count * self._product(tokens, padded, matrix, backward) for matrix, count in matrices), cost())
        # XLA's CPU compiler copies a layer's plain matrices out of their stacks.
        copied = sum(count * self._read(matrix).size for matrix, count in matrices if matrix[2] is None)
        return total + self.roofline.elementwise(copied, 0) * (self.looped and self._on("cpu"))

    def head(self, rows: float, padded: int, backward: bool = False) -> Cost:
        return self._product(rows, padded, self._head, backward)

    def elementwise(self, padded: int, training: bool = False) -> Cost:
        """Each layer's activations, read and written between its kernels."""
        values = launches = 0
        for layer, count in self.layer_counts.items():
            norms, width = 2 * self.whole.sandwich_norms, layer.mixer.cost(training).traffic + (layer.mlp_width or 0)
            values += count * padded * ((8 + norms) * self.whole.residual + width)
            launches += count * (_ATTENTION_LAUNCHES + norms + _MLP_LAUNCHES * bool(layer.mlp_width))
        if self.whole.moe:
            # The blocks have room for any routing, and are gathered and cleared whole.
            rows = expert_rows(self.deployment.layout, padded, 1, self.deployment.backend)
            values += self.moe_layers * (2 * rows + 2 * padded * self.whole.moe.top_k) * self.whole.hidden
            in_kernel = self.routes_in_kernel(padded) and not training and self.expert_parts == 1
            launches += self.moe_layers * (_ROUTED_LAUNCHES if in_kernel else _ROUTING_LAUNCHES)
        return self.roofline.elementwise(values * self.roofline.itemsize, launches)

    def routes_in_kernel(self, padded: int) -> bool:
        return routes_in_kernel(self.deployment.layout, padded, self.deployment.backend, self._shifted)

    def reads_in_place(self, padded: int) -> bool:
        """The first wave's missing experts, where one kernel plans the waves."""
        deployment, chip = self.deployment, self.deployment.backend.built_for
        if self._shifted or not chip.coherent:
            return False
        layer = own_layer(deployment.layout, padded * self.expert_parts)
        return choose_plan(layer, deployment.dtype, deployment.backend).reads_in_place(layer.tokens, chip)

    def block_rows(self, padded: int) -> int:
        return own_block_rows(self.deployment.layout, padded * self.expert_parts, self.deployment.backend)

    def busiest(self, count: float, of: float = math.inf) -> float:
        """Of `count` items that fall at random on the devices with experts, out of `of`, the most that one gets."""
        parts = self.expert_parts
        spread = math.sqrt(count / parts * (1 - 1 / parts) * max(1 - count / of, 0))
        return min(count / parts + spread * math.sqrt(1.5 * math.log(parts)), count, math.ceil(min(of, 1e18) / parts))

    def blocks(self, pairs: float, needed: float, padded: int) -> tuple[float, float]:
        """How many blocks hold `pairs` rows of `needed` experts, and the rows that are computed in each."""
        size = self.block_rows(padded)
        count = needed * (1 if padded * self.expert_parts <= size else max(pairs / needed / size + 0.5, 1))
        # The native kernels stop at a block's last real row.
        return count, pairs / count if self.deployment.backend.name == "native" else size

    def experts(self, pairs: float, needed: float, padded: int, matrices: int = 3, training: bool = False) -> Cost:
        """One layer's, with `pairs` rows for `needed` of this device's experts. A backward pass has more `matrices`."""
        moe, roofline = self.local.moe, self.roofline
        assert moe is not None
        hidden, (count, rows) = self.whole.hidden, self.blocks(pairs, needed, padded)
        plain, expert = 3 * moe.width * hidden * roofline.itemsize, self._expert(training, matrices > 3)
        fused = self._decodes_experts_in_kernel(training)
        # The XLA path slices an expert out of the slots for every block, and then reads the slice.
        weights = 3 * count * plain if self.looped else needed * (expert.size if fused else plain)
        traffic, efficiency = weights + count * rows * 2 * hidden * roofline.itemsize, roofline.efficiency.experts
        total = roofline.blocks(pairs, count, rows, hidden, matrices * moe.width, traffic, efficiency * expert.speed)
        if self.looped:
            total += roofline.loop(count, _LOOP_LAUNCHES)
        return self._with_decoding(total, needed * expert.decoded, fused)

    def sums(self, padded: int) -> Cost:
        """Over `tensor`: after the embedding, attention, and each branch of a feed-forward block."""
        count = 1 + sum(1 + bool(layer.mlp_width) + layer.has_experts for layer in self.whole.layers)
        return count * self.roofline.reduce(padded * self.whole.hidden * self.roofline.itemsize, self.mesh.tensor)

    def weight_gathers(self) -> Cost:
        """Over `fsdp`: the embedding, a layer at a time, and the head."""
        layers, parts, gather = len(self.whole.layers), self.deployment.layout.parts("hidden"), self.roofline.gather
        size = sum(count * self._read(matrix).size for matrix, count in self._matrices.items())
        tables = (gather(self._read(table).size, parts) for table in (self._embedding, self._head))
        return sum(tables, layers * gather(size / layers, parts))

    def exchanges(self, tokens: float, chunks: int, expert_seconds: float) -> Cost:
        """Of all layers, whose experts take `expert_seconds`: the routing to all, tokens out and one row back."""
        moe, parts, roofline = self.whole.moe, self.expert_parts, self.roofline
        if moe is None or parts == 1:
            return cost()
        missed = math.comb(moe.experts - moe.experts // parts, moe.top_k) / math.comb(moe.experts, moe.top_k)
        rows = 2 * roofline.gather(tokens * parts * (1 - missed) * self.whole.hidden * roofline.itemsize, parts)
        if chunks > 1:  # One chunk's rows move while the experts compute another's.
            later = 1 - 1 / chunks
            rows = rows / chunks + hidden_behind(rows * later, expert_seconds / self.moe_layers * later)
        return self.moe_layers * (rows + roofline.gather(tokens * parts * moe.top_k * 8, parts))

    def mixing(self, mixer: MixerCost, pairs: float, keys: float, rows: float) -> Cost:
        """One layer's. `pairs` of a query and a key are scored, in tiles of `rows` tokens that read `keys` in all."""
        if mixer.block_bytes:
            return self._recurring(mixer, pairs, keys, rows)
        return self._attending(mixer, pairs, keys, rows)

    def training_mixing(self, mixer: MixerCost, pairs: float, padded: int, tile: int) -> Cost:
        """A forward pass over so many `padded` tokens, in square tiles."""
        if mixer.block_bytes:
            return self._recurring(mixer, pairs, pairs / tile, tile)
        # The tiles on the diagonal are computed whole, and padding attends to itself.
        computed, keys = pairs + padded * tile / 2, pairs / tile + padded
        if mixer.indexer:  # XLA scores every pair of the micro-batch, under a mask.
            mixer, computed, keys = mixer._replace(gathers=0), padded**2, padded**2 / tile
        total = self._attending(mixer, computed, keys, tile)
        total[Column.FLOPS] *= pairs / computed
        return total

    def _mixer_kernels(self, training: bool) -> list[tuple[MixerCost, int]]:
        """Each with its count of layers."""
        layers_of = self.local.layers_of
        return [(x, len(layers_of(mixer))) for mixer in self.local.mixers for x in mixer.cost(training).kernels]

    def _recurring(self, mixer: MixerCost, tokens: float, states: float, rows: float) -> Cost:
        roofline, flops = self.roofline, tokens * mixer.pair_flops
        weight, tasks = self._recurrence_arithmetic(mixer, states, rows)
        traffic = 2 * states * mixer.block_bytes / roofline.efficiency.kv_reading
        return roofline.kernel(flops, flops * weight, tasks, traffic, roofline.efficiency.attention)

    def _recurrence_arithmetic(self, mixer: MixerCost, states: float, rows: float) -> tuple[float, int]:
        """The peak's FLOPs that one of its own takes, and its tasks. It is in float32, and every unit has a part."""
        platform = self.roofline.platform
        return self.roofline.peak / platform.peak_flops(np.float32), platform.compute_units

    def _matrix_arithmetic(self, mixer: MixerCost, keys: float, rows: float) -> tuple[float, int]:
        """The same for work on the matrix units, which pad a group's rows and take a chunk of keys as a task."""
        group, unit = rows * mixer.rows, self.roofline.rows
        return math.ceil(group / unit) * unit / group, math.ceil(keys / _KEY_CHUNK) * mixer.tasks

    def _attending(self, mixer: MixerCost, pairs: float, keys: float, rows: float) -> Cost:
        roofline, flops, turns = self.roofline, pairs * mixer.pair_flops, keys / _KEY_CHUNK
        if mixer.gathers:
            keys, rows, turns = pairs, 1, pairs / mixer.gathers / min(rows, TILE_QUERIES)
        weight, tasks = self._matrix_arithmetic(mixer, keys, rows)
        softmax = pairs * mixer.tasks * mixer.rows * roofline.efficiency.score_flops
        issued, values = softmax + flops * weight, keys * mixer.key_values
        traffic = values * self.deployment.kv_dtype.itemsize / roofline.efficiency.kv_reading
        if not self.looped:
            return roofline.kernel(flops, issued, tasks, traffic, roofline.efficiency.attention)
        # The XLA path gathers each chunk of keys and widens it to float32.
        traffic += 4 * values * roofline.itemsize
        work = roofline.kernel(flops, 2 * issued, tasks, traffic, roofline.efficiency.attention)
        return work + roofline.loop(turns, _LOOP_LAUNCHES)

    def _products(self, layer: int) -> dict[str, Matrix]:
        """A layer's dense ones, by name."""
        encoding_of, router = self.whole.encoding_of, {"moe.router": self.whole.routing_sizes[1]}
        return {
            name: (target.inputs, router.get(name, target.outputs), encoding_of.get((layer, f"{name}.weight")))
            for name, target in layer_targets(self.local, layer).items()
            if not target.experts
        }

    def _decodes_experts_in_kernel(self, training: bool) -> bool:
        return self.deployment.format.read_in_kernel(self.deployment.backend, training)

    def _read(self, matrix: Matrix, backward: bool = False, op: str = "linear") -> Reading:
        return reading(*matrix, self.deployment.backend.family(op), self.roofline, backward)

    def _product(self, rows: float, padded: int, matrix: Matrix, backward: bool) -> Cost:
        """XLA writes what it decodes, and reads that again."""
        size, decoded, speed = self._read(matrix, backward)
        fused = not self.looped and self.deployment.backend.family("linear") != "xla"
        total = self.roofline.product(rows, padded, *matrix[:2], size + 2 * decoded * (not fused), speed)
        return self._with_decoding(total, decoded, fused)

    def _expert_reading(self, training: bool, backward: bool) -> Reading:
        """A kernel reads only its layer's part of a coded slot, though a miss copies all of it."""
        moe, hidden, demand = self.local.moe, self.whole.hidden, self.deployment.plan.demand
        assert moe is not None
        shapes = dict(
            zip(EXPERT_MATRICES, [(hidden, moe.width), (hidden, moe.width), (moe.width, hidden)], strict=True)
        )
        matrices = [
            (*shape, self.whole.encoding_of.get((layer, path)))
            for layer in self.whole.expert_layers
            for path, shape in shapes.items()
        ]
        if not any(encoding for *_, encoding in matrices):
            return Reading(demand.expert_bytes, demand.unpacked_bytes or 0)
        op = "expert_train" if training else "expert_ffn"
        return together([self._read(matrix, backward, op) for matrix in matrices], self.moe_layers)

    def _with_decoding(self, product: Cost, decoded: float, fused: bool) -> Cost:
        """An accelerator's kernel unpacks or dequantises while it waits for memory."""
        if not decoded:
            return product
        decoding = self.roofline.unpack(decoded)
        return product + (hidden_behind(decoding, seconds(product)) if fused and not self._on("cpu") else decoding)

    def _on(self, kind: str) -> bool:
        return self.roofline.platform.kind == kind
