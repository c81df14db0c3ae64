"""The device memory that a step needs beyond its arguments."""

from ...kernels.backend import Backend
from ..architecture import Axis
from ..parallel.exchange import SERVING_CHUNKS, expert_rows
from ..parallel.layout import Layout


def scratch_bytes(layout: Layout, itemsize: int, backend: Backend, tokens: int, logit_rows: int) -> int:
    """An upper estimate of a step's temporaries on each device, known before compiling. `tokens` are a rank's."""
    own = layout.local
    hidden, moe = own.hidden, own.moe
    query_width = max(mixer.cost.width for mixer in own.mixers)
    mlp_width = max(layer.mlp_width or 0 for layer in own.layers)
    # Compilers may copy a layer's matrices out of their stacks. The XLA path also slices, and may widen, an expert.
    matrices = (4 * query_width + 3 * mlp_width) * hidden * itemsize
    if backend.name == "xla":
        matrices = 2 * matrices + 3 * (moe.width if moe else 0) * hidden * 4
        if backend.platform == "cpu" and itemsize == 2:  # The head is copied to change its type.
            matrices += own.vocabulary * hidden * itemsize
    activations = tokens * (4 * hidden + 6 * query_width + 3 * mlp_width) * 4
    experts = expert_rows(layout, tokens, SERVING_CHUNKS, backend) * (4 * hidden + moe.width) * itemsize if moe else 0
    return matrices + activations + experts + mesh_bytes(layout, itemsize, tokens) + logit_rows * own.vocabulary * 4


def mesh_bytes(layout: Layout, itemsize: int, tokens: int) -> int:
    """What a mesh adds: rows on their way between devices, and the vocabulary's matrices once `fsdp` gathers them."""
    architecture, parts = layout.architecture, layout.parts("experts")
    rows = 4 * parts * tokens if parts > 1 else 0
    if layout.parts("hidden") > 1:
        rows += 2 * layout.cut(Axis("vocabulary", architecture.vocabulary)).size
    return rows * architecture.hidden * itemsize
