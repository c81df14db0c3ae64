"""Makes JAX's persistent compilation cache repair itself.

JAX writes an entry in place and never replaces one. So an entry that a full disk or a kill cut short would be warned
of, and compiled again, at every start. JAX has no public hook for this, so two of its functions are wrapped.
"""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
from etils import epath
from jax._src import compilation_cache

_log = logging.getLogger(__name__)


@functools.cache
def repair_damaged_programs() -> None:
    """From now on, an entry that cannot be read is compiled and written again."""
    for name, wrap in ("get_executable_and_time", _reading), ("put_executable_and_time", _writing):
        if hasattr(compilation_cache, name):
            setattr(compilation_cache, name, wrap(getattr(compilation_cache, name)))


def _reading(read: Callable[..., Any]) -> Callable[..., Any]:
    def read_or_discard(key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(key, *arguments, **options)
        except OSError as error:
            _warn_once(_folder(), error.strerror)
            return None, None
        except Exception as error:  # The decompressor and XLA have their own types.
            _discard(key)
            _log.info("Compiling %s again, as its cached copy is damaged (%s)", key.rpartition("-")[0], error)
            return None, None

    return read_or_discard


def _writing(write: Callable[..., None]) -> Callable[..., None]:
    def write_or_discard(key: str, *arguments: Any, **options: Any) -> None:
        try:
            write(key, *arguments, **options)
        except OSError as error:
            _discard(key)
            _warn_once(_folder(), error.strerror)

    return write_or_discard


def _discard(key: str) -> None:
    with contextlib.suppress(OSError):
        epath.Path(_folder(), f"{key}-cache").unlink()


def _folder() -> str:
    return jax.config.values["jax_compilation_cache_dir"]


@functools.cache
def _warn_once(folder: str, cause: str | None) -> None:
    _log.warning("Cannot keep compiled programs in %s (%s), so the next start compiles them again", folder, cause)
