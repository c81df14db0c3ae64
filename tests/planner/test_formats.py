"""Plans for coded weights and an fp8 cache: their bytes, their costs, and when they are offered or refused."""

import dataclasses
import re

import pytest

from pagedmoe.common.errors import DoesNotFit, UserError
from pagedmoe.common.sizes import parse_size
from pagedmoe.compare.planner import Settings, calibrate, predict
from pagedmoe.compare.planner.deployment import check_request, deploy, task_of
from pagedmoe.compare.planner.fixes import fixes
from pagedmoe.compare.planner.layers import Layers
from pagedmoe.compare.planner.roofline import DEFAULT_EFFICIENCY, Column, Roofline, seconds
from pagedmoe.compare.platforms import read_platform
from pagedmoe.compare.workloads import read_workload
from pagedmoe.kernels.formats.coded.quantise import INT4, INT8
from pagedmoe.models.architecture import EXPERT_MATRICES
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.lora.adapter import Adapter, BaseModel
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.weights.source import open_model
from pagedmoe.models.weights.weight_formats import WeightFormats
from pagedmoe.serve import LLM
from support.gguf_files import mixed_model, write
from support.tiny import write_tiny_model

GRANITE, WORKLOAD = "granite-3.1-1b-a400m", read_workload("single-stream")


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return write(folder / "mixed.gguf", *mixed_model(folder)[0])


def layers_of(model, platform="tpu-v6e-1", encodings=(), **flags):
    platform, architecture = (
        read_platform(platform),
        dataclasses.replace(open_model(model).architecture, encodings=encodings),
    )
    deployment = deploy(architecture, platform, WORKLOAD, Settings.of_flags(flags), MeshShape())
    return Layers(deployment, Roofline(platform, deployment.dtype, DEFAULT_EFFICIENCY[platform.kind]))


def refusal(model, platform="gpu-rtx3090", **flags):
    task = task_of(WORKLOAD, Settings.of_flags(flags))
    with pytest.raises(DoesNotFit) as error:
        plan(open_model(str(model)).architecture, read_platform(platform).machine, task)
    return str(error.value)


def offers(*arguments, **flags):
    return dict(re.findall(r"The lossy --(\S+) ([\w ]+):", refusal(*arguments, **flags)))


def test_a_token_reads_the_coded_bytes_and_half_the_keys():
    plain, coded = layers_of(GRANITE), layers_of(GRANITE, weight_dtype="int4", kv_dtype="fp8")
    parts = {
        lambda layers: layers.projections(1, 1): 4.5 / 16,
        lambda layers: layers.head(1, 1): 6.5 / 16,
        lambda layers: layers.experts(8, 8, 1): 4.5 / 16,
        lambda layers: layers.mixing(layers.mixers[0][0], 4096, 4096, 1): 1 / 2,
    }
    for part, share in parts.items():
        saved = part(plain)[Column.BYTES] - part(coded)[Column.BYTES]
        weights = saved / (1 - share)
        assert 0.8 * part(plain)[Column.BYTES] < weights <= part(plain)[Column.BYTES]
    assert plain.head(1, 1)[Column.BYTES] - coded.head(1, 1)[Column.BYTES] == 49155 * 1024 * (16 - 6.5) / 8
    assert coded.deployment.plan.demand.kv * 2 == plain.deployment.plan.demand.kv


def test_a_kernel_reads_its_layers_expert_but_a_slot_holds_the_largest():
    encodings = tuple(((n, path), INT8 if n < 6 else INT4) for n in range(24) for path in EXPERT_MATRICES)
    plain, mixed, weights = layers_of(GRANITE), layers_of(GRANITE, encodings=encodings), 3 * 512 * 1024
    assert plain.experts(1, 1, 1)[Column.BYTES] - mixed.experts(1, 1, 1)[Column.BYTES] == weights * (16 - 5.5) / 8
    assert mixed.deployment.plan.demand.expert_bytes == weights * 8.5 / 8


