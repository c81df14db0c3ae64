"""Served adapters against PEFT."""

import contextlib
import json
import shutil

import numpy as np
import pytest

from pagedmoe.cli.adapter_flags import named_adapters
from pagedmoe.cli.main import main
from pagedmoe.models.lora.bank import BASE, stack_adapters
from pagedmoe.models.lora.files import read_adapter
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve import LLM, SamplingParams, UserError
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
        folder, config | {"layers_to_transform": [0]}, {key: x for key, x in tensors.items() if ".0.self_attn." in key}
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
        *(pytest.param(name, marks=slow) for name in ("qwen3_mixed", "granite", "gpt_oss", "deepseek", "qwen3_5")),
    ],
)
def test_one_adapter_among_others_gives_the_logits_of_peft(name, tmp_path):
    adapted, base = logits_by_adapter(tmp_path, name, [1, BASE])
    np.testing.assert_allclose(adapted, peft_logits(name), atol=1e-4, rtol=0)
    np.testing.assert_allclose(base, np.load(FIXTURES / "logits.npz")[name], atol=1e-4, rtol=0)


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
    with running_server(tmp_path / "log", config=tmp_path / "flags.yaml", **ONE_PROGRAM) as server:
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
    with running_server(tmp_path / "log", adapter=own, **ONE_PROGRAM) as server:
        answer = server.client.chat.completions.create(model="own", messages=HI, max_tokens=2, temperature=0)
        prompts = [
            server.http.post("/tokenize", json={"model": name, "messages": HI}).json()["tokens"]
            for name in ("own", str(tuned[0]))
        ]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, 1)
    assert answer.choices[0].finish_reason == "stop"
    assert bytes(prompts[0]) == b"Q: Hi A:" and prompts[1][:2] == [256, 258]


def test_names():
    given = ["runs/first/", "b=runs/first", "runs/lr=0.1", "gs://bucket/c"]
    assert named_adapters(given) == {"first": given[0], "b": "runs/first", "lr=0.1": given[2], "c": given[3]}
    with pytest.raises(UserError, match="NAME="):
        named_adapters(["a/first", "b/first"])
