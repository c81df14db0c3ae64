"""`/tokenize` and `/detokenize`."""

from ...paging.errors import UserError
from .conversation import render
from .errors import to_json
from .protocol import DetokenizeRequest, TokenizeRequest
from .service import Service


def tokenize(service: Service, body: bytes) -> bytes:
    request, tokenizer = TokenizeRequest.parse(body), service.engine.tokenizer
    service.models.find(request.model)
    if (request.prompt is None) != bool(request.messages):
        raise UserError("Give either prompt or messages")
    text = render(request, request.tools, tokenizer, service.tool_format) if request.prompt is None else request.prompt
    special = not request.messages if request.add_special_tokens is None else request.add_special_tokens
    ids = tokenizer.encode(text, add_special_tokens=special)
    names = [tokenizer.compiled.id_to_token(token) for token in ids] if request.return_token_strs else None
    return to_json(
        {"count": len(ids), "max_model_len": service.engine.limits.max_model_len, "tokens": ids, "token_strs": names}
    )


def detokenize(service: Service, body: bytes) -> bytes:
    request, tokenizer = DetokenizeRequest.parse(body), service.engine.tokenizer
    service.models.find(request.model)
    if outside := [token for token in request.tokens if not 0 <= token < tokenizer.size]:
        raise UserError(f"tokens has the id {outside[0]}, but ids go from 0 to {tokenizer.size - 1}")
    return to_json({"prompt": tokenizer.decode(request.tokens, skip_special_tokens=False)})
