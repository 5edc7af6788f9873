"""`--middleware`: starts the rest with the server, and stands between a request's bodies and vLLM."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

from maskdecode.hosts._vllm_server.admission import Admission
from maskdecode.hosts._vllm_server.generation import Generation
from maskdecode.hosts._vllm_server.report import Exchange, current_exchange
from maskdecode.hosts._vllm_server.responder import Responder
from maskdecode.hosts._vllm_server.wire import Carried
from maskdecode.hosts._vllm_server.worker import SWITCH_INTERVAL
from maskdecode.hosts._vllm_server.workers import Workers

Receive = Callable[[], Awaitable[dict[str, Any]]]


class Middleware:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Any) -> None:
        if scope["type"] == "lifespan":
            state = scope["app"].state
            try:
                await _start(state.engine_client, state.online_renderer)
            except Exception as error:  # uvicorn would take it for a lack of support, and serve unmasked
                await send({"type": "lifespan.startup.failed", "message": f"maskdecode: {error!r}"})
                raise
        elif scope["type"] == "http" and b"json" in dict(scope["headers"]).get(b"content-type", b"").lower():
            return await self._request(scope, receive, send)
        await self._app(scope, receive, send)

    async def _request(self, scope: dict[str, Any], receive: Receive, send: Any) -> None:
        current_exchange.set(exchange := Exchange())
        with closing(Responder(send, exchange)) as responder:
            try:
                await self._app(scope, _carrying(receive, exchange.carried), responder)
            except Exception:
                if not await responder.report_fault():
                    raise


async def _start(engine: Any, renderer: Any) -> None:
    sys.setswitchinterval(SWITCH_INTERVAL)  # or the event loop would wait behind each catalog that compiles
    workers = Workers(engine)
    await Admission(workers, renderer).start()
    engine.generate = Generation(engine, workers)


def _carrying(receive: Receive, carried: Carried) -> Receive:
    """Nothing is read until vLLM asks for it, which is after it has checked the API key."""

    async def receive_whole_body() -> dict[str, Any]:
        chunks = []
        while (message := await receive())["type"] == "http.request":
            chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                body = await asyncio.to_thread(carried.take_from, b"".join(chunks))
                return {"type": "http.request", "body": body}
        return message

    return receive_whole_body
