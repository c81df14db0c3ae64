"""Served adapters against PEFT."""

import contextlib
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.cli.main import main
from pagedmoe.compare.platforms import read_platform
from pagedmoe.kernels.backend import Backend
from pagedmoe.models.loading.choice import named_adapters
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.lora import chosen
from pagedmoe.models.lora.bank import BASE, Room, describe_bank, stack_adapters
from pagedmoe.models.lora.files import read_adapter
from pagedmoe.models.model import tree_bytes
from pagedmoe.models.parallel.layout import Layout
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve import LLM, SamplingParams, UserError
from pagedmoe.serve.adapters import AdapterPlaces
from pagedmoe.serve.memory.task import ServingTask
from support import gpu, tpu
from support.adapters import peft_logits, tiny_adapter, write_peft, write_tiny_adapter
from support.serving import running_server
from support.stepping import Stepper, load
from support.tiny import FIXTURES, LOGIT_STRIDE, PROMPT, write_tiny_model

slow = pytest.mark.slow


def attention_only(folder, name):
    """Another adapter, on fewer targets and only in the first layer."""
    config, tensors = tiny_adapter(name, seed=1)
    config |= {"target_parameters": None}
    return write_peft(
        folder,
        config | {"layers_to_transform": [0]},
        {key: x for key, x in tensors.items() if re.search(r"\.0\.\w+_attn\.", key)},
    )


def logits_by_adapter(folder, name, adapters, tokens=40, backend=None, dtype="float32"):
    source = open_model(str(write_tiny_model(folder / "model", name)))
    paths = (
        attention_only(folder / "a", name),
        write_tiny_adapter(folder / "b", name),
        write_tiny_adapter(folder / "c", name, 2),
    )
    model = load(source.folder, backend, dtype, resident_experts=0.5)
    bank = stack_adapters([read_adapter(str(path), source) for path in paths], model.layout, model.dtype, model.backend)
    return [Stepper(model, bank=bank, adapter=index).feed(PROMPT[:tokens])[:, ::LOGIT_STRIDE] for index in adapters]


