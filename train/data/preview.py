"""What `--dry_run` shows."""

import itertools

import numpy as np

from ...models.hf.tokenizer import Tokenizer
from .examples import Examples
from .masking import Example
from .options import DataOptions


def preview(examples: Examples, tokenizer: Tokenizer, options: DataOptions) -> str:
    """The first example with its loss mask, and token counts."""
    median, most = np.percentile(examples.lengths, [50, 95], method="higher")
    filled = examples.tokens / (len(examples.sequences) * options.max_length)
    names = ["first example"] if examples.sides == 1 else ["first chosen example", "rejected one"]
    return "".join(_shown(name, examples.items[index], tokenizer) for index, name in enumerate(names)) + (
        f"{examples.summary}\n"
        f"Tokens in a row: least {examples.lengths.min():,}, median {median:,}, 95th percentile {most:,}, "
        f"most {examples.lengths.max():,}. Sequences of {options.max_length:,} are {filled:.0%} full."
    )


def _shown(name: str, example: Example, tokenizer: Tokenizer) -> str:
    (ids, trained), text = example, ""
    for has_loss, group in itertools.groupby(zip(ids.tolist(), trained, strict=True), key=lambda pair: pair[1]):
        piece = tokenizer.decode([token for token, _ in group], skip_special_tokens=False)
        text += f"[[{piece}]]" if has_loss else piece
    return (
        f"The {name} has {len(ids):,} tokens. Loss falls on the {trained.sum():,} in [[double brackets]].\n\n"
        f"{text.rstrip()}\n\n"
    )
