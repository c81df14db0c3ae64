"""What `--dry_run` shows."""

import itertools

import numpy as np

from ...models.hf.tokenizer import Tokenizer
from .examples import Examples
from .options import DataOptions


def preview(examples: Examples, tokenizer: Tokenizer, options: DataOptions) -> str:
    """The first example with its loss mask, and token counts."""
    ids, trained = examples.items[0]
    text = ""
    for has_loss, group in itertools.groupby(zip(ids.tolist(), trained, strict=True), key=lambda pair: pair[1]):
        piece = tokenizer.decode([token for token, _ in group], skip_special_tokens=False)
        text += f"[[{piece}]]" if has_loss else piece
    median, most = np.percentile(examples.lengths, [50, 95], method="higher")
    filled = examples.tokens / (len(examples.sequences) * options.max_length)
    return (
        f"The first example has {len(ids):,} tokens. Loss falls on the {trained.sum():,} in [[double brackets]].\n\n"
        f"{text.rstrip()}\n\n"
        f"{examples.summary}\n"
        f"Tokens in a row: least {min(examples.lengths):,}, median {median:,}, 95th percentile {most:,}, "
        f"most {max(examples.lengths):,}. Sequences of {options.max_length:,} are {filled:.0%} full."
    )
