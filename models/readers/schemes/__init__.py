"""Quantised safetensors: a small reader for each scheme, and one for each library's way to say which is used."""

from pathlib import Path

from ...hf.config import Config
from . import awq, compressed, fp4, fp8, gptq, modelopt
from .common import UNQUANTISED, Quantisation, unsupported

__all__: list[str] = []

_METHODS = {
    "fp8": fp8.read_config,
    "modelopt": modelopt.read_config,
    "mxfp4": fp4.read_config,
    "gptq": gptq.read_config,
    "awq": awq.read_config,
    "compressed-tensors": compressed.read_config,
}


def read_quantisation(config: Config, folder: Path | None) -> Quantisation:
    """Refuses a scheme that has no reader."""
    text = config.section("text_config")
    sections = (each.section(key) for key in ("quantization_config", "compression_config") for each in (config, text))
    settings = next((section for section in sections if section.values), Config({}, config.origin))
    method = settings.get("quant_method", str, "").lower()
    beside = folder and Config.read(folder / "hf_quant_config.json", optional=True).section("quantization")
    if beside and beside.values and method in ("", "modelopt") and "quant_algo" not in settings.values:
        return modelopt.read_config(beside)
    if not settings.values:
        return UNQUANTISED
    if (method := method or ("modelopt" if "quant_algo" in settings.values else "")) not in _METHODS:
        what = f"the quant_method {method!r}" if method else "a quantization_config with no quant_method, as MLX's"
        raise unsupported(settings, what, ", ".join(_METHODS))
    dtypes = (each.get(key, str, None) for each in (config, text) for key in ("dtype", "torch_dtype"))
    return _METHODS[method](settings.with_defaults(model_dtype=next(filter(None, dtypes), None)))
