"""Batching, preemption, the prefix cache and speculation never change an answer."""

import dataclasses
import functools

import numpy as np
import pytest

from pagedmoe.serve import SamplingParams, UserError
from pagedmoe.serve.api import complete_all
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.schedule.pages import PagePool
from support.serving import VALID_IDS


def token_ids(engine, prompts, params):
    return [completion.token_ids for completion in complete_all(engine, prompts, params)]


def with_limits(engine, **limits):
    deployment = dataclasses.replace(engine.model.deployment, limits=dataclasses.replace(engine.limits, **limits))
    return Engine(engine.model.under(deployment), engine.tokenizer)


def mixed_requests(count):
    random = np.random.RandomState(0)
    shared = random.randint(256, size=48).tolist()
    settings = [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.9},
        {"top_k": 5, "repetition_penalty": 1.3},
        {"min_p": 0.05, "frequency_penalty": 0.5, "logit_bias": {97: 2}},
        {"prompt_logprobs": 1, "min_tokens": 3},
    ]
    prompts = [
        shared[: random.choice([0, 0, 48])] + random.randint(256, size=random.randint(1, 40)).tolist()
        for _ in range(count)
    ]
    params = [
        SamplingParams(
            seed=seed, max_tokens=random.randint(20, 90), ignore_eos=seed % 4 > 0, **settings[seed % len(settings)]
        )
        for seed in range(count)
    ]
    return prompts, params


@functools.cache
def each_alone(engine):
    return [complete_all(engine, [prompt], [params])[0] for prompt, params in zip(*mixed_requests(64), strict=True)]


@pytest.mark.parametrize("wide", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_64_requests_give_together_what_they_give_alone(engine, monkeypatch, wide):
    (prompts, params), narrow = mixed_requests(64), engine
    if wide:  # All 64 fit one step.
        engine = with_limits(engine, max_step_tokens=64)
        engine.executor.bucket = lambda tokens: 64  # One program is enough.
    else:
        kv = engine.scheduler.kv
        monkeypatch.setattr(kv, "pools", [PagePool(32, pool.window) for pool in kv.pools])
    preemptions, misses = engine.scheduler.preemptions, engine.counters.expert_misses
    together = complete_all(engine, prompts, params)
    assert engine.scheduler.preemptions > preemptions and engine.counters.expert_misses > misses
    for completion, alone in zip(together, each_alone(narrow), strict=True):
        assert (completion.token_ids, completion.text) == (alone.token_ids, alone.text)
        scores = [[token.logprob for token in each.prompt_tokens or ()] for each in (completion, alone)]
        np.testing.assert_allclose(*scores, atol=1e-4, rtol=0)
    assert engine.scheduler.kv.usage == 0


@pytest.mark.slow
def test_speculation_and_the_prefix_cache_change_no_token(engine, reference):
    prompts, params = mixed_requests(10)
    prompts, params = prompts * 2, params + [SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)] * 10
    speculating = with_limits(engine, speculative_tokens=3, max_num_seqs=4, kv_tokens=256)
    speculating.executor.bucket = lambda tokens: 16  # One program is enough.
    cached = engine.counters.cached_tokens
    plain = token_ids(engine, prompts, params)
    assert engine.counters.cached_tokens > cached
    for caching in (False, True):
        speculating.scheduler.kv.prefix_caching = caching
        assert token_ids(speculating, prompts, params) == plain
        assert (speculating.counters.cached_tokens > 0) == caching
    assert 0 < speculating.counters.accepted_tokens < speculating.counters.drafted_tokens
    assert speculating.scheduler.preemptions > 0
    for prompt, answer in zip(prompts[10:], plain[10:], strict=True):
        assert reference(prompt + answer)[len(prompt) - 1 : -1, :VALID_IDS].argmax(1).tolist() == answer


def test_the_next_turn_reuses_the_pages_of_the_answer(engine):
    params = SamplingParams(max_tokens=50, ignore_eos=True, seed=0)
    prompt = list(range(200, 220))
    (answer,) = token_ids(engine, [prompt], [params])
    cached = engine.counters.cached_tokens
    token_ids(engine, [prompt + answer + [1, 2]], [params])
    assert engine.counters.cached_tokens - cached == 69  # Also from the last page, which is not full.


def test_a_request_larger_than_the_kv_cache_is_refused_at_once(engine):
    small = with_limits(engine, kv_tokens=64)
    with pytest.raises(UserError, match="whole KV cache"):
        small.submit([1] * 60, SamplingParams(max_tokens=5), print)
    assert not small.busy
    assert small.check([1] * 60, SamplingParams()) == 64


def test_an_abort_frees_the_pages_with_a_step_in_flight(engine):
    updates = []
    answer = engine.submit([2] * 10, SamplingParams(ignore_eos=True), updates.append)
    for _ in range(3):
        engine.step()
    assert engine.scheduler.kv.usage > 0
    engine.abort(answer)
    assert engine.scheduler.kv.usage == 0
    engine.step()
    assert len(updates) == 2 and not engine.busy


def test_a_failing_constraint_ends_only_its_own_answer(engine):
    class Failing:
        ready = True

        def poll(self, wait):
            pass

        def fill_mask(self, mask):
            raise UserError("too complex")

    failed, other = [], []
    engine.submit([1], SamplingParams(), failed.append, Failing())
    engine.submit([1], SamplingParams(max_tokens=3, ignore_eos=True), other.append)
    while engine.busy:
        engine.step()
    assert [(update.finish_reason, update.error) for update in failed] == [("error", "too complex")]
    assert [update.finish_reason for update in other] == [None, None, "length"]


def test_an_answer_whose_mask_is_late_sits_steps_out_and_then_goes_on_unchanged(engine):
    class Late:
        ready = True

        def poll(self, wait):
            pass

        def fill_mask(self, mask):
            assert self.ready

        def accept(self, token):
            self.ready = False

    params, constraint = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True), Late()
    late, other = [], []
    engine.submit([1], params, late.append, constraint)
    engine.submit([1], SamplingParams(max_tokens=5, temperature=0, ignore_eos=True), other.append)
    for _ in range(8):
        engine.step()
    assert (len(late), len(other)) == (1, 5)
    constraint.ready = True
    while engine.busy:
        engine.step()
    assert [update.tokens[0].id for update in late] == [update.tokens[0].id for update in other[:2]]
