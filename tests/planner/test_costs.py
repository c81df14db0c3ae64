"""The cost model against arithmetic done by hand."""

import dataclasses

import jax.numpy as jnp
import pytest

from pagedmoe.compare.planner import Calibration, Settings, predict
from pagedmoe.compare.planner.roofline import Column, Efficiency, Roofline, seconds
from pagedmoe.compare.platforms import read_platform
from pagedmoe.compare.workloads import Finetuning, Serving
from pagedmoe.models.machine.allocators import PINNED_MARGIN
from pagedmoe.models.network.attention import AttentionSpec
from pagedmoe.models.network.rope import Rope
from pagedmoe.models.weights.source import open_model

IDEAL = Efficiency(1, 1, 1, 1, 1e9, 1, 1, 0, 0, 1e9)
H100 = read_platform("gpu-h100-1")
ALONE = Serving(input_len=16, output_len=16, num_prompts=1)
MIXTRAL_EXPERT = 3 * 14336 * 4096 * 2


def ideal(model, platform, workload, **flags):
    return predict(open_model(model), platform, workload, Settings.of_flags(flags), Calibration(IDEAL))


@pytest.mark.parametrize(("rows", "fill"), [(1, 1 / 64), (8, 8 / 64), (64, 1), (65, 65 / 128)])
def test_hoppers_tile_fill(rows, fill):
    cost = Roofline(H100, jnp.dtype("bfloat16"), IDEAL).product(rows, rows, 4096, 4096)
    assert cost[Column.FLOPS] / cost[Column.TILE_FLOPS] == pytest.approx(fill)


def test_one_tile_too_many_takes_a_second_wave():
    roofline = Roofline(H100, jnp.dtype("bfloat16"), IDEAL)
    full, over = (seconds(roofline.kernel(tiles * 1e9, tiles * 1e9, tiles, 0, 1)) for tiles in (132, 133))
    assert full == pytest.approx(132e9 / 989e12) and over == pytest.approx(2 * full)


def test_an_all_reduce_moves_twice_the_others_share():
    cost = Roofline(read_platform("gpu-h100-4"), jnp.dtype("bfloat16"), IDEAL).reduce(45e9, 4)
    assert seconds(cost) == pytest.approx(2 * 0.75 * 45e9 / 450e9, rel=1e-3)


@pytest.mark.parametrize("window", [None, 1, 5, 100])
def test_visible_pairs(window):
    cost = AttentionSpec(4, 2, 8, 1.0, Rope(()), window).cost(training=False)
    seen = sum(min(position + 1, window or 99) for position in range(3, 20))
    assert cost.pairs(3, 20) == seen


def test_one_stream_of_a_dense_model_reads_its_weights_for_each_token():
    prediction = ideal("gemma4-31b", H100, ALONE)
    assert prediction.result.points[0].median_tpot_ms == pytest.approx(1000 * 30.7e9 * 2 / 3350e9, rel=0.03)
    assert prediction.limited_by == "memory bandwidth"


def test_a_long_prefill_takes_two_operations_for_each_weight_and_token():
    prediction = ideal("gemma4-31b", H100, Serving(input_len=2048, output_len=1, num_prompts=1))
    phase, in_layers = prediction.phases["prefill"], 30.7e9 - 262144 * 5376
    attention = 4 * 32 * (50 * 256 * 768 + 10 * 512 * 1024)  # The mean query sees so many keys.
    assert phase.mfu * 989e12 * phase.step_seconds == pytest.approx(2048 * (2 * in_layers + attention), rel=0.01)
    assert prediction.limited_by == "arithmetic"


def test_training_that_computes_each_layer_again_reaches_two_thirds_of_the_peak_at_most():
    workload = Finetuning(steps=100, batch_size=1, max_length=2048)
    training = ideal("gemma4-31b", read_platform("tpu-v5p-8"), workload, mesh="data=1").result.training
    assert 0.55 < training.mfu < 0.68
    assert training.hours == pytest.approx(100 * 2048 / training.tokens_per_s / 3600)


def test_a_recurrence_takes_its_arithmetic_at_the_float32_rate_in_prefill_and_in_training():
    def mixing(workload, name):
        phase = ideal("qwen3.5-35b-a3b", H100, workload).phases[name]
        return phase.parts["attention"] * phase.step_seconds

    one_pass = 30 * 2048 * 8 * 32 * 128 * 128 / H100.peak_flops(jnp.float32)  # The ten attention layers add a little.
    assert 1 < mixing(Serving(input_len=2048, output_len=1, num_prompts=1), "prefill") / one_pass < 1.2
    assert 4 < mixing(Finetuning(steps=1, batch_size=1, max_length=2048), "train") / one_pass < 5.5


