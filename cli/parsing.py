"""Flag values from the command line and from `--config`."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from absl import flags

from ..common.errors import UserError
from ..common.places import local_path
from ..common.suggestions import suggestion

TWICE = "--config is given twice, and only one file is read; put the settings in one"
_YAML_SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false"}

_log = logging.getLogger(__name__)


def command_flags() -> flags.FlagValues:
    """A new command's flags. Each command has its own, so two may define one name."""
    values = flags.FlagValues()
    flags.DEFINE_string("config", None, "A YAML file of flag values. The command line wins.", flag_values=values)
    return values


class ConfigFlag(flags.Flag):
    """A `--config` that its command reads itself. It keeps no value, which `parse_flags` would read as flags."""

    path: str | None = None

    def __init__(self, values: flags.FlagValues, help: str) -> None:
        super().__init__(flags.ArgumentParser(), None, "config", None, help)
        flags.DEFINE_flag(self, values)

    def parse(self, argument: Any) -> None:
        self.path, self.present = argument, self.present + 1

    def unparse(self) -> None:
        self.path, self.present = None, 0

    def apply(self, values: flags.FlagValues) -> None:
        _apply_config(values, local_path(self.path or "", "--config"))


def parse_flags(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    values.unparse_flags()
    try:
        _, *stray = values(["pagedmoe", *_underscored(values, arguments)])
        if stray:
            raise UserError(f"Unexpected argument {stray[0]!r}; write flags as --name=value, and quote spaces")
        for name in values:
            if values[name].present > 1 and isinstance(values[name].parser, flags.ListParser):
                _log.warning("Only the last --%s counts; to give several values, join them with commas", name)
        if values.config:
            if values["config"].present > 1:
                raise UserError(TWICE)
            _apply_config(values, local_path(values.config, "--config"))
            values.validate_all_flags()
    except flags.UnrecognizedFlagError as error:
        raise UserError(f"There is no flag --{error.flagname}; {_suggestion(error.flagname, values)}") from error
    except flags.Error as error:
        raise UserError(f"{error}; see --help") from error


def _underscored(values: flags.FlagValues, arguments: Sequence[str]) -> Iterator[str]:
    """vLLM writes `--max-model-len`, and `--no-NAME` for `--noNAME`. A flag's value is left as it is."""
    is_value = False
    for argument in arguments:
        if is_value or not (flag := re.fullmatch(r"(--?)(\w[\w-]*)(=.*)?", argument, re.DOTALL)):
            is_value = False
            yield argument
            continue
        name = flag[2].replace("-", "_")
        is_value = name in values and not values[name].boolean and flag[3] is None
        yield flag[1] + (name if name in values else re.sub("^no_", "no", name)) + (flag[3] or "")


def _apply_config(values: flags.FlagValues, path: Path) -> None:
    try:
        # Scalars stay text for the flag's own parser: YAML would read the prompt `no` as false, and 1:30 as 90.
        settings: Any = yaml.load(content := path.read_bytes(), yaml.BaseLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read --config={path}: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold lines of the form `flag_name: value`")
    names = [key.value.replace("-", "_") for key, _ in yaml.compose(content, yaml.BaseLoader).value] if settings else []
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path} sets {twice[0]} twice; keep one, or write a list if the flag takes several values")
    apply_settings(values, settings, path)


def apply_settings(values: flags.FlagValues, settings: Mapping[str, Any], path: object) -> None:
    """Sets the flags that are not set yet."""
    for key, value in settings.items():
        name = key.replace("-", "_")
        if name not in values or name == "config":
            raise UserError(f"{path} sets {name}, which is no flag of this command; {_suggestion(name, values)}")
        takes_list = isinstance(values[name].parser, flags.ListParser) or isinstance(values[name], flags.MultiFlag)
        if isinstance(value, dict) or (isinstance(value, list) and not takes_list):
            raise UserError(f"{name} in {path} must be a single value")
        if not values[name].present and value not in ("", "~", "null", None, []):
            try:
                values[name].parse(_YAML_SWITCHES.get(str(value).lower(), value) if values[name].boolean else value)
            except flags.Error as error:
                raise UserError(f"In {path}: {error}") from error


def _suggestion(name: str, values: flags.FlagValues) -> str:
    return suggestion(name, list(values)) or "see --help"
