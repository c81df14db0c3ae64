"""From a data file to training batches."""
