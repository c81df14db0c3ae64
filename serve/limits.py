"""The engine's sizes: what the user asks for, and what follows from the model and the memory."""

import bisect
import dataclasses
import math

from ..kernels.backend import Backend
from ..kernels.paged_attention import page_size
from ..models.architecture import Architecture
from ..models.inference import kv_shapes
from ..models.loading import Target
from ..models.scratch import scratch_bytes
from ..paging.budget import Demand, Limits
from ..paging.errors import UserError

SCORED_ROWS = 16  # Prompt tokens whose logits exist at once.

_LEAST_KV_TOKENS = 4096
_MOST_CPU_KV_BYTES = 2 * 2**30  # A CPU shares its memory with everything else.
_PAGED_KV_SHARE = 0.15


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None leaves a size to `resolve_limits`."""

    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    speculative_tokens: int = 0
    prefix_caching: bool = True

    def __post_init__(self) -> None:
        least = {"max_model_len": 2, "max_num_seqs": 1, "max_num_batched_tokens": 1, "kv_cache_tokens": 2}
        for name, low in (least | {"speculative_tokens": 0}).items():
            if (value := getattr(self, name)) is not None and value < low:
                raise UserError(f"--{name} is {value}, but must be at least {low}")


@dataclasses.dataclass(frozen=True)
class EngineLimits:
    max_model_len: int
    max_num_seqs: int
    max_step_tokens: int
    kv_tokens: int  # The KV cache holds this many, in any mix of sequences.
    speculative_tokens: int
    prefix_caching: bool

    @property
    def buckets(self) -> tuple[int, ...]:
        """The token counts that steps are compiled for."""
        powers = (4**power for power in range(self.max_step_tokens.bit_length()))
        return *(size for size in powers if size < self.max_step_tokens), self.max_step_tokens

    def sequences(self, bucket: int) -> int:
        return min(bucket, self.max_num_seqs)

    def pages(self, architecture: Architecture, backend: Backend) -> list[int]:
        """For each kind of attention. A sliding layer needs only each sequence's window and the step's tokens."""
        size = page_size(backend)
        whole = -(-self.kv_tokens // size)
        return [
            whole
            if kind.window is None
            else min(whole, self.max_num_seqs * (-(-kind.window // size) + 2) + self.max_step_tokens // size)
            for kind in architecture.attention_kinds
        ]

    def demand(self, architecture: Architecture, weights: Demand, target: Target) -> Demand:
        backend, itemsize = target.backend, target.dtype.itemsize
        kv = sum(map(math.prod, kv_shapes(architecture, self.pages(architecture, backend), backend))) * itemsize
        rows = self.sequences(self.max_step_tokens) * (1 + self.speculative_tokens)
        # The sampler has two tables with a row for each lane, and a few copies of the logits.
        logit_rows = 2 * self.max_num_seqs + max(6 * rows, 2 * SCORED_ROWS)
        scratch = max(scratch_bytes(architecture, itemsize, backend, tokens, logit_rows) for tokens in self.buckets)
        return dataclasses.replace(weights, kv=kv, scratch=scratch)


def default_step_tokens(backend: Backend) -> int:
    """A longer prefill chunk copies each expert less often, but stalls the streams that are decoding."""
    return 512 if backend.platform == "cpu" else 2048


def resolve_limits(options: EngineOptions, architecture: Architecture, weights: Demand, target: Target) -> EngineLimits:
    if options.max_model_len and options.max_model_len > architecture.max_positions:
        raise UserError(
            f"--max_model_len is {options.max_model_len}, but the model has {architecture.max_positions} positions"
        )
    length = options.max_model_len or architecture.max_positions
    limits = EngineLimits(
        max_model_len=length,
        max_num_seqs=options.max_num_seqs,
        max_step_tokens=options.max_num_batched_tokens or default_step_tokens(target.backend),
        kv_tokens=options.kv_cache_tokens or options.max_model_len or min(length, _LEAST_KV_TOKENS),
        speculative_tokens=options.speculative_tokens,
        prefix_caching=options.prefix_caching,
    )

    def demand(limits: EngineLimits) -> Demand:
        return limits.demand(architecture, weights, target)

    if options.max_num_batched_tokens is None:
        # Prefill gives up speed, down to chunks of 16 tokens, sooner than a small budget is refused.
        sizes = [size for size in reversed(limits.buckets) if size >= 16]
        shorter = [dataclasses.replace(limits, max_step_tokens=size) for size in sizes]
        limits = next((choice for choice in shorter if _spare(demand(choice), target.limits) >= 0), shorter[-1])
    if options.kv_cache_tokens is None:
        least, step = limits, page_size(target.backend)
        useful = range(least.kv_tokens + step, least.max_num_seqs * length + 1, step)
        most = demand(least).kv + _spare(demand(least), target.limits)
        count = bisect.bisect(useful, most, key=lambda tokens: demand(dataclasses.replace(least, kv_tokens=tokens)).kv)
        limits = dataclasses.replace(least, kv_tokens=least.kv_tokens + count * step)
    return dataclasses.replace(limits, max_model_len=options.max_model_len or min(length, limits.kv_tokens))


def _spare(demand: Demand, limits: Limits) -> int:
    """Bytes for more KV: what the experts leave, or a small share if they are paged anyway. Negative if none fit."""
    room, share = min(limits.device, limits.combined or limits.device) - demand.fixed, limits.resident_experts
    if share is not None and 0 <= share <= 1:
        spare = room - math.ceil(share * demand.all_experts)
    elif room >= demand.all_experts:
        spare = room - demand.all_experts
    else:
        spare = math.floor((room - demand.layers * demand.expert_bytes) * _PAGED_KV_SHARE)
    if limits.combined is None:
        return spare
    unused = limits.combined - demand.fixed - 2 * demand.all_experts  # After a pool and slots, at their largest.
    return min(spare, _MOST_CPU_KV_BYTES, max(unused // 2, 0))
