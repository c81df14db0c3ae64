import os

import psutil
import pytest

from pagedmoe.common.child import ChildError, call_in_child, iterate_in_child
from pagedmoe.common.errors import UserError
from support.children import count_then


def test_a_call_has_its_own_process_and_environment():
    assert call_in_child(os.getenv, "ONLY_THERE", time_limit=60, environment={"ONLY_THERE": "1"}) == "1"
    assert "ONLY_THERE" not in os.environ


@pytest.mark.parametrize(
    ("ending", "error", "message"),
    [("crash", ChildError, "signal 11"), ("bug", ChildError, "KeyError: 'why'"), ("mistake", UserError, "^why$")],
)
def test_what_came_before_a_failure_is_kept(ending, error, message):
    items = iterate_in_child(count_then, ending, time_limit=60)
    child = next(items)
    with pytest.raises(error, match=message) as caught:
        next(items)
    assert error is UserError or ("last words" in caught.value.log and not caught.value.timed_out)
    assert not psutil.pid_exists(child)


def test_a_child_that_hangs_is_ended():
    children = []
    with pytest.raises(ChildError, match="did not finish") as caught:
        children.extend(iterate_in_child(count_then, "hang", time_limit=2))
    assert caught.value.timed_out and not any(map(psutil.pid_exists, children))


def test_a_child_ends_when_its_items_are_no_longer_wanted():
    items = iterate_in_child(count_then, "hang", time_limit=60)
    child = next(items)
    items.close()
    assert not psutil.pid_exists(child)
