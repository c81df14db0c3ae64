import dataclasses
import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagedmoe.compare.planner import Settings
from pagedmoe.compare.planner.deployment import deploy
from pagedmoe.compare.planner.layers import no_costs
from pagedmoe.compare.planner.simulation import simulate
from pagedmoe.compare.platforms import read_platform
from pagedmoe.compare.workloads import Serving
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.parallel.layout import Layout
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.request import SamplingParams
from support.tiny import write_tiny_model

OPTIONS = EngineOptions(max_model_len=128, max_num_seqs=4, max_num_batched_tokens=16, kv_cache_tokens=160)
SETTINGS = Settings(ModelOptions(dtype="float32"), OPTIONS)


class OneSecondSteps:
    def __init__(self, deployment, ranks=1, **limits):
        self.limits = dataclasses.replace(deployment.limits, **limits)
        layout = Layout(deployment.layout.architecture, MeshShape(data=ranks))
        self.deployment, self.spans = dataclasses.replace(deployment, layout=layout), []

    def costs(self, ranks):
        self.spans.append(ranks)
        costs = no_costs()
        costs[0, 0] = 1
        return costs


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
    run = simulate(steps(), workload, np.zeros(3), host_seconds=0)
    assert [(one.sent, list(one.chunks)) for one in run.timings] == [
        (start, [start + 3, start + 4, start + 5, start + 6, start + 7]) for start in (0, 7, 14)
    ]
    assert run.steps == {"prefill": 9, "decode": 12}


def test_an_arrival_waits_for_the_step_that_is_already_launched(steps):
    run = simulate(steps(), Serving(input_len=4, output_len=50, num_prompts=2), np.array([0, 10.5]), host_seconds=0)
    assert run.timings[1].chunks[0] == 13


@pytest.mark.parametrize(("limits", "lack"), [({"max_num_seqs": 2}, "lanes"), ({"kv_tokens": 64}, "KV cache")])
def test_it_says_what_a_queue_is_for(steps, limits, lack):
    run = simulate(steps(**limits), Serving(input_len=20, output_len=10, num_prompts=4), np.zeros(4), host_seconds=0)
    assert run.short_of == lack


@settings(max_examples=40)
@given(
    st.integers(1, 60), st.integers(1, 60), st.integers(1, 8), st.sampled_from([0.05, 0.5, np.inf]), st.integers(1, 2)
)
def test_leaping_changes_no_tokens_time(steps, prompt, answer, count, rate, ranks):
    workload = Serving(input_len=prompt, output_len=answer, num_prompts=count)
    fast, slow = (simulate(steps(ranks), workload, workload.arrivals(rate), 0, leap) for leap in (True, False))
    assert [len(one.chunks) for one in fast.timings] == [answer] * count
    assert np.allclose([one.chunks for one in fast.timings], [one.chunks for one in slow.timings])
    assert (fast.steps, fast.preemptions) == (slow.steps, slow.preemptions)


@pytest.mark.slow
def test_the_engine_takes_the_same_steps(source, steps):
    """With too little KV for the burst, so that requests are preempted."""
    engine = Engine.load(source, SETTINGS.model, dataclasses.replace(OPTIONS, prefix_caching=False))
    for index in range(6):
        engine.submit([index] * 30, SamplingParams(max_tokens=40, ignore_eos=True, temperature=0), lambda _: None)
    while engine.busy:
        engine.step()
    run = simulate(steps(), Serving(input_len=30, output_len=40, num_prompts=6), np.zeros(6), host_seconds=0)
    assert sum(run.steps.values()) == engine.counters.steps
    assert run.preemptions == engine.scheduler.preemptions > 0
