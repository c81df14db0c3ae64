"""What PEFT calls each target. It uses the names in transformers' modules, which are not always a checkpoint's."""

from ..families.common import Family, spellings
from ..weights.source import ModelSource
from .adapter import EXPERTS_DOWN, EXPERTS_GATE_UP

KEY_PREFIX = "base_model.model."
ROUTER = "moe.router"
EXPERT_TARGETS = EXPERTS_GATE_UP, EXPERTS_DOWN


def layer_prefix(source: ModelSource, layer: int) -> str:
    """Gemma 4's releases nest the text model beside a vision tower."""
    return f"model.{'language_model.' if 'text_config' in source.config.values else ''}layers.{layer}."


def module_spellings(source: ModelSource, layer: int, target: str) -> list[str]:
    """The names in a layer of a target that is not the experts'. The last is that of transformers 5."""
    return spellings(source.family.names, source.architecture.layers[layer], target)


def peft_name(source: ModelSource, layer: int, target: str) -> str:
    """The name in a layer of a target's module or, if it has no `Linear` in transformers 5, of its parameter."""
    family = source.family
    if target in EXPERT_TARGETS:
        names = next(names for names in family.fused_experts if names[0].endswith(".gate_up_proj"))
        return names[EXPERT_TARGETS.index(target)]
    module = module_spellings(source, layer, target)[-1]
    return f"{module}.weight" if is_parameter(family, target) else module


def is_parameter(family: Family, target: str) -> bool:
    """Only Gemma's router still holds a `Linear`."""
    return target in EXPERT_TARGETS or (target == ROUTER and not family.names[ROUTER][-1].endswith(".proj"))
