"""The one estimate of a step's temporaries on each device: a bound that is known before compiling.

`tokens` are a rank's. The multiples are set by what the compilers report, which tests/planner/test_scratch.py records.
"""

import math
from collections.abc import Iterable

from ...kernels.expert_ffn.routed import choose_plan
from ...kernels.linear.xla import PIECE_WEIGHTS
from ..architecture import EXPERT_MATRICES, Axis, MatrixKey
from ..deployment import Outline
from ..lora.adapter import layer_targets
from ..parallel.exchange import SERVING_CHUNKS, TRAINING_CHUNKS, chunk_arrivals, expert_rows
from .experts import own_layer

_XLA_SAMPLER_COPIES = {"gpu": 8, "tpu": 10, "cpu": 12}  # Of the logits.
_KERNEL_SAMPLER_COPIES = 4
# For each weight of the piece or the matrix that XLA decodes. A backward pass also holds them transposed.
_DECODING_BYTES = {"linear": 12, "expert_ffn": 4, "expert_train": 16}
_GPU_WORKSPACE = 32 * 2**20  # For cuBLAS, whose kernels are only chosen on a real device.
# A GPU's allocator gives a large array a whole hole unless 128 MiB would be left, and the next small one then fails.
GPU_SLACK = 136 * 2**20


def serving_scratch(outline: Outline, tokens: int, logit_rows: int, expert_adapters: bool) -> int:
    """The sampler runs after the layers, and so reuses their memory."""
    layout, backend, size, own = outline.layout, outline.backend, outline.dtype.itemsize, outline.layout.local
    hidden, moe, (mixer, mlp) = own.hidden, own.moe, _widths(outline)
    matrices, dense, experts = _layer_matrices(outline), tokens * (4 * own.residual + 6 * mixer + 3 * mlp) * 4, 0
    lasting = tokens * 2 * own.residual * 4 + _mesh_bytes(outline, tokens)
    lasting += (backend.platform == "gpu") * _GPU_WORKSPACE + allocator_slack(outline)
    ours = None if backend.name == "xla" or backend.failed else backend.name  # Whose kernels compute every op.
    if moe and expert_adapters:
        experts = expert_rows(layout, tokens, SERVING_CHUNKS, backend) * (4 * hidden + 3 * moe.width) * size
    elif moe:  # Rows in, out and between the two products. A TPU's kernel keeps the last to itself.
        plan = choose_plan(own_layer(layout, chunk_arrivals(layout, tokens, SERVING_CHUNKS)), outline.dtype, backend)
        rows = expert_rows(layout, tokens, SERVING_CHUNKS, backend, plan.block_rows)
        experts = rows * (2 * hidden + (ours != "pallas-tpu") * moe.width) * size
    if not ours:  # XLA slices and may widen an expert.
        matrices = 2 * matrices + 3 * (moe.width if moe else 0) * hidden * 4
        lasting += _copied_head(outline)
    if not backend.has_kernel("delta_rule"):  # XLA gathers each sequence's block, and makes its next.
        dense += 3 * logit_rows * max(each.cost(training=False).block_bytes for each in own.mixers)
    lasting += _decoding_bytes(outline, "expert_train" if expert_adapters else "expert_ffn")
    # Only the GPU's compiler is known to give the experts the memory of the dense part.
    layer = matrices + (max(dense, experts) if ours == "pallas-gpu" else dense + experts)
    copies = _KERNEL_SAMPLER_COPIES if backend.has_kernel("sampling") else _XLA_SAMPLER_COPIES[backend.platform]
    return lasting + max(layer, copies * logit_rows * own.vocabulary * 4)


