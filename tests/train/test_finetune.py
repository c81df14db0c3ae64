"""`pagedmoe finetune` as a user runs it."""

import contextlib
import errno
import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import filelock
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from tensorboardX.proto.event_pb2 import Event

from pagedmoe.cli import finetune, generate
from pagedmoe.cli.main import main
from pagedmoe.cli.parsing import parse_flags
from pagedmoe.common.errors import UserError
from pagedmoe.models.loading.choice import Choice
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.lora import run_folder
from pagedmoe.models.lora.run_folder import is_run_folder, read_run_adapter
from pagedmoe.train import trainer
from pagedmoe.train.lora.tuner import LoraTuner, first_factors
from pagedmoe.train.reporting import log
from support.bucket import mock_bucket
from support.hub import stand_in_hub
from support.stepping import Stepper, load
from support.tiny import tiny_model, write_checkpoint, write_tiny_model

# Seven sequences, so the first epoch ends inside the fourth step.
ROWS = [{"prompt": f"{n} + {n}", "completion": f"It is {2 * n}."} for n in range(7)]


class Project:
    def __init__(self, folder):
        self.model, self.data = write_tiny_model(folder / "model", "granite"), folder / "data.jsonl"
        self.data.write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
        self.whole = folder / "whole"

    def arguments(self, output_dir, *more):
        flags = "--dtype=float32 --max_length=48 --steps=10 --learning_rate=0.01 --lora_dropout=0.1 --expert_rank=2"
        data = [] if any(flag.startswith("--data=") for flag in more) else [f"--data={self.data}"]
        return ["finetune", f"--model={self.model}", *data, f"--output_dir={output_dir}", *flags.split(), *more]

    def run(self, output_dir, *more):
        return main(self.arguments(output_dir, *more))

    def assert_finishes_like_the_whole_run(self, output_dir, *more):
        assert self.run(output_dir, *more) == 0
        for item in (run_folder.ADAPTER, run_folder.OPTIMISER):
            ours, whole = (arrays(Path(run) / "checkpoints/10", item) for run in (output_dir, self.whole))
            jax.tree.map(np.testing.assert_array_equal, ours, whole)
        assert logged(output_dir, "loss") == logged(self.whole, "loss")


def arrays(checkpoint, item):
    return run_folder.read_arrays(run_folder.run_path(str(checkpoint)), item)


def logged(output_dir, name):
    entries = map(json.loads, Path(output_dir, "log.jsonl").read_text().splitlines())
    return [(entry["step"], entry[name]) for entry in entries if name in entry]


def saved_steps(output_dir):
    return sorted(int(path.name) for path in Path(output_dir, "checkpoints").iterdir() if path.name.isdigit())


def refusal(capsys):
    """The last line on stderr, which must not follow a traceback."""
    text = capsys.readouterr().err
    assert "Traceback" not in text and text.splitlines()[-1].startswith("pagedmoe: ")
    return text.splitlines()[-1]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    assert (
        project.run(
            project.whole, f"--eval_data={project.data}", "--eval_every=6", "--checkpoint_every=2", "--eval_answers=0"
        )
        == 0
    )
    return project


@pytest.fixture
def partial_run(project, tmp_path):
    """As if killed after step 10 was logged, with the checkpoint of step 6 the last."""
    folder = shutil.copytree(project.whole, tmp_path / "run")
    for step in (8, 10):
        shutil.rmtree(folder / f"checkpoints/{step}")
    return folder


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(trainer, "load", lambda *_: pytest.fail("the model was loaded"))


def test_a_run_learns_and_keeps_its_last_checkpoints(project):
    (first, before), (middle, _), (last, after) = logged(project.whole, "eval_loss")
    assert (first, middle, last) == (0, 6, 10) and after < 0.8 * before
    assert saved_steps(project.whole) == [6, 8, 10]
    assert is_run_folder(str(project.whole)) and not is_run_folder(str(project.model))
    adapter = read_run_adapter(str(project.whole))
    assert adapter.base == (str(project.model), None, None)
    assert {name: factors.scale for (layer, name), factors in adapter.factors.items() if layer == 1} == {
        **{f"attention.{name}_proj": 2 for name in "qkvo"},
        **{f"moe.experts.{name}": 8 for name in ("gate_up", "down")},
    }


