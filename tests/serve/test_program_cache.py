import json
from pathlib import Path

import jax
import pytest

from pagedmoe.cli.main import main
from pagedmoe.serve.step import program_cache
from support.tiny import tiny_model, write_checkpoint


class Traced(Exception):
    pass


@pytest.mark.slow
def test_a_program_is_traced_again_only_if_its_file_is_damaged_or_its_source_or_model_differs(
    tmp_path, capsys, monkeypatch
):
    def refuse(*arguments, **options):
        raise Traced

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
