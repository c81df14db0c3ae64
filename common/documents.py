"""Reading the YAML files that describe workloads, studies and comparisons: a provided one by name, or a user's."""

import difflib
import re
import typing
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import pydantic
import yaml

from .. import configs
from .errors import UserError
from .files import text_of
from .places import expanded

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class Strict(pydantic.BaseModel):
    """A misspelt key is an error, and so is a number that is not finite."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _empty_is_the_default(cls, values: Any) -> Any:
        if not isinstance(values, dict) or None not in values.values():
            return values
        optional = {name for name, field in cls.model_fields.items() if not field.is_required()}
        return {name: value for name, value in values.items() if value is not None or name not in optional}


class _Loader(yaml.SafeLoader):
    """Scalars stay text until their field parses them: YAML would read the name `no` as false, and 010 as 8."""

    yaml_implicit_resolvers: typing.ClassVar[Any] = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice; keep one", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def one_or_many(value: Any) -> Any:
    """A list may be written without brackets, as on the command line."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def find_document(folder: str, name: str, beside: Path | None = None) -> Path:
    """`name` is a path, from the folder `beside` if given, or the name of a file in `configs/<folder>`.

    `configs/<folder>/NAME.yaml` is the provided file too, wherever the command runs.
    """
    path, names = expanded(name), configs.config_names(folder)
    if (local := (beside or Path()) / path).exists() and not local.is_dir():
        return local
    stem = path.name.removesuffix(".yaml")
    if stem in names and path.parent in (Path(), Path("configs", folder)):
        return Path(str(resources.files(configs).joinpath(folder, f"{stem}.yaml")))
    raise UserError(
        f"{name!r} is neither a file nor one of the provided {folder}; use a YAML file or {', '.join(names)}"
    )


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        # Text that was copied from a page or a chat may have no-break spaces and a fence.
        text = text_of(path.read_bytes()).replace("\xa0", " ")
        values = yaml.load(re.sub(r"(?m)^```\w*[ \r]*$", "", text), _Loader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "it has a tab; use spaces" if "'\\t'" in str(error.problem) else error.problem
        raise UserError(f"{path}{line} is not valid YAML: {problem}") from error
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`")
    return values


def validate[T: pydantic.BaseModel](model: type[T], values: Any, where: object) -> T:
    """Refuses bad `values` in one line that names the file `where`, the key and the fix."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        # A misspelt key also leaves the right one missing, and is the one to name.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            known = _keys_beside(model, fault["loc"])
            close = difflib.get_close_matches(str(fault["loc"][-1]), known, n=1)
            fix = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise UserError(f"{where} has the unknown key {key}; {fix}") from error
        if fault["type"] == "missing":
            raise UserError(f"{where} lacks the key {key}; add it") from error
        value = f" is {fault['input']!r:.60}" if not isinstance(fault["input"], dict | list) else ""
        problem = fault["msg"].removeprefix("Value error, ")
        raise UserError(f"In {where}{key and ', '}{key}{value}: {problem[:1].lower()}{problem[1:]}") from error


def _keys_beside(model: type[pydantic.BaseModel], location: Sequence[int | str]) -> list[str]:
    models = [model]
    for part in location[:-1]:
        fields = [one.model_fields[part] for one in models if isinstance(part, str) and part in one.model_fields]
        models = [inner for field in fields for inner in _models_in(field.annotation)] or models
    return list(dict.fromkeys(name for one in models for name in one.model_fields))


def _models_in(annotation: Any) -> Iterator[type[pydantic.BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
    for inner in typing.get_args(annotation):
        yield from _models_in(inner)
