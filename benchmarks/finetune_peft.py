"""PEFT's side of finetune.py: transformers' own loss, packing by position ids, and fused AdamW."""

import json
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import peft
import torch
import transformers


def read_batches(path: Path) -> Iterator[tuple[dict, int, int]]:
    """The model's arguments, the count of targets, and the count of tokens."""
    arrays = {name: torch.from_numpy(values).long() for name, values in np.load(path).items()}
    for index in range(len(arrays["tokens"])):
        batch = {name: values[index] for name, values in arrays.items()}
        labels = torch.where(batch["weights"] > 0, batch["targets"], -100).roll(1, 1)
        inputs = {"input_ids": batch["tokens"], "position_ids": batch["positions"], "labels": labels}
        yield inputs | {"use_cache": False}, int(batch["weights"].sum()), int(batch["segment_ids"].count_nonzero())


@torch.no_grad()
def evaluate(model: torch.nn.Module, path: Path, step: int) -> Iterator[dict]:
    if path.exists():
        parts = [(model.eval()(**inputs).loss.item(), targets) for inputs, targets, _ in read_batches(path)]
        yield {"step": step, "eval_loss": sum(loss * count for loss, count in parts) / sum(n for _, n in parts)}


def train(model: torch.nn.Module, job: dict, folder: Path) -> Iterator[dict]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(parameters, weight_decay=job["weight_decay"], fused=True)
    yield from evaluate(model, folder / "eval.npz", 0)
    for step, (inputs, _, tokens) in enumerate(read_batches(folder / "train.npz")):
        optimiser.param_groups[0]["lr"] = job["rates"][step]
        loss = model.train()(**inputs).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, job["max_grad_norm"] or np.inf)
        optimiser.step()
        optimiser.zero_grad()
        yield {"step": step + 1, "loss": loss.item(), "grad_norm": norm.item(), "tokens": tokens}
    yield from evaluate(model, folder / "eval.npz", len(job["rates"]))


def main() -> None:
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    base = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"]))
    if "--checkpointing" in sys.argv:
        base.gradient_checkpointing_enable()
    model = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
    versions = {module.__name__: module.__version__ for module in (torch, transformers, peft)}
    print(json.dumps(versions | {"trained": model.get_nb_trainable_parameters()[0]}), flush=True)
    entries = train(model, job, folder)
    for _ in sys.stdin:
        print(json.dumps(next(entries) | {"peak_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}), flush=True)


if __name__ == "__main__":
    main()
