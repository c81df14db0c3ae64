"""Makes `wgmma` asynchronous in Pallas's GPU interpreter, which computes it at once and checks none of its races.

A product reads its tiles only when it is awaited, so it is wrong if they were overwritten meanwhile. The run also
fails if threads have written to one of them since the last fence.
"""

import contextlib
from collections import defaultdict, deque
from functools import partial
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu


def _name(allocation_key):
    return np.asarray(allocation_key).tobytes()


def warpgroup_of(thread):
    return int(thread.warpgroup().warpgroup_id)


class Products:
    def __init__(self):
        self.running, self.unfenced, self.missed_fences = defaultdict(deque), defaultdict(set), 0  # By warpgroup.

    def await_products(self, token, place, thread, pending):
        while len(own := self.running[warpgroup_of(thread)]) > pending:
            own.popleft()()
        return token

    @contextlib.contextmanager
    def deferred(self):
        names = "wgmma", "wgmma_accumulator_deref", "commit_smem", "_get", "_swap"
        multiply, read, fence, get, swap = (getattr(gpu_callbacks, name) for name in names)

        def start(**arguments):
            own = warpgroup_of(arguments["thread"])
            if self.unfenced[own] & {_name(arguments[f"{x}_allocation_key_as_array"]) for x in "ab"}:
                self.missed_fences += 1
            copied = jax.tree.map(lambda x: np.array(x) if isinstance(x, jax.Array | np.ndarray) else x, arguments)
            self.running[own].append(partial(multiply, **copied))
            return arguments["token"]

        def await_and_read(**arguments):
            if arguments["wait_n"] is not None:
                self.await_products(None, None, arguments["thread"], arguments["wait_n"])
            return read(**arguments)

        def await_and_get(token, place, thread, key, *rest, **options):
            """As at the end of `pl.run_state`."""
            running = self.running[warpgroup_of(thread)] if thread else ()
            if any(_name(each.keywords["acc_allocation_key_as_array"]) == _name(key) for each in running):
                self.await_products(None, None, thread, 0)
            return get(token, place, thread, key, *rest, **options)

        def clear_and_fence(**arguments):
            self.unfenced[warpgroup_of(arguments["thread"])].clear()
            return fence(**arguments)

        def note_and_swap(token, place, thread, key, *rest, **options):
            self.unfenced[warpgroup_of(thread)].add(_name(key))
            return swap(token, place, thread, key, *rest, **options)

        def wgmma_wait(pending):  # The interpreter skips the primitive, with no method to replace.
            def await_products(_):
                return pending

            plgpu.inline_mgpu()(await_products)()

        replaced = {"wgmma": start, "wgmma_accumulator_deref": await_and_read, "commit_smem": clear_and_fence}
        with (
            mock.patch.multiple(gpu_callbacks, _get=await_and_get, _swap=note_and_swap, **replaced),
            mock.patch.object(plgpu, "wgmma_wait", wgmma_wait),
        ):
            yield
            jax.effects_barrier()
        assert not self.missed_fences, "wgmma read a tile that was written with no fence"
