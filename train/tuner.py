"""What a way of tuning has to offer: a `Method`, which needs only shapes, and the `Tuner` that runs it."""

import abc
import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from ..common.progress import Progress
from ..models.architecture import Architecture
from ..models.deployment import Outline
from ..models.lora.adapter import Adapter
from ..models.lora.run_folder import Record
from ..models.model import Model
from ..models.parallel.layout import Layout
from .data import TrainingBatch
from .frozen import freeze
from .job import TrainingJob
from .settings import Adapted, Recipe


class StepMetrics(NamedTuple):
    loss: Any  # The objective's.
    router_loss: Any  # Before its weight. It is K when the experts are evenly used.
    grad_norm: Any  # Before clipping.
    finite: Any  # Whether these and what was trained are.
    figures: dict[str, Any]  # The objective's others.


class Sizes(NamedTuple):
    """Bytes on each device."""

    trained: int  # In float32. Each of Adam's moments takes as much.
    gradients: int  # With what else a step needs for them.
    served: int  # What an engine needs to answer as the tuned model.
    joining: int = 0  # What a mesh needs to sum the gradients and put them in order, once the passes have ended.


class Effort(NamedTuple):
    """What a step computes beside one forward pass, on average."""

    backward: float  # The share of the layers that the backward pass goes through...
    learnt: float  # ...of those whose weights get a gradient...
    head: float  # ...and of the steps in which the head's do.
    adapted: dict[Adapted, int]  # How many matrices have each kind of factors.


class Program(NamedTuple):
    lowered: jax.stages.Lowered
    beside: int = 0  # The bytes that a device holds meanwhile, and that are none of its arguments.


class Tuner(abc.ABC):
    """It is made before the model loads, and reads what it resumes from. Then it `take`s the model, and `begin`s.

    In a job of several processes, all must make the same calls.
    """

    def __init__(self, job: TrainingJob, described: Model) -> None:
        self.job, self.model, ranks = job, described, described.mesh.ranks
        self.evaluated_rows = ranks * job.recipe.micro_rows(job.data_options.max_length, ranks)
        self._frozen: Any = None

    def take(self, model: Model) -> None:
        self.model = model
        self._compile()
        self._frozen = freeze(model)  # Only now do experts fill the device: a GPU's compiler needs room too.

    def begin(self, progress: Progress) -> None:  # noqa: B027
        """After this, `untuned_losses` may not be called."""

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Frees the experts that steps keep on the device."""
        self._frozen = None
        yield
        gc.collect()
        self._frozen = freeze(self.model)

    def about(self, step: int) -> dict[str, Any]:
        """For the log's entry of the step after `step`."""
        return {}

    def adapter(self) -> Adapter | None:
        """What `model` needs to answer as it is tuned."""
        return None

    def remove_unused(self) -> None:  # noqa: B027
        """Called on the first process when no save is under way."""

    @abc.abstractmethod
    def _compile(self) -> None: ...

    @abc.abstractmethod
    def step(self, step: int, batch: TrainingBatch, rate: np.float32) -> StepMetrics:
        """Takes the one after `step`."""

    @abc.abstractmethod
    def losses(self, batch: TrainingBatch) -> np.ndarray:
        """Weighted, for `evaluated_rows` rows."""

    @abc.abstractmethod
    def untuned_losses(self, batch: TrainingBatch) -> np.ndarray: ...

    @abc.abstractmethod
    def snapshot(self, record: Record, is_best: bool) -> tuple[Record, dict[str, Any]]:
        """The whole record of a checkpoint, and its trees by item. It writes any other file that those need."""


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    recipe: Recipe
    architecture: Architecture

    size_flags: ClassVar[str]  # Those of its own that make it need less memory.

    @abc.abstractmethod
    def summary(self) -> str:
        """A line of a run's overview."""

    @abc.abstractmethod
    def expert_ranks(self, layout: Layout) -> set[int]:
        """Of the products that it asks of `grouped_matmul`."""

    @abc.abstractmethod
    def sizes(self, outline: Outline, passes: int) -> Sizes: ...

    @abc.abstractmethod
    def effort(self) -> Effort: ...

    @abc.abstractmethod
    def programs(self, model: Model, length: int) -> list[Program]:
        """Those of its steps, for rows of `length` tokens. `model` may be only described."""

    @abc.abstractmethod
    def tuner(self, job: TrainingJob, described: Model) -> Tuner: ...
