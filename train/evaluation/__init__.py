"""Measuring a model on held-out rows, during a run or after it."""
