"""The models of an acceptance run: provided ones at their real widths, with as many layers as fit."""

import json
from typing import Any

import jax.numpy as jnp

from ...common.errors import UserError
from ...common.files import write_whole
from ...configs import read_config
from ...models.hf.tokenizer import Tokenizer
from ...models.loading.options import ModelOptions
from ...models.model import weight_demand
from ...models.parallel.mesh import MeshShape
from ...models.weights.source import open_model
from ...serve.memory.limits import EngineOptions
from .stages import Setting

GRANITE, QWEN, GEMMA = "granite-3.1-1b-a400m", "qwen3-30b-a3b", "gemma4-31b"
ONE_CHAT = EngineOptions(max_model_len=128, kv_cache_tokens=128, max_num_seqs=1, max_num_batched_tokens=16)

_DEVICE_SHARE, _HOST_SHARE = 0.8, 0.7  # That the weights may take.
_CPU_SIZES = {
    GRANITE: {"num_hidden_layers": 2, "vocab_size": 8192},
    QWEN: {"num_hidden_layers": 1, "vocab_size": 8192, "num_experts": 32},
    GEMMA: {"num_hidden_layers": 1, "vocab_size": 8192, "intermediate_size": 5376},
}


def options(
    setting: Setting, name: str, *, resident: bool = True, layers: int | None = None, **more: Any
) -> ModelOptions:
    """For a provided model on one device. Unless it must be `resident`, most of its experts may be on the host."""
    config = read_config("models", name)
    changes = _CPU_SIZES[name] if setting.on_cpu else {"num_hidden_layers": _fitting_layers(setting, name, resident)}
    changes = changes | {"num_hidden_layers": min(changes["num_hidden_layers"], layers or config["num_hidden_layers"])}
    if config | changes != config:  # A folder, so that `plan` and `compare` can open the model of a result.
        folder = setting.folder / "models" / f"{name}-{changes['num_hidden_layers']}-layers"
        write_whole(folder / "config.json", json.dumps(config | changes, indent=2).encode())
        write_whole(folder / "tokenizer.json", Tokenizer.of_bytes().definition.to_str().encode())
        name = str(folder)
    return ModelOptions(model=name, random_weights=True, mesh=str(MeshShape()), **more)


def timed_model(setting: Setting) -> str:
    return GRANITE if setting.on_cpu else QWEN


def _fitting_layers(setting: Setting, name: str, resident: bool) -> int:
    architecture = open_model(name).architecture
    demand, layers = weight_demand(architecture, jnp.dtype(jnp.bfloat16)), len(architecture.layers)
    tables = 2 * architecture.vocabulary * architecture.hidden * (1 if architecture.tied_head else 2)
    on_device = demand.weights - tables + demand.all_experts * (1 if resident else 0.1)
    shares = [(_DEVICE_SHARE * setting.hardware.usable[0] - tables) / on_device]
    shares += [_HOST_SHARE * setting.free_host / demand.all_experts] if demand.count else []
    if (fitting := min(int(layers * min(shares)), layers)) < 1:
        raise UserError(f"This machine has no room for even one layer of {name}")
    return fitting
