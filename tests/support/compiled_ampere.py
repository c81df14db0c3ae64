"""A whole step, and what ptxas made of its kernels. Runs under `with_compiler`."""

from kernel_figures.ptxas import built_kernels
from pagedmoe.train.settings import Recipe
from support.compiled_serving import compile_serving
from support.compiled_training import compile_training


def compile_step(platform, job, model, memory):
    if job == "serving":
        return built_kernels(
            lambda: compile_serving(
                platform, model, memory, False, max_num_seqs=16, max_model_len=8192, kv_cache_tokens=16384
            )
        )
    return built_kernels(lambda: compile_training(platform, model, memory, Recipe(batch_size=1), 2048))
