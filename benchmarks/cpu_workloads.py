"""The three workloads of the CPU benchmarks, on the default model.

Prompts are pieces of the licence, since random tokens misstate routing.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.serve import SamplingParams
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions


class Workload(NamedTuple):
    streams: int
    prompt: int
    decoded: int  # Tokens of each stream after its first. They are what is timed, or the prompt if there are none.

    @property
    def tokens(self) -> int:
        return self.streams * (self.decoded or self.prompt)


WORKLOADS = {
    "decode, 1 stream": Workload(1, 16, 32),
    "decode, 16 streams": Workload(16, 16, 8),
    "prefill of 512": Workload(1, 512, 0),
}


class Subject:
    """An engine with its programs compiled."""

    def __init__(self, routing_trace: str | None = None, **model_options: Any) -> None:
        model = ModelOptions(**model_options)
        source = model.open()
        self.text = source.tokenizer.encode(" ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()))
        options = EngineOptions(
            max_model_len=1024, max_num_seqs=16, kv_cache_tokens=2048, prefix_caching=False, routing_trace=routing_trace
        )
        self.engine = Engine.load(source, model, options)
        self.engine.executor.warm_up(lambda *_: None, [1, 16, 256, 512], rehearse=False)

    def prompts(self, workload: Workload) -> list[list[int]]:
        return [self.text[100 * stream :][: workload.prompt] for stream in range(workload.streams)]

    def seconds(self, workload: Workload, watch: Callable[[], Any] = contextlib.nullcontext) -> float:
        """Of the timed part, which is sampled, detokenised and run inside `watch()`."""
        params, updates = SamplingParams(max_tokens=1 + workload.decoded, temperature=0, ignore_eos=True), []
        for prompt in self.prompts(workload):
            self.engine.submit(prompt, params, updates.append)
        while workload.decoded and len(updates) < workload.streams:
            self.engine.step()
        with watch():
            start = time.perf_counter()
            while self.engine.busy:
                self.engine.step()
            return time.perf_counter() - start
