"""A small model of XLA's allocator for a GPU's memory and for pinned memory (BFC), and an engine that runs on it.

The rules, from `xla/tsl/framework/bfc_allocator.cc`: a request takes the smallest free chunk that holds it, which is
split unless the rest is both under 128 MiB and smaller than the request. Free neighbours within a region are joined.
Nothing is ever moved. An allocator that may grow takes regions of a size that doubles, up to its limit.
"""

import dataclasses
import math
import weakref
from types import SimpleNamespace

import jax

from pagedmoe.models.model import tree_bytes
from pagedmoe.serve.memory import parking
from pagedmoe.serve.step.programs import Programs

MIB, GIB = 2**20, 2**30
TEMPORARY_SHARE = 0.8  # Of the planned scratch, that a step takes. Its temporaries are one piece.


@dataclasses.dataclass(eq=False)
class Chunk:
    region: int
    size: int
    used: bool = False


class Allocator:
    def __init__(self, limit, grows=False):
        self.limit, self.held, self.chunks = limit, 0, []
        self._next_region = min(2 * MIB, limit) if grows else limit

    def allocate(self, size):
        size = max(-(-size // 256) * 256, 256)
        fitting = [chunk for chunk in self.chunks if not chunk.used and chunk.size >= size]
        chunk = min(fitting, key=lambda chunk: chunk.size) if fitting else self._extend(size)
        if chunk.size - size >= min(size, 128 * MIB):
            self.chunks.insert(self.chunks.index(chunk) + 1, Chunk(chunk.region, chunk.size - size))
            chunk.size = size
        chunk.used = True
        return chunk

    def free(self, chunk):
        chunk.used, place = False, self.chunks.index(chunk)
        for left in (place, place - 1):
            pair = self.chunks[left : left + 2] if left >= 0 else []
            if len(pair) == 2 and pair[0].region == pair[1].region and not (pair[0].used or pair[1].used):
                pair[0].size += self.chunks.pop(left + 1).size

    def _extend(self, size):
        if size > self.limit - self.held:
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {size} bytes")
        doublings = max(math.ceil(math.log2(size / self._next_region)), 0)
        region = min(self._next_region << doublings, self.limit - self.held)
        self._next_region <<= max(doublings, 1)
        self.held += region
        self.chunks.append(Chunk(self.held, region))
        return self.chunks[-1]


class Buffer:
    """Stands for an array on the device. As JAX's do, it frees its memory when it is deleted or dropped."""

    def __init__(self, allocator, size):
        self.allocator, self.size = allocator, size
        self.delete = weakref.finalize(self, allocator.free, allocator.allocate(size))
        self.delete.atexit = False

    def block_until_ready(self):
        return self


def load_weights(allocator, model):
    """As `assemble` does: each array, and beside it the piece that is on its way in."""
    arrays, piece = [], None
    for spec in jax.tree.leaves((model.decoder, None if model.plan.paged else model.experts)):
        arrays.append(Buffer(allocator, tree_bytes(spec)))
        piece = Buffer(allocator, min(tree_bytes(spec), 16 * MIB))
    del piece
    return arrays


def run_on(allocator, monkeypatch):
    """Until the test ends, the engine's programs compute nothing, and take their memory from `allocator`."""

    def like(specs):
        return jax.tree.map(lambda spec: Buffer(allocator, tree_bytes(spec)), specs)

    def compile_step(self, bucket, mode):
        model = self.model
        Buffer(allocator, max(map(tree_bytes, jax.tree.leaves(model.decoder))))  # The autotuner's copy of an operand.

        def step(decoder, experts, bank, state, inputs):
            arguments = like(inputs)
            output = Buffer(allocator, MIB // 4)
            hidden = Buffer(allocator, 2 * self.limits.max_step_tokens * model.architecture.hidden)
            held = tree_bytes((self.state_spec.sampler, inputs)) + output.size + 2 * hidden.size
            Buffer(allocator, int(TEMPORARY_SHARE * model.plan.demand.scratch) - held)
            del arguments
            return state, output, hidden

        return step

    def parcel(self, kind):
        return Buffer(allocator, self.parcel_pages(kind) * self.page_bytes(kind))

    def parked(buffer):
        buffer.delete()
        return SimpleNamespace(restore=lambda size=buffer.size: Buffer(allocator, size))

    programs = {
        "step": compile_step,
        "new_sampler": lambda self: lambda: like(self.state_spec.sampler),
        "new_kv": lambda self: lambda: like(self.state_spec.caches.kv),
        "new_slots": lambda self, first: lambda *_: like(self.state_spec.caches.experts),
        "page_reading": lambda self, kind: lambda *_: parcel(self, kind),
        "page_writing": lambda self, kind: lambda cache, *_: cache,
        "scoring": lambda self: None,
        "lane_loading": lambda self: None,
    }
    for name, function in programs.items():
        function.__name__ = name
        monkeypatch.setattr(Programs, f"compile_{name}", function)
    monkeypatch.setattr(parking, "Parked", parked)
