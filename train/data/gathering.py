"""Tokenises rows one by one, and keeps only a few numbers of each in memory."""

import array
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

from ...common.errors import UserError
from ...models.hf.tokenizer import Tokenizer
from .examples import Contents
from .findings import DataFindings
from .layouts import Chat, Text, is_trained
from .masking import Encoder, Example
from .pairs import Pair


class Gathered:
    """The examples of the rows so far, each within `limit` tokens.

    Attributes:
      sizes, targets: For each example, its tokens and those with loss.
      counts: For each good row, its examples. `lengths` and `answers` are as in `Index`.
      row_sizes: For each good row, the bytes of its JSON, if the rows are kept.
      keys: For each good row, a hash of its prompt, if the rows are kept.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        encoder: Encoder,
        limit: int,
        findings: DataFindings,
        files: Contents[IO[bytes]],
        keeps_rows: bool,
    ) -> None:
        self._encoder, self._limit, self._findings = encoder, limit, findings
        self._files, self._keeps_rows, self._can_stop = files, keeps_rows, bool(tokenizer.stop_ids)
        self.sizes, self.targets, self.counts, self.lengths, self.row_sizes = (array.array("i") for _ in range(5))
        self.answers, self.keys = array.array("q"), array.array("q")
        self.end_ids: set[int] = set()
        sources = tokenizer.template and tokenizer.template.sources
        self.digest = hashlib.sha256(json.dumps([tokenizer.size, sources]).encode())

    def add(self, example: Chat | Text | Pair | None, row: Any) -> None:
        if example is None:
            return self._findings.remark("marked")
        if isinstance(example, Pair):
            first, wholes = example.chosen, [self._side(side) for side in example]
            kept, length = _fit_pair(wholes, self._limit), sum(len(whole.ids) for whole in wholes)
        else:
            first, wholes = example, self._encoder.encode(example)
            kept = [piece for whole in wholes for piece in _fit(example, whole, self._limit) if piece.trained.any()]
            length = max(len(whole.ids) for whole in wholes)
        self.digest.update(json.dumps(example, sort_keys=True, default=str).encode())
        ends = {end for whole in wholes if isinstance(first, Chat) for end in self._encoder.end_tokens(whole)}
        self.end_ids |= {end for end in ends if end is not None}
        is_cut = _has_prompt(first) and length > self._limit and _targets(kept) < _targets(wholes)
        if not kept:
            self._findings.remark("left_out")
        elif isinstance(example, Pair) and kept[0].ids.tobytes() == kept[1].ids.tobytes():
            kept = []
            self._findings.remark("alike")
        elif is_cut:
            self._findings.remark("cut")
        elif self._can_stop and None in ends:
            self._findings.remark("endless")
        self._write(kept)
        self.lengths.append(length)
        has_answer = kept and _has_prompt(first) and not is_cut
        self.answers.append(len(self.sizes) - 1 - isinstance(example, Pair) if has_answer else -1)
        if self._keeps_rows:
            line = f"{json.dumps(row, ensure_ascii=False, default=str)}\n".encode(errors="backslashreplace")
            self.row_sizes.append(self._files.rows.write(line))
            self.keys.append(_prompt_key(first))

    def _side(self, side: Chat | Text) -> Example:
        whole, *others = self._encoder.encode(side)
        if others:
            raise UserError(
                "the chat template rewrites a turn of an answer once another follows; keep one turn in each answer"
            )
        return whole

    def _write(self, examples: Sequence[Example]) -> None:
        for example in examples:
            self._files.ids.write(example.ids.tobytes())
            self._files.trained.write(example.trained.tobytes())
            self.sizes.append(len(example.ids))
            self.targets.append(_targets([example]))
        self.counts.append(len(examples))


def _targets(examples: Sequence[Example]) -> int:
    return sum(example.trained.tobytes().count(1) for example in examples)


def _has_prompt(example: Chat | Text) -> bool:
    return isinstance(example, Chat) or bool(example.prompt)


def _prompt_key(example: Chat | Text) -> int:
    if isinstance(example, Chat):
        first = next(index for index, message in enumerate(example.messages) if is_trained(message))
        prompt: Any = [message["content"] for message in example.messages[: first or None]]
    else:
        prompt = example.prompt or example.completion
    return int.from_bytes(hashlib.sha256(json.dumps(prompt).encode()).digest()[:8], signed=True)


def _fit(example: Chat | Text, whole: Example, limit: int) -> Iterator[Example]:
    """An answer is no use without its prompt, so it is cut. Plain text goes on in pieces that overlap by a token."""
    for start in [0] if _has_prompt(example) else range(0, len(whole.ids), limit - 1):
        trained = whole.trained[start : start + limit].copy()
        trained[0] = False
        yield Example(whole.ids[start : start + limit], trained)


def _fit_pair(wholes: Sequence[Example], limit: int) -> list[Example]:
    """Both share a sequence. Each may take half of it, and whatever the other leaves."""
    rooms = [max(limit // 2, limit - len(other.ids)) for other in reversed(wholes)]
    kept = [Example(whole.ids[:room], whole.trained[:room]) for whole, room in zip(wholes, rooms, strict=True)]
    return kept if all(side.trained.any() for side in kept) else []
