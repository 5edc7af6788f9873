"""The front end's side of `worker`: every rank of every replica, and a time limit on each wait for them."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from uuid import uuid4
from weakref import WeakValueDictionary

from vllm.exceptions import GenerationError

import maskdecode as md
from maskdecode.hosts._request import PREFIX, Catalog, Guides, Request
from maskdecode.hosts._vllm_server import metrics
from maskdecode.runtime.watch import StepProbabilities

SLOW = 0.01
"""Seconds of compiling above which a request waits for the workers to compile too, so that no batch does."""

PATIENCE = 300.0
"""Seconds, for an answer and for a compile. It is what vLLM itself allows a step."""

Result = TypeVar("Result")

_compilers = ThreadPoolExecutor(256, "maskdecode-compiler")


async def in_compiler_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """Every request needs asyncio's own few threads, which slow catalogs must not fill."""
    return await asyncio.get_running_loop().run_in_executor(_compilers, work, *arguments)


class Workers:
    def __init__(self, engine: Any) -> None:
        self.guides = Guides(engine.model_config)
        self._core = engine.engine_core
        self._compiling: WeakValueDictionary[Catalog, asyncio.Lock] = WeakValueDictionary()
        self._errands: set[asyncio.Task[Any]] = set()

    async def start(self, chat_template: str | None) -> None:
        if not all(map(any, await self._ask("maskdecode_start", chat_template))):
            raise md.MaskdecodeError("The model runner that vLLM chose takes no custom logits processors.")
        self.guides.use_template(chat_template)

    async def compile(self, arguments: Mapping[str, Any], asked: Request) -> md.Guide:
        """Here, and then on the workers if it is slow."""
        ours = {key: value for key, value in arguments.items() if key.startswith(PREFIX)}
        # A client that leaves must not let the next request for its catalog overtake the workers.
        return await asyncio.shield(self._compile(ours, asked))

    async def watched(self, identity: str, output: list[int]) -> tuple[list[StepProbabilities], int | None]:
        """A step for each token of a turn and, if there are several replicas, the one that decoded it."""
        replicas = await self._ask("maskdecode_watched", identity, output)
        for replica, ranks in enumerate(replicas):
            for answer in filter(None, ranks):
                steps = [StepProbabilities(0.0)] * len(output)
                for place, removed, best_legal, rivals in json.loads(answer):
                    steps[place] = StepProbabilities(removed, best_legal, tuple(map(tuple, rivals)))
                return steps, replica if len(replicas) > 1 else None
        raise GenerationError("A worker could not mask this request. The server's log has the cause.")

    def forget(self, identity: str) -> None:
        """A turn that nobody waits for any more."""
        errand = asyncio.create_task(self._ask("maskdecode_watched", identity, []))
        self._errands.add(errand)
        errand.add_done_callback(self._errands.discard)

    async def _compile(self, arguments: dict[str, Any], asked: Request) -> md.Guide:
        async with self._compiling.setdefault(asked.catalog, asyncio.Lock()):
            guide, seconds = await in_compiler_thread(self._timed_compile, asked)
            ticket, deadline = uuid4().hex, time.monotonic() + PATIENCE
            while seconds > SLOW and not all(
                map(all, await self._ask("maskdecode_prepare", ticket, arguments))
            ):
                if time.monotonic() > deadline:
                    raise GenerationError(f"The workers did not compile the tools within {PATIENCE:g} s.")
                await asyncio.sleep(seconds / 4)
        return guide

    def _timed_compile(self, asked: Request) -> tuple[md.Guide, float]:
        start = time.thread_time()
        guide = self.guides.prepare(asked)
        seconds = time.thread_time() - start
        metrics.count_compile(guide, seconds)
        return guide, seconds

    async def _ask(self, method: str, *arguments: Any) -> list[list[Any]]:
        """By replica and rank. The engine's own `collective_rpc` keeps only the first replica's."""
        question = self._core.call_utility_all_async("collective_rpc", method, None, arguments, None)
        try:
            return await asyncio.wait_for(question, PATIENCE)
        except TimeoutError:
            raise GenerationError(f"A worker did not answer within {PATIENCE:g} s.") from None
