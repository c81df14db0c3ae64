import itertools
import json

import numpy as np
import pytest

from pagedmoe.cli.main import main
from pagedmoe.compare.replay.baselines import optimum_misses
from pagedmoe.paging.trace import read_trace
from support.policies import top_choices, write_trace
from support.tiny import write_tiny_model


def replay(capsys, trace, *more):
    assert main(["replay", f"--trace={trace}", "--json", *more]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_a_replay_counts_what_the_engine_counted(tmp_path, capsys):
    folder, trace = write_tiny_model(tmp_path, "mixtral"), tmp_path / "trace"
    flags = ["--dtype=float32", "--prompt=Hi", "--raw", "--max_tokens=24", "--ignore_eos", "--json"]
    assert main(["generate", f"--model={folder}", *flags, "--resident_experts=0.75", f"--routing_trace={trace}"]) == 0
    paging = json.loads(capsys.readouterr().out)["paging"]
    curves = replay(capsys, trace, "--paging_policy=successors", "--resident_experts=0.75")
    assert (curves["decode_steps"], curves["uses"]) == (23, paging["hits"] + paging["misses"])
    assert curves["policies"]["successors"] == [paging["misses"]] != [0]


def test_a_loop_that_defeats_lru(tmp_path, capsys):
    """Experts 1 to 5 of 6 are used in turn, 20 times over, and there are 3 slots."""
    trace = write_trace(tmp_path / "trace", [(np.eye(6)[None, [1 + step % 5]], True) for step in range(100)], top_k=1)
    curves = replay(capsys, trace, "--resident_experts=0.5", f"--output={tmp_path / 'plot.svg'}")
    baselines = curves["baselines"]
    assert curves["policies"]["lru"] == [100]
    assert (baselines["blind placement"], baselines["profiled placement"]) == ([60], [40])
    assert baselines["optimum"][0] <= curves["policies"]["successors"][0] < 60
    assert all(name in (tmp_path / "plot.svg").read_text() for name in [*curves["policies"], *baselines])

    assert main(["replay", f"--trace={trace}", "--resident_experts=0.5"]) == 0
    assert ["lru", "1.000"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def least_misses(steps, quota):
    """Tries every content of the cache after every step."""
    costs = {frozenset(): 0}
    for needed, decoding in steps:
        before, costs = costs, {}
        for cached, cost in before.items():
            cost += decoding * len(needed - cached)
            for kept in map(frozenset, itertools.combinations(cached | needed, min(quota, len(cached | needed)))):
                if needed <= kept or len(needed) > quota:
                    costs[kept] = min(cost, costs.get(kept, cost))
    return min(costs.values())


@pytest.mark.parametrize("seed", range(8))
def test_the_optimum_is_that_of_an_exhaustive_search(tmp_path, seed):
    random = np.random.default_rng(seed)
    steps = [(random.normal(size=(1, random.choice([1, 1, 3]), 6)), random.random() < 0.8) for _ in range(30)]
    sets = [(set(top_choices(logits, 2).ravel()), decoding) for logits, decoding in steps]
    misses = optimum_misses(read_trace(write_trace(tmp_path / "trace", steps, top_k=2)), np.arange(1, 7)[:, None])
    assert misses.tolist() == [least_misses(sets, quota) for quota in range(1, 7)]


@pytest.mark.parametrize(
    ("decoding", "flag", "words"),
    [
        (False, "--json", "no decode steps"),
        (True, "--trace=absent", "Cannot read"),
        (True, "--paging_policy=lru,fifo", "no --paging_policy=fifo"),
        (True, "--resident_experts=0.5,half", "has 'half'"),
        (True, "--resident_experts=0.1", "from 1/6 to 1"),
        (True, "--output=absent/plot.png", "Cannot write the plot"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, capsys, decoding, flag, words):
    monkeypatch.chdir(tmp_path)
    write_trace("trace", [(np.eye(6)[None, :1], decoding)], top_k=1)
    assert main(["replay", "--trace=trace", "--resident_experts=0.5", flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
