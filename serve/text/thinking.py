"""How each family marks its thinking."""

import contextlib
from typing import Literal, NamedTuple

from ...common.errors import UserError
from ...models.hf.tokenizer import Tokenizer
from .vocabulary import Vocabulary

# At the start, the model may open its thinking or go straight to the answer.
type Stage = Literal["start", "thinking", "answer"]


class Thinking(NamedTuple):
    opener: str  # A token, as is the closer.
    closer: str
    label: str = ""  # Follows the opener.
    anywhere: bool = False  # Its markers are never text, so a thought may also follow the start of the answer.
    lead: str = ""  # Newlines that the prompt leaves to the model, before its thought or its answer.

    def stage_after(self, prompt: str) -> Stage:
        """A template turns thinking off by closing it, and forces it by opening it."""
        end = prompt.rstrip()
        return (
            "thinking" if end.endswith(self.opener + self.label) else "answer" if end.endswith(self.closer) else "start"
        )


THINKING_FORMATS = {
    "gemma4": Thinking("<|channel>", "<channel|>", "thought", anywhere=True),
    "qwen3": Thinking("<think>", "</think>"),
}


def find_thinking(vocabulary: Vocabulary) -> Thinking | None:
    known = vocabulary.added
    found = next((form for form in THINKING_FORMATS.values() if form.opener in known and form.closer in known), None)
    return found and found._replace(lead=_lead(vocabulary.tokenizer, found.opener))


def _lead(tokenizer: Tokenizer, opener: str) -> str:
    """GLM-4.5's template has one."""
    with contextlib.suppress(UserError):
        turn = tokenizer.conversation([{"role": role, "content": "?"} for role in ("user", "assistant")]).turn(1)
        if turn and turn[1].startswith("\n" + opener):
            return "\n"
    return ""
