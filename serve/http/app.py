"""The routes. Bodies are read in worker processes, so that streams keep flowing."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from ...common.errors import UserError
from ...common.version import version
from .adapter_routes import LoadRequest, UnloadRequest, as_given, inside
from .chat import prepare_chat
from .completions import prepare_completion
from .errors import ApiError
from .gate import Gate
from .messages.request import CountRequest, MessagesRequest, count_tokens, prepare_message
from .order import Order
from .protocol import ChatRequest, CompletionRequest, DetokenizeRequest, RequestBody, TokenizeRequest
from .reader import Reader
from .replies import respond
from .responses.reply import ResponseStyle
from .responses.request import Follows, ResponsesRequest, prepare_response
from .responses.store import ResponseStore
from .service import Service
from .token_routes import detokenize, tokenize


def create_app(service: Service) -> FastAPI:
    service.wait_for_workers()
    app, options = FastAPI(openapi_url=None), service.options
    app.add_middleware(Gate, api_key=options.api_key, max_body_bytes=options.max_body_size)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=options.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    for kind in (ApiError, UserError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    for add_routes in (_add_generating, _add_responses, _add_adapters, _add_describing):
        add_routes(app, service)
    return app


def _add_generating(app: FastAPI, service: Service) -> None:
    def generates[R: RequestBody](path: str, kind: type[R], prepare: Callable[[Reader, R], Order]) -> None:
        @app.post(path)
        async def route(request: Request) -> Response:
            return await _answer(service, request, *await service.read(kind, prepare, request.state.body))

    def converts[R: RequestBody](path: str, kind: type[R], handle: Callable[[Reader, R], bytes]) -> None:
        @app.post(path)
        async def route(request: Request) -> Response:
            reply, _ = await service.read(kind, handle, request.state.body)
            return Response(reply, media_type="application/json")

    generates("/v1/chat/completions", ChatRequest, prepare_chat)
    generates("/v1/completions", CompletionRequest, prepare_completion)
    generates("/v1/messages", MessagesRequest, prepare_message)
    converts("/v1/messages/count_tokens", CountRequest, count_tokens)
    converts("/tokenize", TokenizeRequest, tokenize)
    converts("/detokenize", DetokenizeRequest, detokenize)


def _add_responses(app: FastAPI, service: Service) -> None:
    store = ResponseStore(service.options.response_store_size)

    @app.post("/v1/responses")
    async def create_route(request: Request) -> Response:
        order, seconds = await service.read(ResponsesRequest, prepare_response, request.state.body)
        if isinstance(order, Follows):  # Only a worker may parse the body that names it.
            prepare = functools.partial(prepare_response, previous=store.get(order.identity, "previous_response_id"))
            order, seconds = await service.read(ResponsesRequest, prepare, request.state.body)
        assert isinstance(order, Order) and isinstance(order.style, ResponseStyle)
        order = dataclasses.replace(order, style=dataclasses.replace(order.style, store=store))
        return await _answer(service, request, order, seconds)

    @app.get("/v1/responses/{identity}")
    async def retrieve_route(identity: str) -> Response:
        return Response(store.get(identity).response, media_type="application/json")

    @app.delete("/v1/responses/{identity}")
    async def delete_route(identity: str) -> dict[str, Any]:
        store.remove(identity)
        return {"id": identity, "object": "response", "deleted": True}


def _add_adapters(app: FastAPI, service: Service) -> None:
    """A change that has begun is finished even if its client leaves."""

    def folder() -> str:
        if service.options.adapter_dir is None:
            raise ApiError(403, "Adapters cannot be loaded or unloaded; start the server with --adapter_dir=FOLDER")
        return service.options.adapter_dir

    @app.post("/v1/load_lora_adapter")
    async def load_route(request: Request) -> Response:
        root, (given, _) = folder(), await service.read(LoadRequest, as_given, request.state.body)
        await _to_its_end(service.load_adapter(given.lora_name, inside(root, given.lora_path)))
        return PlainTextResponse(f"Success: LoRA adapter '{given.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_route(request: Request) -> Response:
        folder()
        given, _ = await service.read(UnloadRequest, as_given, request.state.body)
        await _to_its_end(service.unload_adapter(given.lora_name))
        return PlainTextResponse(f"Success: LoRA adapter '{given.lora_name}' removed successfully.")


def _to_its_end(change: Coroutine[Any, Any, None]) -> Awaitable[None]:
    """It goes on if the client leaves, and its refusal is then no error of the server's."""
    task = asyncio.ensure_future(change)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return asyncio.shield(task)


def _add_describing(app: FastAPI, service: Service) -> None:
    @app.get("/v1/models")
    async def models_route() -> dict[str, Any]:
        return {"object": "list", "data": [service.models.describe(name) for name in service.models.names]}

    @app.get("/v1/models/{name:path}")
    async def model_route(name: str) -> dict[str, Any]:
        return service.models.describe(name)

    @app.get("/health")
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health_route() -> Response:
        service.thread.check_health()
        return Response()

    @app.get("/version")
    async def version_route() -> dict[str, str]:
        return {"version": version()}

    @app.get("/metrics")
    async def metrics_route() -> Response:
        return Response(service.metrics.render(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


async def _answer(service: Service, request: Request, order: Order, seconds_left: float) -> Response:
    request.state.generation = generation = service.admit(order)
    request.state.cleanup.callback(service.thread.close, generation)
    await service.start(generation, seconds_left)
    return await respond(generation, order.style.reply(order, service.engine.vocabulary_of(generation.adapter)))


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"This server has no {request.method} {request.url.path}")
    return ApiError.of(error).response(request.scope["path"])
