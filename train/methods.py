"""The values of `--tune`."""

from ..models.architecture import Architecture
from .blocks.method import BlockMethod
from .lora.method import LoraMethod
from .settings import Recipe
from .tuner import Method

_METHODS: dict[str, type[Method]] = {"lora": LoraMethod, "blocks": BlockMethod}


def method_of(recipe: Recipe, architecture: Architecture) -> Method:
    return _METHODS[recipe.tune](recipe, architecture)
