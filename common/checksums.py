"""Checksums of what is stored. They show damage and change, and are no defence against forgery."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

_DIGITS = 32
_THREADS = 8


def of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]


def of_json(value: Any) -> str:
    """The same after the value has been written as JSON and read again."""
    return of_bytes(json.dumps(value, sort_keys=True).encode())


def of_array(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype.name}{list(array.shape)}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:_DIGITS]


def of_parts[T](parts: Sequence[T], checksum: Callable[[T], str], on_part: Callable[[int], object] = int) -> str:
    """Of many parts in order, several at a time. `on_part` is told how many are done."""
    found = []
    with ThreadPoolExecutor(_THREADS) as threads:
        for one in threads.map(checksum, parts):
            found.append(one)
            on_part(len(found))
    return of_json(found)


@functools.cache
def of_source(*folders: str | Path) -> str:
    """Of the Python files under `folders`, as they were when this process first asked."""
    return of_bytes(b"".join(file.read_bytes() for folder in folders for file in sorted(Path(folder).rglob("*.py"))))


def sealed(content: bytes) -> bytes:
    """`content` behind its checksum."""
    return of_bytes(content).encode() + content


def unsealed(stored: bytes) -> bytes:
    """What `sealed` was given. Raises `ValueError` if it has changed."""
    if stored != sealed(content := stored[_DIGITS:]):
        raise ValueError("its checksum does not match")
    return content
