"""The engine on a thread of its own, and the event loop's side of talking to it."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ...common.errors import UserError
from ..answer import Answer
from ..engine import Engine
from ..request import Update
from .errors import ApiError
from .masks import Masks, RemoteConstraint
from .metrics import Metrics
from .order import Order

_log = logging.getLogger(__name__)

_DEAD = "The engine has failed; see the server's log, and restart it"
_ADJUSTED_PER_STEP = 4  # Of one request. An answer with a bias or penalties starts by loading a row for every token id.


@dataclasses.dataclass
class Tally:
    """Of all a request's answers so far."""

    cached: int = 0
    generated: int = 0
    queued_seconds: float = 0.0
    first_token_at: float | None = None
    endings: set[str] = dataclasses.field(default_factory=set)


class Generation:
    """The updates of one request's answers, each with the index of its answer, in the order they were made."""

    def __init__(self, order: Order, adapter: str | None, metrics: Metrics) -> None:
        self.order = order
        self.adapter = adapter
        self.opened_at = time.monotonic()
        lengths = (len(prompt) for prompt in order.prompts for _ in range(order.options.n))
        self.unfinished = {index: metrics.timer(length) for index, length in enumerate(lengths)}
        self.tally = Tally()
        self._metrics, self._longest = metrics, 0
        self.at_end = contextlib.ExitStack()  # Unwound when no answer is left, even if the client is slow to read.
        # Once it is submitted, only the engine's thread changes these.
        self.masks: Masks | None = None
        self.answers: dict[int, Answer] = {}
        self.submitted = 0
        self._updates: asyncio.Queue[tuple[int, Update] | ApiError] = asyncio.Queue()

    def put(self, index: int, update: Update) -> None:
        if index in self.unfinished:
            timer = self.unfinished.pop(index) if update.finish_reason else self.unfinished[index]
            self._count(update, begins_prompt=not timer.generated and index % self.order.options.n == 0)
            timer.observe(update)
            self._longest = max(self._longest, timer.generated)
            failure = update.error and ApiError(400 if update.constraint_failed else 500, update.error)
            self._updates.put_nowait(failure or (index, update))
            if not self.unfinished:
                self._metrics.record(request_max_num_generation_tokens=self._longest)
                self.at_end.close()

    def fail(self, error: ApiError) -> None:
        self.tally.endings.add("error")
        self._updates.put_nowait(error)

    def _count(self, update: Update, begins_prompt: bool) -> None:
        tally = self.tally
        if tally.first_token_at is None:
            tally.first_token_at, tally.queued_seconds = time.monotonic(), update.queued_seconds
        tally.cached += update.cached_tokens * begins_prompt
        tally.generated += len(update.tokens)
        tally.endings.update(filter(None, [update.finish_reason]))

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> tuple[int, Update]:
        if not self.unfinished and self._updates.empty():
            raise StopAsyncIteration
        if isinstance(item := await self._updates.get(), ApiError):
            raise item
        return item


