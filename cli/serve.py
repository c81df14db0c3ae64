"""`pagedmoe serve`: an OpenAI-compatible server."""

import logging
import os
import signal

from absl import flags

from ..common.errors import UserError
from ..models.parallel import processes
from ..models.weights.source import open_model
from ..serve.engine import Engine
from ..serve.http.server import bind, serve
from ..serve.http.service import ServerOptions, Service
from ..serve.http.workers import Allowance
from .adapter_flags import named_adapters, with_base_model
from .engine_flags import define_engine_flags, engine_options
from .memory_table import memory_table
from .model_flags import define_model_flags, model_options
from .paging_flags import define_paging_flags
from .parsing import command_flags, flag_size
from .process_flags import define_process_flags, join_processes
from .progress import stage_progress

_log = logging.getLogger(__name__)

FLAGS = command_flags()
define_model_flags(FLAGS)
define_paging_flags(FLAGS)
define_engine_flags(FLAGS)
define_process_flags(FLAGS)
flags.DEFINE_multi_string(
    "adapter", [], "A run or PEFT adapter to serve too, as PATH or NAME=PATH. Repeatable.", flag_values=FLAGS
)
flags.DEFINE_string("host", "127.0.0.1", "The address to listen on; 0.0.0.0 for all.", flag_values=FLAGS)
flags.DEFINE_integer("port", 8000, "0 takes a free one.", lower_bound=0, upper_bound=65535, flag_values=FLAGS)
flags.DEFINE_string("api_key", None, "The key that clients must send. Default: $PAGEDMOE_API_KEY.", flag_values=FLAGS)
flags.DEFINE_list("served_model_name", [], "The model's names in the API. Default: --model.", flag_values=FLAGS)
flags.DEFINE_list("allowed_origins", [], "The web origins whose pages may call the API.", flag_values=FLAGS)
flags.DEFINE_string("max_body_size", "16MiB", "The largest request body.", flag_values=FLAGS)
flags.DEFINE_float(
    "request_cpu_seconds",
    Allowance.seconds,
    "The most processor time for reading one request and compiling its grammar.",
    lower_bound=0.01,
    upper_bound=3600,
    flag_values=FLAGS,
)
flags.DEFINE_string(
    "request_memory", f"{Allowance.memory >> 20}MiB", "The most memory for the same work.", flag_values=FLAGS
)
flags.DEFINE_float(
    "shutdown_seconds",
    ServerOptions.shutdown_seconds,
    "How long open requests may go on after SIGTERM or Ctrl-C.",
    lower_bound=0,
    flag_values=FLAGS,
)
flags.DEFINE_integer(
    "max_queued_requests", 1024, "The most answers that wait beyond --max_num_seqs.", lower_bound=0, flag_values=FLAGS
)
flags.DEFINE_bool(
    "generation_config", True, "Take sampling defaults from the model's generation_config.json.", flag_values=FLAGS
)


def main() -> int:
    adapters, server_options = named_adapters(FLAGS.adapter), _server_options()
    join_processes(FLAGS)
    options = with_base_model(model_options(FLAGS), FLAGS, list(adapters.values()))
    sizes = engine_options(FLAGS)
    if not processes.is_first():
        engine = Engine.load(open_model(options.model, options.revision), options, sizes, stage_progress(), adapters)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The first process needs this one until its requests have ended.
        engine.executor.follow()
        return 0
    with bind(FLAGS.host, FLAGS.port) as listener:
        source, progress = open_model(options.model, options.revision), stage_progress()
        engine = Engine.load(source, options, sizes, progress, adapters)
        service = Service(engine, source, server_options)
        engine.executor.warm_up(progress)
        _log.info(_summary(service))
        serve(service, listener)
    if service.thread.failed:
        return 1
    engine.executor.dismiss()
    return 0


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
        allowance=Allowance(FLAGS.request_cpu_seconds, flag_size(FLAGS, "request_memory")),
        shutdown_seconds=FLAGS.shutdown_seconds,
    )


def _summary(service: Service) -> str:
    model, limits = service.engine.model, service.engine.limits
    lines = [
        f"back end  {model.backend}",
        memory_table([split.model for split in service.engine.executor.splits], limits),
        f"limits    {limits.max_model_len} tokens a request, {limits.kv_tokens} in the KV cache; "
        f"{limits.max_num_seqs} answers and {limits.max_step_tokens} tokens a step"
        + (f", on each of {model.mesh.ranks} ranks" if model.mesh.ranks > 1 else ""),
    ]
    if defaults := ", ".join(f"{name}={value}" for name, value in service.sampling_defaults.items()):
        lines.append(f"sampling  {defaults} by default, from generation_config.json")
    return "\n".join(lines)
