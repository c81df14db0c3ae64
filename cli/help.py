"""What `--help` prints."""

import textwrap
from typing import NamedTuple

from absl import flags

_WIDTH, _NAME_WIDTH = 100, 28


class Command(NamedTuple):
    summary: str
    example: str
    common: str  # The flags that most users need, which come first.


COMMANDS = {
    "generate": Command(
        "Stream the answer to one prompt, or answer a file of them.",
        '--prompt="Name three primes." --resident_experts=0.5',
        "prompt model adapter system_prompt max_tokens temperature device_memory resident_experts",
    ),
    "chat": Command(
        "Talk with a model in the terminal.",
        '--system_prompt="Answer briefly."',
        "model adapter base_url system_prompt temperature device_memory",
    ),
    "serve": Command(
        "Run a server for OpenAI's and Anthropic's clients.",
        "--port=8000 --device_memory=8GiB",
        "model adapter host port api_key device_memory max_model_len",
    ),
    "finetune": Command(
        "Train a LoRA adapter.",
        "--data=examples/chat.jsonl --output_dir=runs/first",
        "data output_dir model objective eval_fraction dry_run epochs steps batch_size learning_rate lora_rank",
    ),
    "eval": Command(
        "Score the base model and adapters on held-out rows.",
        "--data=held-out.jsonl --adapter=runs/first",
        "data adapter model max_tokens pattern metric output json",
    ),
    "export": Command(
        "Write a run as a PEFT adapter or a merged model.",
        "--checkpoint=runs/first --output_dir=adapters/first",
        "checkpoint output_dir merge best",
    ),
    "plan": Command(
        "Predict whether a workload fits, how fast it runs, and which platform costs least.",
        "--platform=gpu-rtx4090 --workload=chat",
        "platform workload model request_rate ttft_ms tpot_ms engine price_per_hour",
    ),
    "bench": Command(
        "Measure a workload on this machine, or on a server.",
        "--workload=chat --output=results/chat.json",
        "workload model output base_url",
    ),
    "compare": Command(
        "Write a report on which platform is faster and cheaper.",
        "--config=mixtral-8x7b --output_dir=report",
        "config results output_dir",
    ),
    "check": Command(
        "Check and time the kernels on this device, or compile them for another.",
        "--full --output_dir=checked --minutes=30",
        "model platform full output_dir",
    ),
    "cache": Command("List or remove the experts and the programs that are kept on disk.", "--remove=stores", "remove"),
    "replay": Command(
        "Replay a routing trace: each paging policy's miss rate against memory.",
        "--trace=routing.trace --output=misses.png",
        "trace paging_policy output",
    ),
}


def overview() -> str:
    commands = "".join(f"  {name:10}{command.summary}\n" for name, command in COMMANDS.items())
    more = "`pagedmoe COMMAND --help` lists a command's flags, and `pagedmoe --version` prints the version."
    return f"Usage: pagedmoe COMMAND --flag=value\n\n{commands}\n{more}"


def command_help(name: str, values: flags.FlagValues) -> str:
    """absl files a flag under its `module_name`, which is a heading here, or else under the module that defined it."""
    command = COMMANDS[name]
    common = [values[flag] for flag in command.common.split()]
    groups: dict[str, list[flags.Flag]] = {"Common flags": common}
    for module, its_flags in sorted(values.flags_by_module_dict().items(), key=lambda item: "." in item[0]):
        if rest := [flag for flag in its_flags if flag not in common]:
            groups.setdefault("Other flags" if "." in module else module, []).extend(rest)
    parts = [f"pagedmoe {name}: {command.summary}", f"Example:\n  pagedmoe {name} {command.example}"]
    return "\n\n".join(parts + ["\n".join([f"{title}:", *map(_entry, group)]) for title, group in groups.items()])


def _entry(flag: flags.Flag) -> str:
    text = " ".join(flag.help.split()).replace(".; repeat this option to specify a list of values", ". Repeatable.")
    if flag.default is not False and flag.default not in (None, "", []) and "Default:" not in text:
        default = ",".join(flag.default) if isinstance(flag.default, list) else flag.default
        text += f" Default: {'on' if default is True else default}."
    name = f"  --{'[no]' * (flag.boolean and flag.default is not False)}{flag.name} ".ljust(_NAME_WIDTH)
    return textwrap.fill(text, _WIDTH, initial_indent=name, subsequent_indent=" " * _NAME_WIDTH, break_on_hyphens=False)
