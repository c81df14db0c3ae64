"""Writing data files, and showing what is trained."""

import datetime
import itertools
import json

from pagedmoe.train.data import DataOptions, load_examples

DATE = datetime.date(2025, 5, 9)


def write_jsonl(folder, rows, name="data.jsonl"):
    (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder / name


def load(path, tokenizer, **options):
    return load_examples(str(path), tokenizer, DataOptions(**options), DATE)


def marked(examples, tokenizer):
    """Each example's text, with « and » around what carries loss."""
    texts = []
    for ids, trained in examples.items:
        edges = [0, *(at for at in range(1, len(ids)) if trained[at] != trained[at - 1]), len(ids)]
        pieces = [
            tokenizer.decode(ids[start:end].tolist(), skip_special_tokens=False)
            for start, end in itertools.pairwise(edges)
        ]
        assert not trained[0]
        texts.append("".join(f"«{piece}»" if number % 2 else piece for number, piece in enumerate(pieces)))
    return texts


def trained_turns(examples):
    """For each run of tokens that carry loss: the ids before it, and its own."""
    turns = []
    for ids, trained in examples.items:
        edges = [at for at in range(1, len(ids) + 1) if trained[at - 1] != (at < len(ids) and trained[at])]
        turns += [(ids[:start].tolist(), ids[start:end].tolist()) for start, end in itertools.batched(edges, 2)]
    return turns
