"""Held-out rows as questions for an engine, and the marking of what comes back."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from ...common.errors import UserError
from ...common.progress import Progress
from ...models.hf.tokenizer import Tokenizer
from ...serve.request import SamplingParams
from ..data import Examples, TrainingBatch
from ..objectives import Objective
from .scoring import Scoring
from .tally import Tally

if TYPE_CHECKING:
    from ...serve.api import Completion
    from ...serve.engine import Engine

_LEAST_TOKENS, _SAMPLES, _AT_ONCE = 64, 3, 64


class Question(NamedTuple):
    """A row's last answer, and the tokens with which a server would ask for it."""

    row: int
    prompt: list[int]
    expected: list[int]


class Answer(NamedTuple):
    row: Any  # As it was given.
    expected: str
    text: str
    finish_reason: str
    figures: dict[str, float]


@dataclasses.dataclass(frozen=True, eq=False)
class Exam:
    examples: Examples
    tokenizer: Tokenizer
    objective: Objective
    scoring: Scoring
    positions: int  # The model's.
    usual_answers: int | None = None  # If `scoring` does not say how many. None is all.

    def __post_init__(self) -> None:
        if not self.questions and (self.scoring.pattern or self.scoring.metric):
            raise UserError(
                f"--{'metric' if self.scoring.metric else 'pattern'} has no answer to score in {self.examples.path}; "
                "give rows with a prompt and an answer within --max_length, and --eval_answers above 0"
            )

    @functools.cached_property
    def questions(self) -> list[Question]:
        """Evenly spread, since a file may be sorted by its answers. Plain text and rows that were cut have none."""
        items, most = self.examples.index.answers, self.scoring.eval_answers
        rows, most = np.flatnonzero(items >= 0), self.usual_answers if most is None else most
        if most is not None and most < len(rows):
            rows = rows[np.arange(most) * len(rows) // max(most, 1)]
        questions = []
        for row in rows.tolist():
            ids, trained = self.examples.items[items[row]]
            start, end = np.flatnonzero(np.diff(trained, append=False))[-2:] + 1
            questions.append(Question(row, ids[:start].tolist(), ids[start:end].tolist()))
        return questions

    @property
    def names(self) -> list[str]:
        """Of the figures that it measures."""
        return [*self.objective.names, *(self.scoring.names if self.questions else ())]

    @property
    def main_figure(self) -> str:
        if self.scoring.pattern or self.scoring.metric:
            return self.scoring.names[-1]
        return self.objective.main_figure or self.names[-1]

    @functools.cached_property
    def max_tokens(self) -> int:
        return self.scoring.max_tokens or max([_LEAST_TOKENS, *(2 * len(one.expected) for one in self.questions)])

    @property
    def length(self) -> int:
        """The most tokens of a question with its answer."""
        return min(max((len(one.prompt) for one in self.questions), default=0) + self.max_tokens, self.positions)

    def add_losses(self, tally: Tally, losses: Any, reference: Any, batch: TrainingBatch) -> None:
        """Each sequence of the batch is a row of the tally."""
        figures, units = jax.device_get(_figures(self.objective, losses, reference, batch))
        for row, count in enumerate(units.sum(1, np.float64)):
            if count:
                tally.add({name: figures[name][row].sum(dtype=np.float64) for name in self.objective.names}, count)

    def answer(self, engine: "Engine", adapter: str | None, tally: Tally, progress: Progress) -> list[Answer]:
        """With the likeliest token each time. The answers' figures are added to `tally`."""
        ends, is_chat = sorted(self.examples.end_ids), bool(self.examples.end_ids)
        prompts, answers = [one.prompt for one in self.questions], []
        settings = SamplingParams(temperature=0, stop_token_ids=ends, starts_text=is_chat)
        params = [dataclasses.replace(settings, max_tokens=min(self.max_tokens, self.length - len(x))) for x in prompts]
        completions = complete(engine, prompts, params, adapter, functools.partial(progress, "Answering"))
        for completion, (number, _, ids) in zip(completions, self.questions, strict=True):
            is_ended = ids[-1] in self.tokenizer.stop_ids | self.examples.end_ids
            expected, row = self.tokenizer.decode(ids[: len(ids) - is_ended]), self.examples.row(number)
            figures = self.scoring.figures(completion.text, expected, row)
            answers.append(Answer(row, expected, completion.text, str(completion.finish_reason), figures))
            tally.add(figures)
        return answers

    def sample(self, answers: Sequence[Answer]) -> list[dict[str, str]]:
        """A few, for a log. They are the same rows each time."""
        return [
            {"prompt": self.tokenizer.decode(question.prompt), "expected": answer.expected, "answer": answer.text}
            for question, answer in zip(self.questions[:_SAMPLES], answers, strict=False)
        ]


def complete(
    engine: "Engine", prompts: Sequence[Any], params: Sequence[SamplingParams], adapter: str | None, report: Any
) -> "Iterator[Completion]":
    """In order. `report` is told how many are done, and of how many."""
    from ...serve.api import complete_all

    size = _AT_ONCE * engine.model.mesh.ranks
    for start in range(0, len(prompts), size):
        report(start, len(prompts))
        part = prompts[start : start + size]
        yield from complete_all(engine, part, params[start : start + size], [adapter] * len(part))
    report(len(prompts), len(prompts))


@functools.partial(jax.jit, static_argnums=0)
def _figures(objective: Objective, losses: Any, reference: Any, batch: TrainingBatch) -> Any:
    return objective.figures(losses, reference, batch), objective.units(batch)
