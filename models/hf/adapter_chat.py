"""How an adapter's conversations differ from its model's: the template, special tokens, and tokens that end a turn."""

import dataclasses
from collections.abc import Mapping, Sequence

from .chat_template import ChatTemplate
from .tokenizer import Tokenizer

# Where a model's folder, or an adapter's, says these things.
CHAT_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)


@dataclasses.dataclass(frozen=True)
class AdapterChat:
    """Only the differences, as plain values that a run's record can hold. It is false if there are none."""

    templates: Mapping[str, str] | None = None  # As `ChatTemplate.sources`.
    special_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)
    stop_ids: Sequence[int] = dataclasses.field(default_factory=list)  # As `between` and JSON give them.

    def __bool__(self) -> bool:
        return bool(self.templates or self.special_tokens or self.stop_ids)

    @classmethod
    def between(cls, model: Tokenizer, adapted: Tokenizer) -> "AdapterChat":
        before, after = (dict(each.template.sources) if each.template else None for each in (model, adapted))
        special = dict(sorted(adapted.special_tokens.items() - model.special_tokens.items()))
        return cls(None if after == before else after, special, sorted(adapted.stop_ids - model.stop_ids))

    def applied_to(self, model: Tokenizer) -> Tokenizer:
        if not self:
            return model
        adapted = model.derived(stop_ids=self.stop_ids)
        adapted.special_tokens = {**model.special_tokens, **self.special_tokens}
        if sources := self.templates or (model.template and model.template.sources):
            adapted.template = ChatTemplate(sources, adapted.special_tokens)
        return adapted
