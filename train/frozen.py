"""The model as a training step's passes read it."""

from functools import partial
from typing import Any, NamedTuple

import jax

from ..models.machine.device import compile_program
from ..models.model import Model
from ..models.network.decoder import Decoder
from ..models.parallel.spreading import cut_by
from ..paging.store import PagedExperts
from ..paging.stream.training import ExpertStream, copy_kept, stream_of


class Frozen(NamedTuple):
    decoder: Decoder
    stream: ExpertStream | None

    @property
    def specs(self) -> Any:
        """For `Layout.run`."""
        return Frozen._make([self.decoder.specs, self.decoder.layout.named_spec("pager")])


def freeze(model: Model, described: bool = False) -> Frozen:
    """Copies the experts that a paged model keeps on its devices, unless it is only to be `described`."""
    store, kept = model.experts, None
    if isinstance(store, PagedExperts):
        own = model.layout.named_spec("pager")
        sharding = cut_by(model.memories.device, own)
        copy: Any = model.layout.run(partial(copy_kept, plan=model.plan, backend=model.backend), own, own)
        if described:
            kept = jax.tree.map(lambda array: array.update(sharding=sharding), jax.eval_shape(copy, store))
        else:
            kept = compile_program(jax.jit(copy, out_shardings=sharding).lower(store), model.backend)(store)
    return Frozen(model.decoder, store and stream_of(store, model.plan, kept))
