"""Sets the scratch that is planned beside what the TPU compiler needs, on real-size cases.

    python benchmarks/plan_memory.py [CACHE.json]

A case takes up to a few minutes to compile. CACHE keeps the compiler's figures; delete it when a step changes.
"""

import json
import sys
from pathlib import Path

from pagedmoe.compare.planner import Settings, predict
from pagedmoe.compare.platforms import read_platform
from pagedmoe.compare.workloads import Finetuning, Workload, read_workload
from pagedmoe.configs import read_config
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.weights.source import open_model

GRANITE, QWEN, MIXTRAL = "granite-3.1-1b-a400m", "qwen3-30b-a3b", "mixtral-8x7b"

RECIPE = "recipe"  # The model's own, in configs/recipes.

CASES = [
    (GRANITE, "chat", "tpu-v5e-1", "data=1"),
    (GRANITE, "lora", "tpu-v5e-1", "data=1"),
    (MIXTRAL, "chat", "tpu-v6e-8", "expert=8"),
    (GRANITE, "rag", "tpu-v6e-1", "data=1"),
    (GRANITE, "chat", "tpu-v5e-4", "data=2,tensor=2"),
    (QWEN, "chat", "tpu-v5p-8", "tensor=4"),
    (QWEN, "single-stream", "tpu-v5e-1", "data=1"),
    (MIXTRAL, "rag", "tpu-v5p-8", "tensor=4"),
    ("gemma4-26b-a4b", RECIPE, "tpu-v6e-8", "expert=4,tensor=2"),
    ("gemma4-31b", "study-4096-512", "tpu-v6e-8", "tensor=8"),
]


def workload_of(model: str, name: str) -> Workload:
    if name == RECIPE:
        recipe = read_config("recipes", model)
        return Finetuning(**{"steps": 1} | {key: recipe[key] for key in Finetuning.model_fields if key in recipe})
    workload = read_workload(name)
    if isinstance(workload, Finetuning):
        return workload
    return workload.model_copy(update={"request_rates": workload.request_rates[-1:]})  # The rest take time, no memory.


def main(cache: Path | None) -> None:
    compiled = json.loads(cache.read_text()) if cache and cache.exists() else {}
    print("| model | workload | platform | mesh | planned | compiled |")
    print("|---|---|---|---|--:|--:|")
    for case in CASES:
        key, (model, name, platform, mesh) = " ".join(case), case
        settings = Settings(ModelOptions(mesh=mesh), compile=key not in compiled, ranges=False)
        prediction = predict(open_model(model), read_platform(platform), workload_of(model, name), settings)
        assert prediction.memory is not None, prediction.why_not
        if prediction.compiled:
            compiled[key] = prediction.compiled.temporaries
            if cache:
                cache.write_text(json.dumps(compiled, indent=1))
        sizes = [f"{size / 2**30:.2f}" for size in (prediction.memory.temporaries, compiled[key])]
        print("|", " | ".join([*case, *sizes]), "|", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
