"""Calls from a CPU's compiled step into Python, which leave the step fit to be stored.

JAX's callbacks point into one process, so a step that has any is traced and compiled at every start. These name a
function and the number of an object instead, and another process finds its own.
"""

import atexit
import ctypes
import functools
import itertools
import json
import math
import pkgutil
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from . import library

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbering = threading.Lock()


def host_call(function: Callable[..., None], owner: Any, out: jax.Array | jax.ShapeDtypeStruct, *given: Any) -> Any:
    """`out` after `function(owner, out, *given)` on NumPy's views of them. It is a new array if it is only described.

    The function must stand at the top of its module.
    """
    like, given = jax.ShapeDtypeStruct(out.shape, out.dtype), tuple(map(jnp.asarray, given))
    operands, aliases = (given, {}) if isinstance(out, jax.ShapeDtypeStruct) else ((*given, out), {len(given): 0})
    if library.loaded() is None:

        def callback(_: Any, *arrays: Any) -> None:
            function(owner, *map(np.asarray, arrays[: 1 + len(given)]))

        return buffer_callback(callback, like, input_output_aliases=aliases)(*operands)
    name, arrays = f"{function.__module__}:{function.__name__}", [(x.shape, x.dtype.name) for x in (like, *given)]
    call = json.dumps([name, number(owner), arrays])
    return jax.ffi.ffi_call("pagedmoe_host_call", like, input_output_aliases=aliases)(*operands, call=call)


def number(owner: Any) -> int:
    """Readies `owner` for the calls that name this number: the least that is free, so the same at each start."""
    with _numbering:
        if loaded := library.loaded():
            loaded.pagedmoe_answer_with(_answer)
        own = (known for known, its in _owners.items() if its is owner)
        found = next(itertools.chain(own, (free for free in itertools.count() if free not in _owners)))
        _owners[found] = owner
        return found


@atexit.register
def _stop_answering() -> None:
    """A step may still be running, and a call into an interpreter that is shutting down would crash the process."""
    if loaded := library.loaded():
        loaded.pagedmoe_stop_answering()


@ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p, ctypes.c_int64
)
def _answer(call: int, length: int, addresses: Any, failure: int, room: int) -> None:
    cause = ""
    try:
        function, owner, arrays = _parse(ctypes.string_at(call, length))
        function(_owners[owner], *map(_view, arrays, addresses[: len(arrays)]))
    except BaseException:
        cause = traceback.format_exc()
    text = cause.encode(errors="backslashreplace")[1 - room :] + b"\0"
    ctypes.memmove(failure, text, len(text))


@functools.cache
def _parse(call: bytes) -> tuple[Callable[..., None], int, list[Any]]:
    name, owner, arrays = json.loads(call)
    return pkgutil.resolve_name(name), owner, arrays


def _view(array: tuple[list[int], str], address: int | None) -> np.ndarray:
    shape, dtype = array[0], np.dtype(array[1])
    return np.ndarray(shape, dtype, (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address or 0))
