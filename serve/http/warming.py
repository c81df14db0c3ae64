"""Done once in the workers' parent, so that no request's allowance pays for an import or a template's compilation."""

import contextlib

from ...common.errors import UserError
from .chat import prepare_chat
from .completions import prepare_completion
from .errors import ApiError
from .masks import compile_grammar
from .messages.request import MessagesRequest, prepare_message
from .protocol import ChatRequest, CompletionRequest, TokenizeRequest
from .reader import Reader
from .responses.request import ResponsesRequest, prepare_response
from .token_routes import tokenize


def warm_up(reader: Reader) -> None:
    for model in reader.models.names:
        _ = reader.dialect(model).grammars
        with contextlib.suppress(UserError, ApiError):  # For a model with no template, end token or room.
            tokenize(reader, TokenizeRequest(model=model, prompt="a"))
            order = prepare_completion(reader, CompletionRequest(model=model, prompt="a", guided_regex="a+"))
            hello = {"model": model, "messages": [{"role": "user", "content": "a"}]}
            assert order.grammar is not None
            compile_grammar(reader, {}, model, order.grammar)
            prepare_chat(reader, ChatRequest.model_validate(hello))
            prepare_message(reader, MessagesRequest.model_validate(hello | {"max_tokens": 1}))
            prepare_response(reader, ResponsesRequest.model_validate({"model": model, "input": "a"}))
