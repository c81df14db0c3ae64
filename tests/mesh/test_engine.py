"""The engine and the commands on eight CPU devices."""

import json

import jax
import numpy as np
import pytest

from pagedmoe.paging.trace import read_trace
from pagedmoe.serve import SamplingParams
from support import disk_meshes, meshes, tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return meshes.write_wide_granite(tmp_path_factory.mktemp("granite"))


def test_requests_spread_over_the_ranks_and_get_the_answers_of_one_device(on_eight, granite):
    random = np.random.RandomState(0)
    settings = [
        {"temperature": 0},
        {"repetition_penalty": 1.3, "logit_bias": {97: 2}},
        {"prompt_logprobs": 1, "logprobs": 2},
    ]
    prompts = [random.randint(256, size=random.randint(34, 50)).tolist() for _ in range(10)]
    params = [SamplingParams(seed=n, max_tokens=4 + n, ignore_eos=True, **settings[n % 3]) for n in range(10)]
    expected, _, _ = on_eight(meshes.complete, granite, prompts, params, mesh="data=1")
    options = {"mesh": "data=2,expert=2,tensor=2", "resident_experts": 0.5, "paging_mode": "stream"}
    found, cached, used = on_eight(meshes.complete, granite, prompts, params, **options)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        scores = ([token.logprob for token in [*each.tokens, *(each.prompt_tokens or ())]] for each in (ours, theirs))
        np.testing.assert_allclose(*scores, atol=1e-4)
    assert used == [True] * 4
    assert cached >= 32  # The repeated prompt went to the rank that had its pages.


def test_a_dense_model_is_served_by_several_ranks(on_eight, tmp_path):
    given = tiny.write_tiny_model(tmp_path, "llama"), [[1, 2, 3], [4, 5]], [SamplingParams(max_tokens=4, seed=1)] * 2
    found, expected = (on_eight(meshes.complete, *given, mesh=mesh)[0] for mesh in ("data=2,fsdp=2", "data=1"))
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]


def test_each_device_reads_its_part_of_one_store_and_a_failed_read_on_one_is_named(on_eight, tmp_path):
    folder = meshes.write_wide_granite(tmp_path / "model")
    counters, read = on_eight(disk_meshes.decode, folder)
    assert all(read) and sum(read) == counters.expert_bytes_read <= counters.expert_bytes_copied
    (rows,) = folder.glob("cache/stores/*/rows")
    named = f"Cannot read an expert from {rows}: Input/output error"

    (kept, begun), error, tokens = on_eight(disk_meshes.decode_with_a_failing_read, folder)
    assert kept.chosen.any() and named in error and not tokens
    jax.tree.map(np.testing.assert_array_equal, begun, kept)

    status, _, err = on_eight(disk_meshes.finetune_with_a_failing_read, folder, tmp_path / "run")
    assert status == 1 and named in err and not list(tmp_path.glob("run/checkpoints/*"))


def test_generate_chooses_a_mesh_and_its_trace_places_experts(on_eight, granite, tmp_path):
    def generate(*flags):
        fixed = (
            f"--model={granite}",
            "--dtype=float32",
            "--raw",
            "--prompt=abc",
            "--max_tokens=9",
            "--ignore_eos",
            "--json",
        )
        status, out, err = on_eight(meshes.command, "generate", *fixed, *flags)
        assert status == 0, err
        return json.loads(out), err

    trace = tmp_path / "trace"
    chosen, err = generate()
    assert "tensor=8 on 8 devices" in err
    spread, _ = generate("--mesh=expert=4", f"--routing_trace={trace}")
    assert [step.expert_ids.shape for step in read_trace(trace).steps] == [(2, 4, 3)] + [(2, 1, 3)] * 8
    flags = f"--expert_placement={trace}", "--resident_experts=0.5", f"--paging_policy=static:{trace}"
    placed, err = generate("--mesh=expert=4", *flags)
    assert "expert=4 on 4 of 8 devices" in err and "paging mode cache" in err
    assert placed["paging"]["hits"] + placed["paging"]["misses"] == 8 * 2 * 3  # Decode steps, layers and choices.
    assert placed["paging"]["hits"] > placed["paging"]["misses"]
    for other in (spread, placed):
        assert other["token_ids"] == chosen["token_ids"]
        np.testing.assert_allclose(other["logprobs"], chosen["logprobs"], atol=1e-4)
