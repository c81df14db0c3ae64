import json
import re
import uuid
from pathlib import Path

import jax
import pytest

from pagedmoe.cli.main import main
from pagedmoe.common import stored_programs
from pagedmoe.kernels.native import library
from pagedmoe.models.machine.backends import load_host_functions
from pagedmoe.serve.step import program_cache
from support.tiny import tiny_model, write_checkpoint


class Traced(Exception):
    pass


def refuse(*arguments, **options):
    raise Traced


@pytest.mark.slow
def test_a_program_is_traced_again_only_if_its_file_is_damaged_or_its_source_or_model_differs(
    tmp_path, capsys, monkeypatch
):
    def generate(may_trace=False, source="first", **changes):
        config, tensors = tiny_model("mixtral")
        folder = write_checkpoint(tmp_path, config | changes, tensors)
        flags = (
            f"--model={folder}",
            "--dtype=float32",
            "--prompt=",
            "--raw",
            "--max_tokens=3",
            "--json",
            "--resident_experts=0.5",
        )
        with monkeypatch.context() as patches:
            patches.setattr(program_cache, "_source_digest", lambda: source)
            if not may_trace:
                patches.setattr(jax.stages.Traced, "lower", refuse)
            assert main(["generate", *flags]) == 0
        return json.loads(capsys.readouterr().out)["logprobs"]

    steps = Path(jax.config.values["jax_compilation_cache_dir"], "steps")
    others = set(steps.glob("*"))
    expected = generate(may_trace=True)
    for path in set(steps.glob("*")) - others:
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(Traced):
        generate()
    assert generate(may_trace=True) == expected  # JAX's own cache has seen this program.
    assert generate() == expected
    with pytest.raises(Traced):
        generate(rms_norm_eps=0.5)  # No shape shows this change.
    with pytest.raises(Traced):
        generate(source="edited")


@pytest.mark.slow
def test_a_stored_step_reads_experts_and_ngrams_from_the_files_of_the_model_that_runs_it(tmp_path, capsys, monkeypatch):
    def generate(name, factor):
        monkeypatch.setattr("pagedmoe.kernels.native.host_call._owners", {})  # As in a new process.
        config, tensors = tiny_model("qwen4_moe")
        tensors |= {key: x * factor for key, x in tensors.items() if re.search("experts.*down|ngram_embedding", key)}
        model = write_checkpoint(tmp_path / name, config, tensors)
        flags = "--dtype=float32", "--prompt=a", "--raw", "--max_tokens=2", "--resident_experts=0.5", "--host_memory=1"
        assert main(["generate", f"--model={model}", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["logprobs"]

    first = generate("first", 1)
    if library.loaded() is None:
        why = load_host_functions()
        assert why, "the model has not loaded the native library"
        pytest.skip(why)
    monkeypatch.setattr(jax.stages.Traced, "lower", refuse)
    assert generate("other", 2) != first
    assert generate("same", 1) == first


@pytest.mark.parametrize("writable", [True, False])
def test_a_cpu_runs_a_new_program_from_its_file_if_it_could_be_written(writable, monkeypatch):
    def no_room(*arguments):
        raise OSError

    def compile(suffix):
        def double(x):
            return 2 * x

        double.__name__ += suffix
        made.append(jax.jit(double).lower(1.0).compile())
        return made[-1]

    made = []
    if not writable:
        monkeypatch.setattr(stored_programs, "write_whole", no_room)
    program = stored_programs.stored_program(uuid.uuid4(), jax.devices()[:1], compile)
    assert program(1.5) == 3 and len(made) == 1
    assert (program is made[0]) != writable
