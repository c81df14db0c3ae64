"""Block tuning: the weights themselves are trained, a few layers at a time (BAdam; Luo et al., 2024)."""
