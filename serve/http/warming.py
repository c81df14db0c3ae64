"""Done once in the workers' parent, so that no request's allowance pays for an import or a template's compilation."""

import contextlib

from ...common.errors import UserError
from .chat import prepare_chat
from .completions import prepare_completion
from .masks import compile_grammar
from .protocol import ChatRequest, CompletionRequest, TokenizeRequest
from .reader import Reader
from .token_routes import tokenize


def warm_up(reader: Reader) -> None:
    for model in reader.models.names:
        with contextlib.suppress(UserError):  # For a model with no template or no end token.
            tokenize(reader, TokenizeRequest(model=model, prompt="a"))
            order = prepare_completion(reader, CompletionRequest(model=model, prompt="a", guided_regex="a+"))
            hello = {"model": model, "messages": [{"role": "user", "content": "a"}]}
            prepare_chat(reader, ChatRequest.model_validate(hello))
            assert order.grammar is not None
            compile_grammar(reader, {}, model, order.grammar)
