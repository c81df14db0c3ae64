"""The generation engine: one thread's loop of scheduling, launching and collecting steps."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..common.errors import UserError, from_callbacks
from ..common.places import local_path
from ..common.progress import Progress, no_progress
from ..kernels.paged_attention import page_size
from ..models.hf.tokenizer import Tokenizer
from ..models.loading.load import load, plan_here
from ..models.loading.options import ModelOptions
from ..models.lora.adapter import Adapter
from ..models.lora.bank import BASE, NO_ROOM, Bank, count_places, place_bank, stack_adapters, stack_for
from ..models.machine.device import free_host_memory
from ..models.model import Model
from ..models.network.routing_script import RoutingScript
from ..models.parallel import processes
from ..models.state import Pages
from ..models.step.forward import Activity
from ..models.weights.identity import Identity
from ..models.weights.source import ModelSource
from ..models.weights.weight_formats import WeightFormats
from ..paging.disk.policy_file import PolicyFile
from ..paging.store import PagedExperts
from ..paging.trace import TraceWriter
from .adapters import AdapterOptions, AdapterPlaces
from .answer import Answer, waiting_for_masks
from .memory.limits import EngineLimits, EngineOptions
from .memory.paging_mode import ModeSwitch
from .memory.split_costs import new_controller
from .memory.task import ServingTask
from .request import Constraint, Listener, SamplingParams, Token, Update
from .schedule.kv import KvManager
from .schedule.pages import BlockPool, PagePool
from .schedule.scheduler import Chunk, Job, Scheduler, least_burdened
from .step.executor import Executor
from .step.launch import Launch, launch_step, read_tokens
from .step.on_device import StepOutput
from .step.programs import Programs
from .text.vocabulary import Vocabulary

_PATHS = ("model", "expert_placement", "routing_trace")  # Options that may differ between the hosts of a job.
_MOVE_TRIES = 3

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Counters:
    """Totals since the start, over the steps that have been collected."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    expert_hits: int = 0
    expert_misses: int = 0
    expert_bytes_copied: int = 0
    expert_bytes_read: int = 0  # From disk. A step that is still in flight counts too.
    split_moves: int = 0


class ReadAdapter(NamedTuple):
    """On the host, in the form of one engine's bank."""

    factors: Bank
    vocabulary: Vocabulary


