"""Runs the kernels of `kernels/gpu/threads.py` on a CPU, as Pallas's interpreter has no threads within a warpgroup.

All threads of the grid go through the kernel's jaxpr in step, as the elements of NumPy arrays. A run fails on a race,
an index out of range, a read of what nothing wrote, and a barrier or a shuffle that only some of its threads reach.
"""

import contextlib
import inspect
import math
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from pagedmoe.kernels.gpu import threads

_NOBODY, _MANY = -1, -2
_OPS = {
    **{name: getattr(np, name) for name in ("add", "exp", "square")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "max": np.maximum, "min": np.minimum},
    **{
        "eq": np.equal,
        "ne": np.not_equal,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
    },
    "rem": np.fmod,
    "div": lambda a, b: a / b,  # Its result's type then truncates an integer.
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "convert_element_type": lambda x: x,
}


class _Memory:
    """An array, with who last wrote and read each value and between which barriers. Shared memory has one per block."""

    def __init__(self, values, blocks=None, written=True):
        self.shape, self.shared = values.shape, blocks is not None
        self.values = np.tile(values.ravel(), blocks or 1)
        self.written = np.full(self.values.size, written)
        self.writers, self.readers = (np.full((2, self.values.size), _NOBODY) for _ in range(2))

    @classmethod
    def blank(cls, like, blocks=None):
        poison = np.nan if jnp.issubdtype(like.dtype, jnp.floating) else np.iinfo(like.dtype).min
        return cls(np.full(like.shape, poison, like.dtype), blocks, written=False)


class _Grid:
    def __init__(self, blocks, size):
        self.size, self.thread = size, np.arange(blocks * size)
        self.block = self.thread // size
        self.phase = self.block << 32  # Unlike in any other block.

    def run(self, jaxpr, arguments, active):
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

        def read(var):
            return np.asarray(var.val, var.aval.dtype) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
            if name in _OPS:
                results = [np.asarray(_OPS[name](*inputs)).astype(eqn.outvars[0].aval.dtype)]
            else:
                results = getattr(self, f"_{name}")(active, *inputs, **eqn.params)
            values.update(zip(eqn.outvars, results, strict=False))
        return list(map(read, jaxpr.outvars))

    def _new_ref(self, active, memory, **_):
        return [memory]

    def _axis_index(self, active, **_):
        return [self.block.astype(np.int32)]

    def _jit(self, active, *inputs, jaxpr, **_):
        return self.run(jaxpr, inputs, active)

    def _cond(self, active, which, *inputs, branches, **_):
        taken = [
            (own, self.run(x, inputs, own)) for i, x in enumerate(branches) if (own := active & (which == i)).any()
        ]
        return [np.where(taken[0][0], *pair) for pair in zip(taken[0][1], taken[-1][1], strict=True)]

    def _scan(self, active, *inputs, jaxpr, length, **_):
        constants = len(inputs) - len(jaxpr.outvars)
        carry = inputs[constants:]
        for _ in range(length):
            carry = self.run(jaxpr, [*inputs[:constants], *carry], active)
        return carry

    def _while(self, active, *inputs, cond_jaxpr, body_jaxpr, cond_nconsts, body_nconsts):
        constants = cond_nconsts + body_nconsts
        of_condition, of_body, carry = inputs[:cond_nconsts], inputs[cond_nconsts:constants], inputs[constants:]
        while (active := active & self.run(cond_jaxpr, [*of_condition, *carry], active)[0]).any():
            after = self.run(body_jaxpr, [*of_body, *carry], active)
            carry = [np.where(active, *pair) for pair in zip(after, carry, strict=True)]
        return carry

    def _get(self, active, memory, *indices, tree, **_):
        return [self._read(active, memory, _scalars_in(tree.unflatten(indices)))]

    def _swap(self, active, memory, value, *indices, tree, **_):
        places = self._places(active, memory, _scalars_in(tree.unflatten(indices)))
        self._check(active, memory.writers[:, places], "two threads write one value")
        self._check(active, memory.readers[:, places], "a thread writes what another reads")
        assert len(np.unique(places)) == len(places), "RACE: two threads write one value at once"
        memory.values[places], memory.written[places] = np.broadcast_to(value, active.shape)[active], True
        memory.writers[:, places] = self.thread[active], self.phase[active]
        return [None]

    def _inline_mgpu(self, active, *inputs, mgpu_fn, flat_ret_ty, pytree_ref_transforms, **_):
        match mgpu_fn.__name__:
            case "number":
                return [(self.thread % self.size).astype(np.int32)]
            case "block_barrier":
                assert _together(active, self.size), "only some of a block's threads reach a barrier"
                self.phase = self.phase + active
                return []
            case "shuffle":
                assert _together(active, threads.LANES), "only some of a warp's lanes reach a shuffle"
                distance = inspect.getclosurevars(mgpu_fn).nonlocals["distance"]
                return [np.broadcast_to(inputs[0], active.shape)[self.thread ^ distance]]
            case "fused":
                return [np.float32(np.float64(inputs[0]) * inputs[1] + inputs[2])]
            case "bitcast":
                return [inputs[0].view(flat_ret_ty[0].dtype)]
        memory, first = inputs[:2]
        row = _scalars_in(pytree_ref_transforms.unflatten(inputs[2:])[0])
        count = 16 // memory.values.itemsize
        assert not (self._places(active, memory, [*row, first]) % count).any(), "a wide load is not aligned"
        values = np.stack([self._read(active, memory, [*row, first + at]) for at in range(count)], 1)
        return list((values.view(np.int32) if mgpu_fn.__name__ == "load_bytes" else values.astype(np.float32)).T)

    def _read(self, active, memory, indices):
        places, out = self._places(active, memory, indices), np.zeros(active.shape, memory.values.dtype)
        assert memory.written[places].all(), "a thread reads what nothing wrote"
        self._check(active, memory.writers[:, places], "a thread reads what another writes")
        own, crowded = self.thread[active], self._clashes(active, memory.readers[:, places])
        memory.readers[:, places] = own, self.phase[active]
        memory.readers[0, places[crowded | (memory.readers[0, places] != own)]] = _MANY
        out[active] = memory.values[places]
        return out

    def _places(self, active, memory, indices):
        own = [np.broadcast_to(index, active.shape)[active] for index in indices]
        return np.ravel_multi_index(own, memory.shape) + memory.shared * self.block[active] * math.prod(memory.shape)

    def _clashes(self, active, earlier):
        (who, when), now = earlier, self.phase[active]
        return (who != _NOBODY) & (who != self.thread[active]) & ((when == now) | (when >> 32 != now >> 32))

    def _check(self, active, earlier, fault):
        assert not self._clashes(active, earlier).any(), f"RACE: {fault}"


