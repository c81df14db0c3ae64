"""From a data file to training batches: `load_examples`, then `batches`."""

from .batching import TrainingBatch, batches, steps_per_epoch
from .examples import Examples, is_first_reading, load_examples
from .options import DataOptions
from .preview import preview

__all__ = [
    "DataOptions",
    "Examples",
    "TrainingBatch",
    "batches",
    "is_first_reading",
    "load_examples",
    "preview",
    "steps_per_epoch",
]
