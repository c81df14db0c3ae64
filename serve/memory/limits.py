"""The engine's sizes: what the user asks for, and what follows from the model and the memory."""

import bisect
import dataclasses
import math
from collections.abc import Callable

from ...common.errors import UserError
from ...common.options import ENGINE, MEMORY
from ...kernels.backend import Backend
from ...kernels.numerics import FP8
from ...kernels.paged_attention import MOST_ROWS, longest_sequence, page_size
from ...models.architecture import Architecture
from ...models.deployment import Outline
from ...models.model import tree_bytes
from ...models.state import Blocks, Load
from ...models.step.forward import describe_kv
from ...models.step.scratch import serving_scratch
from ...models.weights.source import ModelSource
from ...paging.budget import Demand, Limits
from ...paging.stream.double_buffer import overlaps_copies
from ...paging.stream.serving import wave_size
from .paging_mode import MODES

SCORED_ROWS = 16  # Prompt tokens whose logits exist at once.
KV_DTYPES = {"fp8": FP8}

_LEAST_KV_TOKENS = 4096
_MOST_CPU_KV_BYTES = 2 * 2**30  # A CPU shares its memory with everything else.
_PAGED_KV_SHARE = 0.15
_MOST_SPLITS = 1000
_USUAL_LINK_SPEED = 25 * 10**9  # Unless `pagedmoe check` has measured it.
_MOST_STREAM_SHARE = 0.1  # Of the memory for slots, that `auto` gives to the buffers of streaming.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None leaves a size to `resolve_limits`. On a mesh, the sizes are those of each rank."""

    max_model_len: int | None = ENGINE.option(None, "The most tokens of a prompt and its answer. Default: what fits.")
    max_num_seqs: int = ENGINE.option(64, "The most answers in a step, on each rank.")
    max_num_batched_tokens: int | None = ENGINE.option(
        None, "The most tokens in a step, on each rank. Default: 2048, or 512 on a CPU."
    )
    kv_cache_tokens: int | None = ENGINE.option(None, "The size of the KV cache on each rank. Default: what fits.")
    kv_dtype: str | None = ENGINE.option(
        None, "Round keys and values, which changes the answers a little. Default: --dtype.", choices=tuple(KV_DTYPES)
    )
    speculative_tokens: int = ENGINE.option(0, "Tokens to guess in each step, and to check in the next.")
    mtp: bool = ENGINE.option(True, "Guess with the model's layer for multi-token prediction, if it has one.")
    prefix_caching: bool = ENGINE.option(True, "Reuse the KV of prompts that begin alike.")
    paging_mode: str = MEMORY.option("auto", "Cache experts, stream them, or choose for each step.", choices=MODES)
    memory_splits: int = MEMORY.option(3, "How many ways to divide memory between experts and KV, each compiled.")
    host_link_speed: int | None = MEMORY.option(
        None, "Bytes a second from the host, for choosing a split. Default: what `check` measured, or 25GB.", size=True
    )
    routing_trace: str | None = MEMORY.option(None, "A file to record the routing in, for `replay`.")

    def __post_init__(self) -> None:
        least = {"max_model_len": 2, "max_num_seqs": 1, "max_num_batched_tokens": 1, "kv_cache_tokens": 2}
        for name, low in (least | {"speculative_tokens": 0, "memory_splits": 1, "host_link_speed": 1}).items():
            if (value := getattr(self, name)) is not None and value < low:
                raise UserError(f"--{name} is {value}, but must be at least {low}")
        if self.paging_mode not in MODES:
            raise UserError(f"--paging_mode is {self.paging_mode!r}, but must be one of {', '.join(MODES)}")
        if self.kv_dtype not in (None, *KV_DTYPES):
            raise UserError(
                f"--kv_dtype={self.kv_dtype} is not supported; use {' or '.join(KV_DTYPES)}, or leave it out"
            )

    def served(self, source: ModelSource) -> ModelSource:
        """With its drafting layer, if that is to be used."""
        return source.with_drafter() if self.speculative_tokens and self.mtp else source

    def length_for(self, architecture: Architecture) -> int:
        if (self.max_model_len or 0) > (positions := architecture.max_positions):
            raise UserError(f"--max_model_len is {self.max_model_len}, but the model has {positions} positions")
        return self.max_model_len or positions


