"""The engine's state on the devices, and the programs that change it.

In a job of several processes, the first one tells the others each program that it runs, and they run it too.
"""

import atexit
import contextlib
import dataclasses
import logging
import operator
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from ...common.errors import UserError
from ...common.progress import Progress, no_progress
from ...models.lora.bank import Bank, place_bank
from ...models.machine.device import out_of_memory, return_freed_memory
from ...models.model import Model, tree_bytes
from ...models.parallel import processes
from ...models.parallel.spreading import cut_by, fetch, put
from ...models.step.forward import Caches
from ...paging.disk.policy_file import PolicyFile
from ..memory.paging_mode import Mode, bucket_modes
from ..memory.parking import Parked, park, restore
from .bundle import Bundle
from .on_device import DeviceState, StepInput
from .program_cache import cached_program
from .programs import Programs
from .sampler import Scores

_COMPILING_THREADS, _GPU_COMPILING_THREADS = 4, 8  # Each takes memory of its own. A GPU's programs take longest.

# For each kind of attention, the parcels of its kept pages in order, each with how many of its pages count.
type ParkedPages = Sequence[Sequence[tuple[Parked, int]]]

_log = logging.getLogger(__name__)


class Executor:
    """`splits` has the programs of each of `EngineLimits.splits`, and `split` is the index of those in use.

    The slots and the KV cache are made only after the programs have compiled, as a GPU's compiler needs room to time
    its choices. If `keeps_programs` is set, they are kept on disk, where a later process finds them untraced.
    """

    def __init__(self, programs: Programs) -> None:
        self._bank = programs.bank
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), programs.bank)
        programs = dataclasses.replace(programs, bank=shapes)  # Loading an adapter replaces the arrays.
        self.splits = [programs.at_split(kv_tokens) for kv_tokens in programs.limits.splits]
        self.split = 0
        self.keeps_programs = False
        self.policy_file: PolicyFile | None = None
        self._compiled: dict[tuple, Callable[..., Any]] = {}
        self._channel = processes.Channel()
        self._leads = processes.count() > 1 and processes.is_first()
        self._hidden: Any = None  # Of the last step.
        self._state: Any = None  # A `DeviceState`, from the first step on.
        self._launched: list[Bundle] = []  # The last step's output.
        self._let_end = partial(_let_end, self._launched, programs.model.on_host)
        if programs.model.deployment.calls_host:
            atexit.register(self._let_end)

    @property
    def model(self) -> Model:
        """With the plan of the split in use."""
        return self.programs.model

    def bucket(self, tokens: int) -> int:
        return next(size for size in self.programs.limits.buckets if size >= tokens)

    def warm_up(self, progress: Progress, step_tokens: Sequence[int] | None = None, rehearse: bool = True) -> None:
        """Compiles the steps of these sizes, or else every program. What is not compiled here is on first use."""
        steps = self._steps(step_tokens)
        self._tell("_start", steps, step_tokens is None)
        self._start(steps, step_tokens is None, progress)
        return_freed_memory()
        for bucket, mode in steps if rehearse else ():  # A program's first run loads its kernels.
            jax.block_until_ready(self.step(self.programs.blank_input(bucket), mode))

    def prepare(self, progress: Progress, step_tokens: Sequence[int] | None = None) -> None:
        """`warm_up` for a user who waits. On a CPU a first run is hardly slower, so a blank one would only delay."""
        self.keeps_programs = True
        self.warm_up(progress, step_tokens, rehearse=self.model.backend.platform != "cpu")

    def step(self, inputs: StepInput, mode: Mode) -> Bundle:
        """Gives a `StepOutput`."""
        if self._leads:  # The masks are most of the bytes, and few of them forbid any token.
            allowed = inputs.settings.allowed
            rows = np.flatnonzero(np.bitwise_and.reduce(allowed, 1) != -1)
            masks = allowed.shape, rows, allowed[rows]
            self._tell("_step_masked", inputs._replace(settings=inputs.settings._replace(allowed=None)), mode, *masks)
        self._start_if_new()
        model, programs = self.model, self.programs
        program = self._program(self.split, Programs.compile_step, len(inputs.batch.tokens) // model.mesh.ranks, mode)
        bundled = Bundle.of(inputs, model.mesh.ranks)
        if processes.count() > 1:
            bundled = jax.tree.map(partial(put, sharding=programs.input_sharding), bundled)
        self._state, output, self._hidden = program(model.decoder, model.experts, self._bank, self._state, bundled)
        self._launched[:] = [output]
        return output

    def score(self, rank: int, row: int, tokens: np.ndarray) -> Scores:
        """Of `tokens`, under the logits of a rank's tokens in the last step, from `row` on."""
        self._tell("score", rank, row, tokens)
        program = self._program(0, Programs.compile_scoring)
        return program(self.model.decoder, self._hidden, np.int32(rank), np.int32(row), tokens)

    def load_lane(self, rank: int, lane: int, counts: np.ndarray, bias: np.ndarray) -> None:
        self._tell("load_lane", rank, lane, counts, bias)
        self._start_if_new()
        program = self._program(0, Programs.compile_lane_loading)
        sampler = program(self._state.sampler, np.int32(rank), np.int32(lane), counts, bias)
        self._state = self._state._replace(sampler=sampler)

    def load_adapter(self, place: int, one: Bank) -> None:
        """`one` is from `stack_for`."""
        self._tell("load_adapter", place, one)
        placed = place_bank(one, self.model.layout, self.model.memories.device)
        self._bank = self._program(0, Programs.compile_adapter_loading)(self._bank, np.int32(place), placed)

    def move(self, split: int, kept_pages: Sequence[Sequence[int]]) -> None:
        """Changes to another split, with `KvManager.resize`'s pages. If its KV cache cannot be made, `split` stays.

        An allocator never compacts, so a new cache beside the old one would leave no hole for the slots. Instead the
        kept pages wait on the host, and everything is freed and then made in the order of the first start.
        """
        self._tell("move", split, kept_pages)
        self._start_if_new()
        kv, slots = jax.block_until_ready(self._state.caches)
        self._hidden, policy_state = None, park(slots.policy_state)
        self._launched.clear()
        for array in (slots.slots, slots.owners, slots.quotas):
            array.delete()
        pages = [self._park_pages(kind, *each) for kind, each in enumerate(zip(kv, kept_pages, strict=True))]
        if not self._fill(split, pages, policy_state):
            _log.warning("There is no room for a KV cache of %d tokens", self.splits[split].limits.kv_tokens)
            self._fill_or_fail(pages, policy_state)

    def keep_policy_state(self) -> None:
        """The first process keeps that of every device."""
        if self.policy_file:
            self._tell("keep_policy_state")
            state = jax.tree.map(fetch, self._state.caches.experts.policy_state)
            if processes.is_first():
                self.policy_file.write(state)

    def follow(self) -> None:
        """For every process but the first: runs what that one does, until it calls `dismiss`."""
        while (message := self._channel.receive()) is not None:
            name, arguments = message
            getattr(self, name)(*arguments)
        jax.block_until_ready(self._state)

    def dismiss(self) -> None:
        if self._leads:
            self._channel.send(None)
            jax.block_until_ready(self._state)

    def close(self) -> None:
        self._let_end()
        atexit.unregister(self._let_end)

    @property
    def programs(self) -> Programs:
        """Those of the split in use."""
        return self.splits[self.split]

    def _tell(self, name: str, *arguments: Any) -> None:
        if self._leads:
            self._channel.send((name, arguments))

    def _step_masked(
        self, inputs: StepInput, mode: Mode, shape: tuple[int, int], rows: np.ndarray, masks: np.ndarray
    ) -> None:
        allowed = np.full(shape, -1, np.int32)
        allowed[rows] = masks
        self.step(inputs._replace(settings=inputs.settings._replace(allowed=allowed)), mode)

    def _steps(self, step_tokens: Sequence[int] | None = None) -> list[tuple[int, Mode]]:
        limits = self.programs.limits
        buckets = sorted({self.bucket(tokens) for tokens in step_tokens or limits.buckets})
        return [(size, mode) for size in buckets for mode in bucket_modes(limits.paging_mode, size, self.model.layout)]

    def _program(self, split: int, compile: Callable[..., jax.stages.Compiled], *arguments: Any) -> Any:
        """`compile(the split's programs, *arguments)`, once."""
        programs = self.splits[split]
        key = split, programs.model.plan.slots, compile.__name__, arguments
        if key not in self._compiled:
            make = partial(cached_program, programs, compile) if self.keeps_programs else partial(compile, programs)
            self._compiled[key] = make(*arguments)
        return self._compiled[key]

    def _start_if_new(self) -> None:
        """Without a `warm_up`, only a GPU needs its programs before they are used."""
        if self._state is None:
            on_gpu = self.model.backend.platform == "gpu"
            self._start(self._steps() if on_gpu else [], on_gpu)

    def _start(self, steps: Sequence[tuple[int, Mode]], everything: bool, progress: Progress = no_progress) -> None:
        """Compiles, and only then fills the device."""
        splits, kinds = range(len(self.splits)), range(len(self.programs.pages))
        tasks: list[tuple] = [(split, Programs.compile_step, *step) for split in splits for step in steps]
        if everything:
            tasks += [(0, Programs.compile_scoring), (0, Programs.compile_lane_loading)]
            tasks += [(0, Programs.compile_adapter_loading)] if self._bank else []
        for split in splits if tasks and len(splits) > 1 else ():
            tasks += [(split, Programs.compile_new_kv), (split, Programs.compile_new_slots, False)]
            tasks += [(split, Programs.compile_page_reading, kind) for kind in kinds]
            tasks += [(split, Programs.compile_page_writing, kind) for kind in kinds]
        if tasks:
            progress("Compiling", 0, len(tasks))
        with ThreadPoolExecutor(self._compiling_threads()) as threads:
            for done, _ in enumerate(threads.map(operator.call, [partial(self._program, *x) for x in tasks]), 1):
                progress("Compiling", done, len(tasks))
        processes.gather(None)  # A collective would wait for a slower compiler only so long.
        if self._state is None:
            sampler = jax.block_until_ready(self._program(0, Programs.compile_new_sampler)())
            self._state = DeviceState(Caches((), None), sampler)
            file = self.policy_file if processes.is_first() else None
            learnt, *_ = processes.gather(file and file.read())
            by_device = cut_by(self.model.memories.device, self.model.layout.named_spec("pager"))
            self._fill_or_fail([[] for _ in kinds], park(jax.tree.map(partial(put, sharding=by_device), learnt)))

    def _compiling_threads(self) -> int:
        """On a GPU, each may hold a copy of the largest stack of weights."""
        model, plan, cores = self.model, self.model.plan, os.cpu_count() or 1
        if model.backend.platform != "gpu":
            return min(cores, _COMPILING_THREADS)
        room = model.deployment.budget.device - plan.demand.weights - plan.slot_bytes * (not plan.paged)
        stacks = room // max(map(tree_bytes, jax.tree.leaves(model.decoder)))
        return max(min(cores, _GPU_COMPILING_THREADS, stacks), 1)

    def _park_pages(self, kind: int, cache: jax.Array, pages: Sequence[int]) -> list[tuple[Parked, int]]:
        """Frees the cache."""
        read, size = self._program(self.split, Programs.compile_page_reading, kind), self.programs.parcel_pages(kind)
        runs = (np.array(pages[first : first + size], np.int32) for first in range(0, len(pages), size))
        parcels = [(park(read(cache, np.resize(run, size), np.int32(len(run)))), len(run)) for run in runs]
        cache.delete()
        return parcels

    def _fill_or_fail(self, pages: ParkedPages, policy_state: Any) -> None:
        if not self._fill(self.split, pages, policy_state):
            raise UserError(
                f"The device has less free memory than the plan needs, {self.model.plan}; "
                "end what else uses it, or lower --device_memory"
            )

    def _fill(self, split: int, pages: ParkedPages, policy_state: Any) -> bool:
        """Makes the split's KV cache and then its slots, which are fewer than planned if need be."""
        kv = _if_room(partial(self._new_kv, split, pages))
        if kv is None:
            return False
        slots, planned = None, self.splits[split]
        while planned.model.plan.paged and (slots := _if_room(partial(self._new_slots, split, policy_state))) is None:
            model = self.splits[split].model
            if model.plan.slots == model.plan.demand.layers:
                self.splits[split] = planned
                return False
            fewer = dataclasses.replace(model.plan, slots=max(model.plan.slots * 7 // 8, model.plan.demand.layers))
            _log.warning("There is no room for %d expert slots; trying %d", model.plan.slots, fewer.slots)
            self.splits[split] = dataclasses.replace(
                planned, model=model.under(dataclasses.replace(model.deployment, plan=fewer))
            )
        self.split, self._state = split, self._state._replace(caches=Caches(kv, slots))
        return True

    def _new_kv(self, split: int, pages: ParkedPages) -> tuple[jax.Array, ...]:
        kv = list(self._program(split, Programs.compile_new_kv)())
        for kind, parcels in enumerate(pages):
            first = 0
            for parcel, count in parcels:
                write = self._program(split, Programs.compile_page_writing, kind)
                kv[kind] = write(kv[kind], parcel.restore(), np.int32(first), np.int32(count)).block_until_ready()
                first += count
        return tuple(kv)

    def _new_slots(self, split: int, policy_state: Any) -> Any:
        slots = self._program(split, Programs.compile_new_slots, policy_state is None)
        return slots(self.splits[split].model.experts, restore(policy_state))


def _let_end(launched: list[Bundle], on_host: list[Any]) -> None:
    """A step must end before the interpreter and the objects that it calls. On a mesh, a failed call would hang it."""
    with contextlib.suppress(RuntimeError, ValueError):
        jax.block_until_ready(launched)


def _if_room[R](make: Callable[[], R]) -> R | None:
    """None if any process of the job runs out of memory."""
    made = None
    try:
        made = jax.block_until_ready(make())
    except jax.errors.JaxRuntimeError as error:
        if not out_of_memory(error):
            raise
    return made if all(processes.gather(made is not None)) else None
