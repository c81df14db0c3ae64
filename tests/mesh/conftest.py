import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from support.programs import unload_programs

_EIGHT_DEVICES = "import jax; jax.config.update('jax_num_cpu_devices', 8)"


@pytest.fixture(scope="module")
def eight_devices():
    """A process with eight CPU devices. JAX fixes their number when it starts."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=exec, initargs=(_EIGHT_DEVICES,)) as pool:
        yield pool


@pytest.fixture
def on_eight(eight_devices):
    """Calls a function of `support` in that process."""
    yield lambda function, *arguments, **options: eight_devices.submit(function, *arguments, **options).result(600)
    eight_devices.submit(unload_programs).result(600)
