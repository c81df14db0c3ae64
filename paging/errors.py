"""The errors for a user's mistake, under the name that they were released with."""

from ..common.errors import DoesNotFit, UserError

__all__ = ["DoesNotFit", "UserError"]
