"""Expert Coupling, on routing with planted groups."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.common.errors import UserError
from pagedmoe.models.parallel.layout import contiguous_places
from pagedmoe.models.parallel.placement import fit_placement, imbalance, read_placement, visits
from pagedmoe.models.weights.source import open_model
from support.meshes import write_trace


def routing(scores, top_k, tokens, seed):
    """[1, T, K]: each token takes a row of `scores` [rows, E], and its best experts under noise."""
    random = np.random.RandomState(seed)
    noisy = scores[random.randint(len(scores), size=tokens)] + random.gumbel(size=(tokens, scores.shape[1]))
    return np.argsort(-noisy, 1)[None, :, :top_k]


def test_groups_are_found_and_hold_on_new_tokens():
    groups = np.random.RandomState(0).permutation(32) % 4
    scores = 6.0 * (groups == np.arange(4)[:, None])
    places, new = fit_placement(routing(scores, 4, 2000, 1), 32, 4), routing(scores, 4, 500, 2)
    assert len({(group, place // 8) for group, place in zip(groups, places[0], strict=True)}) == 4
    assert visits(new, places, 4) == pytest.approx(np.mean([len(set(places[0, ids] // 8)) for ids in new[0]]))
    assert visits(new, places, 4) < 1.1 < 2.5 < visits(new, contiguous_places(32, 4)[None], 4)


def test_experts_that_every_token_chooses_are_not_piled_on_one_device():
    ids = routing(8.0 * (np.arange(16) < 4)[None], 4, 1000, 0)
    assert imbalance(ids, contiguous_places(16, 4)[None], 4) > 3.9
    assert imbalance(ids, fit_placement(ids, 16, 4), 4) < 1.05


@given(st.integers(2, 12), st.integers(2, 12), st.integers(0, 1000))
def test_every_expert_has_one_place_and_every_device_its_count(experts, parts, seed):
    parts, scores = min(parts, experts), np.random.RandomState(seed).normal(size=(3, experts))
    places = fit_placement(routing(2 * scores, 2, 50, seed), experts, parts)
    assert sorted(places[0]) == list(contiguous_places(experts, parts))


def test_a_trace_of_another_model_is_refused(tmp_path):
    path = write_trace(tmp_path / "trace", np.zeros((2, 3, 1), int), 6)
    with pytest.raises(UserError, match="2 layers of 6 experts, but the model has 32 of 8"):
        read_placement(path, open_model("mixtral-8x7b").architecture, 2)
