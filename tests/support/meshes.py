"""What the tests of meshes run in their process with eight devices. Everything that they return pickles."""

import contextlib
import functools
import io
from unittest import mock

import jax
import numpy as np

from pagedmoe.cli.main import main
from pagedmoe.kernels import routing
from pagedmoe.models.lora import chosen
from pagedmoe.models.lora.bank import place_bank, stack_adapters
from pagedmoe.models.lora.files import read_adapter
from pagedmoe.models.parallel import exchange
from pagedmoe.models.step import experts
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.trace import TraceWriter
from pagedmoe.serve import LLM
from support import gpu, tiny
from support.gpu_threads import in_step
from support.stepping import Stepper, load
from support.training import Training, packed

VOCABULARY = 271  # A prime, so every `tensor` pads it.
TOKENS = np.random.RandomState(0).randint(VOCABULARY, size=(8, 18))
ROWS = [[(tokens[:7], 1 + row % 3), (tokens[7 : 11 + row], 3)] for row, tokens in enumerate(TOKENS[:7])]
LENGTH = 20

_CACHING = (
    "models.weights.disk_experts",
    "models.weights.identity",
    "models.weights.quantising",
    "paging.disk.policy_file",
    "train.data.cache",
)


def write_wide_granite(folder, same_experts=False):
    """With 8 heads and 16 experts, for eight devices along any axis. A router of zeros picks the first experts."""
    config, tensors = tiny.tiny_model("granite")
    config |= {"num_attention_heads": 8, "num_key_value_heads": 4, "num_local_experts": 16, "vocab_size": VOCABULARY}
    for name, values in tensors.items():
        rows = 16 if "moe" in name else VOCABULARY if len(values) == tiny.VOCABULARY else len(values)
        tensors[name] = tiny.seeded_tensor(name, (rows, *values.shape[1:])) * (not same_experts or "router" not in name)
    return tiny.write_checkpoint(folder, config, tensors)


def write_trace(path, expert_ids, experts):
    with contextlib.closing(TraceWriter(path, "model", experts)) as trace:
        trace.add(expert_ids, np.zeros((*expert_ids.shape[:2], experts)), decoding=True)
    return str(path)


def _in_chunks():
    """Tiny steps would otherwise go in one."""
    return mock.patch.object(exchange, "CHUNK_ROWS", 4)


@contextlib.contextmanager
def caching_in(folder):
    with contextlib.ExitStack() as patches:
        for module in _CACHING:
            patches.enter_context(mock.patch(f"pagedmoe.{module}.cache_folder", lambda: folder / "cache"))
        yield


def logits_by(method, *arguments):
    """With the adapters' products by one of a GPU's methods."""
    with mock.patch.object(chosen, "_kind", return_value=getattr(chosen, method)) as kind:
        found, _ = logits.__wrapped__(*arguments)
    assert kind.called
    return found


def logits_routed_in_kernel(*arguments):
    """XLA computes the rest, as Pallas's interpreter cannot run the experts' kernels on several devices at once."""
    with (
        mock.patch.object(experts, "has_kernel", return_value=True),
        mock.patch.object(experts, "route", side_effect=lambda *given: routing.route(*given[:-1], gpu.GPU)) as route,
        mock.patch.object(exchange, "chunk_count", return_value=1),
        mock.patch.object(experts, "chunk_count", return_value=1),
        in_step(),
    ):
        found, _ = logits.__wrapped__(*arguments)
    assert route.called
    return found


@functools.cache
def logits(folder, mesh=None, adapters=(), **options):
    """[8, 18, V] from two padded steps, and the misses. With `adapters`, sequences take turns."""
    with caching_in(folder):
        model, bank, results, misses = load(folder, mesh=mesh, **options), None, [], 0
    if adapters:
        read = [read_adapter(str(path), open_model(str(folder))) for path in adapters]
        bank = stack_adapters(read, model.layout, model.dtype, model.backend)
        bank = place_bank(bank, model.layout, model.memories.device)
    with _in_chunks():
        for rows in np.arange(8).reshape(-1, model.mesh.ranks):
            stepper = Stepper(model, bank=bank, adapter=rows % (len(adapters) + 1) - 1)
            steps = [stepper.feed(TOKENS[rows, :14], 16), stepper.feed(TOKENS[rows, 14:], 16)]
            results.append(np.concatenate(steps, 1))
            misses += sum(int(activity.misses) for activity in stepper.traffic)
    assert bool(model.bytes_read) == ("host_memory" in options)
    assert model.bytes_read <= misses * model.plan.demand.expert_bytes
    return np.concatenate(results), misses


@functools.cache
def gradients(folder, mesh=None, same_experts=False, **options):
    """By layer and target, with dropout, accumulation, and seven rows, which no mesh of several ranks divides."""
    with caching_in(folder):
        model = load(folder, mesh=mesh, **options)
    assert model.plan.on_disk == ("host_memory" in options)
    training = Training(model, lora_dropout=0.1, batch_size=7, micro_batch_size=1)
    routers = [key for key in training.first if same_experts and key[1] == "moe.router"]
    training.restart(training.first | {key: jax.tree.map(np.zeros_like, training.first[key]) for key in routers})
    with _in_chunks():
        found = training.gradients(packed(ROWS, LENGTH))
    return {key: pair for key, pair in found.items() if key not in routers}


def attention_gradients(folder, mesh=None, **options):
    """They pass through every matrix too, in a far smaller program."""
    return Training(load(folder, mesh=mesh, **options), ["attention"], batch_size=4).gradients(packed(ROWS[:4], LENGTH))


def complete(folder, prompts, params, **options):
    """The completions, twice over, then the engine's counters and the tokens that each rank's cache has seen."""
    llm = LLM(folder, dtype="float32", max_model_len=128, max_num_seqs=2, max_num_batched_tokens=16, **options)
    engine = llm._engine
    engine.executor.bucket = lambda tokens: 16  # One program is enough.
    first = llm.generate(prompts, params)
    cached = engine.counters.cached_tokens
    llm.generate(prompts[-1:], params[-1:])
    used = [
        any(scheduler.kv.cached_length(scheduler._new_holding(-1), p) for p in prompts)
        for scheduler in engine.schedulers
    ]
    return first, engine.counters.cached_tokens - cached, used


def command(*arguments):
    """A command's status, stdout and stderr."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return main(list(map(str, arguments))), out.getvalue(), err.getvalue()
