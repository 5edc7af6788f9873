"""The `maskdecode` command."""

import argparse
import importlib.metadata
import io
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from maskdecode.agent.mcp import TIMEOUT
from maskdecode.cli.check import check
from maskdecode.cli.mcp import MAX_STEPS, run_with_server
from maskdecode.cli.run import DEFAULT_PROMPT, run
from maskdecode.cli.serve import serve
from maskdecode.cli.terminal import note
from maskdecode.errors import MaskdecodeError
from maskdecode.formats import FORMATS
from maskdecode.spec.choice import MODES

_TOOLS_HELP = "JSON: a list of OpenAI, Anthropic or MCP tools, or an MCP tools/list result; - is stdin"
_STEER_HELP = "let the mask's nearest legal call stand: for these tools, or bare for all; repeatable"
_ENV_HELP = "with --mcp: one more variable for the server, with your value or this one; repeatable"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if the result falls short, and 2 for bad input."""
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # models write more than a legacy code page holds
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"warning: {message}")
            status: int = options.command(options)
        sys.stdout.flush()
        return status
    except (MaskdecodeError, ModuleNotFoundError) as error:
        note(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `| head`. Python flushes once more at exit, so give that somewhere to go
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(options: argparse.Namespace) -> int:
    is_bare = any(given is not None for given in (options.pattern, options.grammar, options.one_of))
    if is_bare and (options.mcp or options.allow or options.mode not in (None, "none")):
        raise MaskdecodeError(
            "--pattern, --grammar and --one-of allow no call. Drop --mcp, --allow and --mode."
        )
    if options.mcp is not None:
        return run_with_server(options)
    if options.policy or options.max_steps or options.env or options.timeout or options.yes:
        raise MaskdecodeError(
            "--policy, --max-steps, --env, --timeout and --yes need --mcp. Without it, no call is run."
        )
    return run(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="maskdecode", description="Constrained tool calling.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("maskdecode"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "let a model answer one prompt, with its calls masked"
    runner = commands.add_parser("run", help=summary, description=summary.capitalize() + ".")
    runner.set_defaults(command=_run)
    add = runner.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help=f"the user's message; default: {DEFAULT_PROMPT!r}")
    add("--model", required=True, help="a model's name on the Hugging Face Hub, its folder, or a .gguf file")
    add("--tools", action="append", default=[], metavar="FILE", help=f"{_TOOLS_HELP}; repeatable")
    hold = runner.add_mutually_exclusive_group().add_argument
    hold("--answer", metavar="FILE", help="a JSON Schema: a reply that calls no tool is one value of it")
    hold("--pattern", metavar="REGEX", help="the reply is bare text that matches this from end to end")
    hold("--grammar", metavar="FILE", help="the reply is bare text under this Lark or GBNF grammar")
    hold("--one-of", action="append", metavar="TEXT", help="the reply is one of these texts; repeatable")
    add("--mode", choices=MODES, help="default: specified with --allow and no --answer, else auto")
    add("--allow", action="append", default=[], metavar="PATTERN", help="a name, or one with *; repeatable")
    add("--exclude", action="append", default=[], metavar="PATTERN", help="never call these; repeatable")
    add("--max-calls", type=_at_least(1, int), metavar="N", help="at most this many calls")
    add("--max-thinking", type=_at_least(0, int), metavar="N", help="at most this many tokens of thinking")
    add("--steer", action="append", nargs="?", default=[], metavar="PATTERN", help=_STEER_HELP)
    add("--max-new-tokens", type=_at_least(1, int), default=256, metavar="N", help="default: %(default)s")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--temperature", type=_at_least(0, float), default=0, metavar="T", help="default: 0, which is greedy")
    add("--device", default="cpu", help="a torch device, or gpu for a .gguf file; default: %(default)s")
    add("--trace", action="store_true", help="show each token and what the mask did, on stderr")
    add("--mcp", metavar="COMMAND", help="start this stdio MCP server, and run calls until the model answers")
    add("--policy", metavar="FILE", help="with --mcp: a Policy as JSON, or from Python as FILE.py:NAME")
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help=_ENV_HELP)
    add("--timeout", type=_at_least(1, int), metavar="SECONDS", help=f"with --mcp; default: {TIMEOUT:g}")
    add("--yes", action="store_true", help="with --mcp: run destructive calls without asking")
    add("--max-steps", type=_at_least(1, int), metavar="N", help=f"with --mcp; default: {MAX_STEPS}")

    summary = "show a model's format, or a catalog's tools and what the mask cannot enforce"
    checker = commands.add_parser("check", help=summary, description=summary.capitalize() + ".")
    checker.set_defaults(command=check)
    checker.add_argument("tools", nargs="*", metavar="FILE", help=_TOOLS_HELP)
    checker.add_argument("--model", help="as for run; only its tokenizer and chat template are read")

    summary = "start vLLM's server, with the calls and answers of stock clients masked"
    server = commands.add_parser("serve", help=summary, description=summary[0].upper() + summary[1:] + ".")
    server.set_defaults(command=serve)
    server.add_argument("model", metavar="MODEL", help="its name on the Hugging Face Hub, or its folder")
    server.add_argument(
        "flags", nargs=argparse.REMAINDER, help="--draft-tokens N, and any flags of `vllm serve`"
    )

    for command in (runner, checker):
        add = command.add_argument
        add("--format", choices=["auto", *FORMATS], default="auto", help="default: the chat template's")
        add("--undeclared-keys", choices=("forbid", "allow"), default="forbid", help="default: %(default)s")
        add("--strict", action="store_true", help="fail if a keyword cannot be enforced")
    return parser


def _at_least(least: int, kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return value

    return number
