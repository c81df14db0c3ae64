"""A drafting layer that llama.cpp's converter has put into a file of its own, `mtp-*.gguf`."""

import logging
import os
from collections.abc import Callable
from typing import NamedTuple

from ....common.errors import UserError
from .description import Description, describe
from .places import Shards

_log = logging.getLogger(__name__)


class DraftingFile(NamedTuple):
    shards: Shards
    whole: Description  # The model's, with this layer's tensors.


def find_drafting_file(
    shards: Shards, model: Description, layer: int, check: Callable[[Description], object]
) -> DraftingFile | None:
    """If the model lacks that `layer`, the first file beside it with one that passes `check`.

    The file's copies of the embedding and the head are left out.
    """
    of_every_drafter = f"blk.{layer}.nextn.enorm.weight"
    for origin in () if of_every_drafter in model.tensors else shards.drafting_files():
        try:
            candidate = shards.beside(origin)
            own = {
                name: tensor._replace(shard=os.path.abspath(candidate.folder / tensor.shard))
                for name, tensor in describe(candidate).tensors.items()
                if name.startswith(f"blk.{layer}.")
            }
            if of_every_drafter not in own:
                raise UserError(f"it has none for a model of {layer} layers")
            check(whole := model._replace(tensors={**model.tensors, **own}))
        except UserError as error:
            _log.warning("Cannot take the drafting layer from %s: %s", origin, error)
        else:
            _log.info("The drafting layer is in %s", origin)
            return DraftingFile(candidate, whole)
    return None
