"""The planned scratch against what the compilers have reported for real-size steps, with no compiler here."""

import pytest

from pagedmoe.compare.planner import Settings
from pagedmoe.compare.planner.deployment import deploy
from pagedmoe.compare.platforms import read_platform
from pagedmoe.compare.workloads import Finetuning, read_workload
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.step.scratch import GPU_SLACK
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.memory.limits import EngineOptions

GRANITE, QWEN, MIXTRAL = "granite-3.1-1b-a400m", "qwen3-30b-a3b", "mixtral-8x7b"

# The model, workload, platform, mesh, sequences, the model's options, and the compiler's MiB beyond the plan's arrays.
COMPILED = [
    (GRANITE, "rag", "tpu-v6e-1", "data=1", 64, {}, 148),
    (GRANITE, "chat", "tpu-v5e-4", "data=2,tensor=2", 64, {}, 169),
    (QWEN, "chat", "tpu-v5p-8", "tensor=4", 64, {}, 445),
    (QWEN, "single-stream", "tpu-v5e-1", "data=1", 64, {}, 517),
    (MIXTRAL, "rag", "tpu-v5p-8", "tensor=4", 64, {}, 169),
    ("gemma4-31b", "study-4096-512", "tpu-v6e-8", "tensor=8", 64, {}, 691),
    (GRANITE, "lora", "tpu-v5e-1", "data=1", 64, {}, 1101),
    (QWEN, "lora", "tpu-v6e-1", "data=1", 64, {}, 8576),
    (QWEN, "chat", "gpu-rtx3090", "data=1", 5, {"expert_dtype": "int4"}, 168),
    (QWEN, "chat", "gpu-h100-1", "data=1", 64, {"resident_experts": 0.5, "pack_experts": False}, 318),
    (MIXTRAL, "chat", "gpu-h100-1", "data=1", 16, {"resident_experts": 0.5, "pack_experts": True}, 249),
    (GRANITE, "chat", "gpu-h100-1", "data=1", 4, {"dtype": "float32"}, 162),
]


@pytest.mark.parametrize(("model", "workload", "platform", "mesh", "sequences", "options", "compiled"), COMPILED)
def test_scratch_is_a_near_bound(model, workload, platform, mesh, sequences, options, compiled):
    mode = "cache" if platform.startswith("gpu") else "auto"  # As they were compiled.
    settings = Settings(ModelOptions(**options), EngineOptions(max_num_seqs=sequences, paging_mode=mode))
    job = open_model(model).architecture, read_platform(platform), read_workload(workload)
    scratch = deploy(*job, settings, MeshShape.parse(mesh)).plan.demand.scratch
    assert compiled <= (scratch - GPU_SLACK * platform.startswith("gpu")) / 2**20 <= 2.5 * compiled


@pytest.mark.parametrize(
    ("mesh", "compiled"),
    [("data=1", 10059), ("data=2", 12876), ("expert=2", 5220), ("tensor=4", 10203), ("expert=2,tensor=2", 6227)],
)
def test_a_short_row_leaves_room_to_join_the_gradients_of_a_high_rank(mesh, compiled):
    workload = Finetuning(steps=10, batch_size=1, max_length=100, lora_rank=64)
    job = open_model(QWEN).architecture, read_platform("gpu-h100-8", {"device_memory": "800GiB"}), workload
    scratch = deploy(*job, Settings(), MeshShape.parse(mesh)).plan.demand.scratch
    assert compiled <= (scratch - GPU_SLACK) / 2**20 <= 1.1 * compiled
