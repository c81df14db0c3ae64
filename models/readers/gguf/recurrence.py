"""Gated DeltaNet's tensors, as they were before llama.cpp's converter."""

import numpy as np

from ....kernels.delta_rule.inputs import Sizes
from ..stored import Stored


def restored(stored: Stored, module: str, sizes: Sizes) -> Stored:
    """From a recurrent layer's tensor as the file has it, which names it `module`."""
    shape, keys = stored.shape, sizes.sections[0]
    # The file has the first value head of every key head, then each one's second, and so on.
    places = np.arange(sizes.value_heads).reshape(-1, sizes.key_heads).T.ravel()
    if module == "ssm_norm":
        return stored
    if module == "ssm_out":
        return stored.with_inputs_from(places, sizes.value_size)
    if module == "ssm_a":
        stored = stored.viewed(shape, lambda rates: np.log(-rates))
    unmoved = 2 * keys if module in ("attn_qkv", "ssm_conv1d") else 0
    moved = np.arange(unmoved, shape[0]).reshape(len(places), -1)[places].ravel()
    return stored.taken(shape[0], np.concatenate([np.arange(unmoved), moved]).__getitem__)
