"""What a model's files hold, as plain values."""

import numpy as np
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.models.architecture import EXPERT_MATRICES
from pagedmoe.models.weights.source import open_model


def floats(rows):
    return rows.astype(np.float32) if isinstance(rows, np.ndarray) else rows.values()


def _checkpoint(model, drafter, **options):
    source = open_model(str(model), **options)
    return (source.with_drafter() if drafter else source).open_checkpoint()


def all_weights(model, drafter=False):
    """Each is read in two pieces, cut within a head and a block of scales."""
    checkpoint = _checkpoint(model, drafter)
    rows = {(key, None): stored.shape[0] for key, stored in checkpoint.parameters.items()}
    for layer, experts in checkpoint.experts.items():
        for expert, matrices in enumerate(experts):
            rows |= {((layer, path), expert): x.shape[0] for path, x in zip(EXPERT_MATRICES, matrices, strict=True)}

    def read(key, expert, count):
        pieces = [slice(0, 3), slice(3, count)] if count > 3 else [slice(0, count)]
        return np.concatenate([floats(checkpoint.read_matrix(key, piece, expert)) for piece in pieces])

    return {place: read(*place, count) for place, count in rows.items()}


def refusal(model, drafter=False, **options):
    with pytest.raises(UserError) as caught:
        _checkpoint(model, drafter, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
