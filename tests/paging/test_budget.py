import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.common.errors import UserError
from pagedmoe.common.sizes import format_size, parse_size
from pagedmoe.paging.budget import Demand, Limits, plan_memory

GIB = 2**30
QWEN = Demand(layers=48, experts=128, expert_bytes=9 * 2**20, weights=3 * GIB, kv=GIB, scratch=GIB // 2)

demands = st.builds(Demand, st.integers(1, 50), st.integers(2, 130), st.integers(1, 10**7), st.integers(0, 10**9))
limits = st.builds(Limits, st.integers(0, 10**10), st.integers(0, 10**11), st.none() | st.floats(0, 1))


@pytest.mark.parametrize(
    ("text", "size"),
    [("24GiB", 24 * GIB), ("16 GB", 16 * 10**9), ("1.5g", 3 * GIB // 2), ("512Mi", 2**29), ("1000", 1000), ("7B", 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "1,5GB", "24 gigs", "nan", "50%"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(UserError, match="24GiB"):
        parse_size(text)


@given(st.integers(0, 2**45))
def test_a_printed_size_is_enough_and_close(size):
    assert size <= parse_size(format_size(size)) <= size * 1.01


@given(demands, limits)
def test_a_plan_fits_or_the_error_gives_flags_that_do(demand, limits):
    try:
        plan = plan_memory(demand, limits)
    except UserError as error:
        first = dict(reversed(re.findall(r"--(\w+)=([\w.+-]*\w)", str(error).partition("no slot.")[2] or str(error))))
        fraction = float(first["resident_experts"]) if "no slot" in str(error) else limits.resident_experts
        limits = Limits(parse_size(first["device_memory"]), parse_size(first.get("host_memory", "0")), fraction)
        plan = plan_memory(demand, limits)
    assert demand.weights + sum(plan.quotas) * demand.expert_bytes <= limits.device
    assert plan.host_bytes <= limits.host
    assert 1 <= min(plan.quotas) <= max(plan.quotas) <= min(min(plan.quotas) + 1, demand.experts)
    if limits.resident_experts is None and plan.paged:
        assert plan.device_bytes + demand.expert_bytes > limits.device


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        (Limits(4 * GIB, 64 * GIB), "4.00GiB of device memory"),
        (Limits(24 * GIB, 32 * GIB), "32.00GiB of host memory"),
        (Limits(24 * GIB, 64 * GIB, resident_experts=0), "no slot"),
    ],
)
def test_a_refusal_lists_every_size(limits, cause):
    with pytest.raises(UserError, match=cause) as caught:
        plan_memory(QWEN, limits)
    for part in ("weights 3.00GiB", "pool 54.00GiB", "slots", "KV 1.00GiB", "scratch 512.00MiB", "optimiser state"):
        assert part in str(caught.value)


@pytest.mark.parametrize(("device", "host", "is_short"), [(24, 64, False), (4, 64, True), (24, 32, True)])
def test_a_refusal_says_if_no_flag_can_help_on_this_machine(device, host, is_short):
    with pytest.raises(UserError, match="use at least") as caught:
        plan_memory(QWEN, Limits(4 * GIB, 32 * GIB, free=(device * GIB, host * GIB)))
    assert ("on a machine with that much free" in str(caught.value)) == is_short
