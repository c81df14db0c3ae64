"""Stand-ins for what Pallas's GPU interpreter lacks: `mma.sync`, and the instructions of `kernels/gpu/inline.py`.

A `cp.async` fills its tile with NaN when it starts and lands only when its group is awaited. So a kernel gives NaN if
it reads a tile too early, or refills one that it still needs.
"""

import contextlib
import inspect
from collections import defaultdict, deque
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret
from jax.experimental.pallas import mosaic_gpu as plgpu

from pagedmoe.kernels.gpu import scalars
from pagedmoe.kernels.gpu.pipeline import MMA_DEPTH
from support.gpu_wgmma import Products, warpgroup_of


class _Copies:
    def __init__(self):
        self.open, self.groups = defaultdict(list), defaultdict(deque)  # By warpgroup.

    def cp_async(self, token, place, thread, source, tile, rows=None):
        _, values = gpu_callbacks._get(token, place, thread, *source)
        if rows is not None:
            values = np.concatenate([values, np.zeros_like(values[:1])])[np.asarray(rows)]
        write = partial(gpu_callbacks._swap, token, place, thread, *jax.tree.map(np.array, tile), mask=None)
        # All ones are NaN as a scale, and the largest size as fp8.
        write(np.full_like(values, np.iinfo(values.dtype).max if values.dtype.kind == "u" else np.nan))
        self.open[warpgroup_of(thread)].append(partial(write, np.array(values)))
        return token

    def commit_group(self, token, place, thread):
        self.groups[warpgroup_of(thread)].append(self.open.pop(warpgroup_of(thread), []))
        return token

    def wait_group(self, token, place, thread, pending):
        while len(own := self.groups[warpgroup_of(thread)]) > pending:
            for land in own.popleft():
                land()
        return token


def _plain_dot(total, a, b):
    """In the instruction's order, so that the depth of a kernel's step changes no bit."""
    for first in range(0, len(b), MMA_DEPTH):
        own = slice(first, first + MMA_DEPTH)
        total += jnp.dot(a[:, own], b[own], preferred_element_type=jnp.float32)
    return total


def picked_bytes(words, constant, selector, layout=None):
    """PTX's `prmt`."""
    sources = [words >> 8 * byte & 255 for byte in range(4)] + [constant >> 8 * byte & 255 for byte in range(4)]
    return sum(sources[selector >> 4 * place & 15] << 8 * place for place in range(4))


@contextlib.contextmanager
def stand_ins():
    copies, products = _Copies(), Products()

    def interpret(self, eqn, token, get_values):
        function, values, count = eqn.params["mgpu_fn"], get_values(), eqn.params["pytree_args"].num_leaves
        if function.__name__ in ("barrier", "rename_registers"):  # The interpreter has no warps and no registers.
            return token, values
        if function.__name__ == "bitcast":
            return token, [values[0].view(eqn.outvars[0].aval.dtype)]
        if function.__name__ == "shift_registers":
            right, pairs = inspect.getclosurevars(function).nonlocals["right"], values[0].view(jnp.uint32)
            return token, [(pairs >> right if right > 0 else pairs << -right).view(jnp.uint16)]
        if function.__name__ == "permute":
            given = inspect.getclosurevars(function).nonlocals
            return token, [picked_bytes(values[0], given["constant"], given["selector"])]
        transforms = eqn.params["pytree_ref_transforms"].unflatten(values[count:])
        arguments = [
            value if its is None else jaxpr_interpret.resolve_ref(variable.aval, value, its)
            for variable, value, its in zip(eqn.invars, values, transforms, strict=False)
        ]
        if function.__name__ in ("wait_group", "await_products"):
            arguments = [cell.cell_contents for cell in function.__closure__]
        action = gpu_callbacks.fail_on_exception(
            getattr(products if function.__name__ == "await_products" else copies, function.__name__)
        )
        place = self.mesh_location, self.thread
        return callback.io_callback(action, gpu_callbacks.TOKEN_SHAPE_DTYPE, token, *place, *arguments), []

    with (
        mock.patch.object(jaxpr_interpret.JaxprInterpreter, "_interpret_inline_mgpu_p", interpret),
        mock.patch.object(plgpu, "mma", _plain_dot),
        mock.patch.object(scalars, "store_in_tile", lambda tile, *place: tile.__setitem__(place[:2], place[2])),
        products.deferred(),
    ):
        yield
