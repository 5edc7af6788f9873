"""Writing to a terminal. What a tool or a model wrote never moves the cursor or changes a colour."""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

# Control characters but tab and newline, marks that reorder a line, and surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


def safe(text: str) -> str:
    """Escapes in JSON's way, so that JSON stays JSON and means the same."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def one_line(text: str) -> str:
    return safe(text).replace("\n", "\\n").replace("\t", "\\t")


def call_line(name: str | None, arguments: object) -> str:
    return one_line(f"{name} {json.dumps(arguments, ensure_ascii=False)}")


def paint(text: str, colour: str, stream: TextIO) -> str:
    wanted = not os.environ.get("NO_COLOR") and (stream.isatty() or os.environ.get("FORCE_COLOR"))
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if wanted else text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def note(text: str) -> None:
    print(f"maskdecode: {safe(text)}", file=sys.stderr, flush=True)


@contextmanager
def progress(label: str) -> Iterator[None]:
    """Says what is going on once it has taken a second. A terminal also sees the seconds pass."""
    done, start = threading.Event(), time.monotonic()

    def report() -> None:
        if done.wait(1):
            return
        if not sys.stderr.isatty():
            note(f"{label} ...")
            return
        while not done.is_set():
            print(f"\rmaskdecode: {label} ... {time.monotonic() - start:.0f} s", end="", file=sys.stderr)
            sys.stderr.flush()
            done.wait(1)
        print(file=sys.stderr)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
