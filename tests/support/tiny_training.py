"""What the PEFT fixtures were recorded on. Their script uses this too, so it imports no JAX."""

import zlib

import numpy as np

RANK, EXPERT_RANK, ALPHA = 2, 3, 3.0
LEARNING_RATE, WEIGHT_DECAY, MAX_GRAD_NORM, STEPS = 0.01, 0.5, 0.25, 4
ROUTER_LOSS = 0.125
LENGTH = 48

# Rows of examples, each its tokens and how many at its end are targets. The rows have 1 and 31 targets.
_TOKENS = np.random.RandomState(1).randint(272, size=(3, LENGTH))
ROWS = [[(_TOKENS[0, :9], 1)], [(_TOKENS[1, :27], 20), (_TOKENS[2, :18], 11)]]


def seeded_factors(layer, name, a_shape, b_shape):
    """Neither is zero, which would hide the other's gradient."""
    random = np.random.RandomState(zlib.crc32(f"{layer}.{name}".encode()))
    return [(0.1 * random.standard_normal(shape)).astype(np.float32) for shape in (a_shape, b_shape)]


BLOCK_STEPS, BLOCK_RATE = 2, 0.001


def sampled(tensors):
    """About 24 values of each, by name."""
    return {name: np.ravel(values)[:: np.size(values) // 24 | 1] for name, values in sorted(tensors.items())}


# Raw text, which packs into two rows: one with a pair, and one with two.
PAIRS = [
    {"prompt": "The sky is", "chosen": " blue today", "rejected": " green"},
    {"prompt": "2+2", "chosen": "=22?", "rejected": "=4"},
    {"prompt": "Hi", "chosen": " there", "rejected": "!"},
]
DPO_BETA = 0.25
