"""The engine's compiled programs. They are built from shapes, so the model and its device need not exist."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..kernels.backend import COMPILER_OPTIONS
from ..kernels.paged_attention import page_size
from ..models.adapter_bank import BASE, Bank
from ..models.decoder import Decoder
from ..models.inference import Activity, Batch, Caches, describe_caches, forward
from ..models.model import Model
from ..paging.layer_stream import fill_slots
from ..paging.store import ExpertStore, PagedExperts, SlotCache
from .limits import SCORED_ROWS, EngineLimits
from .paging_mode import Mode
from .sampler import SamplerState, Scores, Settings, describe_state, load_lane, sample, score
from .splits import model_at, move_pages


class StepInput(NamedTuple):
    batch: Batch  # The token `-1 - lane` stands for the one that the step before sampled in that lane.
    logit_tokens: Any  # [R, C] the tokens of the batch whose logits are sampled.
    settings: Settings


class StepOutput(NamedTuple):
    scores: Scores
    emitted: Any
    activity: Activity


class DeviceState(NamedTuple):
    caches: Caches
    sampler: SamplerState


@dataclasses.dataclass(frozen=True)
class Programs:
    model: Model
    limits: EngineLimits
    valid_ids: int
    bank: Bank | None = None
    record_routing: bool = False

    def at_split(self, kv_tokens: int) -> "Programs":
        """Only the programs of one split have the shapes to compile with."""
        model = model_at(self.model, self.limits, kv_tokens)
        return dataclasses.replace(self, model=model, limits=self.limits.at_split(kv_tokens))

    @property
    def pages(self) -> list[int]:
        return self.limits.pages(self.model.architecture, self.model.backend)

    @property
    def state_spec(self) -> DeviceState:
        model, architecture = self.model, self.model.architecture
        caches = describe_caches(model, self.pages)
        return DeviceState(
            caches, describe_state(self.limits.max_num_seqs, architecture.vocabulary, model.memories.device)
        )

    def blank_input(self, bucket: int) -> StepInput:
        """The input of a step that is all padding, for the caller to fill in."""
        architecture, limits = self.model.architecture, self.limits
        sequences, table_width = limits.sequences(bucket), -(-limits.max_model_len // page_size(self.model.backend))

        def rows(*shape: int, value: float = 0, dtype: Any = np.int32) -> np.ndarray:
            return np.full((sequences, *shape), value, dtype)

        tables = tuple(rows(table_width) for _ in architecture.attention_kinds)
        settings = Settings(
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
        batch = Batch(np.zeros(bucket, np.int32), np.zeros(sequences + 1, np.int32), rows(), tables, rows(value=BASE))
        return StepInput(batch, rows(1 + limits.speculative_tokens), settings)

    def compile_step(self, bucket: int, mode: Mode = "cache") -> jax.stages.Compiled:
        """(decoder, experts, bank, state, `StepInput`) -> (state, `StepOutput`, hidden states to score)."""
        model = self.model
        run = partial(forward, backend=model.backend, streaming=mode == "stream", record_routing=self.record_routing)
        step = partial(_step, run=run, valid_ids=self.valid_ids, hidden_rows=self._hidden_rows)
        inputs = self._on_device(self.blank_input(bucket))
        return _compile(
            step, model.decoder, model.experts, self._on_device(self.bank), self.state_spec, inputs, donated=(3,)
        )

    def compile_page_move(self, before: "Programs") -> jax.stages.Compiled:
        """`move_pages`, from the split of `before` to this one."""
        sources, counts = [np.zeros(size, np.int32) for size in self.pages], [np.int32(0)] * len(self.pages)
        return _compile(move_pages, before.state_spec.caches.kv, *self._on_device((sources, counts)))

    def compile_new_slots(self) -> jax.stages.Compiled:
        """(experts, a policy's state) -> a `SlotCache` with that state. It is full if steps may stream."""
        model, spec = self.model, self.state_spec.caches.experts
        assert spec is not None

        def new_slots(store: PagedExperts, policy_state: Any) -> SlotCache:
            owners, quotas = jnp.full(spec.owners.shape, -1, jnp.int32), jnp.array(model.plan.quotas, jnp.int32)
            cache = SlotCache(lax.empty(spec.slots.shape, spec.slots.dtype), owners, quotas, policy_state)
            return cache if self.limits.paging_mode == "cache" else fill_slots(store, cache, model.backend)

        return jax.jit(new_slots, out_shardings=model.memories.device).lower(model.experts, spec.policy_state).compile()

    def compile_scoring(self) -> jax.stages.Compiled:
        """(decoder, hidden states, first row, tokens [SCORED_ROWS]) -> their `Scores` from that row on."""
        hidden = jax.ShapeDtypeStruct((self._hidden_rows, self.model.architecture.hidden), self.model.dtype)
        inputs = self._on_device((hidden, np.int32(0), np.zeros(SCORED_ROWS, np.int32)))
        return _compile(partial(_score_prompt, valid_ids=self.valid_ids), self.model.decoder, *inputs)

    def compile_lane_loading(self) -> jax.stages.Compiled:
        """`load_lane`."""
        row = np.zeros(self.model.architecture.vocabulary, np.int32)
        inputs = self._on_device((np.int32(0), row, row.astype(np.float32)))
        return _compile(load_lane, self.state_spec.sampler, *inputs, donated=(0,))

    @property
    def _hidden_rows(self) -> int:
        """Every bucket pads its hidden states to one shape, so that one program can score them."""
        return self.limits.max_step_tokens + SCORED_ROWS

    def _on_device(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.model.memories.device), tree)


def _compile(function: Any, *arguments: Any, donated: tuple[int, ...] = ()) -> jax.stages.Compiled:
    return jax.jit(function, donate_argnums=donated, compiler_options=COMPILER_OPTIONS).lower(*arguments).compile()


def _step(
    decoder: Decoder,
    store: ExpertStore | None,
    bank: Bank | None,
    state: DeviceState,
    inputs: StepInput,
    *,
    run: Any,
    valid_ids: int,
    hidden_rows: int,
) -> tuple[DeviceState, StepOutput, jax.Array]:
    tokens = inputs.batch.tokens
    tokens = jnp.where(tokens < 0, state.sampler.last_tokens.at[-1 - tokens].get(mode="clip"), tokens)
    hidden, caches, activity = run(decoder, store, state.caches, inputs.batch._replace(tokens=tokens), bank=bank)
    with jax.named_scope("sampler"):
        logits = decoder.logits(hidden[inputs.logit_tokens.ravel()]).reshape(*inputs.logit_tokens.shape, -1)
        scores, emitted, sampler = sample(logits, inputs.settings, state.sampler, valid_ids)
    hidden = jnp.pad(hidden, ((0, hidden_rows - len(hidden)), (0, 0)))
    return DeviceState(caches, sampler), StepOutput(scores, emitted, activity), hidden


def _score_prompt(
    decoder: Decoder, hidden: jax.Array, first: jax.Array, tokens: jax.Array, *, valid_ids: int
) -> Scores:
    logits = decoder.logits(lax.dynamic_slice_in_dim(hidden, first, len(tokens)))
    return score(logits, tokens, jnp.bool(True), valid_ids)
