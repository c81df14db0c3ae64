"""What the user is told about data that is not trained as it was given."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

type Remark = Literal["bad", "marked", "left_out", "cut", "endless", "thought", "aside", "unlike", "null", "alike"]
type Unread = Literal["column", "beside_text", "key", "variable", "file"]

_MOST_NAMES = 100
_REMARKS: Mapping[Remark, str] = {
    "bad": "skipped as bad",
    "marked": "marked as not to be learnt; if a column only looks like such a mark, add --norow_marks",
    "left_out": "left out because the prompt fills --max_length",
    "cut": "cut at --max_length",
    "endless": "with no stop token to learn",
    "thought": "with reasoning that the template leaves out, at least without "
    """--chat_template_kwargs='{"enable_thinking": true}'""",
    "aside": "with text beside a tool call that the template leaves out",
    "unlike": "with an answer that cannot follow the served prompt, trained as the template writes it",
    "null": "with a null argument left out, as its tool does not take one",
    "alike": "left out because both answers are the same, as far as --max_length",
}
_UNREAD: Mapping[Unread, str] = {
    "column": "columns not read: {names} (--context_columns={first} would add one to the prompt)",
    "beside_text": "columns not read: {names} (--prompt_column={text} --completion_column={first} would train one)",
    "key": "message keys not read: {names} (--message_keys={first}:reasoning would read one as the reasoning)",
    "variable": "not used, as the chat template does not take it: {names}",
    "file": "not read: {names}",
}


class Counted(NamedTuple):
    rows: int
    first: str  # Where the first of them is.


class DataFindings:
    """Gathered while rows are read.

    Attributes:
      where: The row that is being read.
      columns: Those of all rows.
      remarks: The rows that are not trained in full.
      unread: The names of what was given but not used.
    """

    def __init__(self) -> None:
        self.where = ""
        self.columns: set[str] = set()
        self.remarks: dict[Remark, Counted] = {}
        self.unread: dict[Unread, dict[str, None]] = {}

    def remark(self, kind: Remark, detail: str = "") -> None:
        """At most once for a row."""
        rows, first = self.remarks.get(kind, (0, f"{self.where}: {detail}" if detail else self.where))
        self.remarks[kind] = Counted(rows + 1, first)

    def not_read(self, kind: Unread, names: Iterable[str]) -> None:
        for name in names:
            self.unread.setdefault(kind, {})[name] = None

    def sentences(self, path: str, text_column: str) -> Iterator[str]:
        for kind, (rows, first) in self.remarks.items():
            yield f"{rows:,} row{'s' * (rows > 1)} {_REMARKS[kind]} (first: {first.removeprefix(f'{path}, ')})"
        for kind, names in self.unread.items():
            shown = [name if kind == "file" else repr(name[:60]) for name in list(names)[:_MOST_NAMES]]
            more = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
            first = next(iter(names))
            yield _UNREAD[kind].format(
                names=", ".join(shown) + more, first=first if first.isidentifier() else shown[0], text=text_column
            )
