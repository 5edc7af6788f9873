"""`--worker-extension-cls`: what the front end may ask of a worker, between two steps of its batch."""

import json
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from maskdecode.hosts._request import Guides, read_request
from maskdecode.hosts.vllm import ToolCallProcessor
from maskdecode.spec.recent import Recent

SWITCH_INTERVAL = 1e-4
"""Seconds. A step gives up the GIL hundreds of times, and by default would wait 5 ms to get it back."""

KEPT_JOBS = 4_096

_compiler = ThreadPoolExecutor(1, "maskdecode-compiler")
_jobs: Recent[str, Future[None]] = Recent(KEPT_JOBS)


class Extension:
    """vLLM mixes it into its worker. Its methods return at once, and must not raise."""

    model_runner: Any

    def maskdecode_start(self, chat_template: str | None) -> bool:
        """Whether this worker masks. Those of a pipeline's early stages do not sample."""
        if processor := _processor_of(self.model_runner):
            processor.use_template(chat_template)
        return processor is not None

    def maskdecode_prepare(self, ticket: str, arguments: dict[str, Any]) -> bool:
        """Compiles for a request that is yet to come, in a thread. Ask again until it returns true.

        It then stays true for that `ticket`, since other ranks may take longer.
        """
        if (processor := _processor_of(self.model_runner)) is None:
            return True
        if (job := _jobs.get(ticket)) is None:
            job = _compiler.submit(_prepare, processor.guides, arguments)
            _jobs.put(ticket, job, 1)
        return job.done()  # an error comes up again, and is logged, when the request is placed

    def maskdecode_watched(self, identity: str, output: list[int]) -> str | None:
        """As JSON, the steps of a turn in which the mask removed a rival. None if it was not masked here."""
        processor = _processor_of(self.model_runner)
        if processor is None or (steps := processor.take_watched(identity, output)) is None:
            return None
        return json.dumps([(place, *step) for place, step in enumerate(steps) if step and step.rivals])


def _processor_of(model_runner: Any) -> ToolCallProcessor | None:
    processors = getattr(model_runner.sampler, "logits_processors", ())
    return next((each for each in processors if isinstance(each, ToolCallProcessor)), None)


def _prepare(guides: Guides, arguments: dict[str, Any]) -> None:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL)
    try:
        if request := read_request(arguments):
            guides.prepare(request)
    finally:
        sys.setswitchinterval(usual)
