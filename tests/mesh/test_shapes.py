"""Meshes, layouts and budgets: arithmetic that needs no devices."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.cli.main import main
from pagedmoe.common.errors import UserError
from pagedmoe.kernels.backend import Backend
from pagedmoe.models.architecture import Axis
from pagedmoe.models.loading import plan as planning
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.task import Task
from pagedmoe.models.model import weight_demand
from pagedmoe.models.parallel.layout import Layout
from pagedmoe.models.parallel.mesh import MeshShape, check_mesh, plan_on_best_mesh, workable_meshes
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.budget import Limits
from support.planning import with_kernels
from support.tiny import write_tiny_model

BF16, GIB = jnp.dtype("bfloat16"), 2**30
GRANITE, MIXTRAL, GEMMA_MOE, GEMMA = (
    open_model(name).architecture for name in ("granite-3.1-1b-a400m", "mixtral-8x7b", "gemma4-26b-a4b", "gemma4-31b")
)
sizes = st.integers(1, 16)


def plan(architecture, mesh, limits, **changes):
    options = ModelOptions(host_memory=limits.host, resident_experts=limits.resident_experts, pack_experts=False)
    machine = dataclasses.replace(with_kernels(Backend("xla", "tpu"), memory=limits.device), **changes)
    return planning.plan_on(architecture, machine, Task(options), mesh).plan


@given(st.builds(MeshShape, sizes, sizes, sizes, sizes))
def test_a_mesh_is_read_back_from_its_text(mesh):
    assert MeshShape.parse(str(mesh)) == MeshShape.parse(f" {str(mesh).replace(',', ' , ')} ") == mesh


@pytest.mark.parametrize(
    ("text", "cause"),
    [("experts=2", "did you mean expert"), ("8", "names no axis"), ("", "names no axis"), ("data=2,data=4", "twice")]
    + [(f"tensor{size}", "no size") for size in ("", "=0", "=-2", "=2.0", "=²", "=2;data=2")],
)
def test_a_misspelt_mesh_is_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        MeshShape.parse(text)


@pytest.mark.parametrize(
    ("architecture", "mesh", "devices", "cause"),
    [
        (GEMMA, "expert=8", 8, "the model has no experts"),
        (MIXTRAL, "expert=16", 16, "the model has 8 experts"),
        (GRANITE, "tensor=6", 6, "does not divide the model's 16 attention heads"),
        (GRANITE, "tensor=4", 2, "this machine has 2"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_with_meshes_that_can(architecture, mesh, devices, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        check_mesh(MeshShape.parse(mesh), architecture, devices)
    offered = str(refusal.value).partition("; use ")[2].split(" or ")
    for flag in offered:
        check_mesh(MeshShape.parse(flag.removeprefix("--mesh=")), architecture, devices, processes=2)


@pytest.mark.parametrize(
    ("architecture", "job", "expected"),
    [
        (GEMMA_MOE, {"devices": 8, "sequences": 64}, "expert=8"),
        (GEMMA_MOE, {"devices": 8, "sequences": 1}, "tensor=8"),
        (GEMMA_MOE, {"devices": 8, "sequences": 4, "training": True}, "expert=4,tensor=2"),
        (GEMMA, {"devices": 16, "host_devices": 4, "sequences": 64}, "data=4,tensor=4"),
        (GEMMA, {"devices": 16, "host_devices": 4, "sequences": 8, "training": True}, "fsdp=4,tensor=4"),
        (MIXTRAL, {"devices": 3, "sequences": 64}, "expert=3"),
    ],
)
def test_the_default_mesh(architecture, job, expected):
    assert str(workable_meshes(architecture, **job)[0]) == expected


def test_a_mesh_that_does_not_fit_gives_way_to_one_that_does():
    workable = workable_meshes(GEMMA, 8, host_devices=2, sequences=64)

    def fit(mesh):
        return plan(GEMMA, mesh, Limits(16 * GIB, 0))

    assert str(workable[0]) == "data=4,tensor=2"
    assert plan_on_best_mesh(None, workable, fit).device_bytes <= 16 * GIB
    with pytest.raises(UserError, match=r"With --mesh=data=8, on each device: .*does not fit.*it fits with --mesh="):
        plan_on_best_mesh(MeshShape(data=8), workable, fit)


@given(st.sampled_from(["width", "vocabulary"]), st.integers(1, 3000), sizes, st.integers(1, 2))
def test_a_padded_axis_holds_each_item_once(name, size, tensor, sections):
    layout, axis = Layout(GRANITE, MeshShape(tensor=tensor)), Axis(name, size, sections=sections)
    sources = layout.sources(axis, layout.cut(axis))
    assert sorted(sources[sources < size * sections]) == list(range(size * sections))
    assert len(sources) % tensor == 0 and len(sources) // sections - size < 32 * tensor


@pytest.mark.parametrize("tensor", [1, 2, 4, 8, 16])
def test_each_device_has_the_kv_heads_of_its_queries(tensor):
    layout = Layout(GEMMA_MOE, MeshShape(tensor=tensor))
    for kind in GEMMA_MOE.mixers:
        queries, keys = (layout.cut(axis) for axis in (Axis("heads", kind.heads), Axis("kv_heads", kind.kv_heads)))
        for first_query, first_key in zip(queries.starts, keys.starts, strict=True):
            needed = np.arange(first_query, first_query + queries.size) // (kind.heads // kind.kv_heads)
            assert sorted(set(needed)) == list(range(first_key, first_key + keys.size))


def test_a_device_holds_its_share_of_the_weights_and_pages_its_share_of_the_pool():
    mesh, whole = MeshShape(fsdp=2, expert=2, tensor=2), weight_demand(MIXTRAL, BF16)
    own = plan(MIXTRAL, mesh, Limits(8 * GIB, 100 * GIB))
    assert own.demand.weights == pytest.approx(whole.weights / 4, rel=0.01)
    assert own.paged and own.pool_bytes * 8 == own.host_bytes == whole.all_experts
    with pytest.raises(UserError, match=r"--host_memory=168"):  # `data` copies the pool.
        plan(MIXTRAL, dataclasses.replace(mesh, data=2), Limits(8 * GIB, 100 * GIB), has_disk=False)


@pytest.mark.parametrize("mesh", ["expert=4", "tensor=4", "data=2,expert=2,tensor=2"])
@pytest.mark.parametrize("host", [5 * GIB, 40 * GIB])
def test_the_caches_of_a_disk_share_the_hosts_budget(mesh, host):
    own = plan(MIXTRAL, mesh := MeshShape.parse(mesh), Limits(16 * GIB, host))
    assert own.on_disk and host - mesh.devices * own.demand.expert_bytes < own.host_bytes <= host
    assert own.disk_bytes == weight_demand(MIXTRAL, BF16).all_experts


def test_the_default_mesh_is_one_that_needs_no_disk_if_there_is_any():
    machine = dataclasses.replace(with_kernels(Backend("xla", "tpu")), devices=34, host_devices=1)

    def chosen(host):
        options = ModelOptions(host_memory=host, resident_experts=0.5, pack_experts=False)
        deployment = planning.plan(GRANITE, machine, Task(options))
        return deployment.mesh.data, deployment.plan.on_disk

    assert [chosen(size * 2**20) for size in (200, 100, 10)] == [(2, False), (1, False), (2, True)]


def test_several_processes_page_from_disk_too():
    assert plan(MIXTRAL, MeshShape(expert=4), Limits(16 * GIB, 40 * GIB), processes=2).on_disk


def test_slots_round_down_to_at_least_one_on_each_device():
    limits = Limits(80 * GIB, 100 * GIB, resident_experts=0.2)
    assert set(plan(MIXTRAL, MeshShape(expert=4), limits).quotas) == {1}
    assert plan(GRANITE, MeshShape(expert=4), limits).slots == 38  # Of 192.
    with pytest.raises(UserError, match=r"The least is --resident_experts=0.125"):
        plan(MIXTRAL, MeshShape(expert=4), dataclasses.replace(limits, resident_experts=0))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--mesh=tensor=2", "this machine has 1; use --mesh=data=1"),
        ("--expert_placement=absent", "Cannot read the routing trace absent"),
        ("--process_id=1", "--coordinator=HOST:PORT"),
        ("--coordinator=127.0.0.1", "is no address"),
        ("--coordinator=127.0.0.1:1", "needs --num_processes"),
        ("--coordinator=127.0.0.1:1 --num_processes=2 --process_id=2", "they count from 0"),
        ("--device_memory=1KiB", "does not fit"),
    ],
)
def test_a_refused_command_says_why_and_leaves_an_earlier_trace(tmp_path, capsys, flags, cause):
    trace = tmp_path / "trace"
    trace.write_text("earlier")
    model = write_tiny_model(tmp_path / "model", "granite")
    assert main(["generate", f"--model={model}", "--prompt=a", f"--routing_trace={trace}", *flags.split()]) == 1
    assert cause in capsys.readouterr().err and trace.read_text() == "earlier"
