"""The choice of split and of mode, with no device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.models.parallel.layout import Layout
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.reuse import ExpertReuse
from pagedmoe.serve.memory.paging_mode import ModeSwitch, bucket_modes
from pagedmoe.serve.memory.split_controller import Costs, Split, SplitController
from pagedmoe.serve.schedule.kv import KvManager
from pagedmoe.serve.schedule.pages import PagePool
from pagedmoe.serve.schedule.scheduler import Scheduler

SPLITS = [Split(1024, 24), Split(4096, 20), Split(16384, 8)]

GRANITE = open_model("granite-3.1-1b-a400m").architecture  # A token chooses 8 of 32 experts.


def new_controller():
    scheduler = Scheduler(KvManager([PagePool(1024)], 16), 64, 512)
    return SplitController(SPLITS, Costs(1.0, 0.01, 0.1), ExpertReuse(1, 32, 8), scheduler), scheduler


def settled(controller, split=0):
    for _ in range(16):
        split = controller.choose(split)
    return split


# With uniform routing, the misses for a token at each split are:
#   16 jobs of 200: 1.4, 0.7, 1.5      16 of 1,000: too small, 2.3, 1.6      16 of 3,000: too small, 3.0, 3.7
@pytest.mark.parametrize(("jobs", "length", "split"), [(1, 200, 0), (16, 200, 1), (16, 1000, 2), (16, 3000, 1)])
@pytest.mark.parametrize("start", [1, 2])
def test_kv_grows_only_as_far_as_it_pays(jobs, length, split, start):
    controller, scheduler = new_controller()
    for _ in range(jobs):
        scheduler.add([0] * length, length + 100)
    assert settled(controller, start) == split


def test_a_move_is_wanted_twice_unless_a_job_needs_it():
    controller, scheduler = new_controller()
    scheduler.add([0] * 10, 100)
    assert [controller.choose(2) for _ in range(8)] == [2] * 7 + [0]
    scheduler.add([0] * 5000, 5001)
    assert controller.choose(0) == 2


def test_conversations_that_return_count_as_kv_demand():
    controller, scheduler = new_controller()
    for turn in range(6):
        for user in range(2):
            job = scheduler.add([user] * (900 + 10 * turn), 1000)
            controller.arrived(job)
            controller.observe(np.zeros((1, 32), int), 1, decoding=False)
            controller.ended(job)
            scheduler.remove(job)
    scheduler.add([0] * 900, 1000)
    assert settled(controller) == 1


@given(st.integers(2, 7), st.integers(1, 8))
def test_reuse_distances_predict_lru_on_a_cycle(cycle, slots):
    reuse = ExpertReuse(1, 8, 1)
    for step in range(600):
        reuse.observe(np.eye(8, dtype=int)[None, step % cycle])
    assert reuse.misses(1, slots) == pytest.approx(float(slots < cycle), abs=0.01)


def test_the_mode_has_hysteresis():
    switch, modes = ModeSwitch("auto", Layout(GRANITE)), []
    for share in (0.8, 1.0, 0.8, 0.5):
        for _ in range(20):
            switch.observe(16, share)
        modes.append(switch.choose(16))
    assert modes == ["cache", "stream", "stream", "cache"]
    assert (switch.choose(1), switch.choose(512)) == ("cache", "stream")


def test_an_expert_counts_the_tokens_of_every_rank_that_sends_to_it():
    assert bucket_modes("auto", 64, Layout(GRANITE)) == ("cache", "stream")
    assert bucket_modes("auto", 64, Layout(GRANITE, MeshShape(expert=4))) == ("stream",)