def training_scratch(outline: Outline, tokens: int, logit_rows: int) -> int:
    """Of a pass, but for gradients. Each layer's input lasts, beside one layer's backward pass and the loss."""
    layout, size, own = outline.layout, outline.dtype.itemsize, outline.layout.local
    hidden, moe, (mixer, mlp) = own.hidden, own.moe, _widths(outline)
    kept = tokens * (len(own.layers) + own.sandwich_norms * len(own.expert_layers)) * own.residual * size
    matrices = max(len(segment.runs) for segment in own.segments) * _layer_matrices(outline)
    layer = tokens * (10 * own.residual + 10 * mixer + 5 * mlp) * 4
    if moe:
        rows = expert_rows(layout, tokens, TRAINING_CHUNKS, outline.backend)
        layer += rows * (8 * hidden + 10 * moe.width) * size + 3 * moe.width * hidden * 4
    loss = 3 * logit_rows * layout.cut(Axis("vocabulary", own.vocabulary)).size * 4
    lasting = kept + _mesh_bytes(outline, tokens) + _copied_head(outline) * (not outline.backend.has_kernel("linear"))
    # Only the GPU's compiler is known to give the layers the memory of the loss.
    passing = max(layer, loss) if outline.backend.name == "pallas-gpu" else layer + loss
    return lasting + matrices + passing + _decoding_bytes(outline, "expert_train")


def allocator_slack(outline: Outline) -> int:
    return GPU_SLACK if outline.backend.platform == "gpu" else 0


def _widths(outline: Outline) -> tuple[int, int]:
    """Of a device's widest mixer and dense MLP."""
    own = outline.layout.local
    return max(mixer.cost(training=False).width for mixer in own.mixers), max(
        layer.mlp_width or 0 for layer in own.layers
    )


def _copied_head(outline: Outline) -> int:
    """On a CPU, XLA's product copies a plain bfloat16 head to change its type."""
    own, size = outline.layout.local, outline.dtype.itemsize
    is_plain = (None, "embedding" if own.tied_head else "head") not in outline.architecture.encoding_of
    return (outline.backend.platform == "cpu" and size == 2 and is_plain) * own.vocabulary * own.hidden * size


def _layer_matrices(outline: Outline) -> int:
    """Compilers may copy those of each layer that they see out of their stacks."""
    mixer, mlp = _widths(outline)
    own, sizes = outline.layout.local, [outline.dtype.itemsize] * 2
    if own.encodings:
        keys = [(layer, f"{name}.weight") for layer in range(len(own.layers)) for name in layer_targets(own, layer)]
        sizes = [_copied(outline, (key for key in keys if key[1].startswith(part))) for part in ("attention.", "mlp.")]
    return math.ceil((4 * mixer * sizes[0] + 3 * mlp * sizes[1]) * own.hidden)


def _copied(outline: Outline, keys: Iterable[MatrixKey]) -> float:
    """The most bytes for each weight in a copy of one of these. A coded matrix is copied only by `fsdp`'s gather."""
    whole, gathered = outline.architecture, outline.layout.parts("hidden") > 1
    encodings = {whole.encoding_of.get(key) for key in keys}
    return max((gathered * x.bits(whole.hidden) / 8 if x else outline.dtype.itemsize for x in encodings), default=0)


def _decoding_bytes(outline: Outline, expert_op: str) -> int:
    """XLA decodes a dense matrix in pieces, but each of an expert's three whole."""
    own, backend = outline.layout.local, outline.backend
    paths, size = {path for (_, path), _ in own.encodings}, 0
    if paths.difference(EXPERT_MATRICES) and not backend.has_kernel("linear"):
        size += _DECODING_BYTES["linear"] * min(PIECE_WEIGHTS, max(own.vocabulary, *_widths(outline)) * own.hidden)
    if own.moe and paths.intersection(EXPERT_MATRICES) and not backend.has_kernel(expert_op):
        size += _DECODING_BYTES[expert_op] * own.moe.width * own.hidden
    return size


def _mesh_bytes(outline: Outline, tokens: int) -> int:
    """What a mesh adds: rows on their way between devices, and the vocabulary's matrices once `fsdp` gathers them."""
    layout, parts = outline.layout, outline.layout.parts("experts")
    whole, column = layout.architecture, 4 * parts * tokens * outline.dtype.itemsize if parts > 1 else 0
    if layout.parts("hidden") > 1:
        tables = [(None, "embedding"), (None, "embedding" if whole.tied_head else "head")]
        column += 2 * layout.cut(Axis("vocabulary", whole.vocabulary)).size * _copied(outline, tables)
    return math.ceil(column * whole.hidden)
