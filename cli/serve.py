"""`pagedmoe serve`: an OpenAI-compatible server."""

import dataclasses
import logging
import os
import sys

from absl import flags

from ..models.model import Progress
from ..models.source import open_model
from ..paging.errors import UserError
from ..serve.engine import Engine
from ..serve.http.server import bind, serve
from ..serve.http.service import ServerOptions, Service
from ..serve.limits import EngineOptions
from .adapter_flags import named_adapters, with_base_model
from .memory_table import memory_table
from .model_flags import define_model_flags, model_options
from .paging_flags import define_paging_flags
from .parsing import command_flags, flag_size
from .progress import ProgressBars

_log = logging.getLogger(__name__)

FLAGS = command_flags()
define_model_flags(FLAGS)
define_paging_flags(FLAGS)
flags.DEFINE_multi_string(
    "adapter", [], "A run or PEFT adapter to serve too, as PATH or NAME=PATH. Repeatable.", flag_values=FLAGS
)
flags.DEFINE_string("host", "127.0.0.1", "The address to listen on; 0.0.0.0 for all.", flag_values=FLAGS)
flags.DEFINE_integer("port", 8000, "0 takes a free one.", lower_bound=0, upper_bound=65535, flag_values=FLAGS)
flags.DEFINE_string("api_key", None, "The key that clients must send. Default: $PAGEDMOE_API_KEY.", flag_values=FLAGS)
flags.DEFINE_list("served_model_name", [], "The model's names in the API. Default: --model.", flag_values=FLAGS)
flags.DEFINE_list("allowed_origins", [], "The web origins whose pages may call the API.", flag_values=FLAGS)
flags.DEFINE_string("max_body_size", "16MiB", "The largest request body.", flag_values=FLAGS)
flags.DEFINE_integer(
    "max_queued_requests", 1024, "The most answers that wait beyond --max_num_seqs.", lower_bound=0, flag_values=FLAGS
)
flags.DEFINE_bool(
    "generation_config", True, "Take sampling defaults from the model's generation_config.json.", flag_values=FLAGS
)
flags.DEFINE_integer(
    "max_model_len", None, "The most tokens of a prompt and its answer. Default: what fits.", flag_values=FLAGS
)
flags.DEFINE_integer("max_num_seqs", 64, "The most answers in a step.", flag_values=FLAGS)
flags.DEFINE_integer(
    "max_num_batched_tokens", None, "The most tokens in a step. Default: 2048, or 512 on a CPU.", flag_values=FLAGS
)
flags.DEFINE_integer("kv_cache_tokens", None, "The size of the KV cache. Default: what fits.", flag_values=FLAGS)
flags.DEFINE_integer("speculative_tokens", 0, "Tokens to draft by prompt lookup in each step.", flag_values=FLAGS)
flags.DEFINE_integer(
    "memory_splits", 3, "How many splits between slots and KV to compile and move between.", flag_values=FLAGS
)
flags.DEFINE_string("host_link_speed", "25GB", "Bytes a second from the host, for choosing a split.", flag_values=FLAGS)
flags.DEFINE_bool("prefix_caching", True, "Reuse the KV of prompts that begin alike.", flag_values=FLAGS)


def main() -> int:
    adapters, server_options = named_adapters(FLAGS.adapter), _server_options()
    options = with_base_model(model_options(FLAGS), FLAGS, list(adapters.values()))
    given = {field.name: getattr(FLAGS, field.name) for field in dataclasses.fields(EngineOptions)}
    given["host_link_speed"] = flag_size(FLAGS, "host_link_speed")
    engine_options = EngineOptions(**given)
    with bind(FLAGS.host, FLAGS.port) as listener:
        source, progress = open_model(options.model), _progress()
        engine = Engine.load(source, options, engine_options, progress, adapters)
        service = Service(engine, source, server_options)
        engine.runner.warm_up(progress)
        _log.info(_summary(service))
        serve(service, listener)
    return int(service.thread.failed)


def _server_options() -> ServerOptions:
    api_key = os.environ.get("PAGEDMOE_API_KEY") if FLAGS.api_key is None else FLAGS.api_key
    if api_key == "":
        raise UserError("The API key is empty; give a key, or leave out --api_key and PAGEDMOE_API_KEY")
    return ServerOptions(
        served_model_names=FLAGS.served_model_name,
        api_key=api_key,
        allowed_origins=FLAGS.allowed_origins,
        max_body_bytes=flag_size(FLAGS, "max_body_size"),
        max_queued_requests=FLAGS.max_queued_requests,
        generation_config=FLAGS.generation_config,
    )


def _progress() -> Progress:
    """A server's stderr is often a log file, which gets a line for each quarter of a stage instead of a bar."""
    logged: set[tuple[str, int]] = set()

    def log(stage: str, done: int, total: int) -> None:
        if (quarter := (stage, 4 * done // max(total, 1))) not in logged:
            logged.add(quarter)
            _log.info("%s: %d%%", stage, 100 * done // max(total, 1))

    return ProgressBars() if sys.stderr.isatty() else log


def _summary(service: Service) -> str:
    model, limits = service.engine.model, service.engine.limits
    lines = [
        f"back end  {model.backend}",
        memory_table([split.model for split in service.engine.runner.splits], limits),
        f"limits    {limits.max_model_len} tokens a request, {limits.kv_tokens} in the KV cache; "
        f"{limits.max_num_seqs} answers and {limits.max_step_tokens} tokens a step",
    ]
    if defaults := ", ".join(f"{name}={value}" for name, value in service.sampling_defaults.items()):
        lines.append(f"sampling  {defaults} by default, from generation_config.json")
    return "\n".join(lines)