def test_a_cpu_multiplies_codes_as_integers_but_not_backwards():
    int4, int8 = (layers_of(GRANITE, "cpu", weight_dtype=name) for name in ("int4", "int8"))
    forward, backward = ([seconds(x.projections(4096, 4096, back)) for x in (int4, int8)] for back in (False, True))
    assert forward[1] / forward[0] == pytest.approx(2.5 / 1.4, rel=0.05)
    assert backward[1] == pytest.approx(backward[0], rel=0.01)


def test_a_prediction_records_its_formats_and_calibrates_only_on_the_same_weights(gguf):
    source, platform = open_model(str(gguf)), read_platform("tpu-v6e-1")
    result = predict(source, platform, WORKLOAD, Settings.of_flags({"kv_dtype": "fp8"}, ranges=False)).result
    assert result.conditions.kv_dtype == "fp8" and "Q4_K" in result.resolved["weight_formats"].split("+")
    assert any("decoding quantised weights is not calibrated" in note for note in result.notes)
    other = result.model_copy(update={"kind": "measured", "resolved": result.resolved | {"weight_formats": "Q8_0"}})
    assert "stored in other formats" in calibrate([other], platform, {source.name: source}).left_out[0]


def test_each_lossy_format_is_offered_where_it_bears(gguf):
    no = "does not fit either"
    dense = {"weight_dtype=int8": no, "weight_dtype=int4": "fits"}
    assert offers("gemma4-31b") == dense
    assert offers("gemma4-31b", weight_dtype="int8") == {"weight_dtype=int4": "fits"}
    experts = {"expert_dtype=int8": no, "expert_dtype=int4": no}
    assert offers("qwen3-30b-a3b", max_num_seqs=1, device_memory=3 * 2**29) == experts | dense
    assert offers(GRANITE, kv_cache_tokens=800_000)["kv_dtype=fp8"] == "fits"
    assert offers(gguf, device_memory=2**20) == {}


def test_an_offer_needs_what_it_says():
    size = parse_size(
        re.search(r"--weight_dtype=int8 does not fit either: it needs device (\S+)\. ", refusal("gemma4-31b"))[1]
    )
    assert (
        layers_of("gemma4-31b", "gpu-h100-1", weight_dtype="int8", device_memory=size).deployment.plan.device_bytes
        <= size
    )
    refusal("gemma4-31b", "gpu-h100-1", weight_dtype="int8", device_memory=int(0.99 * size))


def test_the_planner_offers_them_last_and_as_lossy():
    platform, settings = read_platform("gpu-rtx3090"), Settings.of_flags({"kv_cache_tokens": 800_000})
    assert fixes(open_model(GRANITE).architecture, platform, WORKLOAD, settings) == [
        "leave out --kv_cache_tokens",
        "use --kv_dtype=fp8, which changes the answers a little",
    ]


def test_formats_that_no_machine_could_run_are_refused(gguf, tmp_path):
    for model, flags, cause in [
        (gguf, {"weight_dtype": "int8"}, r"already quantised \(.*Q4_K.*leave out --weight_dtype"),
        (gguf, {"expert_dtype": "int8"}, "already quantised.*leave out --expert_dtype"),
        (write_tiny_model(tmp_path / "moe", "granite"), {"weight_dtype": "int4"}, "down has 24 inputs.*multiple of 32"),
        (write_tiny_model(tmp_path / "dense", "gemma4_dense"), {"weight_dtype": "int4"}, "down_proj.* has 24 inputs"),
    ]:
        with pytest.raises(UserError, match=cause):
            check_request(open_model(str(model)).architecture, WORKLOAD, Settings.of_flags(flags))
    with pytest.raises(UserError, match="--kv_dtype=int8 is not supported; use fp8"):
        LLM(GRANITE, kv_dtype="int8")


def test_an_adapter_of_a_quantised_checkpoint_names_it():
    adapter = Adapter({}, "run", BaseModel("model.gguf"), WeightFormats("Q4_K+Q6_K"))
    assert adapter.other_format(WeightFormats("Q4_K+Q6_K")) is None
    assert adapter.other_format(WeightFormats(weight_dtype="int8", expert_dtype="int4")) == (
        "run was trained on Q4_K+Q6_K weights, but these are int8 with int4 experts; for the model that it learnt on, "
        "use --model=model.gguf and leave out --weight_dtype and leave out --expert_dtype"
    )
