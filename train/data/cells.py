"""Lists of messages in a table's cells, which hold only text."""

import contextlib
import re
from typing import Any

from ...common.errors import UserError
from .layouts import RowLayout
from .messages import is_message, structured

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"]\w+['"]\s*:.*\}\s*\]\s*""", re.DOTALL)
# A quoted string, or the gap between two dicts, where NumPy prints no comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=\})\s+(?=\{)""")


def with_messages(row: dict[str, str], layout: RowLayout) -> dict[str, Any]:
    """A prompt and a completion are messages only if both are, as either may be a text that quotes some."""
    found = {key: messages for key in layout if key and (messages := _messages(row[key], key))}
    return row if layout.text or (layout.completion and len(found) < 2) else row | found


def _messages(cell: str, column: str) -> list[Any] | None:
    if not _MESSAGES.fullmatch(cell):
        return None
    with contextlib.suppress(UserError):
        parsed = structured(_STRING_OR_GAP.sub(lambda found: found[1] or ",", cell), column)
        return parsed if isinstance(parsed, list) and all(map(is_message, parsed)) else None
    if "': array(" in cell and "'role': '" in cell:
        raise UserError(f"{column} holds messages with NumPy's arrays in them; save the rows as JSON or Parquet")
    return None
