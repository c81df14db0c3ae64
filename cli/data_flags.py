"""The flags that say what to train on."""

import dataclasses

from absl import flags

from ..train.data import DataOptions

_FILE_FLAGS = {
    "data": "A JSON Lines, JSON, CSV, Parquet or text file; a gs:// URL; or a quoted pattern with *",
    "eval_data": "A file like --data, on which loss is measured but not trained",
}
_TEXT_FLAGS = {
    "messages_column": "The column that holds a conversation. Default: messages or conversations.",
    "prompt_column": "The column that holds the prompt. Default: prompt, instruction or input.",
    "completion_column": "The column that holds the answer. Default: completion, output or response.",
    "text_column": "The column that holds plain text, all of which is trained. Default: text.",
    "context_columns": "Columns that follow the prompt, between commas. Default: input and context.",
    "message_keys": "Other names for a message's keys, such as thought:reasoning,keep:loss.",
    "system_prompt": "The system message of rows that have none.",
    "chat_template_kwargs": """Variables for the chat template, such as '{"enable_thinking": false}'.""",
    "data_encoding": "The files' encoding, such as cp1252. Default: UTF-8, or what a byte-order mark says.",
}
_SWITCHES = {
    "packing": "Put several examples in one sequence. They do not see each other.",
    "raw": "Join each prompt and completion as they are, with no chat template.",
    "skip_bad_rows": "Count bad rows and leave them out, instead of stopping.",
}


def define_data_flags(values: flags.FlagValues) -> None:
    defaults = DataOptions()
    for name, summary in _FILE_FLAGS.items():
        flags.DEFINE_multi_string(name, None, summary, flag_values=values)
    for name, summary in _TEXT_FLAGS.items():
        flags.DEFINE_string(name, None, summary, flag_values=values)
    flags.DEFINE_integer(
        "max_length", defaults.max_length, "The tokens in a sequence. Longer rows are cut.", flag_values=values
    )
    for name, summary in _SWITCHES.items():
        flags.DEFINE_bool(name, getattr(defaults, name), summary, flag_values=values)


def data_options(values: flags.FlagValues) -> DataOptions:
    return DataOptions(**{field.name: getattr(values, field.name) for field in dataclasses.fields(DataOptions)})
