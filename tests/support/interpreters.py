"""What both of Pallas's interpreters need to run inside a whole step, and to run sooner."""

import contextlib
from unittest import mock

import numpy as np
from jax._src import callback
from jax._src.interpreters import mlir


@contextlib.contextmanager
def with_host_operands():
    """When it infers the memory kinds of results, JAX forgets the token of an interpreter's ordered callbacks."""
    lower = mlir.lower_jaxpr_to_fun

    def lower_with_effects(context, name, jaxpr, ordered, **options):
        if ordered:
            options["propagated_out_mem_kinds"] = None
        return lower(context, name, jaxpr, ordered, **options)

    with mock.patch.object(mlir, "lower_jaxpr_to_fun", lower_with_effects):
        yield


def with_numpy_callbacks():
    """An interpreter calls back for each load and store. JAX would first make a device array of every argument."""

    def call(*arguments, callback, **_):
        return [np.asarray(result) for result in callback(*map(np.array, arguments))]

    return mock.patch.object(callback, "io_callback_impl", call)
