"""LoRA: low-rank factors are trained beside weights that never change."""
