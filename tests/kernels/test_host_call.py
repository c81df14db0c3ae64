import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagedmoe.common.errors import UserError, from_callbacks
from pagedmoe.kernels.native import library
from pagedmoe.kernels.native.host_call import host_call, number
from pagedmoe.models.machine.backends import load_host_functions


class Owner:
    factor = 3


@pytest.fixture(params=["native", "callback"])
def either_way(request, monkeypatch):
    if request.param == "callback":
        monkeypatch.setattr(library, "loaded", lambda: None)
    elif why := load_host_functions():
        pytest.skip(why)


def set_row(owner, out, row, values, nothing):
    assert nothing.shape == (0, 2)
    out[row] = values * owner.factor


def fail(owner, out):
    raise owner.error


def test_a_call_updates_an_array_or_fills_a_new_one(either_way):
    owner, values, nothing = Owner(), jnp.bfloat16([1, 2]), jnp.zeros((0, 2))

    @jax.jit
    def step(rows, values):
        new = host_call(set_row, owner, jax.ShapeDtypeStruct((1, 2), np.float32), 0, values, nothing)
        return rows, host_call(set_row, owner, rows, 1, values, nothing), new

    found = [np.float32(x).tolist() for x in step(jnp.ones((2, 2), jnp.bfloat16), values)]
    assert found == [[[1, 1], [1, 1]], [[1, 1], [3, 6]], [[3, 6]]]


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (UserError("/é/file is gone"), UserError, "^/é/file is gone$"),
        (KeyboardInterrupt(), jax.errors.JaxRuntimeError, "KeyboardInterrupt"),
    ],
)
def test_a_call_that_fails_fails_its_step(either_way, error, raised, message):
    (owner := Owner()).error = error
    with pytest.raises(raised, match=message), from_callbacks():
        jax.jit(lambda x: host_call(fail, owner, x))(jnp.ones(2)).block_until_ready()


def test_only_the_number_of_an_owner_that_is_gone_is_given_again():
    gc.collect()
    kept, dropped = Owner(), Owner()
    numbers = number(kept), number(dropped)
    del dropped
    assert numbers[0] != numbers[1] and (number(kept), number(Owner())) == numbers


ENDLESS_STEP = """
import threading, jax, jax.numpy as jnp
from pagedmoe.kernels.native.host_call import host_call
from pagedmoe.models.machine.backends import load_host_functions

def tell(began, out):
    began.set()

load_host_functions()
began = threading.Event()
turn = lambda _, x: host_call(tell, began, x @ x)
jax.jit(lambda x: jax.lax.fori_loop(0, 2**30, turn, x))(jnp.eye(64))
began.wait()
"""


@pytest.mark.slow
def test_a_process_can_exit_while_a_step_calls_it():
    if why := load_host_functions():
        pytest.skip(why)
    assert subprocess.run([sys.executable, "-P", "-c", ENDLESS_STEP], timeout=300).returncode == 0
