"""Descriptions of models and platforms, as YAML."""

__all__: list[str] = []