@pytest.mark.slow
def test_the_evaluation_loss_is_that_of_the_merged_model_when_served(project, tmp_path):
    assert main(["export", f"--checkpoint={project.whole}", f"--output_dir={tmp_path / 'merged'}", "--merge"]) == 0
    model, losses = load(tmp_path / "merged"), []
    for row in ROWS:
        answer = [*row["completion"].encode(), 259]
        ids = [256, 258, *f"user\n{row['prompt']}".encode(), 259, 10, 258, *b"assistant\n", *answer]
        logits = jax.nn.log_softmax(Stepper(model).feed(ids[:-1], bucket=48)[-len(answer) :])
        losses += [-np.asarray(logits)[index, token] for index, token in enumerate(answer)]
    assert logged(project.whole, "eval_loss")[-1][1] == pytest.approx(np.mean(losses), rel=1e-4)


def test_tensorboard_gets_the_logs_figures(project):
    (file,) = (project.whole / "tensorboard").iterdir()
    rest, found = file.read_bytes(), []
    while rest:  # A record is its length, a checksum, an event and a checksum.
        (size,) = struct.unpack_from("<Q", rest)
        event, rest = Event.FromString(rest[12 : 12 + size]), rest[16 + size :]
        found += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "train/loss"]
    assert found == logged(project.whole, "loss")


