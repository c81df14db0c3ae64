"""From sources of rows to training batches: `load_examples` or a cached `Reading`, then `batches`."""

from .batching import TrainingBatch, batches, steps_per_epoch
from .examples import Examples
from .loading import Purpose, Reading, is_first_reading, load_examples
from .options import DataOptions
from .preview import preview
from .sources import Data, open_sources

__all__ = [
    "Data",
    "DataOptions",
    "Examples",
    "Purpose",
    "Reading",
    "TrainingBatch",
    "batches",
    "is_first_reading",
    "load_examples",
    "open_sources",
    "preview",
    "steps_per_epoch",
]
