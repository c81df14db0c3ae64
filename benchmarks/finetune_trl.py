"""TRL's side of finetune.py: `DPOTrainer.train`, with its defaults, on the pairs of each of our batches."""

import json
import resource
import sys
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers
import trl


def read_pairs(path: Path) -> list[list[dict[str, list[int]]]]:
    """Those of each step, as TRL tokenises them."""
    arrays, steps = dict(np.load(path)), []
    for batch in zip(arrays["tokens"], arrays["weights"], arrays["segment_ids"], strict=True):
        steps.append([])
        for tokens, weights, segments in zip(*batch, strict=True):
            for first in range(1, segments.max(), 2):
                chosen, rejected = (tokens[segments == number].tolist() for number in (first, first + 1))
                size = weights[segments == first].argmax() + 1
                steps[-1].append(
                    {"prompt_ids": chosen[:size], "chosen_ids": chosen[size:], "rejected_ids": rejected[size:]}
                )
    return steps


class InTurn(transformers.TrainerCallback):
    """Takes a step for each line on stdin."""

    def __init__(self, steps: list[list[dict[str, list[int]]]]) -> None:
        self.tokens = [sum(len(x["prompt_ids"]) + sum(map(len, x.values())) for x in pairs) for pairs in steps]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        report({module.__name__: module.__version__ for module in (torch, transformers, peft, trl)})

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        sys.stdin.readline()

    def on_log(self, _: Any, state: Any, __: Any, logs: dict, **___: Any) -> None:
        if "loss" in logs:
            entry = {"step": state.global_step, "loss": logs["loss"], "tokens": self.tokens[state.global_step - 1]}
            report(entry | {"peak_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss})


def report(values: dict) -> None:
    print(json.dumps(values), file=sys.__stdout__, flush=True)


def main() -> None:
    folder, sys.stdout = Path(sys.argv[1]), sys.stderr
    job, steps = json.loads((folder / "job.json").read_text()), read_pairs(folder / "train.npz")
    dtype = "bfloat16" if "--bfloat16" in sys.argv else "float32"  # TRL loads a model in float32 unless told.
    base = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, dtype))
    settings = trl.DPOConfig(
        str(folder / "trl"),
        beta=job["dpo_beta"],
        max_steps=len(steps),
        learning_rate=job["learning_rate"],
        lr_scheduler_type=job["schedule"],
        router_aux_loss_coef=job["router_loss"],
        bf16=dtype == "bfloat16",
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )

    class OnOurBatches(trl.DPOTrainer):
        def get_train_dataloader(self) -> torch.utils.data.DataLoader:
            return torch.utils.data.DataLoader(steps, batch_size=None, collate_fn=self.data_collator)

    unused = datasets.Dataset.from_list([{"prompt": "A", "chosen": " b", "rejected": " c"}])
    model = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
    trainer = OnOurBatches(model, args=settings, train_dataset=unused, callbacks=[InTurn(steps)])
    if "ref" in model.peft_config:  # Its copy of a loaded adapter. A new one has none, so it should cost nothing.
        model.delete_adapter("ref")
    trainer.train()


if __name__ == "__main__":
    main()
