"""Scores a small multiple-choice task with lm-eval twice, in float32: through `pagedmoe serve`, and with transformers.

Usage: python benchmarks/lm_eval_agreement.py --lm_eval_python=PATH

PATH is the Python of an environment with `lm-eval[api,hf]`. The items are model-written. They are there to compare
two back ends, and say nothing about how good a model is.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags

from pagedmoe.models.weights.source import DEFAULT_MODEL

_MODEL = flags.DEFINE_string("model", DEFAULT_MODEL, "A hub id or a folder.")
_PYTHON = flags.DEFINE_string("lm_eval_python", sys.executable, "The Python that has lm-eval and torch.")

_TOLERANCE = 1e-3
# The right choice is the first.
_ITEMS = [
    ("What is the capital of Australia?", "Canberra", "Sydney", "Melbourne"),
    ("Which planet is closest to the Sun?", "Mercury", "Venus", "Mars"),
    ("What is 17 times 6?", "102", "96", "112"),
    ("Which gas do plants take in to make sugar?", "Carbon dioxide", "Nitrogen", "Pure oxygen"),
    ("Who wrote Don Quixote?", "Miguel de Cervantes", "Gabriel García Márquez", "Lope de Vega"),
    ("Which structure is last in, first out?", "A stack", "A queue", "A binary heap"),
    ("What is the chemical symbol of tungsten?", "W", "Tu", "Tg"),
    ("How many sides has a hexagon?", "Six", "Five", "Eight"),
    ("Which city lies on the Danube?", "Budapest", "Kraków", "Zürich"),
    ("What does the HTTP status 404 mean?", "Not found", "Too many requests", "Forbidden"),
    ("Which number is prime?", "97", "91", "87"),
    ("What is the Japanese word for cat?", "猫", "犬", "鳥"),
]


def write_task(folder: Path) -> None:
    rows = []
    for index, (question, *choices) in enumerate(_ITEMS):
        label = index % len(choices)
        rows.append({"question": question, "choices": choices[-label:] + choices[:-label], "label": label})
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "agreement",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "agreement.yaml").write_text(json.dumps(task))


def score(folder: Path, backend: str, arguments: str) -> dict[str, np.ndarray]:
    """For each item: whether it was right, and each choice's log-likelihood and whether it is the greedy one."""
    command = [_PYTHON.value, "-P", "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--device=cpu"]
    command += ["--tasks=agreement", f"--include_path={folder}", "--batch_size=12", "--log_samples"]
    subprocess.run([*command, f"--output_path={folder / backend}"], stdout=sys.stderr, check=True)
    (path,) = (folder / backend).rglob("samples_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    responses = np.array([sample["filtered_resps"] for sample in samples], str)
    right = np.array([sample["acc"] for sample in samples])
    return {"right": right, "loglikelihood": responses[..., 0].astype(float), "greedy": responses[..., 1]}


def score_served(folder: Path) -> dict[str, np.ndarray]:
    command = [sys.executable, "-P", "-m", "pagedmoe.cli.main", "serve", f"--model={_MODEL.value}", "--port=0"]
    command += ["--dtype=float32", "--max_model_len=256", "--max_num_seqs=16", "--max_num_batched_tokens=64"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                print(line, end="", file=sys.stderr)
                if url := re.match(r"Serving .* at (\S+)", line):
                    arguments = f"model={_MODEL.value},base_url={url[1]}/v1/completions,tokenizer_backend=huggingface"
                    return score(folder, "local-completions", arguments)
        finally:
            server.terminate()
    sys.exit("The server did not start")


def main(_: list[str]) -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(folder)
        ours, theirs = score_served(folder), score(folder, "hf", f"pretrained={_MODEL.value},dtype=float32")
    difference = np.abs(ours["loglikelihood"] - theirs["loglikelihood"])
    same_choice = ours["loglikelihood"].argmax(1) == theirs["loglikelihood"].argmax(1)
    same_greedy = ours["greedy"] == theirs["greedy"]
    print(f"accuracy: pagedmoe {ours['right'].mean():.4f}, transformers {theirs['right'].mean():.4f}")
    print(f"same choice: {same_choice.sum()} of {same_choice.size} items")
    print(f"same greedy flag: {same_greedy.sum()} of {same_greedy.size} choices")
    print(f"largest difference in log-likelihood: {difference.max():.1e}")
    return int(not (same_choice.all() and same_greedy.all() and difference.max() < _TOLERANCE))


if __name__ == "__main__":
    app.run(main)
