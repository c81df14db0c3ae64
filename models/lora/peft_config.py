"""PEFT's `adapter_config.json`: each module's rank and scale, and the variants of LoRA that are refused."""

import math
import re
from typing import Any, NoReturn

from ...common.errors import UserError
from ..hf.config import Config

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
USUAL_ORIENTATION_SINCE = (0, 19, 1)  # Earlier releases took the inputs of fused experts for their outputs.
# Before each field of `WeightFormats`, in the tensors' metadata, since PEFT warns of unknown keys in a config.
FORMATS_PREFIX = "pagedmoe."

_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "lora_bias": "biases in LoRA's B",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trained token embeddings",
    "layer_replication": "replicated layers",
}
# PEFT names its variants `use_*` and `*_config`, so a new one is refused too. These leave a plain LoRA behind.
_PLAIN_SETTINGS = re.compile(r"use_rslora|(eva|loftq|corda|astra|lora_ga|megatron|runtime)_config")
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")


class PeftConfig:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._refuse_variants()

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self._config.get("target_parameters", list, []))

    def scale(self, name: str, rank: int) -> float:
        """Of the module or parameter `name`, whose stored factors have `rank`."""
        expected = self._matching("rank_pattern", name, self._config.count("r", 8))
        if rank != expected:
            raise UserError(
                f"{self._config.origin} gives {name} rank {expected}, but its factors have rank {rank}; "
                "check that the config belongs to these tensors, and that the model is the one they were made for"
            )
        alpha = self._matching("alpha_pattern", name, self._config.get("lora_alpha", float, 8.0))
        if not math.isfinite(alpha):
            raise UserError(f"{self._config.origin} gives {name} the alpha {alpha}; correct it to a finite number")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora", bool, False) else rank)

    def transposes_experts(self) -> bool | None:
        """Whether the release that wrote it is before `USUAL_ORIENTATION_SINCE`, or None if that is unknown."""
        match = re.match(r"(\d+)\.(\d+)\.(\d+)(\.dev)?", self._config.get("peft_version", str, ""))
        if match is None:
            return None
        version = tuple(int(part) for part in match.groups()[:3])
        return None if version == USUAL_ORIENTATION_SINCE and match[4] else version < USUAL_ORIENTATION_SINCE

    def _matching(self, setting: str, name: str, default: float) -> float:
        """As in PEFT, the first pattern that matches the end of the name wins."""
        patterns = self._config.section(setting)
        for pattern in patterns.values:
            try:
                if re.match(rf"(.*\.)?({pattern})$", name):
                    value = patterns.require(pattern, float)
                    return int(value) if value.is_integer() else value
            except re.error as error:
                raise UserError(f"{setting} in {patterns.origin} has a bad pattern {pattern!r}: {error}") from error
        return default

    def _refuse_variants(self) -> None:
        values = self._config.values
        if (kind := self._config.get("peft_type", str, "LORA")) != "LORA":
            self._refuse("peft_type", kind)
        for key, value in values.items():
            is_variant = re.fullmatch(r"use_.*|.*_config", key) and not _PLAIN_SETTINGS.fullmatch(key)
            if value and (key in _VARIANTS or is_variant):
                self._refuse(key, _VARIANTS.get(key, "a variant of LoRA"))
        if values.get("bias") not in (None, "none"):
            self._refuse("bias", "trained biases")
        if values.get("task_type") not in (None, "CAUSAL_LM"):
            self._refuse("task_type", "not a language model's adapter")
        if values.get("lora_B_layout") not in (None, "rank_major"):
            self._refuse("lora_B_layout", "an order of experts that is not PEFT's")
        if values.get("init_lora_weights") not in _PLAIN_STARTS:
            self._refuse("init_lora_weights", "a start that may change the base weights")

    def _refuse(self, key: str, meaning: str) -> NoReturn:
        value: Any = self._config.values[key]
        raise UserError(
            f"{self._config.origin} sets {key}={str(value)[:60]} ({meaning}), which is not supported; "
            "merge the adapter with the tool that trained it, and give the result to --model"
        )
