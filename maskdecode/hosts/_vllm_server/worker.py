"""`--worker-extension-cls`: what the front end may ask of a worker, between two steps of its batch."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from maskdecode.hosts._request import Guides, Request, read_request
from maskdecode.hosts.vllm import ToolCallProcessor

SWITCH_INTERVAL = 1e-4
"""Seconds. A step gives up the GIL hundreds of times, and by default would wait 5 ms to get it back."""

_compiler = ThreadPoolExecutor(1, "maskdecode-compiler")
_jobs: dict[Request, Future[None]] = {}


class Extension:
    """vLLM mixes it into its worker. Both methods return at once, and must not raise."""

    model_runner: Any

    def maskdecode_start(self, chat_template: str | None) -> bool:
        """Whether this worker masks. Those of a pipeline's early stages do not sample."""
        if guides := _guides_of(self.model_runner):
            guides.use_template(chat_template)
        return guides is not None

    def maskdecode_prepare(self, arguments: dict[str, Any]) -> bool:
        """Compiles for a request that is yet to come, in a thread. Ask again until it returns true."""
        guides, request = _guides_of(self.model_runner), read_request(arguments)
        if guides is None or request is None:
            return True
        if request not in _jobs:
            _jobs[request] = _compiler.submit(_prepare, guides, request)
        if done := _jobs[request].done():
            del _jobs[request]  # an error comes up again, and is logged, when the request is placed
        return done


def _guides_of(model_runner: Any) -> Guides | None:
    processors = getattr(model_runner.sampler, "logits_processors", ())
    return next((each.guides for each in processors if isinstance(each, ToolCallProcessor)), None)


def _prepare(guides: Guides, request: Request) -> None:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL)
    try:
        guides.prepare(request)
    finally:
        sys.setswitchinterval(usual)