def test_4_and_6_steps_across_an_epochs_end_equal_10(project, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert project.run("runs/a", "--stop_after=4") == 0
    assert saved_steps("runs/a") == [4] and "Stopped at step 4 of 10" in capsys.readouterr().out
    monkeypatch.chdir("runs")
    moved = shutil.copy(project.data, "moved.jsonl")
    project.assert_finishes_like_the_whole_run("a", f"--data={moved}", f"--model={os.path.relpath(project.model)}")
    assert "from step 4" in capsys.readouterr().err


def test_a_run_on_two_files_equals_one_on_their_rows_and_needs_both_to_resume(project, tmp_path, capsys):
    lines, both = project.data.read_text().splitlines(keepends=True), []
    for name, part in ("a.jsonl", lines[:3]), ("b.jsonl", lines[3:]):
        (tmp_path / name).write_text("".join(part))
        both.append(f"--data={tmp_path / name}")
    assert project.run(tmp_path / "run", *both, "--stop_after=4") == 0
    assert project.run(tmp_path / "run", both[1]) == 1
    assert " ".join(both) in refusal(capsys)
    project.assert_finishes_like_the_whole_run(tmp_path / "run", *both)


def test_a_finished_run_is_left_alone_and_its_settings_are_a_config(project, no_loading, capsys):
    assert main(["finetune", f"--config={project.whole / 'settings.json'}"]) == 0
    assert "already at step 10" in capsys.readouterr().out


def test_a_run_that_was_killed_in_its_last_evaluation_makes_that(project, tmp_path):
    run = shutil.copytree(project.whole, tmp_path / "run")
    (run / "log.jsonl").write_text("".join((run / "log.jsonl").read_text().splitlines(keepends=True)[:-1]))
    assert project.run(run, f"--eval_data={project.data}", "--eval_answers=0") == 0
    assert logged(run, "eval_loss") == logged(project.whole, "eval_loss")


def test_sigterm_saves_first_and_saves_go_by_time_too(project, tmp_path, monkeypatch):
    add = log.Log.add

    def add_then_signal(self, entry):
        add(self, entry)
        if entry["step"] == 3:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(log.Log, "add", add_then_signal)
    assert project.run(tmp_path) == 143
    assert saved_steps(tmp_path) == [3] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert project.run(tmp_path, "--checkpoint_minutes=1e-9", "--keep_checkpoints=2", "--stop_after=6") == 0
    assert saved_steps(tmp_path) == [5, 6]
    project.assert_finishes_like_the_whole_run(tmp_path)


@pytest.mark.slow
def test_a_paged_run_killed_on_one_of_two_devices_resumes_resident(project, tmp_path):
    """Another mesh changes the rounding; tests/mesh resumes on those."""
    command = [sys.executable, "-m", "pagedmoe.cli.main", *project.arguments(tmp_path, "--checkpoint_every=1")]
    with subprocess.Popen(
        [*command, "--resident_experts=0.5", "--mesh=data=1"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
        stderr=subprocess.PIPE,
    ) as process:
        next(line for line in process.stderr if line.startswith(b"step 5/"))
        process.kill()
    assert 3 <= saved_steps(tmp_path)[-1] < 10
    project.assert_finishes_like_the_whole_run(tmp_path)


def test_a_failed_save_fails_the_command_and_spoils_nothing(project, partial_run, monkeypatch, capsys):
    path_type = type(epath.Path(partial_run))
    write = path_type.write_text

    def write_or_fail(path, *arguments, **options):
        if "checkpoints/10" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, *arguments, **options)

    with monkeypatch.context() as patched:
        patched.setattr(path_type, "write_text", write_or_fail)
        assert project.run(partial_run, "--keep_checkpoints=1") == 1
    assert "No space left" in refusal(capsys)
    last, sixth = (read_run_adapter(str(path)).factors for path in (partial_run, project.whole / "checkpoints/6"))
    jax.tree.map(np.testing.assert_array_equal, last, sixth)
    project.assert_finishes_like_the_whole_run(partial_run)


def test_a_loss_that_is_not_finite_stops_the_run_and_is_not_saved(project, partial_run, monkeypatch, capsys):
    monkeypatch.setattr(trainer, "learning_rate", lambda recipe, step: 0.01 if step < 7 else np.nan)
    assert project.run(partial_run, "--checkpoint_every=1") == 1
    assert "Step 8 is not finite" in refusal(capsys) and saved_steps(partial_run) == [6, 7]
    config, tensors = tiny_model("granite")
    tensors["model.norm.weight"][0] = np.inf
    damaged = write_checkpoint(partial_run / "damaged", config, tensors)
    assert project.run(partial_run / "new", f"--model={damaged}") == 1
    assert "Step 1 is not finite" in refusal(capsys)
    with pytest.raises(UserError, match="no finished checkpoint"):
        read_run_adapter(str(partial_run / "new"))


def test_a_step_that_runs_out_of_memory_gets_one_line(project, tmp_path, monkeypatch, capsys):
    def step(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.99GiB")

    monkeypatch.setattr(LoraTuner, "step", step)
    monkeypatch.setattr(LoraTuner, "_compile", lambda _: None)
    assert project.run(tmp_path) == 1
    assert "Step 1 ran out of memory" in refusal(capsys)


def test_a_run_starts_from_an_adapter_of_lower_rank_and_another_scale(project, tmp_path, capsys):
    start = f"--adapter={project.whole}", f"--eval_data={project.data}"
    assert project.run(tmp_path, *start, "--expert_rank=1") == 1
    assert "--expert_rank=2" in refusal(capsys)
    assert project.run(tmp_path, *start, "--lora_targets=attention") == 1
    assert "would drop" in refusal(capsys)
    parse_flags(finetune.FLAGS, project.arguments(tmp_path, *start, "--expert_rank=3", "--lora_alpha=5")[1:])
    factors = first_factors(finetune.job_from_flags())
    for key, (a, b, scale) in read_run_adapter(str(project.whole)).factors.items():
        new_a, new_b = factors[key]
        np.testing.assert_allclose(5 / new_a.shape[-2] * new_a.mT @ new_b, scale * a.mT @ b, atol=1e-6)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--lora_alpha=32", "with --lora_alpha=16.0, but this command has --lora_alpha=32.0"),
        ("--lora_targets=attention", "with no --lora_targets, but this command has --lora_targets=attention"),
        ("--nopacking", "--packing=True"),
        ("--seed=1", "--seed=0"),
        ("--objective=dpo", "with --objective=sft"),
        ("--eval_fraction=0.3", "with --eval_fraction=0.0"),
        ("--adapter=run", "with no --adapter"),
        ("--data=other.jsonl", "other examples"),
    ],
)
def test_resuming_names_a_conflict(flag, words, project, partial_run, no_loading, monkeypatch, capsys):
    monkeypatch.chdir(partial_run.parent)
    Path("other.jsonl").write_text(project.data.read_text().replace("12", "13"))
    before = {path: path.read_bytes() for path in partial_run.rglob("*") if path.is_file()}
    assert project.run(partial_run, flag) == 1
    assert words in refusal(capsys)
    assert before == {path: path.read_bytes() for path in partial_run.rglob("*") if path.is_file()}


def test_a_damaged_or_newer_checkpoint_is_named(project, partial_run, no_loading, capsys):
    shutil.rmtree(partial_run / "checkpoints/6/optimiser")
    assert project.run(partial_run) == 1
    assert "checkpoints/6" in refusal(capsys)
    record = partial_run / "checkpoints/6/record/metadata"
    record.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="format version 3"):
        read_run_adapter(str(partial_run))


def flip_a_bit(checkpoint, item):
    """Where the files stay readable: in an array, or in a digit of the record."""
    if item == run_folder.RECORD:
        file = checkpoint / "record/metadata"
        file.write_text(file.read_text().replace('"attention.q_proj": 2.0', '"attention.q_proj": 3.0'))
        return
    tree = arrays(checkpoint, item)
    jax.tree.leaves(tree)[-1].view(np.uint32).flat[5] ^= 1
    ocp.PyTreeCheckpointer().save(checkpoint / item, tree, force=True)


