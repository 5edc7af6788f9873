"""Whether `maskdecode run --mcp` may run a call: a destructive one needs a yes."""

import signal
import sys
from collections.abc import Container

from maskdecode.cli.terminal import call_line, note
from maskdecode.spec.reply import Call


class Approval:
    """Every tool that `harmless` does not name is destructive."""

    def __init__(self, harmless: Container[str], *, yes: bool) -> None:
        self._harmless = harmless
        self._yes = yes
        self.has_refused = False

    async def decide(self, call: Call) -> bool | str:
        """True, or the reason that the model reads. Async, so that it runs on the thread that gets Ctrl-C."""
        if self._yes or call.name in self._harmless:
            return True
        if not (sys.stdin and sys.stdin.isatty()):
            note(
                f"{call.name} may be destructive, and there is no terminal to ask at. To run it, pass --yes."
            )
        elif _confirm(f"Run {call_line(call.name, call.arguments)}?"):
            return True
        self.has_refused = True
        return "the user did not approve this call."


def _confirm(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    # asyncio's own handler only cancels the task, which would go on waiting for the line.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        answer = sys.stdin.readline()
    finally:
        signal.signal(signal.SIGINT, previous)
    if not answer.endswith("\n"):
        print(file=sys.stderr)
    return answer.strip().lower() in ("y", "yes")
