"""`maskdecode run --mcp`: the whole loop against an MCP server over stdio, step by step."""

import argparse
import asyncio
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import maskdecode
from maskdecode.agent import Event, Policy, mcp_tools
from maskdecode.agent.mcp import TIMEOUT
from maskdecode.agent.notices import NOT_RUN
from maskdecode.agent.observations import as_text, is_failure
from maskdecode.agent.policy import Chooser, bind_policy
from maskdecode.cli.approval import Approval
from maskdecode.cli.files import load_answer, load_policy
from maskdecode.cli.models import load
from maskdecode.cli.run import compile_tools, read_choice, sampling_settings, show
from maskdecode.cli.terminal import call_line, one_line, paint, progress
from maskdecode.errors import ChoiceError, MaskdecodeError
from maskdecode.spec.choice import Choice, as_choice, auto, select
from maskdecode.spec.dependencies import require_installed
from maskdecode.spec.per_turn import Answer
from maskdecode.spec.reply import Call
from maskdecode.spec.tools import Tool

MAX_STEPS = 10

_GGUF_CONTEXT = 16_384  # llama.cpp must know beforehand, and a run's length is not known
_EXCERPT = 200


def run_with_server(options: argparse.Namespace) -> int:
    require_installed("--mcp", "mcp", extra="mcp")
    if options.prompt is None:
        raise MaskdecodeError("--mcp needs a task. Give it as PROMPT.")
    if options.tools or options.trace:
        raise MaskdecodeError("--mcp takes the server's tools and shows each step. Drop --tools and --trace.")
    answer = None if options.answer is None else load_answer(options.answer)
    return asyncio.run(_run(options, _policy(options), answer))


async def _run(options: argparse.Namespace, policy: Chooser, answer: Answer | None) -> int:
    # Not `async with`: the client would wrap each error that passes through it in a group.
    connection = AsyncExitStack()
    timeout = options.timeout or TIMEOUT
    try:
        tools, harmless = await _connect(options.mcp, _environment(options.env), timeout, connection)
        approval = Approval(harmless, yes=options.yes)
        first = as_choice(policy([Event("user")]))
        select(first, {tool.name: at for at, tool in enumerate(tools)})  # before a download
        loaded = load(options.model, options.device)
        guide = compile_tools(tools, loaded, options)
        steps = _Steps(policy, guide, approval)
        steps.conversation = maskdecode.Conversation(
            loaded.model_for(_GGUF_CONTEXT),
            guide,
            system=options.system,
            policy=steps.begin,
            **sampling_settings(loaded, options),
        )
        reply = await steps.conversation.arun(
            options.prompt,
            answer=answer,
            approve=steps.approve,
            on_call=steps.show_call,
            max_steps=options.max_steps or MAX_STEPS,
            max_new_tokens=options.max_new_tokens,
        )
    finally:
        await connection.aclose()
    steps.end()
    if reply.calls:
        return 1
    return show(reply, auto(answer=answer)) or int(approval.has_refused)


def _environment(entries: list[str]) -> dict[str, str]:
    """What --env adds to the SDK's short list. The rest of the environment holds the user's keys."""
    variables = {}
    for entry in entries:
        name, has_value, value = entry.partition("=")
        if not name or not (has_value or name in os.environ):
            raise MaskdecodeError(f"--env {name!r} is not set. Export it, or write --env NAME=VALUE.")
        variables[name] = value if has_value else os.environ[name]
    return variables


async def _connect(
    command: str, environment: dict[str, str], timeout: float, connection: AsyncExitStack
) -> tuple[list[Tool], set[str]]:
    """The server's tools, and the names of those that it calls harmless."""
    from mcp import Client, StdioServerParameters

    try:
        program, *arguments = shlex.split(command)
        server = StdioServerParameters(command=program, args=arguments, env=environment)
        with progress("waiting for the server"):
            unopened = Client(server, read_timeout_seconds=timeout)  # for the handshake too
            client = _HintReader(await connection.enter_async_context(unopened))
            return await mcp_tools(client, timeout=timeout), client.harmless
    except MaskdecodeError:
        raise
    except Exception as error:  # the SDK raises whatever its transport does, often in groups
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise MaskdecodeError(
            f"Cannot use the MCP server {command!r}: {cause}. Give --mcp a command that serves on stdio."
        ) from None


class _HintReader:
    """A client that notes the hints in each listing, which a `Tool` does not keep."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.harmless: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def list_tools(self, **options: Any) -> Any:
        page = await self._client.list_tools(**options)
        for tool in page.tools:
            hints = tool.annotations  # in MCP, a tool is destructive unless they say otherwise
            if hints and (hints.read_only_hint or hints.destructive_hint is False):
                self.harmless.add(tool.name)
            else:
                self.harmless.discard(tool.name)
        return page


class _Steps:
    """Shows the run on stderr. It stands in for the policy, which is asked once at the start of each step."""

    conversation: Any

    def __init__(self, policy: Chooser, guide: maskdecode.Guide, approval: Approval) -> None:
        self._policy = policy
        self._choose = bind_policy(policy, guide)
        self._approval = approval
        self._count = 0
        self._events_shown = 0

    def begin(self, events: Sequence[Event]) -> Choice:
        self.end()
        self._count += 1
        choice = self._choose(events)
        state = f", state {self._policy.state(events)}" if isinstance(self._policy, Policy) else ""
        _line(f"step {self._count}{state}: {choice}", "cyan")
        return choice

    async def approve(self, call: Call) -> bool | str:
        self._show_refusals(self.conversation.events)  # the user should know if this is a second choice
        return await self._approval.decide(call)

    def show_call(self, call: Call, result: Any) -> None:
        self._show_refusals(self.conversation.events[:-1])
        self._events_shown += 1  # the last is this call's result
        _line(f"  call {call_line(call.name, call.arguments)}")
        if (call.steering or 0) >= 0.5:
            _line(f"  steered: the mask removed {call.steering:.0%} at the tool's name", "yellow")
        for place in call.steered:
            _line(f"  steered: {place}", "yellow")
        text = as_text(result)
        text = text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}... ({len(text):,} characters)"
        _line(*((f"  failure: {text}", "red") if is_failure(result) else (f"  result: {text}", "green")))

    def end(self) -> None:
        if self._count:
            self._show_refusals(self.conversation.events)
            stats = self.conversation.stats
            _line(f"  cache: hit rate {stats.hit_rate:.0%}, {stats.reused:,} tokens reused so far", "dim")

    def _show_refusals(self, events: Sequence[Event]) -> None:
        """A failure that `show_call` is not given is a call that was refused."""
        for event in events[self._events_shown :]:
            if event.kind == "failure":
                reason = event.result.removeprefix(NOT_RUN)
                _line(f"  refused {call_line(event.tool, event.arguments)}: {reason}", "red")
        self._events_shown = len(events)


def _line(text: str, colour: str | None = None) -> None:
    print(
        paint(one_line(text), colour, sys.stderr) if colour else one_line(text), file=sys.stderr, flush=True
    )


def _policy(options: argparse.Namespace) -> Chooser:
    """From --policy, or else from the flags. A mode that demands a call holds until one has succeeded."""
    choice = read_choice(options, None)
    if options.policy:
        if choice != auto():
            raise ChoiceError("--policy sets each turn's choice. Move --mode, --steer and the like into it.")
        return load_policy(options.policy)
    if choice.mode in ("auto", "none"):
        return Policy({"work": choice})
    return Policy({"call": choice, "work": replace(choice, mode="auto")}, [("call", "success", "work")])