@dataclasses.dataclass(frozen=True)
class EngineLimits:
    max_model_len: int
    max_num_seqs: int
    max_step_tokens: int
    kv_tokens: int  # The KV cache holds this many, in any mix of sequences.
    speculative_tokens: int
    prefix_caching: bool
    paging_mode: str = "cache"
    smaller_splits: tuple[int, ...] = ()  # What the KV cache may shrink to, ascending, to leave more for slots.
    host_link_speed: int = _USUAL_LINK_SPEED

    @property
    def splits(self) -> tuple[int, ...]:
        return *self.smaller_splits, self.kv_tokens

    def at_split(self, kv_tokens: int) -> "EngineLimits":
        return dataclasses.replace(self, kv_tokens=kv_tokens, smaller_splits=())

    @property
    def buckets(self) -> tuple[int, ...]:
        """The token counts that steps are compiled for."""
        powers = (4**power for power in range(self.max_step_tokens.bit_length()))
        return *(size for size in powers if size < self.max_step_tokens), self.max_step_tokens

    def sequences(self, bucket: int) -> int:
        return min(bucket, self.max_num_seqs)

    def load(self, backend: Backend) -> Load:
        sizes = self.kv_tokens, self.max_num_seqs, self.max_model_len, self.max_step_tokens, self.speculative_tokens
        return Load(*sizes, page_size(backend))

    def pages(self, outline: Outline) -> list[int]:
        """Or blocks, for each mixer."""
        return [mixer.state.needed(self.load(outline.backend)) for mixer in outline.architecture.mixers]

    def lanes(self, outline: Outline) -> int:
        """The most sequences that can run at once, as each needs a block of any recurrence."""
        states, load = (mixer.state for mixer in outline.architecture.mixers), self.load(outline.backend)
        return min([self.max_num_seqs, *(state.needed(load) for state in states if isinstance(state, Blocks))])

    def kv_bytes(self, outline: Outline) -> int:
        return tree_bytes(describe_kv(outline, self.pages(outline)))

    def kv_rows(self, outline: Outline) -> int:
        """Of the cache that has the most."""
        return max(math.prod(cache.shape[:-1]) for cache in describe_kv(outline, self.pages(outline)))

    def demand(self, outline: Outline, weights: Demand, expert_adapters: bool) -> Demand:
        """At the split with the least KV."""
        # Scoring a prompt makes far fewer copies of its logits than sampling does.
        rows = max(self.sequences(self.max_step_tokens) * (1 + self.speculative_tokens), SCORED_ROWS // 4)
        scratch = max(serving_scratch(outline, tokens, rows, expert_adapters) for tokens in self.buckets)
        scratch += 2 * self.max_num_seqs * outline.architecture.vocabulary * 4  # The sampler's two tables.
        scratch += (self.paging_mode != "cache") * _stream_bytes(weights)
        kv = self.at_split(self.splits[0]).kv_bytes(outline)
        return dataclasses.replace(weights, kv=kv, scratch=weights.scratch + scratch)


def default_step_tokens(backend: Backend) -> int:
    """A longer prefill chunk copies each expert less often, but stalls the streams that are decoding."""
    return 512 if backend.platform == "cpu" else 2048


def resolve_limits(options: EngineOptions, outline: Outline, weights: Demand, expert_adapters: bool) -> EngineLimits:
    step_tokens = options.max_num_batched_tokens or default_step_tokens(outline.backend)
    length = _length(options, outline, step_tokens)
    limits = EngineLimits(
        max_model_len=length,
        max_num_seqs=options.max_num_seqs,
        max_step_tokens=step_tokens,
        kv_tokens=options.kv_cache_tokens or options.max_model_len or min(length, _LEAST_KV_TOKENS),
        speculative_tokens=options.speculative_tokens,
        prefix_caching=options.prefix_caching,
        host_link_speed=options.host_link_speed or int(outline.backend.link_bytes_per_s or _USUAL_LINK_SPEED),
    )

    def demand(limits: EngineLimits) -> Demand:
        return limits.demand(outline, weights, expert_adapters)

    if options.max_num_batched_tokens is None:
        # Prefill gives up speed, down to chunks of 16 tokens, sooner than a small budget is refused.
        sizes = [size for size in reversed(limits.buckets) if size >= 16]
        shorter = [dataclasses.replace(limits, max_step_tokens=size) for size in sizes]
        limits = next((choice for choice in shorter if _spare(demand(choice), outline.budget) >= 0), shorter[-1])
    limits = dataclasses.replace(limits, paging_mode=_paging_mode(options, demand(limits), outline))
    if options.kv_cache_tokens is None:
        least, step = demand(limits), page_size(outline.backend)
        most = _addressable(limits.at_split(limits.max_num_seqs * length), outline)

        def kv_bytes(tokens: int) -> int:
            return limits.at_split(tokens).kv_bytes(outline)

        def tokens_in(size: float) -> int:
            return step * bisect.bisect(range(step, most + step, step), size, key=kv_bytes)

        room = _room(least, outline.budget)
        # Ranks would have to move together, and each wants another split.
        moves = options.memory_splits > 1 and outline.mesh.ranks == 1
        if moves and outline.budget.resident_experts is None and 0 < room < least.all_experts:
            splits = _splits(options.memory_splits, limits.kv_tokens, least, room, tokens_in, kv_bytes)
        else:
            splits = [max(limits.kv_tokens, tokens_in(least.kv + _spare(least, outline.budget)))]
        limits = dataclasses.replace(limits, kv_tokens=splits[-1], smaller_splits=tuple(splits[:-1]))
    elif (most := _addressable(limits, outline)) < limits.kv_tokens and _room(demand(limits), outline.budget) >= 0:
        raise UserError(f"--kv_cache_tokens is {limits.kv_tokens}, but the kernels can address at most {most}")
    return dataclasses.replace(limits, max_model_len=options.max_model_len or min(length, limits.kv_tokens))


def _addressable(limits: EngineLimits, outline: Outline) -> int:
    """As many of its KV tokens as the kernels can address."""
    if limits.kv_rows(outline) <= MOST_ROWS:
        return limits.kv_tokens
    step = page_size(outline.backend)
    sizes = range(step, limits.kv_tokens, step)
    return step * bisect.bisect(sizes, MOST_ROWS, key=lambda tokens: limits.at_split(tokens).kv_rows(outline))


def _length(options: EngineOptions, outline: Outline, step_tokens: int) -> int:
    """The most tokens of a sequence that the model and its attention kernel allow."""
    length, sequences = options.length_for(outline.architecture), min(options.max_num_seqs, step_tokens)
    ops = {mixer.kernel(False)[0] for mixer in outline.architecture.mixers}
    most = longest_sequence(sequences, step_tokens, outline.backend) if "paged_attention" in ops else None
    if most is None or length <= most:
        return length
    if options.max_model_len or not most:
        raise UserError(
            f"The attention kernel's page table holds {sequences} sequences of at most {most} tokens, not {length}; "
            "lower --max_num_seqs, --max_model_len or --max_num_batched_tokens"
        )
    return most


def _splits(
    count: int,
    least_tokens: int,
    least: Demand,
    room: int,
    tokens_in: Callable[[float], int],
    kv_bytes: Callable[[int], int],
) -> list[int]:
    """Up to `count` sizes of KV cache, the largest at least `least_tokens`, at which the experts are still paged.

    Any two fit the memory of one and its slots, since on a CPU the pages that a move sets aside are in that memory.
    """
    if count > _MOST_SPLITS:
        raise UserError(f"--memory_splits is {count}, but must be at most {_MOST_SPLITS}; each compiles its own steps")
    shared = least.kv + room - least.expert_bytes  # Rounding down to whole slots may leave this much unused.
    weights = [(index + 1) ** 2 for index in range(count)]
    most = min(shared * weights[-1] / sum(weights[-2:]), shared - least.layers * least.expert_bytes)
    top = max(tokens_in(most), least_tokens)
    smaller = {tokens_in(kv_bytes(top) * weight / weights[-1]) for weight in weights[:-1]}
    usable = (size for size in smaller if 0 < size < top and least.kv + room - least.all_experts < kv_bytes(size))
    return [*sorted(size for size in usable if kv_bytes(size) + kv_bytes(top) <= shared), top]


def _paging_mode(options: EngineOptions, demand: Demand, outline: Outline) -> str:
    room, share = _room(demand, outline.budget), outline.budget.resident_experts
    if not demand.layers or (room >= demand.all_experts if share is None else demand.slots_for(share) >= demand.count):
        return "cache"
    spare = room - demand.layers * demand.expert_bytes if share is None else _spare(demand, outline.budget)
    pays = overlaps_copies(outline.backend) and _stream_bytes(demand) <= min(spare, _MOST_STREAM_SHARE * room)
    return "cache" if options.paging_mode == "auto" and not pays else options.paging_mode


def _stream_bytes(demand: Demand) -> int:
    """Two buffers, and the pieces of one on their way into it."""
    return 3 * wave_size(demand.experts) * demand.expert_bytes


def _room(demand: Demand, limits: Limits) -> int:
    """Device bytes that are left for slots."""
    room = min(limits.device, limits.combined or limits.device) - demand.fixed
    if limits.combined is None or room >= demand.all_experts:
        return room
    return min(room, limits.combined - limits.pool(demand) - demand.fixed)


def _spare(demand: Demand, limits: Limits) -> int:
    """Bytes for more KV: what the experts leave, or a small share if they are paged anyway. Negative if none fit."""
    room, share = _room(demand, limits), limits.resident_experts
    if share is not None and 0 <= share <= 1:
        spare = room - demand.slots_for(share) * demand.expert_bytes
    elif room >= demand.all_experts:
        spare = room - demand.all_experts
    else:
        spare = math.floor((room - demand.layers * demand.expert_bytes) * _PAGED_KV_SHARE)
    if limits.combined is None:
        return spare
    unused = limits.combined - demand.fixed - 2 * demand.all_experts  # After a pool and slots, at their largest.
    return min(spare, _MOST_CPU_KV_BYTES, max(unused // 2, 0))
