"""Writing an adapter for other tools."""
