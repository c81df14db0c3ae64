"""`pagedmoe generate`: one prompt, streamed, or a file of them as one batch."""

import dataclasses
import json
import sys
import time
from collections.abc import Sequence
from typing import Any

from absl import flags

from ..common.errors import UserError
from ..common.places import spare_inputs
from ..common.sizes import ceil_power_of_two
from ..models.loading.choice import adapter_tokenizer
from ..models.loading.options import ModelOptions
from ..models.parallel import processes
from ..serve.engine import Engine
from ..serve.memory.limits import EngineOptions
from ..serve.questions import Completion, Question, ReplyRules, answer_all, new_question, stream
from ..serve.request import SamplingParams
from ..serve.text.dialect import Dialect
from . import answer_flags
from .answer_figures import paging_line, paging_since
from .job import join_job
from .memory_table import memory_table
from .options import define_options, read_options
from .parsing import command_flags
from .progress import ProgressBars
from .terminal import shown

FLAGS = command_flags()
define_options(FLAGS, ModelOptions, processes.ProcessOptions)
_ENGINE_FLAGS = "kv_dtype", "max_num_seqs", "speculative_tokens", "mtp", "paging_mode", "routing_trace"
define_options(FLAGS, EngineOptions, only=_ENGINE_FLAGS)
answer_flags.define_answer_flags(FLAGS, max_tokens=256)
flags.DEFINE_string("prompt", None, "The user's message. `-` reads it from standard input.", flag_values=FLAGS)
flags.DEFINE_string(
    "prompts_file", None, "Prompts to answer as one batch: lines of text, JSON Lines or CSV.", flag_values=FLAGS
)
flags.DEFINE_string("prompt_column", "prompt", "The column of --prompts_file that has the prompts.", flag_values=FLAGS)
flags.DEFINE_bool("raw", False, "Continue the prompt as it is, with no chat template.", flag_values=FLAGS)
flags.DEFINE_bool("ignore_eos", False, "Go on past the model's stop tokens.", flag_values=FLAGS)
flags.DEFINE_bool("json", False, "Print JSON at the end, with each token, instead of streaming.", flag_values=FLAGS)

type Given = tuple[str, str | list[Any]]  # Where a prompt is from, and the prompt.


def main() -> None:
    if (FLAGS.prompt is None) == (FLAGS.prompts_file is None):
        both = FLAGS.prompt is not None
        raise UserError(
            "Give only one of --prompt and --prompts_file" if both else 'There is no prompt; add --prompt="..."'
        )
    if FLAGS.raw and (FLAGS.system_prompt or FLAGS.chat_template_kwargs):
        raise UserError("--system_prompt and --chat_template_kwargs need the chat template; leave out --raw")
    if FLAGS.routing_trace:
        spare_inputs(FLAGS.routing_trace, "--routing_trace", [FLAGS.prompts_file, FLAGS.config])
    params = SamplingParams(**answer_flags.sampling(FLAGS), ignore_eos=FLAGS.ignore_eos)
    rules = ReplyRules(chat_template_kwargs=answer_flags.variables(FLAGS))
    join_job(FLAGS)
    choice, progress = answer_flags.choice(FLAGS), ProgressBars()
    source, adapter = choice.open(), next(iter(choice.adapters), None)
    dialect = Dialect(adapter_tokenizer(adapter, source), source.architecture.vocabulary)
    given, FLAGS.max_tokens = processes.gather((_given() if processes.is_first() else [], FLAGS.max_tokens))[0]
    positions = source.architecture.max_positions
    questions = [_question(dialect, one, params, adapter, rules, positions) for one in given]

    engine = Engine.load(source, choice.options, _sizes(questions, positions), progress, choice.adapters)
    if not processes.is_first():
        return engine.executor.follow()
    print(memory_table([engine.model], engine.limits), end="\n\n", file=sys.stderr)
    if FLAGS.prompts_file is None:
        length, chunk = len(questions[0].prompt), engine.limits.max_step_tokens
        decoding = range(1, min(engine.limits.speculative_tokens + 1, chunk) + 1)
        engine.executor.prepare(progress, [*decoding, min(length, chunk), length % chunk or chunk])
        _answer_one(engine, questions[0])
    else:
        most = min(sum(len(question.prompt) for question in questions), engine.limits.max_step_tokens)
        engine.executor.prepare(progress, [most, *(size for size in engine.limits.buckets if size < most)])
        _answer_batch(engine, given, questions)
    engine.executor.dismiss()


def _given() -> Sequence[Given]:
    if FLAGS.prompts_file is None:
        return [("", sys.stdin.read() if FLAGS.prompt == "-" else FLAGS.prompt)]
    from .prompt_file import read_prompts  # It imports what training does.

    return read_prompts(FLAGS.prompts_file, FLAGS.prompt_column)