class Engine:
    """Only `check` and the methods that say so may be called from another thread than the one that calls `step`."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        bank: Bank | None = None,
        record_routing: bool = False,
        script: RoutingScript | None = None,
    ) -> None:
        self.adapters = AdapterPlaces(count_places(bank))
        self.model = model
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self.limits: EngineLimits = model.deployment.limits
        self.counters = Counters()
        architecture = model.architecture
        valid_ids = min(tokenizer.size, architecture.vocabulary)
        self.executor = Executor(Programs(model, valid_ids, bank, record_routing, script))
        self.schedulers = [self._new_scheduler(rank) for rank in range(model.mesh.ranks)]
        self.modes = ModeSwitch(self.limits.paging_mode, model.layout)
        self.controller = new_controller(model.deployment, self.scheduler)
        self._answering_layers = len(architecture.without_drafter().expert_layers)  # Of those with experts.
        self._trace: TraceWriter | None = None
        self._formats: Callable[[], WeightFormats] | None = None
        if self.limits.paging_mode != "cache":
            self._count_copies(model.plan.slots * model.mesh.devices)
        self._answers: dict[Job, Answer] = {}
        self._in_flight: Launch | None = None
        self._failed_moves = 0  # In a row.

    @classmethod
    def load(
        cls,
        source: ModelSource,
        model_options: ModelOptions,
        options: EngineOptions,
        progress: Progress = no_progress,
        adapters: Mapping[str, str] | None = None,
        later: AdapterOptions | None = None,
    ) -> "Engine":
        """`adapters` are paths by name, and `later` makes room for others."""
        adapters, room = adapters or {}, later.room if later else NO_ROOM
        if 0 < room.places < len(adapters):
            raise UserError(f"There are {len(adapters)} adapters, but --max_loras is {room.places}; raise it")
        tokenizer, moe, read = source.tokenizer, source.architecture.moe, []
        trace = None if options.routing_trace is None else local_path(options.routing_trace, "--routing_trace")
        tracing = trace is not None
        if tracing and moe is None:
            raise UserError(f"{source.name} has no experts, so there is no routing for --routing_trace to record")
        if trace and processes.is_first():
            TraceWriter.check(trace)
        if adapters:
            from ..models.lora.files import read_adapter

            read = [read_adapter(path, source) for path in adapters.values()]
        for adapter in read:
            adapter.warn_of_other_format(model_options.formats(source))
        given = {"adapters": list(adapters), "room for adapters": list(room), "a routing trace": tracing}
        given |= {
            f"--{name}": value for name, value in (vars(model_options) | vars(options)).items() if name not in _PATHS
        }
        processes.require_same(given, "give them all the same flags")

        task, served = ServingTask(model_options, options, tuple(read), room), options.served(source)
        deployment = plan_here(served.architecture, task)
        if processes.count() > 1:  # This reads every weight, which a process that is alone need not.
            Identity.of(served, model_options.random_weights, progress).require_same()
            own = {f"an adapter {name} with the checksum": x.checksum for name, x in zip(adapters, read, strict=True)}
            processes.require_same(own, "give them all the same files")
        model = load(deployment, served, model_options.random_weights, progress)
        if model.architecture.drafter:
            _log.info("Drafts come from the model's layer for multi-token prediction; --nomtp leaves it out")
        elif served.architecture.drafter:
            _log.warning(
                "%s lacks the layer for multi-token prediction that its config has; drafts come from prompt lookup",
                source.name,
            )
        bank = stack_adapters(read, model.layout, model.dtype, model.backend, room) if read or room.places else None
        engine = cls(model, tokenizer, place_bank(bank, model.layout, model.memories.device), tracing)
        engine._formats = functools.partial(model_options.formats, source)
        if model.plan.on_disk and isinstance(model.experts, PagedExperts):
            sizes, owner = model.architecture.routing_sizes[:2], (source.name, str(model.mesh), model.layout.placement)
            engine.executor.policy_file = PolicyFile(owner, model.experts.policy, *sizes)
        for name, adapter in zip(adapters, read, strict=True):
            engine.adapters.add(name, engine._own_vocabulary(adapter))
        if trace and moe and processes.is_first():  # Only now is an earlier trace replaced.
            engine._trace = TraceWriter(trace, source.name, moe.experts)
        return engine

    @property
    def scheduler(self) -> Scheduler:
        """That of the first rank, which is the only one if the split between slots and KV can move."""
        return self.schedulers[0]

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self._answers or self._in_flight)

    def vocabulary_of(self, adapter: str | None) -> Vocabulary:
        """With the tokenizer that prompts and stops that adapter. Any thread may call this."""
        return self.vocabulary if adapter is None else self.adapters[adapter].vocabulary

    def read_adapter(self, name: str, path: str, source: ModelSource) -> ReadAdapter:
        """The slow half of loading one. Any thread may call this."""
        from ..models.lora.files import read_adapter

        self.adapters.free_place(name)
        adapter, model = read_adapter(path, source), self.model
        if self._formats:
            adapter.warn_of_other_format(self._formats())
        factors = stack_for(self.executor.programs.bank or [], adapter, model.layout, model.dtype, model.backend)
        return ReadAdapter(factors, self._own_vocabulary(adapter))

    def load_adapter(self, name: str, adapter: ReadAdapter) -> None:
        """`adapters.remove` undoes it, and lets the adapter's answers go on to their end."""
        place = self.adapters.add(name, adapter.vocabulary, {answer.adapter_place for answer in self._answers.values()})
        self.executor.load_adapter(place, adapter.factors)

    def close(self) -> None:
        """Its model cannot be used afterwards."""
        self.executor.close()
        if self.model.disk_pool:
            self.model.disk_pool.close()
        if self._trace:
            self._trace.close()

    def check(self, prompt: Sequence[int], params: SamplingParams) -> int:
        """Refuses a request that could never finish. Returns the most tokens of its prompt and answer together."""
        vocabulary, limits = self.model.architecture.vocabulary, self.limits
        if not prompt:
            raise UserError("The prompt is empty; give at least one token")
        for name, ids in {
            "prompt": prompt,
            "logit_bias": params.logit_bias,
            "stop_token_ids": params.stop_token_ids,
        }.items():
            if outside := [
                token for token in (min(ids, default=0), max(ids, default=0)) if not 0 <= token < vocabulary
            ]:
                raise UserError(f"{name} has the token id {outside[0]}, but ids go from 0 to {vocabulary - 1}")
        wanted = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        asked = (
            f"the request has {len(prompt)} prompt tokens and asks for {wanted} more; shorten the prompt or max_tokens"
        )
        if len(prompt) + wanted > limits.max_model_len:
            raise UserError(f"This model's maximum context length is {limits.max_model_len} tokens, but {asked}")
        if len(prompt) + wanted > limits.kv_tokens:
            raise UserError(f"The whole KV cache (--kv_cache_tokens) holds {limits.kv_tokens} tokens, but {asked}")
        return min(limits.max_model_len, limits.kv_tokens) if params.max_tokens is None else len(prompt) + wanted

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        listener: Listener,
        constraint: Constraint | None = None,
        adapter: str | None = None,
    ) -> Answer:
        """Queues a request. `step` calls `listener` with each update."""
        vocabulary = self.vocabulary_of(adapter)
        place, number = (BASE, BASE) if adapter is None else self.adapters[adapter][:2]
        # A cached prefix has no logits, so a prompt that is to be scored is computed whole.
        length, scheduler = self.check(prompt, params), least_burdened(self.schedulers, prompt, number)
        job = scheduler.add(prompt, length, params.prompt_logprobs is None, number)
        self._answers[job] = answer = Answer(job, params, vocabulary, listener, constraint, place)
        if self.controller:
            self.controller.arrived(job)
        return answer

    def abort(self, answer: Answer) -> None:
        """Frees the request's pages now, if it has not ended. Its listener is not called again."""
        if self._answers.pop(answer.job, None):
            self.schedulers[answer.job.rank].remove(answer.job)
            if self.controller:
                self.controller.ended(answer.job)

    @from_callbacks()
    def step(self) -> int:
        """Launches the next step, then collects the one before, so that the device never waits for the host.

        A grammar's mask and a draft depend on the last token, so with those the order is the other way round.
        Returns the tokens in the step that it launched.
        """
        running = (job for scheduler in self.schedulers for job in scheduler.running)
        if self.limits.speculative_tokens or any(self._answers[job].constraint for job in running):
            self._collect()
        if self.controller:
            self.move_to(self.controller.choose(self.executor.split, streaming=self.modes.last == "stream"))
        resting = waiting_for_masks([self._answers[job] for scheduler in self.schedulers for job in scheduler.running])
        chunks = [chunk for scheduler in self.schedulers for chunk in scheduler.schedule(resting)]
        parts = [(chunk, self._answers[chunk.job]) for chunk in chunks]
        for _, answer in parts:
            answer.started_at = answer.started_at or time.monotonic()
        bucket = self.executor.bucket(max(self._rank_tokens(parts)))
        drafts = [self._draft_count(chunk, answer) for chunk, answer in parts]
        launch = launch_step(self.executor, parts, drafts, bucket, self.modes.choose(bucket)) if parts else None
        self._collect()
        self._in_flight = launch
        return sum(chunk.end - chunk.start for chunk in chunks)

    def _draft_count(self, chunk: Chunk, answer: Answer) -> int:
        """Those that a drafting layer is to make."""
        wanted = 0 if answer.masked else self.executor.programs.layer_drafts
        return wanted and self.schedulers[chunk.job.rank].room_to_draft(chunk, wanted)

    def _own_vocabulary(self, adapter: Adapter) -> Vocabulary:
        return Vocabulary(adapter.chat.applied_to(self.tokenizer)) if adapter.chat else self.vocabulary

    def _new_scheduler(self, rank: int) -> Scheduler:
        limits, states = self.limits, (mixer.state for mixer in self.model.architecture.mixers)
        sizes = zip(self.executor.splits[0].pages, states, strict=True)
        pools = [PagePool(size, x.window) if isinstance(x, Pages) else BlockPool(size) for size, x in sizes]
        kv = KvManager(pools, page_size(self.model.backend), limits.prefix_caching, self.tokenizer.stop_ids)
        return Scheduler(kv, limits.max_num_seqs, limits.max_step_tokens, rank)

    def _rank_tokens(self, parts: Sequence[tuple[Chunk, Answer]]) -> list[int]:
        counts = [0] * len(self.schedulers)
        for chunk, _ in parts:
            counts[chunk.job.rank] += chunk.end - chunk.start
        return counts

    def move_to(self, split: int) -> None:
        """Running answers keep their pages, so the KV cache shrinks only once they fit."""
        executor, scheduler, pages = self.executor, self.scheduler, self.executor.splits[split].pages
        if split == executor.split or not scheduler.kv.could_shrink_to(pages):
            return
        self._collect()
        self._fit_host(pages)
        holdings = [job.holding for job in scheduler.running]
        executor.move(split, scheduler.kv.resize(pages, holdings))
        if self.limits.paging_mode != "cache":
            self._count_copies(executor.model.plan.slots * self.model.mesh.devices)
        if executor.split == split:
            self.counters.split_moves, self._failed_moves = self.counters.split_moves + 1, 0
        else:
            scheduler.kv.resize(executor.splits[executor.split].pages, holdings)  # The pages keep their new numbers.
            self._after_failed_move()

    def _fit_host(self, sizes: Sequence[int]) -> None:
        """A move's pages wait on the host. Without room there, cached ones go, and then answers are computed again."""
        programs, scheduler, room = self.executor.splits[0], self.scheduler, free_host_memory() // 2

        def fits() -> bool:
            kept = (pool.kept(size) for pool, size in zip(scheduler.kv.pools, sizes, strict=True))
            on_device = sum(count * programs.page_bytes(kind) for kind, count in enumerate(kept))
            return on_device * self.model.plan.demand.host_devices <= max(room, 0)

        while not fits():
            for pool in scheduler.kv.pools:
                pool.forget()
            if not fits():
                scheduler.preempt()

    def _after_failed_move(self) -> None:
        """An answer that has outgrown the KV cache waits for a few more tries, and no longer."""
        if self.controller:
            self.controller.hold_off()
        self._failed_moves += 1
        room = self.executor.splits[self.executor.split].limits.kv_tokens
        for answer in [answer for job, answer in self._answers.items() if len(job.tokens) >= room]:
            if self._failed_moves >= _MOVE_TRIES:
                self.abort(answer)
                error = f"The device has no room for a KV cache of more than {room} tokens; end what else uses it"
                answer.listener(Update(finish_reason="error", error=error))

    def _count_copies(self, experts: int) -> None:
        self.counters.expert_bytes_copied += experts * self.model.plan.demand.expert_bytes
        self.counters.expert_bytes_read = self.model.bytes_read

    def _observe(self, launch: Launch, activity: Activity) -> None:
        self.counters.steps += 1
        self.counters.expert_hits += int(activity.hits)
        self.counters.expert_misses += int(activity.misses)
        self._count_copies(int(activity.copies))
        decoding = all(chunk.start >= answer.prompt_length for chunk, answer in launch.parts)
        layers = self._answering_layers
        if layers:
            self.modes.observe(launch.bucket, float((activity.sizes[:layers] > 0).mean()))
        if self.controller:
            self.controller.observe(activity.sizes, sum(chunk.samples for chunk, _ in launch.parts), decoding)
        if self._trace:
            real = np.concatenate([np.arange(launch.bucket) < count for count in self._rank_tokens(launch.parts)])
            self._trace.add(activity.expert_ids[:layers, real], activity.logits[:layers, real], decoding)

    def _collect(self) -> None:
        launch, self._in_flight = self._in_flight, None
        if launch is None:
            return
        output: StepOutput = jax.device_get(launch.output).opened()
        self.model.check_reads()
        self._observe(launch, output.activity)
        for answer, count, scores in launch.prompt_scores:
            answer.prompt_logprobs += read_tokens(jax.device_get(scores), slice(count), answer.params.prompt_logprobs)
        for row, count, (chunk, answer) in zip(launch.rows, launch.draft_counts, launch.parts, strict=True):
            if chunk.samples and chunk.job in self._answers:
                sampled = read_tokens(output.scores, (row, slice(output.emitted[row])), answer.params.logprobs)
                self._deliver(chunk, answer, sampled, None if output.drafts is None else output.drafts[row, :count])

    def _deliver(self, chunk: Chunk, answer: Answer, sampled: Sequence[Token], drafts: np.ndarray | None) -> None:
        """`drafts` are a drafting layer's, if there is one."""
        update, counters = answer.advance(sampled), self.counters
        if answer.generated == 0:
            counters.prompt_tokens += answer.prompt_length
            counters.cached_tokens += update.cached_tokens
        counters.generated_tokens += len(update.tokens)
        counters.drafted_tokens += len(chunk.drafts)
        counters.accepted_tokens += len(sampled) - 1
        self.schedulers[chunk.job.rank].complete(chunk, [token.id for token in update.tokens])
        if update.finish_reason:
            self.abort(answer)
            self.executor.keep_policy_state()
        elif drafts is not None:
            chunk.job.drafts = drafts.tolist()
        elif self.limits.speculative_tokens and not answer.masked:
            chunk.job.drafts = answer.lookup.propose(chunk.job.tokens, self.limits.speculative_tokens)
        answer.listener(update)
