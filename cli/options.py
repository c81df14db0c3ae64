"""From the fields of an options dataclass to flags, and back."""

import dataclasses
import types
import typing
from collections.abc import Callable, Container
from typing import Any

from absl import flags

from ..common.errors import UserError
from ..common.options import SWITCH_WORDS, Option, declared
from ..common.sizes import format_size, parse_size


class _Switch(flags.BooleanParser):
    def parse(self, argument: Any) -> Any:
        return SWITCH_WORDS[argument] if argument in SWITCH_WORDS else super().parse(argument)


def define_options(
    values: flags.FlagValues, *classes: type, only: Container[str] | None = None, without: Container[str] = ()
) -> set[str]:
    """Returns the new flags' names."""
    before = set(values)
    for field, option in (pair for options in classes for pair in declared(options)):
        if (only is None or field.name in only) and field.name not in without:
            _define(values, field, option)
    return set(values) - before


def read_options[T](values: flags.FlagValues, options: Callable[..., T], **given: Any) -> T:
    """`given` takes the place of flags. An option whose flag the command lacks keeps its default."""
    for field, option in declared(options):
        if field.name in values and field.name not in given:
            value = values[field.name].value
            if option.size and value is not None:
                try:
                    value = parse_size(value)
                except UserError as error:
                    raise UserError(f"--{field.name}: {error}") from error
            given[field.name] = tuple(value) if isinstance(value, list) and not option.repeated else value
    return options(**given)


def _define(values: flags.FlagValues, field: dataclasses.Field, option: Option) -> None:
    name, default = field.name, None if field.default is dataclasses.MISSING else field.default
    kind = typing.get_args(field.type)[0] if isinstance(field.type, types.UnionType) else field.type
    where: dict[str, Any] = {"flag_values": values, "module_name": option.group}  # absl groups flags by module.
    if option.size:
        flags.DEFINE_string(name, default and format_size(default).replace(".00", ""), option.help, **where)
    elif option.choices:
        flags.DEFINE_enum(name, default, option.choices, option.help, **where)
    elif option.repeated:
        flags.DEFINE_multi_string(name, default, option.help, **where)
    elif kind is bool and default is None:
        flags.DEFINE(_Switch(), name, None, option.help, serializer=flags.ArgumentSerializer(), boolean=True, **where)
    elif kind in (int, float):
        define: Any = flags.DEFINE_integer if kind is int else flags.DEFINE_float
        define(name, default, option.help, option.least, option.most, **where)
    else:
        define = {str: flags.DEFINE_string, bool: flags.DEFINE_bool}.get(kind, flags.DEFINE_list)
        define(name, default, option.help, **where)