def _question(
    dialect: Dialect, prompt: Given, params: SamplingParams, adapter: str | None, rules: ReplyRules, positions: int
) -> Question:
    where, given = prompt
    try:
        if FLAGS.raw and not isinstance(given, str):
            raise UserError("A conversation needs the chat template; leave out --raw")
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        opening = [] if messages[0].get("role") in ("system", "developer") else answer_flags.opening(FLAGS)
        question = new_question(dialect, given if FLAGS.raw else opening + messages, params, adapter, rules)
        if not 0 < (length := len(question.prompt)) < positions:
            raise UserError(f"The prompt has {length} tokens, but this model takes from 1 to {positions - 1}")
    except UserError as error:
        raise UserError(f"{where}: {error}" if where else error) from error
    most = min(FLAGS.max_tokens, positions - length)
    return question._replace(params=dataclasses.replace(question.params, max_tokens=most))


def _sizes(questions: Sequence[Question], positions: int) -> EngineOptions:
    """Rounding them up lets runs with similar prompts share compiled programs."""
    length = min(ceil_power_of_two(max(len(question.prompt) for question in questions) + FLAGS.max_tokens), positions)
    if len(questions) == 1:
        alone = {"kv_cache_tokens": length, "max_num_seqs": 1, "prefix_caching": False}
        return read_options(FLAGS, EngineOptions, max_model_len=length, **alone)
    together = min(ceil_power_of_two(len(questions)), FLAGS.max_num_seqs)
    return read_options(FLAGS, EngineOptions, max_model_len=length, max_num_seqs=together, memory_splits=1)


def _answer_one(engine: Engine, question: Question) -> None:
    pieces: list[Completion] = []
    marks = []  # The time and the counters at each piece.
    start = time.perf_counter()
    for piece in stream(engine, question):
        pieces.append(piece)
        marks.append((time.perf_counter(), dataclasses.replace(engine.counters)))
        if not FLAGS.json:
            print(shown(piece.text), end="", flush=True)
    (first_time, before), (last_time, after) = marks[0], marks[-1]
    count, paging = sum(len(piece.tokens) for piece in pieces), paging_since(engine, before, after)
    prefill = len(question.prompt) / (first_time - start)
    decode = (count - 1) / (last_time - first_time) if count > 1 else 0.0
    if FLAGS.json:
        speeds = {"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}
        return print(json.dumps(_record(pieces) | speeds | {"backend": str(engine.model.backend), "paging": paging}))
    print(flush=True)
    speed = (
        f"prefill {prefill:.1f} tokens/s ({len(question.prompt)} tokens), decode {decode:.1f} tokens/s ({count} tokens)"
    )
    _summarise(engine, speed, paging_line(engine, paging, "in decode, "))
    if pieces[-1].finish_reason == "length":
        print("The answer was cut at --max_tokens.", file=sys.stderr)


def _answer_batch(engine: Engine, given: Sequence[Given], questions: Sequence[Question]) -> None:
    start, before, cut = time.perf_counter(), dataclasses.replace(engine.counters), 0
    for (_, prompt), answer in zip(given, answer_all(engine, questions), strict=True):
        print(json.dumps({"prompt" if isinstance(prompt, str) else "messages": prompt} | _record([answer])), flush=True)
        cut += answer.finish_reason == "length"
    seconds, counters = time.perf_counter() - start, engine.counters
    speed = f"{len(given)} answers of {counters.generated_tokens} tokens in {seconds:.1f} s"
    _summarise(engine, speed, paging_line(engine, paging_since(engine, before, counters)))
    if cut:
        print(f"{cut} of the answers were cut at --max_tokens.", file=sys.stderr)


def _record(pieces: Sequence[Completion]) -> dict[str, Any]:
    tokens = [token for piece in pieces for token in piece.tokens]
    record: dict[str, Any] = {"text": "".join(piece.text for piece in pieces)}
    if reasoning := "".join(piece.reasoning for piece in pieces):
        record |= {"reasoning": reasoning, "content": "".join(piece.content for piece in pieces)}
    if FLAGS.json:
        record |= {"token_ids": [token.id for token in tokens], "logprobs": [token.logprob for token in tokens]}
    return record | {"finish_reason": pieces[-1].finish_reason}


def _summarise(engine: Engine, speed: str, paging: str) -> None:
    accepted, drafted = engine.counters.accepted_tokens, engine.counters.drafted_tokens
    lines = [f"\nspeed     {speed}, measured", paging and f"paging    {paging}"]
    lines += [f"drafts    {accepted} of {drafted} were right" * bool(drafted), f"back end  {engine.model.backend}"]
    print("\n".join(filter(None, lines)), file=sys.stderr)
