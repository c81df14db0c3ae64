"""A checkpoint's layer for multi-token prediction makes the drafts, and they change no answer."""

import logging

import numpy as np
import pytest

from pagedmoe.paging.trace import read_trace
from pagedmoe.serve import LLM
from pagedmoe.serve.schedule.pages import PagePool
from support import drafters, tiny
from support.adapters import write_tiny_adapter
from support.drafting import Overheard, assert_as_transformers
from support.meshes import write_trace


def write_model(folder, name):
    return tiny.write_checkpoint(folder, *drafters.with_drafter(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_dense", "qwen4"])  # DeepSeek's is among the tests of meshes.
def test_the_layer_predicts_what_transformers_does(tmp_path, name):
    assert_as_transformers(name, *Overheard(write_model(tmp_path, name)).run())


def test_so_it_does_with_paged_experts_preemption_and_a_cached_prefix(tmp_path):
    run = Overheard(write_model(tmp_path, "qwen3_5"), resident_experts=0.34)
    scheduler, counters = run.engine.scheduler, run.engine.counters
    scheduler.kv.pools[-1] = PagePool(5)
    for _ in range(2):
        assert_as_transformers("qwen3_5", *run.run())
    assert scheduler.preemptions and counters.cached_tokens and counters.expert_misses and scheduler.kv.usage == 0
    assert 0 < counters.accepted_tokens < counters.drafted_tokens


@pytest.mark.slow
def test_traces_and_adapters_are_of_the_model_without_the_layer(tmp_path):
    folder, adapter = write_model(tmp_path / "model", "glm"), write_tiny_adapter(tmp_path / "adapter", "glm")
    given, recorded = write_trace(tmp_path / "given", np.tile([0, 1, 2], (2, 4, 1)), 12), str(tmp_path / "recorded")
    paging = {"resident_experts": 0.5, "paging_policy": f"static:{given}", "paging_mode": "stream"}
    run = Overheard(folder, adapters={"one": adapter}, max_loras=2, routing_trace=recorded, **paging)
    assert_as_transformers("glm", *run.run())
    assert [bool(targets) for targets in run.engine.executor.programs.bank] == [True, True, False]
    run.llm.close()
    assert read_trace(recorded).layers == 2


def test_the_layer_is_loaded_only_if_it_is_wanted_and_there(tmp_path, caplog):
    def drafter(folder, **options):
        return LLM(folder, max_model_len=64, **options)._engine.model.architecture.drafter

    whole = write_model(tmp_path / "whole", "qwen3_5_dense")
    assert (drafter(whole), drafter(whole, speculative_tokens=1, mtp=False)) == (None, None)
    config, tensors = drafters.with_drafter("qwen3_5_dense")[0], tiny.tiny_model("qwen3_5_dense")[1]
    with caplog.at_level(logging.WARNING):
        assert drafter(tiny.write_checkpoint(tmp_path / "saved", config, tensors), speculative_tokens=1) is None
    assert "lacks the layer for multi-token prediction" in caplog.text
