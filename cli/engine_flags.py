"""The engine's flags, for scripts outside the commands."""

from absl import flags

from ..serve.memory.limits import EngineOptions
from .options import read_options


def engine_options(values: flags.FlagValues) -> EngineOptions:
    return read_options(values, EngineOptions)
