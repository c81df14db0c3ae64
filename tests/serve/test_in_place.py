"""A step writes the KV cache where it lies. A copy would cost every token as much as the cache is large."""

import pytest

from pagedmoe.compare.platforms import read_platform
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.model import describe, tree_bytes
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.task import ServingTask
from pagedmoe.serve.step.programs import Programs
from support import drafters, tiny


@pytest.mark.slow
@pytest.mark.parametrize(("name", "drafts", "tokens"), [("qwen4", 0, 1), ("qwen4", 0, 16), ("deepseek", 2, 1)])
def test_a_cpus_step_has_no_room_for_a_copy_of_a_cache(tmp_path, name, drafts, tokens):
    """Qwen4's last layer is in no loop, and a latent is the only row that a token writes."""
    folder, platform = tiny.write_checkpoint(tmp_path, *drafters.with_drafter(name)), read_platform("cpu")
    engine = EngineOptions(max_model_len=256, kv_cache_tokens=2**20, kv_dtype="fp8", speculative_tokens=drafts)
    architecture = engine.served(open_model(str(folder))).architecture
    deployment = plan(architecture, platform.machine, ServingTask(ModelOptions(), engine))
    programs = Programs(describe(deployment, platform.memories(deployment.mesh)), architecture.vocabulary)
    pages = tree_bytes(programs.state_spec.caches.kv[-1])
    assert programs.compile_step(tokens).memory_analysis().temp_size_in_bytes < pages / 4
