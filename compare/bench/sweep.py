"""A serving workload against one server, ours or another's."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...common.errors import UserError
from ...common.progress import Progress, no_progress
from ...models.hf.tokenizer import Tokenizer
from ..latency import Timing, summarise
from ..results import Point, Sample
from ..workloads import Serving
from .client import Reply, Server, send_all
from .prompts import Prompt, Prompts
from .repeats import pool

_SAMPLES, _SAMPLE_INPUT, _SAMPLE_OUTPUT = 3, 32, 16

type Send = Callable[[Server, Sequence[dict[str, Any]], Sequence[float], int | None], list[Reply]]
# Returns the fields of a `Point` that only the server knows, for the time since the last call.
type Watch = Callable[[], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Sweep:
    points: tuple[Point, ...]
    samples: tuple[Sample, ...]
    text_sha256: str | None
    notes: tuple[str, ...]


class Sweeper:
    """No two of its timed prompts begin alike, whatever the workload."""

    def __init__(
        self,
        server: Server,
        model: str,
        tokenizer: Tokenizer,
        first_tag: int,
        send: Send = send_all,
        watch: Watch = dict,
    ) -> None:
        """`model` is its name in the API."""
        self._server, self._model, self._tokenizer, self._send, self._watch = server, model, tokenizer, send, watch
        self._tags = itertools.count(first_tag)
        self._samples: dict[tuple[int, int], tuple[Sample, ...]] = {}  # By their two lengths.
        self._extras = {"ignore_eos": True, "stream_options": {"include_usage": True}}

    def run(self, workload: Serving, progress: Progress = no_progress) -> Sweep:
        prompts, notes = Prompts(workload.prompts, self._tokenizer), []
        if workload.prompts == "random" and self._server.endpoint == "chat":
            raise UserError("Random prompts are token ids, which chat does not take; use --endpoint=completions")
        self._warm_up(prompts.make(workload.input_len, np.random.default_rng(0), next(self._tags)), workload)
        lengths = min(max(workload.input_len, 2), _SAMPLE_INPUT), min(workload.output_len, _SAMPLE_OUTPUT)
        if lengths not in self._samples:
            self._samples[lengths] = self._sample(*lengths)
        runs: list[Point] = []
        # Each repeat visits every rate, so that a machine's drift widens the intervals and does not bend the curve.
        order = list(itertools.product(range(workload.repeats), enumerate(workload.request_rates)))
        stage = f"Measuring {workload.name}".strip()
        for done, (repeat, (place, rate)) in enumerate(order):
            progress(stage, done, len(order))
            generator = np.random.default_rng([workload.seed, repeat, place])
            texts = [prompts.make(workload.input_len, generator, next(self._tags)) for _ in range(workload.num_prompts)]
            bodies = [self._body(text, workload.output_len) for text in texts]
            self._watch()
            replies = self._send(
                self._server, bodies, workload.arrivals(rate, repeat).tolist(), workload.max_concurrency
            )
            runs.append(self._point(replies, rate, workload))
            if any(reply.output_tokens is None and not reply.error for reply in replies):
                notes.append("The server gave no token counts, so they are the tokenizer's.")
        progress(stage, len(order), len(order))
        points = tuple(pool([run for run in runs if run.request_rate == rate]) for rate in workload.request_rates)
        if prompts.repeated:
            notes.append(
                "A prompt is longer than all the text, so passages repeat within it; give longer prompts a file."
            )
        return Sweep(
            points, self._samples[lengths], prompts.sha256, tuple(dict.fromkeys([*notes, *_remarks(runs, workload)]))
        )

    def _body(self, prompt: Prompt, tokens: int) -> dict[str, Any]:
        chat = self._server.endpoint == "chat"
        given = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        return {"model": self._model, **given, "max_tokens": tokens, "temperature": 0, "stream": True, **self._extras}

    def _alone(self, prompt: Prompt, tokens: int) -> Reply:
        return self._send(self._server, [self._body(prompt, tokens)], [0.0], None)[0]

    def _warm_up(self, prompt: Prompt, workload: Serving) -> None:
        """A server that cannot answer the workload is found out here. One that lacks an extra goes without it."""
        while error := self._alone(prompt, workload.output_len).error:
            refused = [name for name in self._extras if name in error and error.startswith("HTTP 4")]
            if not refused:
                route = " (--endpoint chooses the route)" if error.startswith(("HTTP 404", "HTTP 405")) else ""
                raise UserError(f"The first request failed, so nothing was measured{route}: {error}")
            del self._extras[refused[0]]

    def _sample(self, length: int, tokens: int) -> tuple[Sample, ...]:
        """The same prompts on every machine, one at a time, since a batch may change the rounding."""
        prompts, generator, samples = Prompts("text", self._tokenizer), np.random.default_rng(0), []
        for _ in range(_SAMPLES):
            prompt = prompts.text(length, generator)
            if not (reply := self._alone(prompt, tokens)).error:
                asked = json.dumps([self._server.endpoint, prompt, tokens]).encode()
                samples.append(Sample(prompt_sha256=hashlib.sha256(asked).hexdigest()[:16], text=reply.text))
        return tuple(samples)

    def _point(self, replies: Sequence[Reply], rate: float, workload: Serving) -> Point:
        def timing(reply: Reply) -> Timing:
            outputs = reply.output_tokens or len(self._tokenizer.encode(reply.text, add_special_tokens=False))
            return Timing(reply.sent, reply.chunks, reply.input_tokens or workload.input_len, outputs, reply.error)

        duration = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
        cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None and not reply.error]
        point = summarise([timing(reply) for reply in replies], rate, workload.goodput, duration)
        return point.model_copy(update={"cached_tokens": sum(cached) if cached else None, **self._watch()})


def _remarks(points: Sequence[Point], workload: Serving) -> list[str]:
    """`points` are of single runs, in the order of time."""

    def total(name: str) -> int:
        return sum(getattr(point, name) or 0 for point in points)

    remarks, completed = [], total("completed")
    if failed := total("failed"):
        error = next(error for point in points for error in point.errors)
        remarks.append(f"{failed} of {failed + completed} requests failed. The first: {error}")
    if completed and (silent := next(back for back, point in enumerate(reversed(points)) if point.completed)):
        remarks.append(
            f"The server completed nothing in the last {silent} of {len(points)} runs, which lowers the figures; "
            "see whether it has stopped."
        )
    for part, wanted in (("input", workload.input_len), ("output", workload.output_len)):
        if (tokens := total(f"total_{part}_tokens")) != wanted * completed:
            remarks.append(f"The server counted {tokens / completed:,.1f} {part} tokens a request, not {wanted:,}.")
    if (share := total("cached_tokens") / max(total("total_input_tokens"), 1)) > 0.01:
        remarks.append(f"{share:.0%} of the input tokens came from the server's prefix cache.")
    return remarks
