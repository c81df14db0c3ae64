"""Random arguments of the sampler, in which the sequences mix all of its settings."""

import numpy as np

from pagedmoe.kernels.sampling.settings import SamplerSettings

LANES = 20


def drawn(sequences, columns, vocabulary, seed=0):
    """The logits, the settings, the counts and the bias."""
    rng = np.random.default_rng(seed)

    def either(*values, dtype=np.float32):
        return rng.choice(np.array(values, dtype), sequences)

    logits = rng.standard_normal((sequences, columns, vocabulary), np.float32) * either(0.5, 2, 6)[:, None, None]
    logits[::7] = logits[::7].round()  # With ties.
    likely = logits.argmax(2)[:, 1:]  # So that a penalty for a draft matters.
    allowed = rng.integers(-(2**31), 2**31, (sequences, -(-vocabulary // 32)), np.int32)
    settings = SamplerSettings(
        lanes=rng.integers(LANES + 1, size=sequences, dtype=np.int32),
        seeds=rng.integers(2**32, size=(sequences, 2), dtype=np.uint32),
        positions=rng.integers(5000, size=sequences, dtype=np.int32),
        drafts=np.where(np.arange(columns - 1) < either(0, 1, 9, 9)[:, None], likely, -1).astype(np.int32),
        temperature=either(0, 0.3, 1, 1, 2),
        top_k=either(0, 0, 1, 5, 100, 2**31 - 1, dtype=np.int32),
        top_p=either(1, 1, 0, 0.5, 0.95),
        min_p=either(0, 0, 0, 0.02, 1),
        presence_penalty=either(0, -0.5, 1.5),
        frequency_penalty=either(0, 0.7),
        repetition_penalty=either(1, 0.8, 1.4),
        adjusted=either(False, True, dtype=bool),
        wants_alternatives=np.zeros(sequences, bool),
        allowed=allowed | either(-1, -1, 0, dtype=np.int32)[:, None],
    )
    counts = rng.choice(np.int32([0, 0, 0, 1, 2, 7]), (LANES, vocabulary))
    return logits, settings, counts, rng.choice(np.float32([0, 0, 0, -100, 3]), (LANES, vocabulary))
