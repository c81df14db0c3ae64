"""Most tests take far longer to compile than to run, so LLVM does not optimise for them. XLA's own passes still run."""

import contextlib
import os
from unittest import mock

import jax
from jax._src import compiler

OFF = "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=FAST_COMPILE"


def users_flags():
    return os.environ.get("XLA_FLAGS", "").replace(OFF, "").strip()


def turn_off():
    """For this process and its children. XLA reads its flags once, on first use."""
    os.environ["XLA_FLAGS"] = f"{OFF} {users_flags()}"


@contextlib.contextmanager
def turned_on():
    """Programs are compiled as they are for a user. LLVM may then round a fused expression in its own way."""
    get = compiler.get_compile_options
    jax.devices()  # XLA must have read the flags that hold outside.

    def optimising(*arguments, **options):
        result = get(*arguments, **options)
        result.executable_build_options.debug_options.xla_backend_optimization_level = 3
        result.env_option_overrides = [*result.env_option_overrides, ("xla_cpu_opt_preset", "CPU_OPT_PRESET_DEFAULT")]
        return result

    with (
        mock.patch.object(compiler, "get_compile_options", optimising),
        mock.patch.dict(os.environ, XLA_FLAGS=users_flags()),  # The keys of cached programs hold them.
    ):
        jax.clear_caches()
        yield
    jax.clear_caches()
