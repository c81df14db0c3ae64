"""What a prediction is made under: the options of the commands that it predicts."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from ...models.loading.options import ModelOptions
from ...serve.memory.limits import EngineOptions


@dataclasses.dataclass(frozen=True)
class Settings:
    """Attributes:
    model: Its budgets default to the platform's memory, and its mesh to the one that is predicted to be fastest.
    engine: For serving. `max_model_len` defaults to the length of a request, as in `bench`.
    trace: A routing trace of the model, to use instead of the range from uniform to Granite-like routing.
    compile: Also reads the memory from the platform's compiler, which takes minutes.
    ranges: Without them, a model with experts takes half the time.
    """

    model: ModelOptions = dataclasses.field(default_factory=ModelOptions)
    engine: EngineOptions = dataclasses.field(default_factory=EngineOptions)
    trace: str | None = None
    compile: bool = False
    ranges: bool = True

    @classmethod
    def of_flags(cls, values: Mapping[str, Any], trace: str | None = None, ranges: bool = True, **more: Any) -> Self:
        """From a result's `settings`, and `more` flags. Those that our commands lack are left out."""
        values = {**values, **more}

        def given(options: Any) -> Any:
            names = [field.name for field in dataclasses.fields(options)]
            return options(**{name: values[name] for name in names if values.get(name) is not None})

        return cls(given(ModelOptions), given(EngineOptions), trace, ranges=ranges)
