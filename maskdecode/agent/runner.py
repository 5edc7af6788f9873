"""From a call to its result: whether it may run, and what runs it. An exception stands for a failure."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from maskdecode.agent.notices import not_run
from maskdecode.agent.observations import collected, collected_async
from maskdecode.errors import MaskdecodeError
from maskdecode.guide import Guide
from maskdecode.spec.checks import require_callback
from maskdecode.spec.reply import Call

Handlers = Mapping[str, Callable[..., Any]]

_CUT_SHORT = "Not run: the call was closed early to fit the token limit. Call again with shorter arguments."


@dataclass(frozen=True)
class Job:
    """A call that may run."""

    function: Callable[..., Any]
    arguments: dict[str, Any]


class Runner:
    """The options of one run. `provided` are the handlers of the conversation's own tools."""

    def __init__(
        self,
        handlers: Handlers | None,
        provided: Handlers,
        approve: Callable[[Call], Any] | None,
        run_cut_short: bool,
    ) -> None:
        if handlers is not None and not (
            isinstance(handlers, Mapping) and all(map(callable, handlers.values()))
        ):
            raise MaskdecodeError("handlers maps each tool's name to a function, as in {'add': add}.")
        require_callback("approve", approve)
        self._handlers, self._provided = handlers, provided
        self._approve, self._run_cut_short = approve, run_cut_short

    def result(self, call: Call, guide: Guide) -> Any:
        job = self._job(call, guide)
        if isinstance(job, Job) and self._approve:
            shown = deepcopy(call)
            job = _refusal(call, shown, not_async("approve", self._approve(shown))) or job
        if not isinstance(job, Job):
            return job
        try:
            result = collected(job.function(**job.arguments))
        except Exception as error:
            return error
        return not_async(f"The handler of {call.name!r}", result)

    async def approved(self, call: Call, guide: Guide) -> Job | Exception:
        job = self._job(call, guide)
        if isinstance(job, Job) and self._approve:
            shown = deepcopy(call)
            return _refusal(call, shown, await _off_loop(self._approve, shown)) or job
        return job

    def _job(self, call: Call, guide: Guide) -> Job | Exception:
        if call.errors:
            return ValueError(not_run(call))
        if absence := guide.engine.program.absence(call.name):  # since the call was written
            return LookupError(f"Not run: {absence}.")
        if call.cut_short and not self._run_cut_short:
            return ValueError(_CUT_SHORT)
        function = {**self._provided, **(self._handlers or {})}.get(call.name)
        arguments = deepcopy(call.arguments)
        if function is None and self._handlers is None:  # a tool left out of `handlers` is not meant to run
            tool = next(tool for tool in guide.tools if tool.name == call.name)
            try:
                function, arguments = tool.function, tool.convert(arguments)
            except Exception as error:  # a type's validator can raise anything
                return error
        if function is None:
            return LookupError(f"Not run: {call.name} has no handler.")
        return Job(function, arguments)


async def perform(job: Job | Exception) -> Any:
    if not isinstance(job, Job):
        return job
    try:
        result = await collected_async(await _off_loop(job.function, **job.arguments))
        return await asyncio.to_thread(collected, result) if isinstance(result, Iterator) else result
    except Exception as error:
        return error


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _off_loop(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **keywords)

    def in_thread() -> Any:
        try:
            return function(*arguments, **keywords)
        except StopIteration as error:  # a future cannot hold one, and would be awaited for ever
            raise RuntimeError("the function raised StopIteration") from error

    return await awaited(await asyncio.to_thread(in_thread))


def not_async(owner: str, value: Any) -> Any:
    if inspect.iscoroutine(value):
        value.close()
    if inspect.iscoroutine(value) or inspect.isasyncgen(value):
        raise MaskdecodeError(f"{owner} is async, and run is not. Use `await conversation.arun(...)`.")
    return value


def _refusal(call: Call, shown: Call, verdict: Any) -> Exception | None:
    """`shown` is the copy of `call` that `approve` was given."""
    if verdict is True:
        if (shown.name, shown.arguments) != (call.name, call.arguments):
            raise MaskdecodeError(
                f"approve changed a call of {call.name!r}, but a call runs only as the model wrote it. "
                "Return a reason that says what to write, or change the arguments in the handler."
            )
        return None
    if not isinstance(verdict, str | bool | None):
        raise MaskdecodeError(
            f"approve returns True, or the reason for a refusal as a str, not {verdict!r:.60}."
        )
    return PermissionError(f"Not run: {verdict or 'the call was not approved.'}")
