"""The steps of other engines, which share a model's arithmetic with ours but not our kernels, buckets or pager."""

import math

import numpy as np

from ...models.architecture import MixerCost
from ...models.deployment import Deployment
from .coded import Reading, reading
from .layers import Layers, Matrix
from .roofline import Column, Cost, Roofline, cost, hidden_behind, seconds
from .serving_step import ServingStep

# By a device's generation, the codes that it multiplies as they are, with their peak as a multiple of bfloat16's.
_FP8, _FP4 = {"e4m3": 2}, {"e4m3": 2, "e2m1": 4}
_NATIVE_CODES = {"8.9": _FP8, "9.0": _FP8, "10.0": _FP4, "12.0": _FP4, "TPU7x": _FP8}
# Kernels beside the products. Norms are fused with the sums before them.
_ATTENTION_LAUNCHES, _MLP_LAUNCHES, _ROUTING_LAUNCHES = 4, 1, 5
_LEAST_ROWS = 16  # With few tokens, they lay those along the side of a Hopper's tile that can be short.
# Matrices that read the same input, and are one product with the matrix that they map to.
_JOINED = {"attention.k_proj": "attention.q_proj", "attention.v_proj": "attention.q_proj"}
_JOINED |= {"attention.q_a_proj": "attention.kv_a_proj_with_mqa", "mlp.up_proj": "mlp.gate_proj"}


class ForeignLayers(Layers):
    def __init__(self, deployment: Deployment, roofline: Roofline, training: bool = False) -> None:
        super().__init__(deployment, roofline.with_rows(_LEAST_ROWS), training)
        self.looped, self._native = False, _NATIVE_CODES.get(roofline.platform.generation, {})
        self.prompt_mixers = self._mixer_kernels(training=True)  # They expand latents for a prompt, as training does.

    def elementwise(self, padded: int, training: bool = False) -> Cost:
        values = launches = 0
        for layer, count in self.layer_counts.items():
            pairs = self.whole.moe.top_k if self.whole.moe and layer.has_experts else 0
            width = 4 * layer.mixer.cost(training).width + 3 * (layer.mlp_width or 0)
            values += count * padded * ((8 + 2 * pairs) * self.whole.hidden + width)
            routing = _ROUTING_LAUNCHES * layer.has_experts
            launches += count * (_ATTENTION_LAUNCHES + _MLP_LAUNCHES * bool(layer.mlp_width) + routing)
        return self.roofline.elementwise(values * self.roofline.itemsize, launches)

    def _recurrence_arithmetic(self, mixer: MixerCost, states: float, rows: float) -> tuple[float, int]:
        """They take chunks on the matrix units, as attention does."""
        return self._matrix_arithmetic(mixer, states, rows)

    def blocks(self, pairs: float, needed: float, padded: int) -> tuple[float, float]:
        return needed, pairs / needed

    def _products(self, layer: int) -> dict[str, Matrix]:
        products = super()._products(layer)
        for name in products.keys() & _JOINED:
            inputs, outputs, encoding = products[_JOINED[name]]
            products[_JOINED[name]] = inputs, outputs + products.pop(name)[1], encoding
        return products

    def _decodes_experts_in_kernel(self, training: bool) -> bool:
        return True

    def _read(self, matrix: Matrix, backward: bool = False, op: str = "linear") -> Reading:
        read, encoding = reading(*matrix, "xla", self.roofline, backward), matrix[2]
        speed = encoding and self._native.get(encoding.codes)
        return Reading(read.size, speed=speed) if speed else read

    def _product(self, rows: float, padded: int, matrix: Matrix, backward: bool) -> Cost:
        """A product in FP8 or FP4 follows a kernel that quantises its input."""
        size, decoded, speed = self._read(matrix, backward)
        product = self.roofline.product(rows, padded, *matrix[:2], size, speed)
        rounding = self.roofline.elementwise(2 * padded * matrix[0], 1) if speed > 1 else cost()
        return product + rounding + hidden_behind(self.roofline.unpack(decoded), seconds(product))


class VllmStep(ServingStep):
    layers_type = ForeignLayers

    def _bucket(self, tokens: int) -> int:
        """A TPU's programs are compiled for powers of two. A GPU's graphs are too close together to matter."""
        return tokens if self._roofline.platform.kind == "gpu" else 2 ** math.ceil(math.log2(tokens))

    def _sampled_rows(self, bucket: int, sequences: int) -> int:
        return sequences

    def _host(self, tokens: int, sequences: int, device: np.ndarray) -> float:
        efficiency = self._roofline.efficiency
        kernels = device[:, Column.LAUNCHES].sum() / efficiency.launch_seconds
        launching = kernels * efficiency.eager_seconds if tokens > 2 * sequences else 0
        return efficiency.sequence_seconds * sequences + max(launching - seconds(device), 0)


class SglangStep(VllmStep):
    prefill_first = True
