"""A model with recurrent layers in the engine: its states are batched, cached, preempted and rolled back."""

import numpy as np
import pytest

from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.serve import SamplingParams
from pagedmoe.serve.api import complete_all
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.schedule.pages import PagePool
from support.stepping import Stepper
from support.tiny import write_tiny_model

END, GREEDY = 259, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module", params=["qwen3_5", pytest.param("qwen4_moe", marks=pytest.mark.slow)])
def engine(request, tmp_path_factory):
    model = ModelOptions(str(write_tiny_model(tmp_path_factory.mktemp("hybrid"), request.param)), dtype="float32")
    options = EngineOptions(max_model_len=2304, max_num_seqs=4, max_num_batched_tokens=48, speculative_tokens=2)
    engine = Engine.load(model.open(), model, options)
    engine.executor.bucket = lambda tokens: 48  # One program is enough.
    return engine


def assert_as_a_cold_run(engine, prompt, answer):
    stepper, tokens = Stepper(engine.model, 2304), prompt + answer[:-1]
    logits = np.concatenate([stepper.feed(tokens[at : at + 16], 16) for at in range(0, len(tokens), 16)])
    assert logits[len(prompt) - 1 :, : engine.tokenizer.size].argmax(1).tolist() == answer


def test_the_next_turn_and_a_new_chat_compute_little_more_than_what_is_new(engine):
    def said(count, seed):
        within = [token for token in range(256) if token not in engine.tokenizer.stop_ids]
        return [*np.random.default_rng(seed).choice(within, size=count - 1).tolist(), END]

    system, opening = said(300, 0), [1, 2, 3]
    history = system + said(1700, 1)
    complete_all(engine, [history + opening], [GREEDY])
    for prompt, old in ((history + said(20, 2) + said(50, 3) + opening, 2000), (system + said(9, 4) + opening, 300)):
        cached = engine.counters.cached_tokens
        (completion,) = complete_all(engine, [prompt], [GREEDY])
        assert old - 16 < engine.counters.cached_tokens - cached <= old
        assert_as_a_cold_run(engine, prompt, completion.token_ids)


def test_preemption_and_rejected_drafts_leave_no_trace(engine, monkeypatch):
    random, kv = np.random.default_rng(5), engine.scheduler.kv
    monkeypatch.setattr(kv, "pools", [*kv.pools[:-1], PagePool(7)])
    prompts = [random.integers(3, size=random.integers(1, 40)).tolist() for _ in range(8)]
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    with monkeypatch.context() as patch:  # Every third draft is wrong. The others are what a first run answered.
        patch.setattr("pagedmoe.serve.schedule.speculation.PromptLookup.propose", lambda *_: [])
        answers = [completion.token_ids for completion in complete_all(engine, prompts, [params] * 8)]
        known = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]

        def propose(_, tokens, count):
            whole = next(whole for whole in known if whole[: len(tokens)] == tokens)
            return [token ^ (at % 3 == 0) for at, token in enumerate(whole)][len(tokens) :][:count]

        patch.setattr("pagedmoe.serve.schedule.speculation.PromptLookup.propose", propose)
        before = engine.counters.accepted_tokens, engine.counters.drafted_tokens
        assert [completion.token_ids for completion in complete_all(engine, prompts, [params] * 8)] == answers
    assert 0 < engine.counters.accepted_tokens - before[0] < engine.counters.drafted_tokens - before[1]
    assert engine.scheduler.preemptions > 0 and kv.usage == 0
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_as_a_cold_run(engine, prompt, answer)
