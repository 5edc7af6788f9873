"""Writes the Nodes of lexemes. They are most of what a catalog compiles to, and slow to write in Python."""

from maskdecode_kernels.automata.dfa import Arc
from maskdecode_kernels.build.jit import Words, constants, kernel, shared, word
from maskdecode_kernels.machine.characters import LAST_CODE_POINT
from maskdecode_kernels.machine.layout import Edge, Node

FIRST_SURROGATE, LAST_SURROGATE = 0xD800, 0xDFFF


@constants
class Unwritten:
    """A node on the work list."""

    FIRST = 0  # the words at or below it
    END = 1
    DEPTH = 2
    PARENT = 3
    EDGE = 4  # that leads to it from there
    SIZE = 5


@shared
def _write_node(
    out: Words, node: int, shapes: Words, others: int, first: int, end: int, is_word: bool
) -> None:
    for field in range(Node.SIZE):
        out[node + field] = 0
    if len(shapes) == 0:
        out[node + Node.ACCEPTS] = Node.IS_LEAF if is_word else others
        out[node + Node.REACHES] = out[node + Node.FREE] = others
        out[node + Node.FIRST_LEAF], out[node + Node.END_LEAF] = first, end
        return
    out[node + Node.ACCEPTS] = shapes[first] if is_word else 0
    for index in range(first, end):
        out[node + Node.REACHES] |= shapes[index]


@shared
def _add_edge(out: Words, node: int, first: int, last: int, target: int) -> int:
    """To the node that was written last, unless it holds no character. Returns where that node ends."""
    edge = node + Node.SIZE + out[node + Node.EDGES] * Edge.SIZE
    if first > last:
        return edge
    out[edge + Edge.FIRST], out[edge + Edge.LAST], out[edge + Edge.TARGET] = first, last, target - node
    out[node + Node.EDGES] += 1
    return edge + Edge.SIZE


@shared
def _lead_off_trie(out: Words, node: int, first: int, last: int) -> int:
    _add_edge(out, node, first, min(last, FIRST_SURROGATE - 1), 0)
    return _add_edge(out, node, max(first, LAST_SURROGATE + 1), last, 0)


@kernel("int64(int32[::1], int64[::1], int64[::1], int64, int64[:, ::1], int64[::1])")
def write_trie(text: Words, starts: Words, shapes: Words, others: int, work: Words, out: Words) -> int:
    """The sorted, distinct words are `text[starts[i]:starts[i + 1]]`. With no `shapes` they are leaves.

    Beside leaves, any other text has the shapes `others`, if there are any. Its one Node then comes first.
    `work` has an Unwritten for each word, and one more. Returns how much of `out` is used.
    """
    waiting, used = 0, 0
    if others:
        _write_node(out, 0, shapes, others, 0, 0, False)
        used = _lead_off_trie(out, 0, 0, LAST_CODE_POINT)
    first, end, depth = 0, len(starts) - 1, 0
    while True:
        node, is_word = used, first < end and starts[first + 1] - starts[first] == depth
        _write_node(out, node, shapes, others, first, end, is_word)
        used, previous = node + Node.SIZE, -1
        for index in range(first + is_word, end):
            character = word(text[starts[index] + depth])
            if character != previous:
                if others:
                    _lead_off_trie(out, node, previous + 1, character - 1)
                used, previous = _add_edge(out, node, character, character, node), character
                work[waiting, Unwritten.FIRST], work[waiting, Unwritten.DEPTH] = index, depth + 1
                work[waiting, Unwritten.PARENT], work[waiting, Unwritten.EDGE] = node, used - Edge.SIZE
                waiting += 1
            work[waiting - 1, Unwritten.END] = index + 1
        if others:
            used = _lead_off_trie(out, node, previous + 1, LAST_CODE_POINT)
        if waiting == 0:
            return used
        waiting -= 1
        out[work[waiting, Unwritten.EDGE] + Edge.TARGET] = used - work[waiting, Unwritten.PARENT]
        first, end = work[waiting, Unwritten.FIRST], work[waiting, Unwritten.END]
        depth = work[waiting, Unwritten.DEPTH]


@kernel("void(int32[:, ::1], boolean[::1], int64, int64, int64[::1], int64[::1])")
def write_automaton(
    arcs: Words, accepts: Words, shapes: int, node_words: int, nodes: Words, out: Words
) -> None:
    """`out` is zeros. A Node takes `node_words` beside its edges. `nodes` gets their starts, and the end."""
    arc = nodes[0] = 0
    for state in range(len(accepts)):
        node = nodes[state]
        out[node + Node.ACCEPTS], out[node + Node.REACHES] = shapes if accepts[state] else 0, shapes
        while arc < len(arcs) and arcs[arc, Arc.SOURCE] == state:
            out[node + Node.EDGES] += 1
            arc += 1
        nodes[state + 1] = (state + 1) * node_words + arc * Edge.SIZE
    for arc in range(len(arcs)):
        source = arcs[arc, Arc.SOURCE]
        edge = source * node_words + Node.SIZE + arc * Edge.SIZE
        out[edge + Edge.FIRST], out[edge + Edge.LAST] = arcs[arc, Arc.FIRST], arcs[arc, Arc.LAST]
        out[edge + Edge.TARGET] = nodes[arcs[arc, Arc.TARGET]] - nodes[source]
