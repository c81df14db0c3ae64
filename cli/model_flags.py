"""The model's flags, for scripts outside the commands."""

from absl import flags

from ..models.loading.options import ModelOptions
from .options import define_options, read_options


def define_model_flags(values: flags.FlagValues) -> None:
    define_options(values, ModelOptions)


def model_options(values: flags.FlagValues) -> ModelOptions:
    return read_options(values, ModelOptions)
