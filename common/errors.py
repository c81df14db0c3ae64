"""The errors for a user's mistake."""


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""


class DoesNotFit(UserError):
    """A memory budget is too small."""
