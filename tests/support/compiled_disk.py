"""The steps of a model whose experts stay on disk, compiled for a device that is not here, under `with_compiler`."""

from pagedmoe.compare.absent_callbacks import absent_callbacks
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.model import describe
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.task import ServingTask
from pagedmoe.serve.step.programs import Programs
from pagedmoe.train.lora.tuner import compile_step
from pagedmoe.train.settings import Recipe
from pagedmoe.train.task import TrainingTask
from support.compilers import report


def compile_on_disk(platform, name, options):
    """The plan and the report of a decode step, and those of a training step."""
    architecture, recipe = open_model(name).architecture, Recipe(batch_size=1)
    tasks = ServingTask(options, EngineOptions(kv_cache_tokens=1024)), TrainingTask(options, recipe, 256)
    deployments = (plan(architecture, platform.machine, task) for task in tasks)
    served, trained = (describe(each, platform.memories(each.mesh)) for each in deployments)
    with absent_callbacks(served.deployment):
        decode = Programs(served, architecture.vocabulary).compile_step(1, "cache")
        return (served.plan, report(decode)), (trained.plan, report(compile_step(trained, recipe, 256)))
