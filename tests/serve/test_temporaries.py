"""What a CPU's step holds beside its arguments, by its compiler."""

import pytest

from pagedmoe.compare.platforms import read_platform
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.model import tree_bytes
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.task import ServingTask
from pagedmoe.serve.step.programs import Programs
from support import drafters, tiny
from support.planning import described


def programs_of(model, engine):
    architecture, task = engine.served(open_model(model)).architecture, ServingTask(ModelOptions(), engine)
    return Programs(described(read_platform("cpu"), architecture, task), architecture.vocabulary)


@pytest.mark.slow
def test_the_plan_leaves_the_samplers_kernel_little_more_than_it_takes():
    programs = programs_of("granite-3.1-1b-a400m", EngineOptions(speculative_tokens=3, max_num_batched_tokens=256))
    if not programs.model.backend.has_kernel("sampling"):
        pytest.skip(programs.model.backend.reason)
    taken = programs.compile_step(256).memory_analysis().temp_size_in_bytes + tree_bytes(programs.state_spec.sampler)
    assert taken <= programs.model.plan.demand.scratch <= 1.5 * taken


@pytest.mark.slow
@pytest.mark.parametrize(("name", "drafts", "tokens"), [("qwen4", 0, 1), ("qwen4", 0, 16), ("deepseek", 2, 1)])
def test_a_cpus_step_has_no_room_for_a_copy_of_a_cache(tmp_path, name, drafts, tokens):
    """Qwen4's last layer is in no loop, and a latent is the only row that a token writes."""
    engine = EngineOptions(max_model_len=256, kv_cache_tokens=2**20, kv_dtype="fp8", speculative_tokens=drafts)
    programs = programs_of(str(tiny.write_checkpoint(tmp_path, *drafters.with_drafter(name))), engine)
    pages = tree_bytes(programs.state_spec.caches.kv[-1])
    assert programs.compile_step(tokens).memory_analysis().temp_size_in_bytes < pages / 4
