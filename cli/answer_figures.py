"""What paging did during an answer, as `generate` and `chat` report it."""

from collections.abc import Mapping

from ..common.sizes import format_size
from ..serve.engine import Counters, Engine


def paging_since(engine: Engine, before: Counters, after: Counters) -> dict[str, int]:
    return {
        "hits": after.expert_hits - before.expert_hits,
        "misses": after.expert_misses - before.expert_misses,
        "bytes_copied": after.expert_bytes_copied - before.expert_bytes_copied,
        **({"bytes_read": after.expert_bytes_read - before.expert_bytes_read} if engine.model.plan.on_disk else {}),
    }


def paging_line(engine: Engine, paging: Mapping[str, int], when: str = "") -> str:
    """Empty if no expert was used."""
    plan, where = engine.executor.model.plan, " on each device" * (engine.model.mesh.devices > 1)
    return (moved := traffic(paging)) and f"{plan.slots} of {plan.demand.count} experts resident{where}; {when}{moved}"


def traffic(paging: Mapping[str, int]) -> str:
    if not (uses := paging["hits"] + paging["misses"]):
        return ""
    read = f", with {format_size(paging['bytes_read'])} read from disk" if "bytes_read" in paging else ""
    return f"hit rate {paging['hits'] / uses:.1%} and {format_size(paging['bytes_copied'])} copied{read}"
