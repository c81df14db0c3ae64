import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pagedmoe.compare.bench.machine import MeasuredMachine
from pagedmoe.compare.bench.repeats import interval, pool
from pagedmoe.compare.flops import training_flops
from pagedmoe.compare.latency import Timing, summarise
from pagedmoe.compare.workloads import LatencyTarget, Serving
from pagedmoe.models.weights.source import open_model
from pagedmoe.train.settings import LoraSettings, Recipe
from support.tiny import tiny_model, write_tiny_model


def test_the_figures_of_three_requests_worked_out_by_hand():
    timings = [
        Timing(0.0, [0.1, 0.2, 0.5], 10, 3),
        Timing(0.3, [1.3, 2.5], 20, 5),  # Its pieces hold several tokens.
        Timing(0.4, [0.6], 30, 1, error="cut off"),
    ]
    point = summarise(timings, 2.0, LatencyTarget(ttft=500, tpot=250))
    expected = {
        "duration": 2.5,
        "completed": 2,
        "failed": 1,
        "total_input_tokens": 30,
        "total_output_tokens": 8,
        "request_throughput": 0.8,
        "request_goodput": 0.4,
        "output_throughput": 3.2,
        "total_token_throughput": 15.2,
        "mean_ttft_ms": 550,
        "p99_ttft_ms": 991,
        "median_tpot_ms": 250,
        "std_tpot_ms": 50,
        "median_itl_ms": 300,
        "mean_e2el_ms": 1350,
        "max_output_tokens_per_s": 3,
        "max_concurrent_requests": 2,
    }
    assert {name: getattr(point, name) for name in expected} == pytest.approx(expected)
    assert point.errors == ("cut off",)


def test_repeats_pool_into_totals_and_students_interval():
    seconds = [1.0, 2.0, 1.5]
    point = pool([summarise([Timing(0, [end / 2, end], 4, 6)], math.inf, LatencyTarget()) for end in seconds])
    assert (point.completed, point.duration, point.output_throughput) == (3, 4.5, pytest.approx(18 / 4.5))
    logs = np.log(seconds)
    low, high = np.exp(stats.t.interval(0.95, 2, scale=stats.sem(logs)))
    assert point.intervals["mean_e2el_ms"] == pytest.approx((1500 * low, 1500 * high))
    assert [repeat["duration"] for repeat in point.repeats] == seconds
    assert interval(1.0, [0, 1, 2]) == pytest.approx((0, stats.t.interval(0.95, 2, 1, stats.sem([0, 1, 2]))[1]))


@given(st.integers(2, 200), st.floats(0.01, 1000), st.floats(0.001, 50), st.integers(0, 2**32 - 1))
def test_arrivals_are_seeded_and_keep_their_rate(count, rate, burstiness, seed):
    workload = Serving(input_len=1, output_len=1, num_prompts=count, burstiness=burstiness, seed=seed)
    times = workload.arrivals(rate)
    assert times.tolist() == workload.arrivals(rate).tolist() == sorted(times)
    assert (len(times), times[0], times[-1]) == (count, 0, pytest.approx((count - 1) / rate))


def test_arrivals_are_poisson_and_differ_between_repeats():
    workload = Serving(input_len=1, output_len=1, num_prompts=2000)
    assert stats.kstest(np.diff(workload.arrivals(4)), stats.expon(scale=0.25).cdf).pvalue > 0.01
    assert workload.arrivals(4, 0)[1] != workload.arrivals(4, 1)[1]
    assert not workload.arrivals(math.inf).any()


def test_model_flops_follow_from_the_checkpoints_tensors(tmp_path):
    config, tensors = tiny_model("mixtral")
    active = config["num_experts_per_tok"] / config["num_local_experts"]
    matrices = {name: one for name, one in tensors.items() if one.ndim > 1 and "embed" not in name}
    weights = sum(one.size * (active if ".experts." in name else 1) for name, one in matrices.items())
    factors = sum(4 * sum(one.shape) for name, one in matrices.items() if "q_proj" in name)
    queries = sum(one.shape[0] for name, one in matrices.items() if "q_proj" in name)
    architecture = open_model(str(write_tiny_model(tmp_path, "mixtral"))).architecture
    flops = training_flops(architecture, Recipe(lora=LoraSettings(("q_proj",), lora_rank=4)), 3)
    assert flops == 4 * weights + 6 * factors + 12 * queries * np.mean([1, 2, 3])


@pytest.mark.parametrize(
    ("machine", "used", "name"),
    [
        (MeasuredMachine("gpu", "9.0", "NVIDIA H100 80GB HBM3", 8, 75 * 2**30), 2, "gpu-h100-2"),
        (MeasuredMachine("gpu", "9.0", "NVIDIA H200", 1, 133 * 2**30), 1, "gpu-h200-1"),
        (MeasuredMachine("gpu", "8.9", "NVIDIA GeForce RTX 4090", 1, 22 * 2**30), 1, "gpu-rtx4090"),
        (MeasuredMachine("tpu", "TPU v6 lite", "TPU v6 lite", 8, 31 * 2**30), 8, "tpu-v6e-8"),
        (MeasuredMachine("gpu", "7.5", "Tesla T4", 1, 14 * 2**30), 1, None),
    ],
)
def test_a_machine_finds_its_platform(machine, used, name):
    assert getattr(machine.platform(used), "name", None) == name
