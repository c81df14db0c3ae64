"""One small module for each model family: a config reader and a weight mapping."""
