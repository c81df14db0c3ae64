"""The flags that `generate` and `chat` share: what comes before a prompt, and how its answer is sampled."""

from typing import Any

from absl import flags

from ..common.options import template_variables
from ..models.loading.choice import Choice
from ..models.loading.options import ModelOptions
from .options import read_options

SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "seed")


def define_answer_flags(values: flags.FlagValues, max_tokens: int | None) -> None:
    where: dict[str, Any] = {"flag_values": values, "module_name": "Prompt and sampling"}
    limit = "" if max_tokens else " Default: up to the length limit."
    variables = """Variables for the chat template, such as '{"enable_thinking": false}'."""
    flags.DEFINE_string("adapter", None, "A finetune run's folder, or a PEFT adapter.", **where)
    flags.DEFINE_string("system_prompt", None, "The system message.", **where)
    flags.DEFINE_string("chat_template_kwargs", None, variables, **where)
    flags.DEFINE_integer("max_tokens", max_tokens, f"The most tokens of an answer.{limit}", lower_bound=1, **where)
    flags.DEFINE_float("temperature", 0.0, "0 takes the likeliest token.", **where)
    flags.DEFINE_integer("top_k", 0, "Sample from this many of the likeliest tokens; 0 for all.", **where)
    flags.DEFINE_float("top_p", 1.0, "Sample from the likeliest tokens with this much probability.", **where)
    flags.DEFINE_integer("seed", None, "Makes sampling repeatable.", **where)


def sampling(values: flags.FlagValues) -> dict[str, Any]:
    return {name: values[name].value for name in SAMPLING}


def variables(values: flags.FlagValues) -> dict[str, Any]:
    return template_variables(values.chat_template_kwargs, "chat_template_kwargs")


def opening(values: flags.FlagValues) -> list[dict[str, Any]]:
    """The messages before the user's first."""
    return [{"role": "system", "content": values.system_prompt}] if values.system_prompt else []


def choice(values: flags.FlagValues) -> Choice:
    paths = {} if values.adapter is None else {values.adapter: values.adapter}
    return Choice(read_options(values, ModelOptions), values["model"].present > 0, paths)
