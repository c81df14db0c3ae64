"""Prompts of exact lengths, none of which begins like another."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import numpy as np

from ... import configs
from ...common.errors import UserError
from ...common.files import text_of
from ...models.hf.tokenizer import Tokenizer

type Prompt = str | list[int]

_PROMPT_KEYS = ("prompt", "question", "instruction", "input")
_TEXT_KEYS = (*_PROMPT_KEYS, "context", "text", "messages", "conversations", "conversation", "content", "value")
_TEXT_KEYS += ("completion", "output", "response", "answer")
_TRIES = 50
_TAG_LETTERS, _TAG_LENGTH = "abcdefghijklmnopqrstuvwxyz", 6
TAGS = len(_TAG_LETTERS) ** _TAG_LENGTH


class Prompts:
    """Real text is passages in a shuffled order, cut to length. Random ids would misstate routing."""

    def __init__(self, origin: str, tokenizer: Tokenizer) -> None:
        """`origin` is `text`, `random` or a file."""
        self._origin, self._tokenizer = origin, tokenizer
        self._passages = [] if origin == "random" else _read_passages(origin)
        self._lengths: dict[int, int] = {}
        self.sha256 = hashlib.sha256(json.dumps(self._passages).encode()).hexdigest()[:16] if self._passages else None
        self.repeated = False  # Whether a prompt was longer than all the text.

    def make(self, length: int, generator: np.random.Generator, tag: int | None = None) -> Prompt:
        """A `tag` is spelt out first, so that no prefix cache has seen the prompt. `length` counts a BOS."""
        if self._passages:
            return self.text(length, generator, tag)
        special = {*self._tokenizer.compiled.added_tokens}
        ids = generator.choice(np.setdiff1d(np.arange(self._tokenizer.size), [*special]), length).tolist()
        return (self._tokenizer.encode(_spell(tag)) + ids)[:length]

    def text(self, length: int, generator: np.random.Generator, tag: int | None = None) -> str:
        """Text that the tokenizer makes exactly `length` tokens of. A cut may change the last ones, so it checks."""
        tokenizer = self._tokenizer
        kept = length - len(tokenizer.encode(""))
        if kept < 1:
            raise UserError(f"A prompt of {length} tokens holds only special ones; use a larger input_len")
        for _ in range(_TRIES):
            ids = tokenizer.encode(_spell(tag) + "\n\n".join(self._draw(length, generator)), add_special_tokens=False)
            text = tokenizer.decode(ids[:kept], skip_special_tokens=False)
            if len(tokenizer.encode(text)) == length:
                return text
        raise UserError(
            f"No text from {self._origin} can be cut to exactly {length} tokens; try another length or file"
        )

    def _draw(self, length: int, generator: np.random.Generator) -> Iterator[str]:
        tokens = 0
        for turn in itertools.count():
            self.repeated |= turn > 0
            for index in generator.permutation(len(self._passages)).tolist():
                if index not in self._lengths:
                    self._lengths[index] = len(self._tokenizer.encode(self._passages[index], add_special_tokens=False))
                yield self._passages[index]
                if (tokens := tokens + max(self._lengths[index] - 1, 1)) > length:  # Joining may merge a token.
                    return


def _spell(tag: int | None) -> str:
    """The fastest letter comes first."""
    if tag is None:
        return ""
    base = len(_TAG_LETTERS)
    return "".join(_TAG_LETTERS[tag // base**place % base] for place in range(_TAG_LENGTH)) + ": "


def _read_passages(origin: str) -> list[str]:
    """A text file's paragraphs, or the rows of a file that `finetune` reads, or of one with prompts alone."""
    if origin == "text":
        return _paragraphs(resources.files(configs).joinpath("prompts", "text.txt").read_text("utf-8"))
    if Path(origin).suffix.lower() in (".txt", ".md"):
        passages = _paragraphs(_read_text(Path(origin)))
    else:
        passages = [passage for row in _read_rows(origin) if (passage := "\n".join(_texts(row)))]
    if not passages:
        raise UserError(f"{origin} has no text; give paragraphs in a .txt file, or rows with a prompt or text column")
    return passages


def _read_rows(origin: str) -> list[object]:
    """A table's header is found by its columns, and one of prompts alone is not among those that train."""
    from ...train.data import DataOptions
    from ...train.data.files import read_rows

    for column in (None, *_PROMPT_KEYS):
        try:
            rows = list(read_rows(origin, DataOptions(text_column=column)))
        except UserError as error:
            if "_column" in str(error):
                continue
            raise
        if bad := next((row for row in rows if row.problem), None):
            raise UserError(f"{bad.where}: {bad.problem}")
        return [row.value for row in rows]
    return []


def _read_text(path: Path) -> str:
    try:
        return text_of(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the prompts in {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _paragraphs(text: str) -> list[str]:
    return [part.strip() for part in re.split(r"\n\s*\n", re.sub(r"\r*\n|\r", "\n", text)) if part.strip()]


def _texts(value: object) -> Iterator[str]:
    """A row's text, without its ids, roles and labels."""
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, dict):
        by_key = {str(key).strip().lower(): item for key, item in value.items()}
        yield from _texts([by_key.get(key) for key in _TEXT_KEYS])
