"""`maskdecode serve`: becomes vLLM's own server, with the processor, the parser and the middleware."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from maskdecode.errors import MaskdecodeError
from maskdecode.spec.dependencies import require_installed

MOST_DRAFT_TOKENS = 64

_PROCESSOR = "maskdecode.hosts.vllm:ToolCallProcessor"
_OURS = {
    "--tool-call-parser": "maskdecode",
    "--tool-parser-plugin": "maskdecode.hosts._vllm_server.parser",
    "--worker-extension-cls": "maskdecode.hosts._vllm_server.worker.Extension",
}
_REFUSED = {
    **dict.fromkeys(_OURS, "it sets that itself"),
    "--exclude-tools-when-tool-choice-none": "the prompt is the same under every choice",
    "--grpc": "requests over gRPC would not be masked",
}


def serve(options: argparse.Namespace) -> int:
    arguments = vllm_arguments(options.model, options.flags)
    require_installed("serve", "vllm", extra="vllm")
    # The Rust front end would load none of our Python.
    environment = {"VLLM_NO_USAGE_STATS": "1", **os.environ, "VLLM_USE_RUST_FRONTEND": "0"}
    os.execve(
        sys.executable, [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *arguments], environment
    )


def vllm_arguments(model: str, flags: Sequence[str]) -> list[str]:
    """The user's flags, with ours behind them. The server listens on loopback unless they name a host."""
    parser = argparse.ArgumentParser(prog="maskdecode serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--logits-processors", "--logits_processors", nargs="+", default=[])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--draft-tokens", "--draft_tokens", type=int, default=0)
    known, others = parser.parse_known_args(flags)
    for flag in others:
        if reason := _REFUSED.get(name := flag.partition("=")[0].replace("_", "-")):
            raise MaskdecodeError(f"serve does not take {name}: {reason}.")
    return [
        *("serve", model, *others, "--host", known.host),
        *("--logits-processors", *dict.fromkeys([*known.logits_processors, _PROCESSOR])),
        *("--middleware", "maskdecode.hosts._vllm_server.middleware.Middleware", "--enable-auto-tool-choice"),
        *(word for pair in _OURS.items() for word in pair),
        *_drafting(known.draft_tokens, others),
    ]


def _drafting(tokens: int, flags: Sequence[str]) -> list[str]:
    if not 0 <= tokens <= MOST_DRAFT_TOKENS:
        raise MaskdecodeError(f"--draft-tokens takes a number from 0 to {MOST_DRAFT_TOKENS}, not {tokens}.")
    if not tokens:
        return []
    if any(flag.replace("_", "-").startswith(("--speculative-config", "--spec-", "-sc")) for flag in flags):
        raise MaskdecodeError("vLLM runs one kind of drafts. Drop --draft-tokens or --speculative-config.")
    return ["--speculative-config", json.dumps({"method": "maskdecode", "num_speculative_tokens": tokens})]
