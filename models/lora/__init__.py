"""LoRA adapters: in memory, as PEFT's files and in a run's folder."""

__all__: list[str] = []
