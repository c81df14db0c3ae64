"""The routes. Bodies are read in worker processes, so that streams keep flowing."""

from collections.abc import Callable
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from ...common.errors import UserError
from .chat import prepare_chat
from .completions import prepare_completion
from .errors import ApiError
from .gate import Gate
from .order import Order
from .protocol import ChatRequest, CompletionRequest, DetokenizeRequest, RequestBody, TokenizeRequest
from .reader import Reader
from .replies import respond
from .service import Service
from .token_routes import detokenize, tokenize


def create_app(service: Service) -> FastAPI:
    app, options = FastAPI(openapi_url=None), service.options
    app.add_middleware(Gate, api_key=options.api_key, max_body_bytes=options.max_body_size)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=options.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    for kind in (ApiError, UserError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)

    async def generate[R: RequestBody](http: Request, kind: type[R], prepare: Callable[[Reader, R], Order]) -> Response:
        order, seconds_left = await service.read(kind, prepare, http.state.body)
        generation = service.admit(order)
        http.state.cleanup.callback(service.thread.close, generation)
        await service.start(generation, seconds_left)
        return await respond(generation, service.engine.vocabulary_of(generation.adapter))

    async def convert[R: RequestBody](http: Request, kind: type[R], handle: Callable[[Reader, R], bytes]) -> Response:
        reply, _ = await service.read(kind, handle, http.state.body)
        return Response(reply, media_type="application/json")

    @app.post("/v1/chat/completions")
    async def chat_route(request: Request) -> Response:
        return await generate(request, ChatRequest, prepare_chat)

    @app.post("/v1/completions")
    async def completions_route(request: Request) -> Response:
        return await generate(request, CompletionRequest, prepare_completion)

    @app.post("/tokenize")
    async def tokenize_route(request: Request) -> Response:
        return await convert(request, TokenizeRequest, tokenize)

    @app.post("/detokenize")
    async def detokenize_route(request: Request) -> Response:
        return await convert(request, DetokenizeRequest, detokenize)

    @app.get("/v1/models")
    async def models_route() -> dict[str, Any]:
        return {"object": "list", "data": [service.models.describe(name) for name in service.models.names]}

    @app.get("/v1/models/{name:path}")
    async def model_route(name: str) -> dict[str, Any]:
        return service.models.describe(name)

    @app.get("/health")
    async def health_route() -> Response:
        service.thread.check_health()
        return Response()

    @app.get("/metrics")
    async def metrics_route() -> Response:
        return Response(service.metrics.render(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"This server has no {request.method} {request.url.path}")
    return ApiError.of(error).response()
