"""The policies against plain Python, and naming one."""

import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.paging import Usage
from pagedmoe.paging.policies.names import load_policy
from pagedmoe.paging.policies.successors import Successors
from support.policies import top_choices, write_trace

EXPERTS, TOP_K = 8, 2


def padded_usage(logits, bucket):
    ids, padding = top_choices(logits, TOP_K), ((0, bucket - len(logits)), (0, 0))
    sizes = np.bincount(ids.ravel(), minlength=EXPERTS)
    return Usage(np.pad(ids, padding, constant_values=EXPERTS), sizes, np.pad(logits, padding, constant_values=np.nan))


def expected_priority(policy, tokens, stride):
    """`tokens` are logits, newest first."""
    priority = np.zeros(EXPERTS)
    for age, logits in enumerate(tokens):
        vote = policy.recent_vote * policy.decay ** (age // stride)
        for distance, earlier in enumerate(tokens[age + stride :: stride][: policy.horizon]):
            correlation = np.corrcoef(earlier, tokens[age % stride])[0, 1]
            vote += policy.discount**distance * np.exp(policy.sharpness * (correlation - 1))
        priority[top_choices(logits, TOP_K)] += vote
    return priority


def test_successors_votes_as_a_loop_over_its_tokens_does():
    policy, random = Successors(history=12, intake=4, horizon=3, sharpness=2), np.random.default_rng(0)
    observe, priority = jax.jit(policy.observe), jax.jit(policy.priority)
    state, tokens = jax.tree.map(lambda part: part[0], policy.init(1, EXPERTS)), []
    for count in [7, 1, 1, 1, 0, 3, 3, 3, 8, 1, 2, 2, 1, 1, 1, 5, 1]:
        logits = random.normal(5, 3, (count, EXPERTS)).astype(np.float32)
        state = observe(state, padded_usage(logits, bucket=1 if count == 1 else 8))
        tokens = [*logits[::-1][: policy.intake], *tokens][: policy.history]
        expected = expected_priority(policy, tokens, stride=min(max(count, 1), policy.intake))
        np.testing.assert_allclose(priority(state), expected, rtol=1e-5)


def test_a_profile_ranks_by_use_in_decode_steps(tmp_path):
    def choosing(*experts):
        return np.eye(3)[list(experts), None]

    steps = [(choosing(0, 0), False), (choosing(2, 1), True), (choosing(2, 0), True)]
    name = f"static:{write_trace(tmp_path / 'trace', steps, top_k=1)}"
    policy = load_policy(name, 2, 3, 1)
    assert [policy.priority(state).tolist() for state in policy.init(2, 3)] == [[0, 0, 2], [1, 1, 0]]
    with pytest.raises(UserError, match="2 layers of 3 experts, but the model has 2 of 4"):
        load_policy(name, 2, 4, 1)


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The policy in the docs, for a file `mine.py` in the current directory."""
    monkeypatch.chdir(tmp_path)
    yield re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/reference/policies.md").read_text(), re.S
    )[0]
    sys.modules.pop("mine", None)


def test_the_documented_policy_loads_from_the_current_directory(example):
    Path("mine.py").write_text(example)
    policy = load_policy("mine:DecayedCounts", 2, EXPERTS, TOP_K)
    state = policy.observe(np.ones(EXPERTS), padded_usage(np.arange(8.0)[None], bucket=1))
    np.testing.assert_allclose(policy.priority(state), [0.97] * 6 + [1.97] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("fifo", "", "", "use successors, lru, static"),
        ("static:absent", "", "", "Cannot read the routing trace absent"),
        ("yours:DecayedCounts", "", "", "No module named 'yours'"),
        ("mine:Other", "", "", "mine has no class Other"),
        ("mine:DecayedCounts", "def init", "de init", "SyntaxError"),
        ("mine:DecayedCounts", "def priority", "def rank", "lacks priority"),
        ("mine:DecayedCounts", "frozen=True", "", "must be hashable"),
        ("mine:DecayedCounts", "(layers, experts)", "experts", "first axis of 2 layers"),
        ("mine:DecayedCounts", "usage.sizes", "usage.logits", r"like its own, float32\[8\], not float32\[1, 8\]"),
        ("mine:DecayedCounts", "usage.sizes", "usage.size", "AttributeError"),
        ("mine:DecayedCounts", "return state\n", "return state.sum()\n", "each of 8 experts"),
    ],
)
def test_a_wrong_policy_gets_one_line(example, name, old, new, words):
    Path("mine.py").write_text(example.replace(old, new))
    with pytest.raises(UserError, match=words) as raised:
        load_policy(name, 2, EXPERTS, TOP_K)
    assert "\n" not in str(raised.value)
