"""The engine's compiled programs. They are built from shapes, so the model and its device need not exist."""

import dataclasses
import functools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels.backend import COMPILER_OPTIONS
from ...kernels.sampling.settings import SamplerSettings
from ...models.lora.bank import BASE, Bank, bank_specs, with_place
from ...models.machine.device import compile_program
from ...models.model import Model, tree_bytes
from ...models.network.decoder import Decoder
from ...models.network.routing_script import RoutingScript
from ...models.parallel.spreading import cut_by, describe_spread
from ...models.step.forward import (
    Batch,
    cache_specs,
    describe_caches,
    describe_kv,
    forward,
    slot_maker,
)
from ..memory.limits import SCORED_ROWS, EngineLimits
from ..memory.paging_mode import Mode
from ..memory.splits import at_split, copy_pages
from .bundle import Bundle
from .drafting import DraftInput
from .on_device import DeviceState, StepInput, score_prompt, step
from .sampler import SamplerState, describe_state, load_lane

_PARCEL_BYTES = 16 * 2**20
# The host may have to wait for a branch that holds that library's sort.
_GPU_OPTIONS = {"xla_gpu_enable_cub_radix_sort": False}


@dataclasses.dataclass(frozen=True)
class Programs:
    model: Model
    valid_ids: int
    bank: Bank | None = None
    record_routing: bool = False
    script: RoutingScript | None = None
    suffix: str = ""  # Of every program's name.

    @property
    def limits(self) -> EngineLimits:
        return self.model.deployment.limits

    def at_split(self, kv_tokens: int) -> "Programs":
        """Only the programs of one split have the shapes to compile with."""
        return dataclasses.replace(self, model=self.model.under(at_split(self.model.deployment, kv_tokens)))

    @property
    def pages(self) -> list[int]:
        return self.limits.pages(self.model.deployment)

    @property
    def layer_drafts(self) -> int:
        """The most that a drafting layer makes for a sequence in a step."""
        return self.limits.speculative_tokens if self.model.architecture.drafter else 0

    @functools.cached_property
    def state_spec(self) -> DeviceState:
        model, architecture = self.model, self.model.architecture
        caches = describe_caches(model, self.pages)
        sampler = describe_state(self.limits.max_num_seqs, architecture.vocabulary, model.memories.device)
        return DeviceState(caches, describe_spread(model.layout, sampler, "tokens"))

    def blank_input(self, bucket: int) -> StepInput:
        """The input of a step that is all padding, for the caller to fill in. The ranks' parts lie in turn."""
        architecture, limits, ranks = self.model.architecture, self.limits, self.model.mesh.ranks
        sequences, load = limits.sequences(bucket), limits.load(self.model.backend)

        def rows(*shape: int, value: float = 0, dtype: Any = np.int32) -> np.ndarray:
            return np.full((ranks * sequences, *shape), value, dtype)

        tables = tuple(rows(mixer.state.table_width(load)) for mixer in architecture.mixers)
        settings = SamplerSettings(
            lanes=rows(value=limits.max_num_seqs),
            seeds=rows(2, dtype=np.uint32),
            positions=rows(),
            drafts=rows(limits.speculative_tokens, value=-1),
            temperature=rows(dtype=np.float32),
            top_k=rows(),
            top_p=rows(value=1, dtype=np.float32),
            min_p=rows(dtype=np.float32),
            presence_penalty=rows(dtype=np.float32),
            frequency_penalty=rows(dtype=np.float32),
            repetition_penalty=rows(value=1, dtype=np.float32),
            adjusted=rows(dtype=bool),
            wants_alternatives=rows(dtype=bool),
            allowed=rows(-(-architecture.vocabulary // 32), value=-1),
        )
        batch = Batch(
            np.zeros(ranks * bucket, np.int32),
            np.zeros(ranks * (sequences + 1), np.int32),
            rows(),
            tables,
            rows(value=BASE),
            np.zeros(ranks * bucket, bool),
        )
        drafting = DraftInput(rows(value=-1), rows()) if self.layer_drafts else None
        return StepInput(batch, rows(1 + limits.speculative_tokens), settings, drafting)

    def compile_step(self, bucket: int, mode: Mode = "cache") -> jax.stages.Compiled:
        """(decoder, experts, bank, state, a `Bundle` of a `StepInput`) -> the results of `step`."""
        model, layout, by_rank = self.model, self.model.layout, self._by_rank
        options = {"streaming": mode == "stream", "record_routing": self.record_routing, "script": self.script}
        run = partial(forward, backend=model.backend, through=Decoder.carried, **options)
        on_device = partial(step, run=run, valid_ids=self.valid_ids, hidden_rows=self._hidden_rows)
        state = DeviceState._make([cache_specs(layout), by_rank])
        specs = model.decoder.specs, layout.named_spec("pager"), bank_specs(self.bank, layout), state, by_rank
        bank = self._described(self.bank, specs[2])
        inputs = self._described(Bundle.of(self.blank_input(bucket), model.mesh.ranks), by_rank)
        arguments = model.decoder, model.experts, bank, self.state_spec, inputs
        return self._compile(on_device, arguments, specs, (state, jax.P(), by_rank), donated=(3,))

    def parcel_pages(self, kind: int) -> int:
        """How many pages of one mixer go to or from the host at a time. It is the same at every split."""
        return max(_PARCEL_BYTES // self.page_bytes(kind), 1)

    def page_bytes(self, kind: int) -> int:
        """On each device."""
        return tree_bytes(describe_kv(self.model.deployment, [1] * len(self.pages))[kind])

    def compile_page_reading(self, kind: int) -> jax.stages.Compiled:
        """(that kind's cache, pages [parcel_pages], how many of them count) -> a parcel of those pages."""

        def read(cache: jax.Array, pages: jax.Array, count: jax.Array) -> jax.Array:
            parcel = jnp.zeros((len(cache), len(pages), *cache.shape[2:]), cache.dtype)
            return copy_pages(cache, pages, parcel, jnp.arange(len(pages)), count)

        kv, inputs = cache_specs(self.model.layout).kv, (np.zeros(self.parcel_pages(kind), np.int32), np.int32(0))
        return self._compile(read, (self._kv_spec[kind], *self._described(inputs)), (kv, jax.P(), jax.P()), kv)

    def compile_page_writing(self, kind: int) -> jax.stages.Compiled:
        """(that kind's cache, a parcel, the page that it starts at, how many of its pages count) -> the cache."""

        def write(cache: jax.Array, parcel: jax.Array, first: jax.Array, count: jax.Array) -> jax.Array:
            pages = jnp.arange(parcel.shape[1])
            return copy_pages(parcel, pages, cache, first + pages, count)

        cache, kv = self._kv_spec[kind], cache_specs(self.model.layout).kv
        parcel = cache.update(shape=(cache.shape[0], self.parcel_pages(kind), *cache.shape[2:]))
        arguments = cache, parcel, *self._described((np.int32(0), np.int32(0)))
        return self._compile(write, arguments, (kv, kv, jax.P(), jax.P()), kv, donated=(0,))

    def compile_new_kv(self) -> jax.stages.Compiled:
        """() -> the empty cache of each mixer."""
        return self._compile_zeros(self._kv_spec)

    def compile_new_sampler(self) -> jax.stages.Compiled:
        return self._compile_zeros(self.state_spec.sampler)

    def compile_new_slots(self, first: bool = False) -> jax.stages.Compiled:
        """(experts, a policy's state, or None if `first`) -> a `SlotCache`. It is full if steps may stream."""
        spec = self.state_spec.caches.experts
        assert spec is not None
        make = slot_maker(self.model, filled=self.limits.paging_mode != "cache", name=f"new_slots{self.suffix}")
        return compile_program(make.lower(self.model.experts, None if first else spec.policy_state), self.model.backend)

    def compile_scoring(self) -> jax.stages.Compiled:
        """(decoder, hidden states, rank, first row, tokens [SCORED_ROWS]) -> their `Scores` from that row on."""
        model = self.model
        hidden = jax.ShapeDtypeStruct((model.mesh.ranks * self._hidden_rows, model.architecture.hidden), model.dtype)
        inputs = self._described((np.int32(0), np.int32(0), np.zeros(SCORED_ROWS, np.int32)))
        arguments = model.decoder, self._described(hidden, self._by_rank), *inputs
        specs = model.decoder.specs, self._by_rank, *[jax.P()] * len(inputs)
        return self._compile(partial(score_prompt, valid_ids=self.valid_ids), arguments, specs, jax.P())

    def compile_lane_loading(self) -> jax.stages.Compiled:
        """`load_lane`, with a rank before the lane."""

        def load(state: SamplerState, rank: jax.Array, lane: jax.Array, *rows: jax.Array) -> SamplerState:
            own = rank == self.model.layout.index("tokens")
            return load_lane(state, jnp.where(own, lane, self.limits.max_num_seqs), *rows)

        row = np.zeros(self.model.architecture.vocabulary, np.int32)
        inputs = self._described((np.int32(0), np.int32(0), row, row.astype(np.float32)))
        specs = self._by_rank, *[jax.P()] * len(inputs)
        return self._compile(load, (self.state_spec.sampler, *inputs), specs, self._by_rank, donated=(0,))

    def compile_adapter_loading(self) -> jax.stages.Compiled:
        """`with_place`."""
        specs = bank_specs(self.bank, self.model.layout)
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((x.shape[0], 1, *x.shape[2:]), x.dtype), self.bank)
        arguments = self._described(self.bank, specs), self._described(np.int32(0)), self._described(one, specs)
        return self._compile(with_place, arguments, (specs, jax.P(), specs), specs, donated=(0,))

    @property
    def input_sharding(self) -> jax.NamedSharding:
        """Of the bundle of a `StepInput`."""
        return cut_by(self.model.memories.device, self._by_rank)

    @property
    def _kv_spec(self) -> Any:
        return self.state_spec.caches.kv

    @property
    def _by_rank(self) -> jax.P:
        return self.model.layout.named_spec("tokens")

    @property
    def _hidden_rows(self) -> int:
        """Every bucket pads its hidden states to one shape, so that one program can score them."""
        return self.limits.max_step_tokens + SCORED_ROWS

    def _shardings(self, specs: Any) -> Any:
        return jax.tree.map(partial(cut_by, self.model.memories.device), specs)

    def _described(self, tree: Any, specs: Any = None) -> Any:
        shardings = jax.tree.broadcast(self._shardings(jax.P() if specs is None else specs), tree)
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree, shardings
        )

    def _compile(
        self, function: Any, arguments: tuple, in_specs: tuple, out_specs: Any, donated: tuple[int, ...] = ()
    ) -> jax.stages.Compiled:
        options: dict[str, Any] = {"out_shardings": self._shardings(out_specs)} if self.model.mesh.devices > 1 else {}
        run: Any = partial(self.model.layout.run(function, in_specs, out_specs))
        run.__name__ = getattr(function, "func", function).__name__ + self.suffix
        own = _GPU_OPTIONS if self.model.backend.platform == "gpu" else {}
        jitted = jax.jit(run, donate_argnums=donated, compiler_options=COMPILER_OPTIONS | own, **options)
        return compile_program(jitted.lower(*arguments), self.model.backend)

    def _compile_zeros(self, specs: Any) -> jax.stages.Compiled:
        def zeros() -> Any:
            return jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), specs)

        zeros.__name__ += self.suffix
        return jax.jit(zeros, out_shardings=jax.tree.map(lambda spec: spec.sharding, specs)).lower().compile()
