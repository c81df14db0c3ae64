"""The kernels that read experts in place, at a model's sizes. Runs under `with_compiler`."""

import jax

from kernel_figures.ptxas import built_kernels
from pagedmoe.models.trials import in_place
from pagedmoe.models.trials.arrays import describe
from pagedmoe.models.trials.coded import expert_slots
from pagedmoe.models.trials.routed import routed_case
from pagedmoe.models.weights.source import open_model
from support.compilers import report


def build_in_place(platform, model, stored):
    architecture = open_model(model).architecture
    rig = platform.rig(architecture, "bfloat16")
    slots = expert_slots(architecture, rig.dtype, rig.backend)
    case = in_place.in_place_case(routed_case(architecture, 1, in_place.PLAN, rig.backend, stored, slots))
    lowered = jax.jit(lambda *given: case.kernel(*given)[0]).lower(*describe(case.arguments, rig))
    return built_kernels(lambda: report(lowered.compile()))
