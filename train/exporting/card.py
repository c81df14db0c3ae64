"""The model card of an export, as the Hugging Face Hub shows it."""

import os
import re
from typing import Any

import yaml

from ...models.lora.adapter import Adapter
from ...models.lora.run_folder import Record
from ...models.weights.source import ModelSource

CARD_FILE = "README.md"
_SHOWN = ("objective", "batch_size", "max_length", "learning_rate", "schedule", "seed", "system_prompt")


def model_card(adapter: Adapter | None, source: ModelSource, record: Record | None, merged: bool) -> bytes:
    """A run of blocks has a `record` and no `adapter`. Local files are named without their folders."""
    settings, base = record.settings if record else {}, source.name if source.commit else _last_part(source.location)
    data = settings.get("data") or []
    data = [data] if isinstance(data, str) else data
    on_hub = [name for name in data if ",revision=" in name]
    header: dict[str, Any] = {"library_name": "transformers" if merged else "peft", "pipeline_tag": "text-generation"}
    if source.commit:
        header |= {"base_model": base.partition(":")[0], "base_model_relation": "finetune" if merged else "adapter"}
    header |= {"datasets": sorted({name.partition(",")[0] for name in on_hub})} if on_hub else {}
    header["tags"] = [*["lora"] * bool(adapter), "pagedmoe", *([settings.get("objective", "sft")] if record else [])]
    facts, own, how = (
        {"base model": base, "revision": source.commit},
        ("block_layers", "block_steps"),
        "tuned by blocks",
    )
    if adapter:
        ranks = {name: factors.a.shape[-2] for (_, name), factors in adapter.factors.items()}
        facts["adapted"] = ", ".join(f"{name} (rank {rank})" for name, rank in ranks.items())
        own, how = ("lora_alpha",), f"{'merged with' if merged else 'as tuned by'} a LoRA adapter"
    if record:
        facts["data"] = ", ".join(name if name in on_hub else _last_part(name) for name in data)
        facts["step"] = f"{record.step} of {settings.get('steps')}"
        facts |= {
            name: settings.get(name) for name in _SHOWN + own + ("dpo_beta",) * (settings.get("objective") == "dpo")
        }
    load = "from transformers import AutoModelForCausalLM" if merged else "from peft import AutoPeftModelForCausalLM"
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_text(base)}, {how}",
        "Exported by pagedmoe. The licence of the base model applies.",
        _table("setting", {name: _text(value) for name, value in facts.items() if value is not None}),
        *(_evaluation(record) if record and record.evaluation else []),
        "## Use",
        f"```sh\npagedmoe serve --{'model' if merged else 'adapter'}=THIS_FOLDER\n```",
        f'```python\n{load}\n\nmodel = {load.rpartition(" ")[2]}.from_pretrained("THIS_FOLDER")\n```\n',
    ]
    return "\n\n".join(parts).encode(errors="backslashreplace")


def _evaluation(record: Record) -> list[str]:
    figures = {name: f"{value:.4g}" for name, value in (record.evaluation or {}).items()}
    note = "Measured on the run's held-out rows. They also picked this checkpoint, so new rows may score lower."
    return ["## Evaluation", note, _table("figure", figures)]


def _table(title: str, rows: dict[str, str]) -> str:
    return "\n".join([f"| {title} | value |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())])


def _last_part(path: str) -> str:
    return os.path.basename(path.rstrip("/"))


def _text(value: object) -> str:
    """Markdown that shows just this text, on one line."""
    return re.sub(r"[\\`*\[\]<>|&#!~$]|(?<!\w)_|_(?!\w)|:(?=//)", r"\\\g<0>", " ".join(str(value).split()))
