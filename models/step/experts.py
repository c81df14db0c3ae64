"""The experts' arithmetic for tokens on one device, with or without adapters."""

import jax

from ...kernels.backend import Backend
from ...kernels.expert_ffn import block_rows
from ...kernels.expert_ffn.groups import Mixing, combine, dispatch, group_by_expert
from ...kernels.expert_ffn.routed import choose_plan, start_mixing
from ...kernels.plans import ExpertLayer
from ..lora.bank import ExpertAdapters
from ..parallel.exchange import RowChunk
from ..parallel.layout import Layout


def own_layer(layout: Layout, rows: int) -> ExpertLayer:
    """Only a share of the choices that arrive is expected to be of this device's experts."""
    moe, own = layout.architecture.moe, layout.local.moe
    assert moe is not None and own is not None
    share = moe.top_k / (layout.parts("experts") * own.top_k)
    return ExpertLayer(rows, own.top_k, own.experts, own.width, layout.local.hidden, share)


def start_experts(
    x: jax.Array, chunk: RowChunk, adapter: ExpertAdapters | None, layout: Layout, backend: Backend
) -> Mixing:
    adapter, x = adapter and adapter.for_rows(chunk.send_numbers), chunk.send(x)
    moe, activation, (expert_ids, gates, *_) = own_layer(layout, len(x)), layout.local.activation, chunk
    if adapter is not None:
        rows = block_rows(len(x), moe.top_k * moe.share, moe.experts, backend)
        groups = group_by_expert(expert_ids, moe.experts, rows)
        compute, results = adapter.start(dispatch(x, groups), groups, moe.width, activation, backend)
        return Mixing(compute, results, lambda out: combine(adapter.finish(out, groups, backend), gates, groups))
    return start_mixing(x, expert_ids, gates, moe.experts, choose_plan(moe, x.dtype, backend), activation, backend)
