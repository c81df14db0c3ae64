"""Writing a run for other tools."""
