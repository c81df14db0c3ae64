"""`generate --prompts_file`: a prompt on each line of a text, or in each row of a file that `finetune` could read."""

import contextlib
import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..common.errors import UserError
from ..common.files import text_of
from ..common.places import path_or_url
from ..models.hf.messages import as_text, from_json
from ..train.data.csv_rows import COLUMN_NAME
from ..train.data.files import TEXT_SUFFIXES, parse_rows, read_rows, unzipped
from ..train.data.findings import DataFindings
from ..train.data.options import DataOptions
from ..train.data.rows import Row, column_key, listed

_log = logging.getLogger(__name__)

_MESSAGES = "messages"


class FilePrompt(NamedTuple):
    where: str
    given: str | list[Any]  # A user's message, or a conversation.


def read_prompts(path: str, column: str) -> list[FilePrompt]:
    findings, column = DataFindings(), column_key(column)
    prompts = []
    for row in _rows(path, column, findings):
        findings.where = row.where
        try:
            prompts.append(FilePrompt(row.where, _prompt(row, column, findings)))
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from error
    for sentence in findings.sentences(path, column):
        _log.warning(sentence)
    if not prompts:
        raise UserError(f"{path} has no prompts; write one on each line")
    return prompts


def _rows(path: str, column: str, findings: DataFindings) -> list[Row]:
    """The reader's errors name the flags of `finetune`."""
    options = DataOptions(text_column=column)
    try:
        if Path(path.lower().removesuffix(".gz")).suffix[1:] not in ("", *TEXT_SUFFIXES):
            return list(read_rows(path, options, findings))
        with unzipped(path_or_url(path), path) as stream:
            lines = _lines(path, stream.read())
            if not (lines and _are_rows([line.value for line in lines], column)):
                return lines
            stream.seek(0)
            return list(parse_rows(stream, path, options, findings))
    except UserError as error:
        message = str(error).replace("--text_column", "--prompt_column").partition(", or name its encoding")[0]
        raise UserError(message) from error


def _are_rows(lines: list[str], column: str) -> bool:
    """Whether they are JSON with that column, or begin with a table's header."""
    for text in lines[0], "".join(lines):
        with contextlib.suppress(ValueError, RecursionError, IndexError):
            first = value[0] if isinstance(value := json.loads(text), list) else value
            if isinstance(first, dict) and not {column, _MESSAGES}.isdisjoint(map(column_key, first)):
                return True
    names = [column_key(cell.strip(' "')) for cell in re.split(r"[,;\t|]", lines[0])]
    return column in names and all(map(COLUMN_NAME.fullmatch, names))


def _lines(path: str, content: bytes) -> list[Row]:
    try:
        text = text_of(content)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from error
    lines = (line.replace("\ufeff", "").strip() for line in re.split(r"\r*\n|\r", text))
    return [Row(f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line]


def _prompt(row: Row, column: str, findings: DataFindings) -> str | list[Any]:
    if row.problem:
        raise UserError(row.problem)
    given = row.value
    if isinstance(given, dict):
        cells = {column_key(key): value for key, value in given.items() if value not in (None, "")}
        if not (key := next((key for key in (column, _MESSAGES) if key in cells), None)):
            raise UserError(f"{column!r} is missing or empty (filled columns: {listed(cells)}); see --prompt_column")
        findings.not_read("file", (f"the column {other[:60]!r}" for other in cells if other != key))
        given = from_json(cells[key], key) if key == _MESSAGES else cells[key]
    if not isinstance(given, list):
        return as_text(given, "the prompt")
    if given and isinstance(given[-1], dict) and given[-1].get("role") == "assistant":
        findings.not_read("file", ["the assistant's message that ends a conversation"])
        given = given[:-1]
    if not given or not all(isinstance(message, dict) for message in given):
        raise UserError("a conversation must be a list of messages, each with a role and content")
    return given
