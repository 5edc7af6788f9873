"""One tool that finds the others, so that a large catalog costs the prompt nothing until it is needed."""

import re
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from maskdecode.errors import MaskdecodeError, ToolError
from maskdecode.guide import Guide
from maskdecode.prompts.tool_changes import NOTHING_FOUND
from maskdecode.spec.checks import whole_number
from maskdecode.spec.tools import Tool, read_tools

Found = list[dict[str, str]] | str
"""`tool_reference` blocks, which load their tools wherever they stand as a result; or that there is none."""

MAX_WORDS = 64  # of a query; the rest is ignored

_UNSPACED = "\\u3040-\\u30ff\\u4e00-\\u9fff"  # kana and Chinese characters, each of which counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_WEIGHTS = 5.0, 1.0, 0.5  # of a word in the name, in the description, and among the arguments' names


class ToolSearch:
    """A tool that finds deferred tools by keywords, and loads the best `limit` of them.

    Compile the guide with `tools` in its catalog: the search, and the tools given here, which it defers.
    """

    def __init__(self, tools: Any = (), *, limit: int = 3) -> None:
        self.limit = whole_number("limit", limit)
        self._deferred = [replace(tool, defer_loading=True) for tool in read_tools(tools)]

    @property
    def tools(self) -> list[Any]:
        return [self.search_tools, *self._deferred]

    def search_tools(self, query: str) -> Found:
        """Find and load the tools for a task. Use this first if none of your tools fits.

        Args:
            query: Keywords for what the tool should do.
        """
        if not self._deferred:
            raise MaskdecodeError("This ToolSearch has no tools. Give it some, or pass it as tool_search=.")
        return self._found(query, self._deferred)

    def search_in(self, guide: Guide, query: str) -> Found:
        """Among all the deferred tools of `guide` that could be called once they are loaded."""
        program = guide.engine.program
        usable = [tool for tool in guide.tools if tool.name in program.leaves]
        unloaded = [tool for tool in usable if program.masked.get(tool.name) == "deferred"]
        loaded = [tool for tool in usable if tool.defer_loading and tool.name not in program.masked]
        return self._found(query, [*unloaded, *loaded])  # or a second search would find only worse ones

    def _found(self, query: str, tools: Sequence[Tool]) -> Found:
        if not isinstance(query, str):
            raise MaskdecodeError(f"A query is a str, not a {type(query).__name__}.")
        exact = [tool.name for tool in tools if tool.name == query.strip()]
        names = exact or _ranked(query, tools, min(self.limit, len(tools)))
        references = [{"type": "tool_reference", "tool_name": name} for name in names]
        return references or f"{NOTHING_FOUND} Try other keywords."


def search_handlers(search: Any, guide: Guide, current: Callable[[], Guide]) -> dict[str, Callable[..., Any]]:
    """For a conversation that begins with `guide`. It also finds the tools that are deferred later."""
    if search is None:
        return {}
    if not isinstance(search, ToolSearch):
        raise MaskdecodeError(f"Pass tool_search=maskdecode.agent.ToolSearch(tools), not {search!r:.60}.")
    name = search.search_tools.__name__
    if name not in guide.engine.program.fragments:
        raise ToolError(
            f"The search needs its tool {name!r} in the catalog. Compile the guide with "
            "[*tools, *tool_search.tools]."
        )
    return {name: lambda query: search.search_in(current(), query)}


def _ranked(query: str, tools: Sequence[Tool], limit: int) -> list[str]:
    """By SQLite's BM25, over stems. An index costs less than a forward pass, so none is kept."""
    words = _words(query).split()[:MAX_WORDS]
    if not words:
        return []
    any_word = " OR ".join(f'"{word}"' for word in words)  # in quotes, none is an operator
    rows = [(tool.name, _words(tool.name), _words(tool.description), _arguments(tool)) for tool in tools]
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute(
            "CREATE VIRTUAL TABLE tools USING fts5(id UNINDEXED, name, text, keys, tokenize=porter)"
        )
        index.executemany("INSERT INTO tools VALUES (?, ?, ?, ?)", rows)
        best = index.execute(
            "SELECT id FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 0, ?, ?, ?), id LIMIT ?",
            (any_word, *_WEIGHTS, limit),
        )
        return [name for (name,) in best]


def _arguments(tool: Tool) -> str:
    match tool.parameters:
        case {"properties": dict(properties)}:
            return _words(" ".join(properties))
    return ""


def _words(text: str) -> str:
    """`listPullRequests` and `list_pull_requests` are three each. `GitHub` is also found as `github`."""
    words = []
    for word in _WORD.findall(text):
        parts = _HUMP.split(word)
        words += [word, *parts] if len(parts) > 1 else parts
    return " ".join(words)
