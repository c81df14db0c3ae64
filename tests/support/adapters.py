"""PEFT adapters for the tiny models, written from a seed. The fixture script uses this too, so it imports no JAX.

`fixtures/adapters.json` holds the config and the tensor names and shapes that PEFT saves. An adapter with the name of
a tiny model is on every target of that model, the router included: rank 3 and alpha 5, but rank 2 for the experts.
"""

import functools
import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from .tiny import FIXTURES


def recorded(name):
    """An adapter's entry in the fixtures. `model` names its tiny model."""
    return json.loads(_fixture())[name]


def recorded_names():
    return list(json.loads(_fixture()))


def peft_logits(name):
    """PEFT's float32 logits on `tiny.PROMPT` at seed 0: [position, every `tiny.LOGIT_STRIDE`th token]."""
    with np.load(FIXTURES / "adapter_logits.npz") as logits:
        return logits[name]


def seeded_factor(key, shape, seed=0):
    normal = np.random.RandomState([zlib.crc32(key.encode()), seed]).standard_normal(shape)
    return np.asarray(np.round(normal * 16) / 128, np.float32)


def tiny_adapter(name, seed=0):
    """The config and tensors of an adapter in the fixtures."""
    entry = recorded(name)
    return entry["config"], {key: seeded_factor(key, shape, seed) for key, shape in entry["tensors"].items()}


def write_peft(folder, config, tensors):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    held = {key: np.ascontiguousarray(values) for key, values in tensors.items()}
    save_file(held, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    return folder


def write_tiny_adapter(folder, name, seed=0):
    return write_peft(folder, *tiny_adapter(name, seed))


def change_probes(before, after):
    """For each tensor that changed, a random projection of the change: one number that any misplaced element moves."""
    changes = {name: after[name].astype(np.float64) - before[name] for name in before}
    return {
        name: float(np.sum(change * np.random.RandomState(0).standard_normal(change.shape)))
        for name, change in sorted(changes.items())
        if change.any()
    }


@functools.cache
def _fixture():
    return (FIXTURES / "adapters.json").read_text()
