"""The data's flags, for scripts outside the commands."""

from absl import flags

from ..train.data import DataOptions
from ..train.settings import RunOptions
from .options import define_options, read_options


def define_data_flags(values: flags.FlagValues) -> None:
    define_options(values, DataOptions, RunOptions)


def data_options(values: flags.FlagValues) -> DataOptions:
    return read_options(values, DataOptions)
