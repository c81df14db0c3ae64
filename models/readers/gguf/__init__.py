"""llama.cpp's files, read as the Hugging Face models that they were made from."""

__all__: list[str] = []
