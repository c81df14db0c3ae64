"""What becomes of a field that this server does not implement.

One that is known to change the answer, or who may learn of it, is refused. Any other is ignored, as in vLLM, since
whoever runs an agent cannot edit the fields that it sends.
"""

import logging
from collections.abc import Iterable
from typing import Any

_log = logging.getLogger(__name__)

# Each with the values that ask for nothing, which are accepted.
_OPENAI: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "web_search_options": (),
}
_VLLM: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "cache_salt": (),
    "chat_template": (),
    "early_stopping": (False,),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "structural_tag": (),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "whitespace_pattern": (),
}
_LLAMA_CPP: dict[str, tuple[Any, ...]] = {
    "dry_multiplier": (0,),
    "grammar": ("",),
    "json_schema": (),
    "mirostat": (0,),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_REFUSED = _OPENAI | _VLLM | _LLAMA_CPP

# These describe a request, or ask for what is always so.
_LABELS = {"metadata", "prompt_cache_key", "request_id", "safety_identifier", "spaces_between_special_tokens", "user"}

MAX_LOGGED = 256
MAX_LOGGED_LENGTH = 64


def is_refused(name: str, value: Any) -> bool:
    return name in _REFUSED and value not in _REFUSED[name]


def is_worth_logging(name: str) -> bool:
    return name not in _REFUSED and name not in _LABELS


class IgnoredFields:
    """Logs each name once. A client that makes names up cannot fill the log or the memory."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def report(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._seen and len(self._seen) < MAX_LOGGED:
                self._seen.add(name)
                _log.warning("A request has the field %r, which this server ignores", name)
