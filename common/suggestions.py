"""What to tell a user who names an option that does not exist.

Most come from vLLM, llama.cpp or TRL. The nearest spelling would mislead them: `save_steps` is not `steps`.
"""

import difflib
from collections.abc import Callable, Collection

# Our option, and what the others call it.
_RENAMED = {
    "model": "model_name_or_path model_name model_path",
    "data": "dataset dataset_name train_dataset train_file",
    "eval_data": "eval_dataset validation_file",
    "max_length": "max_seq_length",
    "steps": "max_steps",
    "epochs": "num_train_epochs",
    "learning_rate": "lr",
    "schedule": "lr_scheduler_type",
    "lora_rank": "r lora_r",
    "lora_targets": "target_modules lora_target_modules",
    "dpo_beta": "beta",
    "eval_every": "eval_steps",
    "checkpoint_every": "save_steps",
    "keep_checkpoints": "save_total_limit",
    "adapter": "enable_lora lora_modules",
    "adapters": "enable_lora lora_modules",
    "max_tokens": "max_new_tokens n_predict",
    "max_model_len": "ctx_size context_length",
    "max_num_seqs": "parallel",
    "kv_dtype": "kv_cache_dtype cache_type_k cache_type_v",
    "prefix_caching": "enable_prefix_caching",
}
# An option that a command must have for the advice to hold, the others' names, and the advice.
_DIFFERENT = (
    (
        "batch_size",
        "per_device_train_batch_size gradient_accumulation_steps",
        "batch_size counts the sequences of a whole step, and micro_batch_size those of one pass",
    ),
    ("warmup_steps", "warmup_ratio", "give warmup_steps, which is a count"),
    ("checkpoint_every", "resume_from_checkpoint", "leave it out, as a run in output_dir is always resumed"),
    ("checkpoint_every", "gradient_checkpointing", "leave it out, as layers are always recomputed"),
    ("checkpoint_every", "logging_steps", "leave it out, as every step is logged"),
    ("dtype", "bf16 fp16", "dtype is bfloat16 or float32"),
    (
        "weight_dtype",
        "quantization load_in_4bit load_in_8bit",
        "weight_dtype and expert_dtype quantise, and a quantised checkpoint needs neither",
    ),
    (
        "mesh",
        "tensor_parallel_size tp tp_size data_parallel_size enable_expert_parallel",
        "mesh says how devices share the work, such as expert=4,tensor=2",
    ),
    (
        "device_memory",
        "gpu_memory_utilization cpu_offload_gb n_gpu_layers ngl cpu_moe n_cpu_moe",
        "device_memory sets a budget, such as 24GiB, and the experts that do not fit are paged",
    ),
    ("tokenizer", "chat_template", "tokenizer takes a folder with another tokenizer and template"),
    ("model", "trust_remote_code", "leave it out, as a model's own code is never run"),
    (
        "served_model_name",
        "enable_auto_tool_choice tool_call_parser reasoning_parser jinja",
        "leave it out, as the form of tool calls and thinking is read from the chat template",
    ),
)


def suggestion(name: str, known: Collection[str], spell: Callable[[str], str] = str) -> str | None:
    """`known` are the options that the command or function takes."""
    for ours, theirs, advice in _DIFFERENT:
        if ours in known and name in theirs.split():
            return advice
    renamed = [ours for ours, theirs in _RENAMED.items() if ours in known and name in theirs.split()]
    meant = renamed or difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f"did you mean {spell(meant[0])}?" if meant else None


def unexpected_argument(function: str, name: str, known: Collection[str]) -> TypeError:
    advice = suggestion(name, known, repr)
    return TypeError(f"{function}() got an unexpected keyword argument {name!r}" + (f"; {advice}" if advice else ""))
