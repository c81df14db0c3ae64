"""The device memory that a step needs beyond its arguments."""

from ..kernels.backend import Backend
from ..kernels.expert_ffn import block_rows
from .architecture import Architecture


def scratch_bytes(architecture: Architecture, itemsize: int, backend: Backend, tokens: int, logit_rows: int) -> int:
    """An upper estimate of a step's temporaries, known before compiling."""
    hidden, moe, kinds = architecture.hidden, architecture.moe, architecture.attention_kinds
    query_width = max(kind.heads * kind.head_size for kind in kinds)
    mlp_width = max(layer.mlp_width or 0 for layer in architecture.layers)
    # Compilers may copy a layer's matrices out of their stacks. The XLA path also slices, and may widen, an expert.
    matrices = (4 * query_width + 3 * mlp_width) * hidden * itemsize
    if backend.name == "xla":
        matrices = 2 * matrices + 3 * (moe.width if moe else 0) * hidden * 4
        if backend.platform == "cpu" and itemsize == 2:  # The head is copied to change its type.
            matrices += architecture.vocabulary * hidden * itemsize
    activations = tokens * (4 * hidden + 6 * query_width + 3 * mlp_width) * 4
    experts = 0
    if moe:
        pairs = tokens * moe.top_k
        rows = pairs + min(moe.experts, pairs) * block_rows(tokens, moe.top_k, moe.experts, backend)
        experts = rows * (4 * hidden + moe.width) * itemsize
    return matrices + activations + experts + logit_rows * architecture.vocabulary * 4