@pytest.mark.parametrize("item", [run_folder.RECORD, run_folder.ADAPTER])
def test_a_flipped_bit_is_noticed_by_every_reader(item, project, tmp_path, no_loading, capsys):
    run = shutil.copytree(project.whole, tmp_path / "run")
    flip_a_bit(run / "checkpoints/10", item)
    for command in (
        ["export", f"--checkpoint={run}", f"--output_dir={tmp_path / 'out'}"],
        ["export", f"--checkpoint={run}/checkpoints/10", f"--output_dir={tmp_path / 'out'}", "--merge"],
        ["serve", f"--adapter={run}", "--port=0"],
        project.arguments(run),
        project.arguments(run, "--steps=11"),
    ):
        assert main(command) == 1
        line = refusal(capsys)
        assert f"The {item} of {run}/checkpoints/10 is damaged" in line and f"give {run}/checkpoints/8 to" in line
    assert not (tmp_path / "out").exists()


def test_resuming_offers_the_last_sound_step(project, tmp_path, capsys):
    run = shutil.copytree(project.whole, tmp_path / "run")
    for file in run.glob("checkpoints/10/adapter/d/*"):
        file.write_bytes(file.read_bytes()[:-20])
    flip_a_bit(run / "checkpoints/8", run_folder.OPTIMISER)
    assert project.run(run) == 1
    assert "The last sound step is 6" in (line := refusal(capsys)) and "move 8 and 10 out of" in line
    for step in 8, 10:
        shutil.move(run / f"checkpoints/{step}", tmp_path)
    project.assert_finishes_like_the_whole_run(run)


def test_reading_a_run_does_not_start_jax(project, monkeypatch):
    for name in "process_index", "process_count", "default_backend", "devices", "local_devices":
        monkeypatch.setattr(jax, name, lambda *_: pytest.fail("JAX was asked about its devices"))
    assert read_run_adapter(str(project.whole)).factors


def test_a_run_knows_its_model_by_content(project, partial_run, tmp_path, capsys):
    config, tensors = tiny_model("granite")
    moved = write_checkpoint(tmp_path / "moved", config | {"transformers_version": "9.0"}, tensors, shards=3)
    project.assert_finishes_like_the_whole_run(partial_run, f"--model={moved}")
    merge = ["export", f"--checkpoint={partial_run}", f"--output_dir={tmp_path / 'merged'}", "--merge"]
    write_checkpoint(moved, config | {"num_experts_per_tok": 2}, tensors, shards=3)
    assert project.run(partial_run, f"--model={moved}", "--steps=11") == 1
    assert "another config (num_experts_per_tok is 2, not 3" in refusal(capsys)
    tensors["model.layers.1.block_sparse_moe.output_linear.weight"][3, 7, 5] += 2**-7
    write_checkpoint(moved, config, tensors, shards=3)
    for command in project.arguments(partial_run, f"--model={moved}", "--steps=11"), merge:
        assert main(command) == 1
        assert "it has other weights" in refusal(capsys)
    assert main([*merge, f"--model={moved}"]) == 0
    assert "it has other weights" in capsys.readouterr().err


def test_a_run_stays_at_its_hub_models_commit(project, partial_run, tmp_path, monkeypatch, capsys):
    config, tensors = tiny_model("granite")
    tensors["model.norm.weight"][0] += 1
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        commit = hub.publish("owner/tiny", project.model, "v1")
        hub.publish("owner/tiny", write_checkpoint(tmp_path / "newer", config, tensors))
        assert project.run(partial_run, "--model=owner/tiny", "--revision=v1", "--stop_after=7") == 0
        assert json.loads((partial_run / "settings.json").read_text())["revision"] == commit
        assert project.run(partial_run, "--model=owner/tiny", "--revision=main") == 1
        assert f"--revision={commit}" in refusal(capsys)
        project.assert_finishes_like_the_whole_run(partial_run, "--model=owner/tiny")
        assert main(["export", f"--checkpoint={partial_run}", f"--output_dir={tmp_path / 'peft'}"]) == 0
        for adapter in partial_run, tmp_path / "peft":
            parse_flags(generate.FLAGS, [])
            options = Choice(ModelOptions(), generate.FLAGS["model"].present, {"one": str(adapter)}).options
            assert (options.model, options.revision) == ("owner/tiny", commit)


