"""The bodies of vLLM's routes that load and unload an adapter, and the folder that they may read."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import Field

from .errors import ApiError
from .protocol import RequestBody
from .reader import Reader


class UnloadRequest(RequestBody):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadRequest(RequestBody):
    foreign = frozenset({"load_inplace"})

    lora_name: Annotated[str, Field(pattern=r"^[\w./:@+-]+$", max_length=256)]
    lora_path: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]+$", max_length=4096)]


def as_given[R: RequestBody](reader: Reader, request: R) -> R:
    return request


def inside(folder: str, given: str) -> str:
    """The whole path, so that it is never taken for a hub id or a bucket. Links are followed before it is judged."""
    root = Path(folder).expanduser().resolve()
    path = Path(os.path.realpath(root / given))
    if not path.is_relative_to(root):
        raise ApiError(403, "lora_path leads out of --adapter_dir; put the adapter in that folder", "lora_path")
    if not os.path.exists(path):
        raise ApiError(404, f"--adapter_dir has no {given!r}; give the path of an adapter in it", "lora_path")
    return str(path)
