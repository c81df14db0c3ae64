"""Data files that the first release read in another way. A fixture script uses this with that release's code."""

import json
import zlib

import pyarrow
import pyarrow.parquet

from pagedmoe.models.hf.config import Config
from pagedmoe.models.hf.tokenizer import Tokenizer

from . import templates, tiny

_USER, _ANSWER = {"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}
_PAIR = {"prompt": "A", "completion": "B"}
_CALL = {"role": "assistant", "content": "C", "tool_calls": [{"name": "f", "arguments": {"x": 1, "y": None}}]}
_RESULT = {"role": "tool", "content": "2"}
_TOOL = {"name": "f", "strict": True, "parameters": {"properties": {"x": {"type": "integer"}, "y": None}}}
_ROWS = [
    _PAIR | {"context": "C", "label": False},
    {"instruction": "A", "input": "C", "output": "B"},
    {"instruction": "A", "context": ["C"], "output": "B"},
    [_USER, _ANSWER | {"loss": False}, _USER, _ANSWER | {"reasoning": "R"}, _USER],
    [_USER, _ANSWER | {"reasoning_content": "<end>"}, _USER, _ANSWER],
    {"messages": [_USER, _CALL, _RESULT, _ANSWER, _USER, _ANSWER], "tools": [_TOOL]},
    [json.dumps(_USER), json.dumps(_ANSWER)],
    {"messages": [{"role": "thought", "content": "A"}, _ANSWER]},
    {"text": "<new> text"},
]
TEMPLATES = ["GRANITE_TOOLS", "QWEN3", "MIXTRAL", "GEMMA4"]
OPTIONS = {"skip_bad_rows": True}


def write_files(folder, template):
    """The tokenizer, and a pattern for the files."""
    tiny.write_tokenizer(folder, getattr(templates, template), adds_bos=False)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"add_bos_token": True, "added_tokens_decoder": {"260": {"content": "<new>"}}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, _ROWS)))
    (folder / "data.csv").write_text("prompt,completion\n A,    B\n")
    tools = pyarrow.ListArray.from_arrays([0, 1], pyarrow.array([json.dumps(_TOOL)], pyarrow.json_()))
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": ["A"], "output": ["B"], "tools": tools}), folder / "data.parquet"
    )
    return Tokenizer.read(folder, Config({}, "config.json")), str(folder / "data.*")


def described(examples):
    """All that decides a run's batches."""
    items = [[ids.tolist(), trained.tolist()] for ids, trained in examples.items]
    content = json.dumps([items, [list(map(int, sequence)) for sequence in examples.sequences]])
    return {"fingerprint": examples.fingerprint, "examples": len(items), "crc": zlib.crc32(content.encode())}
