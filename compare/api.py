"""The Python API: `plan`, with the options of the command."""

import json
import os
from typing import Any

from .question import Question, recipe_in


def plan(*, config: str | os.PathLike[str] | None = None, **options: Any) -> dict[str, Any]:
    """What `pagedmoe plan --json` prints. `options` are its flags, and `data` may also be rows in memory."""
    recipe = recipe_in(os.fspath(config)) if config else None
    question = Question(options if recipe else {"config": config, **options}, recipe)
    return json.loads(json.dumps(question.answer().to_dict()))
