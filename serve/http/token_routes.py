"""`/tokenize` and `/detokenize`."""

import functools

from ...common.errors import UserError
from ..request_limits import MAX_TOKENS, check_count
from .conversation import render
from .encoding import to_json
from .protocol import DetokenizeRequest, TokenizeRequest
from .reader import Reader, check_ids


def tokenize(reader: Reader, request: TokenizeRequest) -> bytes:
    dialect = reader.dialect(request.model)
    tokenizer = dialect.tokenizer
    if (request.prompt is None) != bool(request.messages):
        raise UserError("Give either prompt or messages")
    if (text := request.prompt) is None:
        text = render(request, request.tools, tokenizer, dialect.replies, reader.template_defaults)
    special = not request.messages if request.add_special_tokens is None else request.add_special_tokens
    ids = tokenizer.encode(text, add_special_tokens=special)
    check_count("tokens", len(ids), MAX_TOKENS)
    name = functools.cache(tokenizer.compiled.id_to_token)  # A string for each use would take most of the memory.
    names = [name(token) for token in ids] if request.return_token_strs else None
    return to_json({"count": len(ids), "max_model_len": reader.max_model_len, "tokens": ids, "token_strs": names})


def detokenize(reader: Reader, request: DetokenizeRequest) -> bytes:
    tokenizer = reader.dialect(request.model).tokenizer
    check_ids("tokens", request.tokens, tokenizer.size)
    return to_json({"prompt": tokenizer.decode(request.tokens, skip_special_tokens=False)})
