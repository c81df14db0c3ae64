"""Moving memory between slots and KV, and streaming, in the real engine."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.compare.platforms import read_platform
from pagedmoe.kernels.norms import Heads
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.model import tree_bytes
from pagedmoe.models.network.attention import AttentionSpec
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.trace import read_trace
from pagedmoe.serve import SamplingParams
from pagedmoe.serve.api import complete_all
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.task import ServingTask
from support.tiny import PROMPT, seeded_tensor, tiny_model, write_checkpoint

EXPERTS = 32
SIZES = {"max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 16}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The tiny Gemma with Granite's routing: its experts weigh as much as its KV, and misses pay for a move."""
    config, tensors = tiny_model("gemma4")
    config["text_config"] |= {"num_experts": EXPERTS, "top_k_experts": 8}
    wider = {name: seeded_tensor(name, (EXPERTS, *x.shape[1:])) for name, x in tensors.items() if len(x) == 6}
    return open_model(str(write_checkpoint(tmp_path_factory.mktemp("model"), config, tensors | wider)))


def new_engine(source, model_options, **options):
    engine = Engine.load(source, ModelOptions(dtype="float32", **model_options), EngineOptions(**SIZES, **options))
    engine.executor.bucket = lambda tokens: 16  # One program is enough.
    return engine


@pytest.fixture(scope="module")
def resident(source):
    return new_engine(source, {})


def answers(engine, count, max_tokens, first=0):
    prompts = [[index, *PROMPT[index:]] for index in range(first, first + count)]
    params = [SamplingParams(max_tokens=max_tokens, seed=index, ignore_eos=True) for index in range(count)]
    return [completion.tokens for completion in complete_all(engine, prompts, params)]


def assert_same_tokens(actual, expected):
    """The batches differ, so the last bits of a log-probability may."""
    actual, expected = (np.array([[token[:2] for token in tokens] for tokens in each]) for each in (actual, expected))
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def budget(resident):
    demand = resident.model.plan.demand
    return demand.weights + demand.scratch + demand.all_experts * 9 // 10


@pytest.fixture(scope="module")
def moving(source, budget):
    engine = new_engine(source, {"device_memory": budget}, host_link_speed=10**9)
    engine.executor.warm_up(lambda *_: None, [16])
    return engine


@pytest.mark.slow
def test_the_split_follows_the_load_within_the_budget_and_changes_no_answer(
    moving, budget, resident, monkeypatch, caplog
):
    engine, demand = moving, resident.model.plan.demand
    phases = [(1, 20, 35), (8, 60, 1), (1, 30, 30)]
    expected, splits = [answers(resident, *phase) for phase in phases], []
    executor, own = engine.executor, set(map(id, jax.tree.leaves(engine.executor._state.caches)))
    others = {id(array): array for array in jax.live_arrays() if id(array) not in own}  # Held, so no id is reused.
    plans = [split.model.plan for split in executor.splits]
    assert len(plans) == 3 and all(plan.device_bytes <= budget for plan in plans)
    peaks = []

    def measured(make):
        def run(*arguments):
            result = make(*arguments)
            peaks.append(tree_bytes([x for x in jax.live_arrays() if x.ndim >= 4 and id(x) not in others]))
            return result

        return run

    for name in ("_new_kv", "_new_slots"):
        monkeypatch.setattr(executor, name, measured(getattr(executor, name)))
    with jax.log_compiles():
        for phase, its_answers in zip(phases, expected, strict=True):
            assert_same_tokens(answers(engine, *phase), its_answers)
            splits.append(executor.split)
    assert "Compiling" not in caplog.text
    assert splits[0] == splits[2] < splits[1]
    assert engine.counters.split_moves >= 2 and engine.scheduler.kv.usage == 0
    assert plans[0].slot_bytes < max(peaks) <= budget - demand.weights - demand.scratch


def no_room(*_):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes")


@pytest.mark.slow
@pytest.mark.parametrize("short", ["device", "host"])
def test_a_move_that_is_short_of_memory_loses_no_request(short, moving, resident, monkeypatch, caplog):
    executor, make = moving.executor, moving.executor._new_kv
    moving.move_to(0)
    monkeypatch.setattr(moving.controller, "choose", lambda current, streaming: 2 * (moving.counters.steps % 9 == 8))
    if short == "device":
        monkeypatch.setattr(executor, "_new_kv", lambda split, pages: (no_room if split else make)(split, pages))
    else:
        monkeypatch.setattr("pagedmoe.serve.engine.free_host_memory", lambda: 0)
    moves, preemptions = moving.counters.split_moves, moving.scheduler.preemptions
    assert_same_tokens(answers(moving, 1, 20, 36), answers(resident, 1, 20, 36))
    if short == "device":
        assert "no room for a KV cache" in caplog.text and moving.counters.split_moves == moves
    else:
        assert moving.counters.split_moves > moves and moving.scheduler.preemptions > preemptions
    assert moving.scheduler.kv.usage == 0


@pytest.mark.slow
def test_a_request_that_can_never_get_its_kv_is_told_so(moving, monkeypatch):
    executor, make = moving.executor, moving.executor._new_kv
    moving.move_to(0)
    monkeypatch.setattr(executor, "_new_kv", lambda split, pages: (no_room if split else make)(split, pages))
    with pytest.raises(UserError, match="no room for a KV cache"):
        complete_all(moving, [[1] * (executor.splits[0].limits.kv_tokens + 1)], [SamplingParams(max_tokens=1)])
    assert len(answers(moving, 1, 2, 36)[0]) == 2