@contextlib.contextmanager
def files_limited_to(size):
    """As on a full disk, writes fail, in native code too."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("size", "words"), [(0, "Cannot write to --output_dir"), (20_000, "(File too large)")])
def test_a_full_disk_gets_one_line_and_the_same_command_works_once_there_is_room(
    size, words, project, tmp_path, capsys
):
    with files_limited_to(size):
        status = project.run(tmp_path)
    assert status == 1 and words in refusal(capsys)
    project.assert_finishes_like_the_whole_run(tmp_path)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_stops_the_log_with_one_line(tmp_path):
    with (
        pytest.raises(UserError, match="Cannot write the log"),
        files_limited_to(2000),
        contextlib.closing(log.Log(epath.Path(tmp_path), 0)) as written,
    ):
        for step in range(60):  # Only the events outgrow the limit.
            written.add({"step": step, "loss": 1})


def test_empty_settings_that_a_full_disk_left_do_not_block_the_folder(project, tmp_path):
    (tmp_path / "settings.json").touch()
    assert project.run(tmp_path, "--stop_after=1") == 0


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--lora_targets=attention,expert", "did you mean experts?"),
        ("--lora_targets=up_proj", "write `experts`"),
        ("--lora_rank=0", "--lora_rank=0"),
        ("--lora_dropout=1", "below 1"),
        ("--learning_rate=nan", "--learning_rate=nan"),
        ("--steps=0", "--steps=0"),
        ("--micro_batch_size=3", "use one of 1, 2"),
        ("--max_length=5000", "at most 4096"),
        ("--max_length=8", "every prompt fills"),
        ("--eval_data=absent.jsonl", "absent.jsonl"),
        ("--eval_fraction=0.99", "leaves none of the 7 row(s)"),
        ("--pattern=a", "--pattern needs held-out rows"),
        ("--report_to=tensorboard", "takes wandb and mlflow"),
        ("--objective=dpo", "needs both chosen and rejected"),
        ("--device_memory=200KB", "optimiser state"),
        ("--resident_experts=0", "--resident_experts=0.13"),
        ("--pack_experts", "cannot be packed"),
        ("--output_dir=", "--output_dir=runs/NAME"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(flag, words, project, tmp_path, no_loading, capsys):
    assert project.run(tmp_path / "run", flag) == 1
    assert words in refusal(capsys) and not list(tmp_path.iterdir())


def test_a_folder_in_other_use_is_refused(project, partial_run, tmp_path, no_loading, capsys):
    (tmp_path / "settings.json").write_text("mine")
    assert project.run(tmp_path) == 1
    assert "no finetune run" in refusal(capsys) and (tmp_path / "settings.json").read_text() == "mine"
    assert project.run(tmp_path / "settings.json") == 1
    assert "Cannot write" in refusal(capsys)
    with filelock.FileLock(partial_run / ".lock"):
        assert project.run(partial_run) == 1
    assert "Another run" in refusal(capsys)


def test_a_dry_run_shows_the_mask_and_counts_steps_by_epochs(project, no_loading, capsys):
    assert main(["finetune", f"--model={project.model}", f"--data={project.data}", "--max_length=48", "--dry_run"]) == 0
    text = capsys.readouterr().out
    assert "[[It is 0.<end>]]" in text and "11 of 2 x 48 tokens" in text


class InBucket:
    """A path whose objects can be written whole and read, and no more."""

    def __init__(self, objects, url):
        self.objects, self.url = objects, url

    def __str__(self):
        return self.url

    def __truediv__(self, name):
        return InBucket(self.objects, f"{self.url}/{name}")

    def exists(self):
        return self.url in self.objects

    def read_bytes(self):
        return self.objects[self.url]

    def write_bytes(self, content):
        self.objects[self.url] = content


def test_the_log_reaches_a_bucket_and_resumes_from_it(monkeypatch):
    mock_bucket(monkeypatch)
    assert str(run_folder.run_path("gs://bucket/run") / "log.jsonl") == "gs://bucket/run/log.jsonl"
    objects = {}
    for first, steps in [(0, [1, 2, 3]), (2, [3, 4])]:
        with contextlib.closing(log.Log(InBucket(objects, "gs://bucket/run"), first)) as written:
            for step in steps:
                written.add({"step": step, "loss": first})
        objects["gs://bucket/run/log.jsonl"] += b'{"step": 5, "lo'
    lines = objects.pop("gs://bucket/run/log.jsonl").splitlines()[:-1]
    assert [tuple(json.loads(line).values()) for line in lines] == [(1, 0), (2, 0), (3, 2), (4, 2)]
    assert len(objects) == 2 and all(url.startswith("gs://bucket/run/tensorboard/events.") for url in objects)