@pytest.mark.parametrize("engine", ["pagedmoe", "vllm"])
def test_each_indexed_query_of_a_prompt_reads_its_own_keys_and_every_groups_index_key(engine):
    length, b200 = 65536, read_platform("gpu-b200-1")
    workload = Serving(input_len=length, output_len=1, num_prompts=1)
    settings = Settings.of_flags({"weight_dtype": "int4", "engine": engine})
    efficiency = dataclasses.replace(IDEAL, launch_seconds=1e-15)  # Other engines' launches are counted by their time.
    phase = predict(open_model("qwen3.8-flash-next"), b200, workload, settings, Calibration(efficiency)).phases[
        "prefill"
    ]
    selected, scored = 2048 * 2 * 2 * 256 * 2, length / 2 / 4 * 128 * 2  # The mean query's bytes.
    least = 12 * length * (selected + scored) / b200.memory_bandwidth
    assert 1 < phase.parts["attention"] * phase.step_seconds * phase.steps / least < 1.5


def test_the_devices_of_a_host_share_its_disk_and_a_pass_back_begins_in_their_caches():
    def disk_seconds(mesh, cached):
        """With room for so many whole experts in all."""
        host = cached * MIXTRAL_EXPERT + 2 * PINNED_MARGIN
        platform = read_platform("gpu-h100-2", {"disk_bandwidth": "1GB/s", "host_memory": f"{host // 1024}KiB"})
        flags = {"mesh": mesh, "resident_experts": 1 / 8, "pack_experts": False}
        step = ideal("mixtral-8x7b", platform, Finetuning(steps=1, batch_size=2, max_length=64), **flags).phases[
            "train"
        ]
        return step.waits["host link"] * step.step_seconds

    assert disk_seconds("tensor=2", 20) == pytest.approx(2 * (256 - 20) * MIXTRAL_EXPERT / 1e9, rel=0.02)
    assert disk_seconds("data=2", 40) == pytest.approx(2 * disk_seconds("tensor=2", 20), rel=0.02)
    assert disk_seconds("tensor=2", 128) == pytest.approx(2 * 128 * MIXTRAL_EXPERT / 1e9, rel=0.05)


def test_streamed_training_copies_the_experts_twice():
    workload, flags = (
        Finetuning(steps=1, batch_size=1, max_length=256),
        {"resident_experts": 1 / 8, "pack_experts": False},
    )
    serial, overlapped = (
        ideal("mixtral-8x7b", H100, workload, kernels=f"miss_copy={form}", **flags).phases["train"]
        for form in ("loop", "kernel")
    )
    assert serial.waits["host link"] * serial.step_seconds == pytest.approx(2 * 256 * MIXTRAL_EXPERT / 63e9)
    assert 0.95 * serial.step_seconds < overlapped.step_seconds < serial.step_seconds


def test_a_coherent_link_gains_only_where_the_kernels_read_in_place():
    def gain(workload, phase, **flags):
        platforms = (read_platform("gpu-gh200-1", {"coherent_host_link": on}) for on in (False, True))
        flags |= {"resident_experts": 0.25, "pack_experts": False}
        serial, coherent = (ideal("mixtral-8x7b", each, workload, **flags).phases[phase] for each in platforms)
        return serial.step_seconds - coherent.step_seconds

    assert gain(ALONE, "decode") == pytest.approx(32 * 2 * MIXTRAL_EXPERT / 4000e9, rel=0.01)
    assert gain(ALONE, "decode", kernels="miss_copy=loop") == gain(ALONE, "decode", paging_mode="stream") == 0
    assert gain(Finetuning(steps=1, batch_size=1, max_length=256), "train") == 0


def test_tensor_parallelism_halves_the_reading_and_adds_collectives():
    one, two = (ideal("gemma4-31b", read_platform("gpu-h100-2"), ALONE, mesh=mesh) for mesh in ("data=2", "tensor=2"))
    whole, half = one.phases["decode"], two.phases["decode"]
    assert whole.waits["interconnect"] == 0 < half.waits["interconnect"]
    assert half.step_seconds * half.waits["memory bandwidth"] == pytest.approx(whole.step_seconds / 2, rel=0.02)
    assert two.memory.weights == pytest.approx(one.memory.weights / 2, rel=0.01)
