"""`pagedmoe serve`: a server for OpenAI's and Anthropic's clients."""

import dataclasses
import logging
import os
import signal

from absl import flags

from ..common.errors import UserError
from ..models.loading.choice import Choice, named_adapters
from ..models.loading.options import ModelOptions
from ..models.parallel import processes
from ..serve.adapters import AdapterOptions
from ..serve.engine import Engine
from ..serve.http.server import bind, serve
from ..serve.http.service import ServerOptions, Service
from ..serve.memory.limits import EngineOptions
from .job import join_job
from .memory_table import length_line, memory_table
from .options import define_options, read_options
from .parsing import command_flags
from .progress import stage_progress

_log = logging.getLogger(__name__)

FLAGS = command_flags()
define_options(FLAGS, ModelOptions, EngineOptions, ServerOptions, AdapterOptions, processes.ProcessOptions)
flags.DEFINE_multi_string("adapter", [], "A run or PEFT adapter to serve too, as PATH or NAME=PATH.", flag_values=FLAGS)
flags.DEFINE_string("host", "127.0.0.1", "The address to listen on; 0.0.0.0 for all.", flag_values=FLAGS)
flags.DEFINE_integer("port", 8000, "0 takes a free one.", lower_bound=0, upper_bound=65535, flag_values=FLAGS)
flags.DEFINE_enum(
    "log_level",
    "info",
    ["debug", "info", "warning", "error"],
    "`warning` leaves out the line for each request, and `debug` adds those of health checks.",
    case_sensitive=False,
    flag_values=FLAGS,
)

_USUAL_MAX_LORAS = 4


def main() -> int:
    logging.getLogger("pagedmoe").setLevel(FLAGS.log_level.upper())
    choice = Choice(read_options(FLAGS, ModelOptions), FLAGS["model"].present > 0, named_adapters(FLAGS.adapter))
    adapters, server_options = choice.adapters, _server_options([*choice.runs])
    later = read_options(FLAGS, AdapterOptions)
    if server_options.adapter_dir is None and (later.max_loras or FLAGS["max_lora_rank"].present):
        raise UserError("--max_loras and --max_lora_rank make room for later adapters; add --adapter_dir=FOLDER")
    if server_options.adapter_dir is not None and later.max_loras is None:
        later = dataclasses.replace(later, max_loras=max(_USUAL_MAX_LORAS, len(adapters)))
    join_job(FLAGS)
    options, sizes = choice.options, read_options(FLAGS, EngineOptions)
    if not processes.is_first():
        engine = Engine.load(choice.open(), options, sizes, stage_progress(), adapters, later)
        for number in (signal.SIGTERM, signal.SIGINT):  # The first process needs this one until its requests end.
            signal.signal(number, signal.SIG_IGN)
        engine.executor.follow()
        return 0
    with bind(FLAGS.host, FLAGS.port) as listener:
        source, progress = choice.open(), stage_progress()
        engine = Engine.load(source, options, sizes, progress, adapters, later)
        service = Service(engine, source, server_options)
        engine.executor.prepare(progress)
        _log.info(_summary(service, sizes, later))
        interrupted = serve(service, listener)
    if service.thread.failed:
        return 1
    engine.executor.dismiss()
    return 128 + signal.SIGINT if interrupted else 0


def _server_options(names: list[str]) -> ServerOptions:
    api_key = os.environ.get("PAGEDMOE_API_KEY") if FLAGS.api_key is None else FLAGS.api_key
    if api_key == "":
        raise UserError("The API key is empty; give a key, or leave out --api_key and PAGEDMOE_API_KEY")
    options = read_options(FLAGS, ServerOptions, api_key=api_key)
    return dataclasses.replace(options, served_model_name=options.served_model_name or tuple(names))


def _summary(service: Service, sizes: EngineOptions, later: AdapterOptions) -> str:
    model, limits = service.engine.model, service.engine.limits
    lines = [
        f"back end  {model.backend}",
        memory_table([split.model for split in service.engine.executor.splits], limits),
        f"limits    {limits.max_model_len} tokens a request, {limits.kv_tokens} in the KV cache; "
        f"{limits.max_num_seqs} answers and {limits.max_step_tokens} tokens a step"
        + (f", on each of {model.mesh.ranks} ranks" if model.mesh.ranks > 1 else ""),
        length_line(service.engine, sizes),
    ]
    if later.max_loras:
        folder = service.options.adapter_dir
        lines.append(f"adapters  room for {later.max_loras} of rank {later.max_lora_rank}, from {folder}")
    if defaults := ", ".join(f"{name}={value}" for name, value in service.sampling_defaults.items()):
        lines.append(f"sampling  {defaults} by default, from generation_config.json")
    return "\n".join(lines)
