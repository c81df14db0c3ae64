"""From options to a loaded model: `plan` makes a `Deployment`, and `load` makes it real."""

__all__: list[str] = []
