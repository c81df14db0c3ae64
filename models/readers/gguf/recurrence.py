"""Gated DeltaNet's tensors, as they were before llama.cpp's converter."""

from collections.abc import Callable, Container

import numpy as np

from ....kernels.delta_rule.inputs import Sizes
from ..stored import Shape, Stored

# Newer files hold two matrices that read the same input as one.
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def restored(
    find: Callable[[str, Shape], Stored], names: Container[str], name: str, shape: Shape, sizes: Sizes
) -> Stored:
    """The tensor `name` of a recurrent layer, from a file with these `names`."""
    module, (keys, _, values) = name.split(".")[2], sizes.sections
    rows = {
        "attn_qkv": sizes.channels,
        "attn_gate": values,
        "ssm_beta": sizes.value_heads,
        "ssm_alpha": sizes.value_heads,
    }
    for joined, (first, second) in _JOINED.items():
        if module in (first, second) and (whole := name.replace(module, joined)) in names:
            stored = find(whole, (rows[first] + rows[second], shape[1])).part(
                rows[first] * (module == second), shape[0]
            )
            break
    else:
        stored = find(name, shape)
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
