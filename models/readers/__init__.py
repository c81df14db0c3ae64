"""Finds a model's weights in safetensors and GGUF files, and unpacks those that are quantised."""

__all__: list[str] = []
