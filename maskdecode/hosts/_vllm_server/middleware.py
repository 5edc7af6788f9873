"""`--middleware`: starts the admission with the server, and edits a body on its way to vLLM's validation."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from maskdecode.hosts._vllm_server.admission import Admission
from maskdecode.hosts._vllm_server.fields import carry
from maskdecode.hosts._vllm_server.parser import faults

Receive = Callable[[], Awaitable[dict[str, Any]]]


class Middleware:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Any) -> None:
        if scope["type"] == "lifespan":
            state = scope["app"].state
            try:
                await Admission(state.engine_client, state.online_renderer).start()
            except Exception as error:  # uvicorn would take it for a lack of support, and serve unmasked
                await send({"type": "lifespan.startup.failed", "message": f"maskdecode: {error!r}"})
                raise
        elif scope["type"] == "http" and b"json" in dict(scope["headers"]).get(b"content-type", b"").lower():
            return await self._request(scope, _carrying(receive), send)
        await self._app(scope, receive, send)

    async def _request(self, scope: dict[str, Any], receive: Receive, send: Any) -> None:
        """vLLM's Responses API has no event for an error, and would drop the connection without a word."""
        is_streaming = False
        faults.set([])

        async def watch(message: dict[str, Any]) -> None:
            nonlocal is_streaming
            is_streaming = message.get("more_body", False)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            if not (faults.get() and is_streaming):
                raise
            details = {"code": "server_error", "message": faults.get()[0], "param": None}
            event = json.dumps({"type": "error", **details, "error": details})
            await send({"type": "http.response.body", "body": f"event: error\ndata: {event}\n\n".encode()})


def _carrying(receive: Receive) -> Receive:
    """Nothing is read until vLLM asks for it, which is after it has checked the API key."""

    async def receive_whole_body() -> dict[str, Any]:
        chunks = []
        while (message := await receive())["type"] == "http.request":
            chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                return {"type": "http.request", "body": await asyncio.to_thread(carry, b"".join(chunks))}
        return message

    return receive_whole_body
