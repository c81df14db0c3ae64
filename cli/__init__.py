"""The command line: the only code that reads flags or prints."""

__all__: list[str] = []
