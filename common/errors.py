"""The errors for a user's mistake."""

import contextlib
import re
from collections.abc import Iterator


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""


class DoesNotFit(UserError):
    """A memory budget is too small."""


class HostIsShort(DoesNotFit):
    """The host has no room for the pool of experts. The devices may be short too."""


@contextlib.contextmanager
def from_callbacks() -> Iterator[None]:
    """Raises a `UserError` of a compiled step's callback as itself. JAX passes on only its text."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not isinstance(error, UserError) and (found := re.findall(r"\bUserError: (.+)", str(error))):
            raise UserError(found[-1]) from error
        raise
