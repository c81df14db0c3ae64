"""How NVIDIA's ModelOpt says which scheme a module has: in config.json, or in hf_quant_config.json."""

import fnmatch

from ...hf.config import Config
from .common import UNQUANTISED, Quantisation, Scheme, any_of, names_in, unsupported
from .fp4 import Nvfp4
from .fp8 import Fp8

_ALGORITHMS: dict[str, Scheme] = {
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], Nvfp4()),
    **dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN"], Fp8()),
    "FP8_PB_WO": Fp8(128, 128),
}


def read_config(settings: Config) -> Quantisation:
    """A name stands for the modules within it too."""
    if (algorithm := settings.get("quant_algo", str, None)) is None:
        if settings.section("config_groups").values:
            raise unsupported(settings, "ModelOpt's config_groups with no quant_algo", "a quant_algo such as NVFP4")
        return UNQUANTISED  # Only the KV cache is quantised.
    names = names_in(settings, "ignore", "exclude_modules")
    ignored = any_of(settings, (fnmatch.translate(name + inner) for name in names for inner in ("", ".*")))
    layers = settings.section("quantized_layers")
    if algorithm == "MIXED_PRECISION":
        schemes = {name: _scheme(layers.section(name)) for name in settings.require("quantized_layers", dict)}
    else:
        schemes = {"": _scheme(settings)}

    def choose(module: str) -> Scheme | None:
        parents = (module.rsplit(".", depth)[0] for depth in range(module.count(".") + 1))
        return (
            None if ignored(module) else next((schemes[name] for name in parents if name in schemes), schemes.get(""))
        )

    return Quantisation(tuple(dict.fromkeys(schemes.values())), choose)


def _scheme(settings: Config) -> Scheme:
    if (algorithm := settings.require("quant_algo", str).upper()) not in _ALGORITHMS:
        raise unsupported(settings, f"ModelOpt's {algorithm}", ", ".join(_ALGORITHMS))
    span = (scheme := _ALGORITHMS[algorithm]).encoding.scales[-1].span
    if span and (size := settings.get("group_size", int, span)) != span:
        raise unsupported(settings, f"{algorithm} in groups of {size}", f"groups of {span}")
    return scheme
