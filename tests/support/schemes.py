"""Tiny models of every family, made of the matrices in `fixtures/schemes.npz`."""

import functools
import json
import re

import ml_dtypes  # noqa: F401  It gives NumPy the names of the fixtures' types.
import numpy as np

from support.tiny import FIXTURES, VOCABULARY, seeded_tensor, tiny_model

SCHEMES = json.loads((FIXTURES / "schemes.json").read_text())
HIDDEN, WIDTH, EXPERTS = 64, 32, 3
_SIZES = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "moe_intermediate_size": WIDTH, "head_dim": 16}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": EXPERTS, "num_local_experts": EXPERTS}
_SIZES |= {"global_head_dim": 16, "num_global_key_value_heads": 2}
_SIZES |= {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_SHAPES = {
    r"(gate_up_proj|input_linear\.weight)$": (EXPERTS, 2 * WIDTH, HIDDEN),
    r"(down_proj|output_linear\.weight)$": (EXPERTS, HIDDEN, WIDTH),
    r"(o_proj|down_proj|w2)\.weight": (HIDDEN, WIDTH),
    r"(_proj|w\d)\.weight": (WIDTH, HIDDEN),
    r"\.(gate|proj|layer)\.weight": (EXPERTS, HIDDEN),
    r"embed_tokens|lm_head": (VOCABULARY, HIDDEN),
    r"\.[qk]_norm": (16,),
    r"per_expert_scale|correction_bias": (EXPERTS,),
    r"[qkv]_proj\.bias": (WIDTH,),
    r"layer_scalar": (1,),
    r"": (HIDDEN,),
}


@functools.cache
def _arrays():
    with np.load(FIXTURES / "schemes.npz") as file:
        return dict(file)


def quantised_model(family, choose, config):
    """A config, tensors, and the tensors of its dequantised twin. `choose` gives each matrix's case, or None.

    Fused experts are stored apart if the case has no stacks.
    """
    settings, original = tiny_model(family)
    settings.get("text_config", settings).update(_SIZES)
    names = [name for name in original if not re.search(rf"vision|experts\.([{EXPERTS}-9]|\d\d)", name)]
    for name in [name for name in names if name.endswith("_proj") and not _fixture(choose(name), _shape(name))]:
        module, _, fused = name.rpartition(".")
        names.remove(name)
        names += [f"{module}.{e}.{part}_proj.weight" for e in range(EXPERTS) for part in fused.split("_")[:-1]]
    tensors, twin = {}, {}
    for name in names:
        parts = _fixture(choose(name), _shape(name)) or dict.fromkeys(
            ["weight", "values"], seeded_tensor(name, _shape(name))
        )
        twin[name] = parts.pop("values")
        for part, array in parts.items():
            own = (
                name + part.removeprefix("weight") if part.startswith("weight") else f"{name.rpartition('.')[0]}.{part}"
            )
            tensors[own] = array
    return settings | {"quantization_config": config}, tensors, twin


def _shape(name):
    return next(shape for pattern, shape in _SHAPES.items() if re.search(pattern, name))


def _fixture(case, shape):
    prefix = f"{case} {'x'.join(map(str, shape))} "
    found = {key.removeprefix(prefix): bits for key, bits in _arrays().items() if key.startswith(prefix)}
    return {name: bits.view(SCHEMES[case]["types"][name]) for name, bits in found.items()}