class EngineThread:
    """Its public methods are for the event loop."""

    def __init__(self, engine: Engine, metrics: Metrics, max_queued: int) -> None:
        self.failed = False
        self.lanes = engine.limits.max_num_seqs * engine.model.mesh.ranks
        self.capacity = self.lanes + max_queued  # Answers, running or waiting.
        self._engine = engine
        self._metrics = metrics
        self._open: set[Generation] = set()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._feeding: dict[Generation, None] = {}  # Those with answers still to submit, oldest first.
        self._made: list[tuple[Generation, int, Update]] = []

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, args=(asyncio.get_running_loop(),), name="engine")
        self._thread.start()

    def stop(self) -> None:
        """Waits for the step in progress, and drops the rest."""
        self._commands.put(None)
        self._thread.join()

    @property
    def held_back(self) -> int:
        """The answers that wait, but not yet in the engine's own queue."""
        return sum(generation.order.answers - generation.submitted for generation in self._open)

    def check_health(self) -> None:
        if self.failed:
            raise ApiError(503, _DEAD)

    def open(self, order: Order, adapter: str | None) -> Generation:
        """Finds room for all of its answers or none. They have passed `Engine.check`. The caller must `close` it."""
        self.check_health()
        if order.answers + sum(len(generation.unfinished) for generation in self._open) > self.capacity:
            raise ApiError(429, "The queue is full (--max_queued_requests); try again later", code="queue_full")
        generation = Generation(order, adapter, self._metrics)
        self._open.add(generation)
        return generation

    def submit(self, generation: Generation) -> None:
        self._commands.put(functools.partial(self._feed, generation))

    def close(self, generation: Generation) -> None:
        """Ends the answers that have not ended, before the engine's next step."""
        self._open.remove(generation)
        while generation.unfinished:
            generation.unfinished.popitem()[1].finish(reason := "error" if self.failed else "abort")
            generation.tally.endings.add(reason)
        generation.at_end.close()
        self._commands.put(functools.partial(self._abort, generation))

    async def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Runs it between two steps. A `UserError` is the caller's, and any other the engine's end."""
        done: Future[None] = Future()

        def run() -> None:
            try:
                done.set_result(function(*arguments))
            except UserError as error:
                done.set_exception(error)

        self._commands.put(run)
        await self._until(done.done)
        done.result()

    async def drained(self, adapter: str) -> None:
        """Waits until no request for the adapter has an answer left."""
        await self._until(lambda: not any(one.adapter == adapter and one.unfinished for one in self._open))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.check_health()
            await asyncio.sleep(0.01)

    def fail_all(self, error: ApiError) -> None:
        for generation in self._open:
            generation.fail(error)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while True:
                while not (self._engine.busy and self._commands.empty()):
                    if not self._obey():
                        return
                if tokens := self._engine.step():
                    self._metrics.record(iteration_tokens_total=tokens)
                for generation in list(self._feeding):
                    self._feed(generation)
                if self._made:  # One wake-up of the loop serves the whole step.
                    loop.call_soon_threadsafe(_deliver, self._made)
                    self._made = []
        except BaseException as error:
            _log.error("The engine has failed: %s", error, exc_info=not isinstance(error, UserError))
            loop.call_soon_threadsafe(self._fail)

    def _obey(self) -> bool:
        """Waits for a command and runs it. Returns False for the one to stop."""
        if command := self._commands.get():
            command()
        return command is not None

    def _feed(self, generation: Generation) -> None:
        """The engine gets at most one batch of a request's answers, so a later request need not wait for them all."""
        order, masks = generation.order, generation.masks
        lanes = max(self.lanes - 1, 1) if masks else self.lanes  # Answers keep their lanes while a mask is late.
        room = lanes - len(generation.answers)
        if order.params.logit_bias or order.params.penalised:
            room = min(room, _ADJUSTED_PER_STEP)
        for _ in range(min(room, order.answers - generation.submitted)):
            index, (prompt, params) = generation.submitted, order.submission(generation.submitted)
            listener = functools.partial(self._listen, generation, index)
            constraint = RemoteConstraint(masks, index) if masks else None
            answer = self._engine.submit(prompt.tolist(), params, listener, constraint, generation.adapter)
            answer.submitted_at = generation.opened_at
            generation.answers[index] = answer
            generation.submitted += 1
        if generation.submitted < order.answers:
            self._feeding[generation] = None
        else:
            self._feeding.pop(generation, None)

    def _listen(self, generation: Generation, index: int, update: Update) -> None:
        self._made.append((generation, index, update))
        if update.finish_reason:
            del generation.answers[index]
            if generation.masks:
                generation.masks.move(index, None)
                if not generation.answers and generation.submitted == generation.order.answers:
                    generation.masks.close()

    def _abort(self, generation: Generation) -> None:
        self._feeding.pop(generation, None)
        while generation.answers:
            self._engine.abort(generation.answers.popitem()[1])
        if generation.masks:
            generation.masks.close()

    def _fail(self) -> None:
        self.failed = True
        self.fail_all(ApiError(500, _DEAD))


def _deliver(made: Sequence[tuple[Generation, int, Update]]) -> None:
    for generation, index, update in made:
        generation.put(index, update)
