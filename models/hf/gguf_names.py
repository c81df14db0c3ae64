"""Which GGUF files of a folder or repository make one model, and which model a tag such as Q4_K_M means."""

import collections
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from ...common.errors import UserError

_FILE = re.compile(r"(.*?)(?:-(\d{5})-of-(\d{5}))?(\.gguf)", re.IGNORECASE | re.DOTALL)
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|[-._]imatrix\.gguf$|^\.", re.IGNORECASE)
_DRAFTING = "mtp-"
_TAG = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)(?:_[a-z0-9]+)*(?![^-./])", re.IGNORECASE
)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def only_gguf(names: Iterable[str]) -> bool:
    """Such a repository may have a config.json too."""
    names = list(names)
    return any(map(is_gguf, names)) and not any(name.endswith(".safetensors") for name in names)


def shards_of(name: str) -> list[str]:
    """Of the model that this file is, or is a shard of."""
    match = _FILE.fullmatch(name)
    if not (match and match[3] and 1 <= int(match[2]) <= int(match[3])):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def choose_model(where: str, names: Iterable[str], tag: str | None) -> list[str]:
    """The shards of the model with this tag or file name; or with no tag, of the only one."""
    models = _models(names)
    if not models:
        raise UserError(f"{where} holds no GGUF model{f'; leave out :{tag}' if tag else ''}")
    found = _tagged(models, tag.lower()) if tag else models
    if len(found) == 1:
        return shards_of(found[0])
    if not tag:
        raise choice_needed(where, models)
    problem = f"several GGUF models that match {tag}" if found else f"no GGUF model {tag}"
    raise _choose_among(f"{where} has {problem}", where, found or models, models)


def choice_needed(where: str, names: Iterable[str]) -> UserError:
    models = _models(names)
    return _choose_among(f"{where} holds GGUF files", where, models, models)


def drafting_files(model: str, sizes: Mapping[str, int]) -> list[str]:
    """The `mtp-*.gguf` that are named after `model`, by their first shards: those of its tag, and then the smallest."""
    own, found = _title(model), {}
    for name, size in sizes.items():
        if is_drafting_file(name) and name == shards_of(name)[0]:
            title = _title(name).removeprefix(_DRAFTING)
            if title.startswith(own) or own.startswith(title):
                found[name] = _tag(name).lower() != _tag(model).lower(), size, name
    return sorted(found, key=found.__getitem__)


def is_drafting_file(name: str) -> bool:
    return is_gguf(name) and _title(name).startswith(_DRAFTING)


def has_tag(name: str) -> bool:
    return bool(_TAG.search(name))


def _title(name: str) -> str:
    """A file's name before its tag, in lower case and with a dash after each word."""
    stem = PurePosixPath(_stem(name)).name
    return "".join(f"{word}-" for word in re.findall(r"[a-z0-9]+", _TAG.split(stem)[0].lower()))


def _choose_among(problem: str, where: str, offered: list[str], models: list[str]) -> UserError:
    counts = collections.Counter(_tag(name).lower() for name in models)
    tags = [_tag(name) if counts[_tag(name).lower()] == 1 else name for name in offered]
    return UserError(f"{problem}; give --model={where}:TAG, where TAG is one of {', '.join(tags)}")


def _models(names: Iterable[str]) -> list[str]:
    """Each by its first shard."""
    files = (name for name in names if is_gguf(name) and not is_drafting_file(name))
    return sorted({shards_of(name)[0] for name in files if not _NOT_A_MODEL.search(PurePosixPath(name).name)})


def _stem(name: str) -> str:
    return _FILE.sub(r"\1", name)


def _tag(name: str) -> str:
    return [name, *_TAG.findall(_stem(name))][-1]


def _tagged(models: list[str], tag: str) -> list[str]:
    """The closest matches, so that Q8_0 finds its file although another is UD-Q8_0."""
    stem, within = _stem(tag), re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![^-./])")
    return (
        [name for name in models if _stem(name).lower() == stem]
        or [name for name in models if stem in (_tag(name).lower(), PurePosixPath(_stem(name)).name.lower())]
        or [name for name in models if within.search(_stem(name).lower())]
    )
