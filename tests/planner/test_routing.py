import numpy as np
import pytest

from pagedmoe.compare.planner.pager import hit_curve
from pagedmoe.compare.planner.routing import GRANITE_LIKE, UNIFORM, Traced, coverage_of
from pagedmoe.models.architecture import MoeSpec
from pagedmoe.models.network.routers import SoftmaxRouter
from pagedmoe.paging.policies.lru import LeastRecentlyUsed
from pagedmoe.paging.trace import read_trace
from support.policies import write_trace

GRANITE = MoeSpec(experts=32, top_k=8, width=0, router=SoftmaxRouter())
LRU = LeastRecentlyUsed()


@pytest.mark.parametrize(("sequences", "tokens"), [(1, 1), (4, 4), (1, 4), (2, 8), (64, 64)])
def test_uniform_routing_needs_what_chance_says(sequences, tokens):
    expected = 32 * (1 - 0.75**tokens)
    assert coverage_of(UNIFORM, GRANITE).needed(sequences, tokens) == pytest.approx(expected, rel=0.01)


def test_granite_like_routing_needs_as_many_experts_as_granite_did():
    """The counts are from eight real answers. Only the overlap of pairs of tokens was fitted."""
    coverage = coverage_of(GRANITE_LIKE, GRANITE)
    assert [coverage.needed(count, count) for count in (4, 8)] == pytest.approx([20.0, 25.8], rel=0.04)
    assert [coverage.needed(1, count) for count in (4, 16, 64)] == pytest.approx([17.6, 26.4, 30.1], rel=0.04)


def test_misses(tmp_path):
    for quota in (8, 20.5):  # No policy can beat chance on uniform routing.
        assert hit_curve(UNIFORM, GRANITE, LRU, quota, 24).misses(8) / 8 == pytest.approx(1 - quota / 32, abs=0.02)
    assert hit_curve(GRANITE_LIKE, GRANITE, LRU, 16, 24).misses(8) / 8 == pytest.approx(0.265, abs=0.04)  # Measured.
    assert hit_curve(GRANITE_LIKE, GRANITE, LRU, 16, 24).misses(32) == 16

    # Two sets of eight experts take turns: 16 slots hold both, and 8 never hold the next.
    steps = [(np.roll(np.arange(32.0), 8 * (step % 2))[None, None], True) for step in range(64)]
    traced = Traced(read_trace(write_trace(tmp_path / "trace", steps, top_k=8)))
    assert [hit_curve(traced, GRANITE, LRU, quota, 1).misses(8) for quota in (16, 8)] == [0, 8]
