"""Hugging Face's files: the hub, configs, tensors, tokenizers, and conversations with their templates."""

__all__: list[str] = []