def _scalars_in(indexers):
    return [index for indexer in indexers for index in indexer.indices if not hasattr(index, "stride")]


def _together(active, size):
    groups = active.reshape(-1, size)
    return (groups == groups[:, :1]).all()


def _kernel(body, out_type, scratch_types, grid, num_threads, **_):
    def call(inputs, refs):
        given, given_tree = jax.tree.flatten((inputs, jax.tree.map(lambda ref: ref[...], refs)))
        shared, first_updated = jax.tree.leaves(scratch_types), len(jax.tree.leaves(inputs))
        tree = jax.tree.structure((*given_tree.unflatten(given), *out_type, *scratch_types))
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*given, *out_type, *shared)]
        trace = jax.make_jaxpr(lambda *x: body(*tree.unflatten(map(jax.new_ref, x))), axis_env=[("block", grid[0])])
        jaxpr, results = trace(*shapes), slice(first_updated, len(given) + len(out_type))

        def run(*arrays):
            memories = [_Memory(np.asarray(array)) for array in arrays] + [_Memory.blank(x) for x in out_type]
            memories += [_Memory.blank(x, grid[0]) for x in shared]
            machine = _Grid(grid[0], num_threads * threads.WARPGROUP)
            with np.errstate(all="ignore"):
                machine.run(jaxpr, memories, machine.thread >= 0)
            return [memory.values.reshape(memory.shape) for memory in memories[results]]

        made = jax.pure_callback(run, shapes[results], *given)
        for ref, values in zip(jax.tree.leaves(refs), made, strict=False):
            ref[...] = values
        return made[len(given) - first_updated :]

    return call


@contextlib.contextmanager
def in_step():
    """In an ordinary kernel, the interpreter's one thread takes all of a warpgroup's items."""
    pallas = SimpleNamespace(**vars(plgpu) | {"kernel": _kernel, "SMEM": jax.ShapeDtypeStruct})
    with mock.patch.multiple(threads, plgpu=pallas, across_warpgroup=lambda count, visit: pl.loop(0, count)(visit)):
        yield
