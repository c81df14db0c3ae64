import dataclasses
import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagedmoe.compare.planner import Settings
from pagedmoe.compare.planner.deployment import deploy
from pagedmoe.compare.planner.simulation import Requests, simulate
from pagedmoe.compare.planner.steady import Steady
from pagedmoe.compare.platforms import read_platform
from pagedmoe.compare.workloads import Serving
from pagedmoe.kernels.paged_attention import page_size
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.request import SamplingParams
from support.tiny import write_tiny_model

OPTIONS = EngineOptions(max_model_len=128, max_num_seqs=4, max_num_batched_tokens=16, kv_cache_tokens=160)
SETTINGS = Settings(ModelOptions(dtype="float32"), OPTIONS)


class OneSecondSteps:
    prefill_first, runs_ahead, host_seconds = False, True, 0
    arriving = staticmethod(lambda prompt: 0)

    def __init__(self, deployment, ranks=1, **limits):
        self.limits, self.ranks = dataclasses.replace(deployment.limits, **limits), ranks
        self.page_size = page_size(deployment.backend)

    def seconds(self, batch):
        return 1.0


def run_of(step, workload, rate=np.inf, leap=True):
    return simulate(step, Requests.of(workload, rate), leap)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """It has sliding and global layers."""
    return open_model(str(write_tiny_model(tmp_path_factory.mktemp("model"), "gemma4_dense")))


@pytest.fixture(scope="module")
def steps(source):
    workload = Serving(input_len=1, output_len=1)
    deployment = deploy(source.architecture, read_platform("cpu"), workload, SETTINGS, MeshShape())
    return functools.partial(OneSecondSteps, deployment)


def test_requests_that_wait_for_each_other(steps):
    """Three chunks of prefill, and four more steps. The client sends the next when the last has ended."""
    workload = Serving(input_len=40, output_len=5, num_prompts=3, max_concurrency=1)
    run = run_of(steps(), workload)
    assert [(one.sent, list(one.chunks)) for one in run.timings()] == [
        (start, [start + 3, start + 4, start + 5, start + 6, start + 7]) for start in (0, 7, 14)
    ]
    assert run.steps == {"prefill": 9, "decode": 12}


def test_an_arrival_waits_for_the_step_that_is_already_launched(steps):
    run = simulate(steps(), Requests([0, 10.5], [4, 4], [50, 50]))
    assert run.timings()[1].chunks[0] == 13


@pytest.mark.parametrize(("limits", "lack"), [({"max_num_seqs": 2}, "lanes"), ({"kv_tokens": 64}, "KV cache")])
def test_it_says_what_a_queue_is_for(steps, limits, lack):
    run = run_of(steps(**limits), Serving(input_len=20, output_len=10, num_prompts=4))
    assert run.short_of == lack


@settings(max_examples=40)
@given(
    st.integers(1, 60), st.integers(1, 60), st.integers(1, 8), st.sampled_from([0.05, 0.5, np.inf]), st.integers(1, 2)
)
def test_leaping_changes_no_tokens_time(steps, prompt, answer, count, rate, ranks):
    workload = Serving(input_len=prompt, output_len=answer, num_prompts=count)
    fast, slow = (run_of(steps(ranks), workload, rate, leap) for leap in (True, False))
    assert [len(one.chunks) for one in fast.timings()] == [answer] * count
    assert np.allclose([one.chunks for one in fast.timings()], [one.chunks for one in slow.timings()])
    assert (fast.steps, fast.preemptions) == (slow.steps, slow.preemptions)


def test_prompts_that_come_first_make_the_running_answers_wait(steps):
    step, requests = steps(), Requests([0, 2.5], [4, 32], [8, 1])
    mixed = simulate(step, requests).timings()[0].chunks[-1]
    step.prefill_first = True
    assert simulate(step, requests).timings()[0].chunks[-1] == mixed + 2


@pytest.mark.parametrize("share", [0.5, 0.8, 0.9, 0.95])
def test_a_steady_load_has_the_latency_of_a_long_run(steps, share):
    step, workload = steps(max_num_seqs=8, kv_tokens=4096), Serving(input_len=4, output_len=20, num_prompts=20_000)
    steady = Steady(step, workload)
    sent, first, _ = run_of(step, workload, share * steady.most_rate).moments
    assert steady.at(share * steady.most_rate).point.p90_ttft_ms == pytest.approx(
        1000 * np.percentile(first - sent, 90), rel=0.25
    )


def test_the_peak_is_that_of_a_long_burst(steps):
    step, workload = steps(max_num_seqs=8, kv_tokens=4096), Serving(input_len=4, output_len=20, num_prompts=2000)
    assert Steady(step, workload).most_rate == pytest.approx(2000 / run_of(step, workload).moments.max(), rel=0.02)


@pytest.mark.slow
def test_the_engine_takes_the_same_steps(source, steps):
    """With too little KV for the burst, so that requests are preempted."""
    engine = Engine.load(source, SETTINGS.model, dataclasses.replace(OPTIONS, prefix_caching=False))
    for index in range(6):
        engine.submit([index] * 30, SamplingParams(max_tokens=40, ignore_eos=True, temperature=0), lambda _: None)
    while engine.busy:
        engine.step()
    run = run_of(steps(), Serving(input_len=30, output_len=40, num_prompts=6))
    assert sum(run.steps.values()) == engine.counters.steps
    assert run.preemptions == engine.scheduler.preemptions > 0