@pytest.mark.parametrize(
    "name",
    [
        "gemma4",
        *(pytest.param(name, marks=slow) for name in ("qwen3_mixed", "granite", "gpt_oss", "deepseek", "qwen4_moe")),
    ],
)
def test_one_adapter_among_others_gives_the_logits_of_peft(name, tmp_path):
    adapted, base = logits_by_adapter(tmp_path, name, [1, BASE])
    np.testing.assert_allclose(adapted, peft_logits(name), atol=1e-4, rtol=0)
    np.testing.assert_allclose(base, np.load(FIXTURES / "logits.npz")[name], atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("name", ["gemma4", "gpt_oss", "deepseek"])
def test_a_gpus_few_tokens_read_their_own_factors_and_give_those_logits(name, tmp_path):
    with mock.patch.object(chosen, "_InTurn", None):
        (logits,) = logits_by_adapter(tmp_path, name, [1], backend=Backend("xla", "gpu"))
    np.testing.assert_allclose(logits, peft_logits(name), atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("platform", [None, tpu, gpu], ids=["cpu", "tpu", "gpu"])
def test_through_the_bfloat16_kernels(platform, tmp_path):
    backend = platform and (tpu.TPU if platform is tpu else gpu.GPU)
    with platform.interpreted() if platform else contextlib.nullcontext():
        (logits,) = logits_by_adapter(tmp_path, "kernel_sized", [1], 4, backend, "bfloat16")
    expected = peft_logits("kernel_sized")[:4]
    np.testing.assert_allclose(logits, expected, atol=2**-5 * np.abs(expected).max(), rtol=0)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    model = write_tiny_model(folder / "model", "mixtral")
    config, tensors = tiny_adapter("mixtral")
    first = write_peft(folder / "first", config | {"base_model_name_or_path": str(model)}, tensors)
    return model, first, write_tiny_adapter(folder / "other", "mixtral", seed=1)


SETTINGS = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}
ONE_PROGRAM = SETTINGS | {"max_num_batched_tokens": 1}  # A server compiles every size of step when it starts.


def test_adapters_share_a_batch_but_not_a_prefix(tuned):
    model, first, other = tuned
    llm, names = LLM(model, adapters={"first": first, "other": other}, **SETTINGS), ["other", None, "first"]
    llm._engine.executor.bucket = lambda tokens: 16  # One program is enough.
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
    together = llm.generate([PROMPT] * 3, params, adapter=names)
    assert llm._engine.counters.cached_tokens == 0
    assert len({tuple(answer.token_ids) for answer in together}) == 3
    for name, answer in zip(names, together, strict=True):
        assert llm.generate([PROMPT], params, adapter=name)[0].token_ids == answer.token_ids
    assert llm._engine.counters.cached_tokens == 3 * 32
    with pytest.raises(UserError, match="first, other"):
        llm.generate([PROMPT], adapter="third")


@slow
def test_a_request_chooses_its_adapter_by_name(tuned, tmp_path, capsys):
    model, first, other = tuned
    (tmp_path / "flags.yaml").write_text(json.dumps({"adapter": [str(first), f"second={other}"]}))
    with running_server(tmp_path / "log", optimised=False, config=tmp_path / "flags.yaml", **ONE_PROGRAM) as server:
        listed = {entry.id: entry.model_extra["parent"] for entry in server.client.models.list()}
        options = {"prompt": "Hi", "max_tokens": 1, "temperature": 0, "logprobs": 0}
        scores = [
            server.client.completions.create(model=name, **options).choices[0].logprobs.token_logprobs
            for name in listed
        ]
    assert listed == {"first": str(model), "second": str(model), str(model): None}
    assert len(set(map(tuple, scores))) == 3
    assert (
        main(["generate", f"--adapter={first}", "--dtype=float32", "--prompt=Hi", "--raw", "--max_tokens=1", "--json"])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["logprobs"] == pytest.approx(scores[0], abs=1e-5)


def test_an_adapter_that_is_loaded_later_has_pefts_logits_and_no_prefix_of_the_one_before(tuned):
    model, first, other = tuned
    llm, params = LLM(model, max_loras=2, max_lora_rank=4, **SETTINGS), SamplingParams(max_tokens=1, logprobs=20)
    llm._engine.executor.bucket = lambda tokens: 16
    llm.load_adapter("a", other)
    llm.load_adapter("b", other)
    with pytest.raises(UserError, match="room for 2 adapters"):
        llm.load_adapter("c", first)
    running = llm.stream(PROMPT, SamplingParams(max_tokens=8, ignore_eos=True), adapter="b")
    next(running)
    llm.unload_adapter("b")
    with pytest.raises(UserError, match="room for 2 adapters"):  # Its answer still has the place.
        llm.load_adapter("b", first)
    assert len(list(running)) == 7
    llm.load_adapter("b", first)
    adapted, base = llm.generate([PROMPT] * 2, params, adapter=["b", None])
    assert adapted.cached_tokens == 0
    for answer, logits in (adapted, peft_logits("mixtral")), (base, np.load(FIXTURES / "logits.npz")["mixtral"]):
        known = [(token // LOGIT_STRIDE, x) for token, x in answer.tokens[0].alternatives if token % LOGIT_STRIDE == 0]
        offsets = [logits[-1, index] - logprob for index, logprob in known]
        assert len(offsets) > 1 and np.ptp(offsets) < 1e-4
    with pytest.raises(UserError, match="loaded already"):
        llm.load_adapter("b", first)


@slow
def test_a_step_neither_copies_nor_multiplies_the_places_that_it_does_not_use(tuned):
    engines = [LLM(tuned[0], max_loras=places, **ONE_PROGRAM)._engine for places in (2, 16)]
    few, many = (engine.executor.programs.compile_step(1) for engine in engines)
    one_place = tree_bytes(engines[0].executor.programs.bank) // 2
    assert many.memory_analysis().temp_size_in_bytes - few.memory_analysis().temp_size_in_bytes < one_place / 10
    dots = [sorted(re.findall(r"= (\w+\[[\d,]*\])\S* dot\(", step.as_text())) for step in (few, many)]
    assert dots[0] == dots[1] != []


def test_an_adapter_past_the_room_is_refused_with_the_fix(tuned):
    for room, words in ({}, "max_loras"), ({"max_loras": 1, "max_lora_rank": 2}, "max_lora_rank=3"):
        with pytest.raises(UserError, match=words):
            LLM(tuned[0], **room, **SETTINGS).load_adapter("a", tuned[1])


def test_room_that_no_memory_could_hold_is_refused_from_its_shapes():
    task = ServingTask(ModelOptions(), room=Room(1000, 512))
    with pytest.raises(UserError, match=r"--max_num_seqs needs less\. .*TiB is room for adapters, which --max_loras"):
        plan(open_model("glm-4.5").architecture, read_platform("gpu-h100-8").machine, task)


@pytest.mark.parametrize("mesh", ["data=1", "expert=3,tensor=4", "fsdp=2,tensor=2"])
@pytest.mark.parametrize("name", ["gemma4", "deepseek"])
def test_a_bank_has_the_shapes_that_were_planned(name, mesh, tmp_path):
    source = open_model(str(write_tiny_model(tmp_path / "model", name)))
    adapters = [read_adapter(str(write_tiny_adapter(tmp_path / "a", name)), source)]
    given = adapters, Layout(source.architecture, MeshShape.parse(mesh)), np.dtype("bfloat16"), Backend("xla", "cpu")
    for room in Room(), Room(3, 2):
        assert jax.eval_shape(lambda bank: bank, stack_adapters(*given, room)) == describe_bank(*given, room)


@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from("abcde"), st.sets(st.integers(0, 2), max_size=1)), max_size=20)
)
def test_no_two_adapters_share_a_place_or_ever_a_number(changes):
    places, held, numbers = AdapterPlaces(3), {}, []
    for adds, name, in_use in changes:
        free = set(range(3)) - set(held.values()) - in_use
        if (name in held or not free) if adds else name not in held:
            with pytest.raises(UserError):
                places.add(name, None, in_use) if adds else places.remove(name)
        elif adds:
            held[name] = places.add(name, None, in_use)
            numbers.append(places[name].number)
            assert held[name] in free
        else:
            places.remove(name)
            del held[name]
        assert {name: places[name].place for name in places} == held and len(set(numbers)) == len(numbers)


@slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_a_server_loads_and_unloads_adapters_from_its_folder_and_compiles_nothing(tuned, tmp_path):
    (model, first, other), folder = tuned, tmp_path / "adapters"
    (shutil.copytree(first, folder / "own") / "chat_template.jinja").write_text(OWN_TEMPLATE)
    shutil.copytree(other, folder / "other")
    (folder / "link").symlink_to(first)
    (folder / "empty").mkdir()
    flags = ONE_PROGRAM | {"adapter": first, "adapter_dir": folder, "max_loras": 2, "max_model_len": 1024}
    with running_server(tmp_path / "log", optimised=False, **flags) as server:

        def change(verb, name, path=None):
            return server.http.post(f"/v1/{verb}_lora_adapter", json={"lora_name": name, "lora_path": path})

        def scores(name):
            options = {"prompt": PROMPT[:20], "max_tokens": 2, "temperature": 0, "logprobs": 0}
            return server.client.completions.create(model=name, **options).choices[0].logprobs.token_logprobs

        compiled, expected = server.compilations(), scores("first")
        refused = {"../..": 403, str(first): 403, "link": 403, "owner/name": 404, "empty": 400, "a\0": 400}
        assert {path: change("load", "new", path).status_code for path in refused} == refused
        assert [change("load", "first", "own").status_code, change("unload", str(model)).status_code] == [400, 404]
        assert change("load", "new", "other").status_code == 200 and scores("new") != expected
        assert [entry.id for entry in server.client.models.list()] == ["first", str(model), "new"]
        assert "room for 2" in change("load", "third", "own").text

        long = {"prompt": "a", "n": 12, "max_tokens": 100, "logit_bias": {97: 100}}
        with ThreadPoolExecutor(1) as client:
            running = client.submit(server.client.completions.create, model="new", **long)
            server.wait_for(running=True)
            assert change("unload", "new").status_code == 200
            assert [choice.text for choice in running.result().choices] == ["a" * 100] * 12
        with pytest.raises(openai.NotFoundError):
            scores("new")
        assert change("load", "new", str(folder / "own")).status_code == 200 and scores("new") == expected
        assert (
            bytes(server.http.post("/tokenize", json={"model": "new", "messages": HI}).json()["tokens"]) == b"Q: Hi A:"
        )
        assert server.compilations() == compiled and "Traceback" not in server.log.read_text()


OWN_TEMPLATE = "Q: {{ messages[0].content }} A:"
HI = [{"role": "user", "content": "Hi"}]


def ending_at_its_first_token(tuned, folder):
    """An adapter with a template of its own, whose end token is the one that it answers `HI` with."""
    model, first, other = tuned
    llm = LLM(model, adapters={"first": first, "other": other}, **SETTINGS)  # Two, to share the others' program.
    params = SamplingParams(max_tokens=1, temperature=0)
    llm._engine.executor.bucket = lambda tokens: 16
    (token,) = llm.generate([list(b"Q: Hi A:")], params, adapter="first")[0].token_ids
    assert token not in llm._engine.tokenizer.stop_ids
    own = shutil.copytree(first, folder / "own")
    (own / "chat_template.jinja").write_text(OWN_TEMPLATE)
    (own / "generation_config.json").write_text(json.dumps({"eos_token_id": token}))
    return own, token


@slow
def test_the_python_api_and_generate_use_an_adapters_template_and_end_token(tuned, tmp_path, capsys):
    (model, first, _), (own, token) = tuned, ending_at_its_first_token(tuned, tmp_path)
    llm, params = (
        LLM(model, adapters={"own": own, "first": first}, **SETTINGS),
        SamplingParams(max_tokens=2, temperature=0),
    )
    llm._engine.executor.bucket = lambda tokens: 16
    ours, plain, base = llm.generate([HI, list(b"Q: Hi A:"), HI], params, adapter=["own", "first", None])
    assert (bytes(ours.prompt_token_ids), ours.token_ids, ours.finish_reason) == (b"Q: Hi A:", [token], "stop")
    assert plain.token_ids[0] == token and len(plain.token_ids) == 2
    assert base.prompt_token_ids[:2] == [256, 258]
    assert main(["generate", f"--adapter={own}", "--dtype=float32", "--prompt=Hi", "--max_tokens=2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == [token]


@slow
def test_the_server_uses_an_adapters_template_and_end_token(tuned, tmp_path):
    own, _ = ending_at_its_first_token(tuned, tmp_path)
    with running_server(tmp_path / "log", optimised=False, adapter=own, **ONE_PROGRAM) as server:
        answer = server.client.chat.completions.create(model="own", messages=HI, max_tokens=2, temperature=0)
        prompts = [
            server.http.post("/tokenize", json={"model": name, "messages": HI}).json()["tokens"]
            for name in ("own", str(tuned[0]))
        ]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, 1)
    assert answer.choices[0].finish_reason == "stop"
    assert bytes(prompts[0]) == b"Q: Hi A:" and prompts[1][:2] == [256, 258]


def test_names():
    values = ["runs/first/", "b=runs/first", "runs/lr=0.1", "gs://bucket/c"]
    assert named_adapters(values) == {"first": values[0], "b": "runs/first", "lr=0.1": values[2], "c": values[3]}
    with pytest.raises(UserError, match="NAME="):
        named_adapters(["a/first", "b/first"])
