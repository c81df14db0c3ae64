"""LoRA fine-tuning: data, loss, step, checkpoints and export."""

__all__: list[str] = []
