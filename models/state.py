"""What a mixer remembers of each sequence between steps: pages of tokens, or a block of fixed size."""

from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from ..kernels.backend import Backend
from ..kernels.paged_attention import cache_width, page_size

MARKS = 4  # The most places in a prompt at which its blocks are kept for the prefix cache.

_TOKENS_FOR_A_BLOCK = 2048  # A block of Qwen3.5 has the bytes of the pages of 2,400 to 6,400 tokens.


class Load(NamedTuple):
    """What the caches of one rank must hold."""

    tokens: int  # In any mix of...
    sequences: int  # ...so many sequences...
    length: int  # ...of at most this length.
    step_tokens: int
    drafts: int  # For each sequence in a step.
    page_size: int


class Pages(NamedTuple):
    """Rows for each token, in pages that sequences take from a pool."""

    rows: int
    width: int
    window: int | None  # Only so many of a sequence's latest tokens are needed.
    head_size: int = 1  # Padding adds a multiple of it to the width.

    def needed(self, load: Load) -> int:
        whole = -(-load.tokens // load.page_size)
        if self.window is None:
            return whole
        each = -(-self.window // load.page_size) + 2
        return min(whole, load.sequences * each + load.step_tokens // load.page_size)

    def table_width(self, load: Load) -> int:
        return -(-load.length // load.page_size)

    def page_shape(self, backend: Backend) -> tuple[int, int, int]:
        return self.rows, page_size(backend), cache_width(self.width, self.head_size, backend)

    def describe(self, layers: int, count: int, kv_dtype: DTypeLike, backend: Backend) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((layers, count, *self.page_shape(backend)), backend.storage_dtype(kv_dtype))


class Blocks(NamedTuple):
    """A float32 block for each running sequence, and one for each draft. The others keep prefixes' states."""

    shape: tuple[int, int, int]

    def needed(self, load: Load) -> int:
        """They grow with the pages, from what one conversation keeps to what all that can run would."""
        one = MARKS + 3 + load.drafts
        return min(one + load.tokens // min(_TOKENS_FOR_A_BLOCK, max(load.length // 2, 1)), one * load.sequences)

    def table_width(self, load: Load) -> int:
        """Of a row as `delta_rule.arrange` reads it."""
        return 1 + 2 * (1 + max(MARKS, load.drafts))

    def describe(self, layers: int, count: int, kv_dtype: DTypeLike, backend: Backend) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((layers, count, *self.shape), np.float32)
