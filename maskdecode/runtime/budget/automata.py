"""Reading the Markup and Lexeme automata of a guide's tables."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from itertools import islice

from maskdecode_kernels.build.jit import Words
from maskdecode_kernels.machine.layout import Edge, Node

_PLAIN = "a0bcdefghijklmnopqrstuvwxyz123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ_-. "


def edges(tables: Words, node: int) -> Iterator[tuple[int, int, int]]:
    """The first and last character of each edge, and its target."""
    start = node + Node.SIZE
    for edge in range(start, start + tables[node + Node.EDGES] * Edge.SIZE, Edge.SIZE):
        yield tables[edge + Edge.FIRST], tables[edge + Edge.LAST], node + tables[edge + Edge.TARGET]


def distances(tables: Words, start: int, toll: Callable[[int], int | None]) -> dict[int, int]:
    """For the nodes from `start` on: the characters to the nearest goal, plus that goal's toll."""
    sources: dict[int, list[int]] = defaultdict(list, {start: []})
    nodes = [start]
    for node in nodes:
        for _, _, target in edges(tables, node):
            if target not in sources:
                nodes.append(target)
            sources[target].append(node)
    queue = [(cost, node) for node in nodes if (cost := toll(node)) is not None]
    heapify(queue)
    found: dict[int, int] = {}
    while queue:
        cost, node = heappop(queue)
        if node not in found:
            found[node] = cost
            for source in sources[node]:
                heappush(queue, (cost + 1, source))
    return found


def characters(first: int, last: int, count: int) -> list[str]:
    """Up to `count` characters of a range, the plainest first."""
    if first == last:
        return [chr(first)]
    plain = [character for character in _PLAIN if first <= ord(character) <= last]
    others = (chr(code) for code in range(first, last + 1) if chr(code) not in _PLAIN)
    return plain[:count] or list(islice(others, count))


def plainness(character: str) -> int:
    return _PLAIN.index(character) if character in _PLAIN else len(_PLAIN) + (not character.isprintable())


def way_to_leaf(tables: Words, node: int, leaf: int) -> str:
    """The rest of a declared key, from a node above it."""
    text = ""
    while tables[node + Node.ACCEPTS] != Node.IS_LEAF or tables[node + Node.FIRST_LEAF] != leaf:
        code, node = next(
            (code, target)
            for code, _, target in edges(tables, node)
            if tables[target + Node.FIRST_LEAF] <= leaf < tables[target + Node.END_LEAF]
        )
        text += chr(code)
    return text
