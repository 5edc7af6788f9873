"""The response to a masked request on its way out: with its report, and with pings while calls are held."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

from maskdecode.hosts._vllm_server.report import Exchange, Json

PING_INTERVAL = 5.0
"""Seconds. Clients and proxies give up on a stream that is silent for long."""

Message = dict[str, Any]

_EVENT = re.compile(rb"^(event: .*\n)?data: (\{.*)$", re.MULTILINE)


class Responder:
    """Stands for ASGI's `send`."""

    def __init__(self, send: Callable[[Message], Awaitable[None]], exchange: Exchange) -> None:
        self._send, self._exchange = send, exchange
        self._start: Message | None = None  # held until the length of the body is known
        self._body = b""
        self._pinger: asyncio.Task[None] | None = None
        self._ping: Json | None = None  # the API's own event for it, if it has one
        self._was_silent = False
        self._numbers = count()

    async def __call__(self, message: Message) -> None:
        if not self._exchange.is_masked:
            await self._send(message)
        elif message["type"] == "http.response.start":
            await self._begin(message)
        elif self._start:
            self._body += message.get("body", b"")
            if not message.get("more_body"):
                await self._send_whole(self._start)
        else:
            self._was_silent = False
            if not message.get("more_body"):
                self.close()
            await self._send(message | {"body": _EVENT.sub(self._edited, message.get("body", b""))})

    async def report_fault(self) -> bool:
        """vLLM's Responses API has no event for an error, and would drop the connection without a word."""
        if not (self._exchange.fault and self._pinger):
            return False
        details = {"code": "server_error", "message": self._exchange.fault, "param": None}
        event = self._event({"type": "error", **details, "error": details}, is_named=True)
        self.close()
        await self._send({"type": "http.response.body", "body": event + b"\n\n"})
        return True

    def close(self) -> None:
        if self._pinger:
            self._pinger.cancel()
            self._pinger = None

    async def _begin(self, start: Message) -> None:
        if b"event-stream" in dict(start["headers"]).get(b"content-type", b""):
            await self._send(start)
            self._pinger = asyncio.create_task(self._keep_alive())
        else:
            self._start = start

    async def _send_whole(self, start: Message) -> None:
        headers, body = [each for each in start["headers"] if each[0] != b"content-length"], self._body
        if start["status"] == 200 and self._exchange.reports:
            self._exchange.edit(response := json.loads(body))
            body = json.dumps(response).encode()
        if self._exchange.is_final:
            headers.append((b"x-should-retry", b"false"))  # both vendors' clients obey it
        await self._send(start | {"headers": [*headers, (b"content-length", b"%d" % len(body))]})
        await self._send({"type": "http.response.body", "body": body})

    def _edited(self, found: re.Match[bytes]) -> bytes:
        event = json.loads(found[2])
        self._exchange.edit(event)
        if event.get("type") == "response.in_progress":  # some clients take no comment for a sign of life
            self._ping = event
        elif event.get("type") == "message_start":
            self._ping = {"type": "ping"}
        return self._event(event, is_named=bool(found[1]))

    def _event(self, event: Json, *, is_named: bool) -> bytes:
        if "sequence_number" in event:
            event["sequence_number"] = next(self._numbers)
        name = f"event: {event['type']}\n" if is_named else ""
        return f"{name}data: {json.dumps(event)}".encode()

    async def _keep_alive(self) -> None:
        while True:
            self._was_silent = True
            await asyncio.sleep(PING_INTERVAL)
            if self._was_silent:
                ping = self._event(self._ping, is_named=True) if self._ping else b": ping"
                await self._send({"type": "http.response.body", "body": ping + b"\n\n", "more_body": True})
