"""The quantised format read a second way, straight from its description, and checkpoints that hold its weights."""

import re

import ml_dtypes
import numpy as np

from pagedmoe.kernels.formats.quantised.encode import quantise
from support.tiny import write_checkpoint

BF16 = ml_dtypes.bfloat16


def decoded(words, width, bits):
    """float64 [3, F, H]"""
    words, n, rows = words.astype(np.int64), 2 * bits, []
    for group, within in (divmod(row, 32) for row in range(width)):
        code = words[:, group * n + within % n] // 2 ** (within // n * bits) % 2**bits
        word = words[:, -(-width // 32) * n + group]
        if bits == 8:
            zero, scale = 68 + word % 16 * 8, 2.0 ** (word // 2048 - 27) * (1 + word // 16 % 128 / 128)
        else:
            zero, scale = 4 + word % 16 / 2, 2.0 ** (word // 256 - 127) * (1 + word // 16 % 16 / 16)
        rows.append((code - zero) * scale)
    return np.stack(rows, 1).astype(BF16).astype(float)


def rounded(expert, bits):
    return decoded(quantise(expert.astype(BF16), bits), expert.shape[1], bits)


def write_dequantised(folder, config, tensors, bits):
    """For checkpoints with a tensor for each of an expert's matrices, as Mixtral's and Qwen's are."""
    tensors, found = dict(tensors), 0
    for name in list(tensors):
        if match := re.fullmatch(r"(.*\.experts\.\d+)\.(w1|gate_proj)\.weight", name):
            parts = ("w1", "w3", "w2") if match[2] == "w1" else ("gate_proj", "up_proj", "down_proj")
            gate, up, down = (f"{match[1]}.{part}.weight" for part in parts)
            values = rounded(np.stack([tensors[gate], tensors[up], tensors[down].T]), bits).astype(np.float32)
            tensors |= {gate: values[0], up: values[1], down: np.ascontiguousarray(values[2].T)}
            found += 1
    assert found
    return write_checkpoint(folder, config, tensors)