@pytest.mark.slow
def test_streaming_changes_no_answer_and_leaves_the_slots_alone(source, resident, tmp_path):
    engine = new_engine(source, {"resident_experts": 0.25}, paging_mode="stream", routing_trace=str(tmp_path / "trace"))
    engine.executor.warm_up(lambda *_: None, [16], rehearse=False)
    owners = np.asarray(engine.executor._state.caches.experts.owners)
    assert answers(engine, 3, 8, first=20) == answers(resident, 3, 8, first=20)
    np.testing.assert_array_equal(engine.executor._state.caches.experts.owners, owners)

    steps, counters = read_trace(tmp_path / "trace").steps, dataclasses.replace(engine.counters)
    assert (len(steps), steps[0].decoding, steps[-1].decoding) == (counters.steps, False, True)
    cached = (owners[:, :, None] == np.arange(EXPERTS)).any(1)
    assert cached.sum() == engine.model.plan.slots
    assert counters.expert_misses == sum((step.needed() & ~cached).sum() for step in steps)
    assert counters.expert_hits == sum((step.needed() & cached).sum() for step in steps)
    assert counters.expert_bytes_copied > counters.expert_misses * engine.model.plan.demand.expert_bytes
    np.testing.assert_array_equal(steps[0].expert_ids[..., 0], steps[0].logits.argmax(-1))


@pytest.mark.slow
def test_quantised_experts_stream_too(source):
    streaming = new_engine(source, {"expert_dtype": "int8", "resident_experts": 0.25}, paging_mode="stream")
    assert answers(streaming, 3, 8) == answers(new_engine(source, {"expert_dtype": "int8"}), 3, 8)
    assert streaming.counters.expert_misses > 0


@dataclasses.dataclass(frozen=True)
class RoundingAttention(AttentionSpec):
    def serve(self, inputs, *rest):
        heads, sinks = inputs
        q, *kv = heads.finished()
        rounded = q, *(x.astype(jnp.float8_e4m3fn).astype(x.dtype) for x in kv)
        heads = Heads(rounded, (None,) * 3, jnp.ones_like(heads.cos), jnp.zeros_like(heads.sin))
        return super().serve((heads, sinks), *rest)


@pytest.mark.slow
def test_an_fp8_cache_only_rounds_keys_and_values_at_every_residency_and_split(source, resident, budget, monkeypatch):
    layers = [dataclasses.replace(x, mixer=RoundingAttention(**vars(x.mixer))) for x in source.architecture.layers]
    rounding = dataclasses.replace(source, architecture=dataclasses.replace(source.architecture, layers=tuple(layers)))
    fp8 = new_engine(source, {}, kv_dtype="fp8")
    expected = answers(fp8, 1, 20, 30)
    assert_same_tokens(expected, answers(new_engine(rounding, {}), 1, 20, 30))
    held = tree_bytes(fp8.executor._state.caches.kv)
    assert held == fp8.model.plan.demand.kv == resident.model.plan.demand.kv / 4

    paged = new_engine(source, {"device_memory": budget}, kv_dtype="fp8", memory_splits=2)
    monkeypatch.setattr(paged.controller, "choose", lambda current, streaming: int(paged.counters.steps > 8))
    assert answers(paged, 1, 20, 30) == expected
    assert paged.counters.split_moves == 1 and paged.counters.expert_misses > 0 == paged.scheduler.preemptions


def test_a_tpus_page_table_bounds_the_length():
    architecture, machine = open_model("gpt-oss-20b").architecture, read_platform("tpu-v6e-1").machine

    def length(**options):
        return plan(architecture, machine, ServingTask(ModelOptions(), EngineOptions(**options))).limits.max_model_len

    assert length() == architecture.max_positions
    assert length(max_num_seqs=256) == length(max_num_seqs=256, max_model_len=121856) == 121856
    with pytest.raises(UserError, match="256 sequences of at most 121856 tokens, not 121857; lower --max_num_seqs"):
        length(max_num_seqs=256, max_model_len=121857)


def test_a_cache_has_no_more_rows_than_32_bits_count():
    """Each of eight devices has one KV head of 64 bytes, so 128 GiB hold 2^31 rows."""
    architecture = open_model("gpt-oss-20b").architecture
    machine = dataclasses.replace(read_platform("gpu-h200-8").machine, usable=(180 * 2**30,) * 8)

    def tokens(**options):
        engine = EngineOptions(kv_dtype="fp8", max_num_seqs=1024, **options)
        return plan(architecture, machine, ServingTask(ModelOptions(mesh="tensor=8"), engine)).limits.kv_tokens

    most, rows_of_a_token = tokens(), 12 * 2  # Half of its layers keep every token's key and value.
    assert 0.999 * 2**31 < most * rows_of_a_token < 2**31
    assert tokens(kv_cache_tokens=most) == most
    with pytest.raises(UserError, match=f"the kernels can address at most {most}"):
        tokens(kv_cache_tokens=most + 1)
    with pytest.raises(UserError, match="does not fit"):
        tokens(kv_cache_tokens=10**12)


def test_a_huge_count_of_splits_is_refused(source, budget):
    with pytest.raises(UserError, match="--memory_splits is 100000000, but must be at most 1000"):
        new_engine(source, {"device_memory": budget}, memory_splits=10**8)
