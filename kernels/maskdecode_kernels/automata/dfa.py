"""Measures and minimises the automata of strings and numbers, while a schema compiles.

An automaton is its `arcs`, sorted by source and then by character, and a flag for each state that `accepts`.
"""

from typing import NamedTuple

from maskdecode_kernels.build.jit import Words, constants, kernel, shared, word
from maskdecode_kernels.machine.layout import UNBOUNDED

NONE = -1
WORK_ROWS = 12  # `work` is zeros: this many rows, with a word for each state and one more
_GRAPH_ROWS = 4  # the first ones. The others are a Partition, or what `find_lengths` counts.


@constants
class Arc:
    SOURCE = 0
    FIRST = 1  # code points
    LAST = 2
    TARGET = 3
    SIZE = 4


class Graph(NamedTuple):
    arcs: Words
    leaving: Words  # by state: its first arc. Those of the next state follow its own.
    entering: Words  # by state: one arc that leads to it, or NONE
    rivals: Words  # by arc: the next with the same target, or NONE
    queue: Words
    shortest: Words  # by state: the fewest characters to acceptance, or NONE if it is dead


class Partition(NamedTuple):
    """The live states, in blocks that nothing has told apart yet."""

    order: Words  # block by block
    place: Words  # by state, in `order`
    block: Words  # by state
    start: Words  # by block, in `order`
    end: Words
    marked: Words  # by block: how many states at its start have an arc into the splitter
    in_splitter: Words  # by state: 1 + the last splitter that held it
    touched_by: Words  # by state: 1 + the last splitter that it had an arc into


@shared
def _graph(arcs: Words, accepts: Words, rivals: Words, work: Words) -> Graph:
    graph = Graph(arcs, work[0], work[1], rivals, work[2], work[3])
    queued = 0
    for state in range(len(accepts)):
        graph.entering[state] = NONE
        graph.shortest[state] = 0 if accepts[state] else NONE
        graph.queue[queued] = state
        queued += word(accepts[state])
    for arc in range(len(arcs)):
        graph.leaving[arcs[arc, Arc.SOURCE] + 1] += 1
        rivals[arc] = graph.entering[arcs[arc, Arc.TARGET]]
        graph.entering[arcs[arc, Arc.TARGET]] = arc
    for state in range(len(accepts)):
        graph.leaving[state + 1] += graph.leaving[state]
    done = 0
    while done < queued:
        target = graph.queue[done]
        arc, done = graph.entering[target], done + 1
        while arc != NONE:
            source, arc = arcs[arc, Arc.SOURCE], rivals[arc]
            if graph.shortest[source] == NONE:
                graph.shortest[source] = graph.shortest[target] + 1
                graph.queue[queued] = source
                queued += 1
    return graph


@kernel("void(int32[:, ::1], boolean[::1], int32[::1], int32[:, ::1], int64[:, ::1])")
def find_lengths(arcs: Words, accepts: Words, rivals: Words, work: Words, lengths: Words) -> None:
    """Each state's fewest and most characters to acceptance. The most may be UNBOUNDED."""
    graph = _graph(arcs, accepts, rivals, work)
    waiting, longest = work[_GRAPH_ROWS], work[_GRAPH_ROWS + 1]
    queued = 0
    for state in range(len(accepts)):
        lengths[state, 0], lengths[state, 1] = graph.shortest[state], UNBOUNDED
        waiting[state] = graph.leaving[state + 1] - graph.leaving[state]
        graph.queue[queued] = state
        queued += word(waiting[state] == 0)
    # A state is settled once all its targets are. One that leads to a cycle never is.
    done = 0
    while done < queued:
        target = graph.queue[done]
        arc, done = graph.entering[target], done + 1
        lengths[target, 1] = longest[target]
        while arc != NONE:
            source, arc = arcs[arc, Arc.SOURCE], rivals[arc]
            longest[source] = max(longest[source], longest[target] + 1)
            waiting[source] -= 1
            graph.queue[queued] = source
            queued += word(waiting[source] == 0)


@shared
def append_arc(arcs: Words, count: int, source: int, first: int, last: int, target: int) -> int:
    """Write one behind the first `count`, or widen the last of them. Returns the new count."""
    previous = arcs[max(count - 1, 0)]
    is_alike = count > 0 and previous[Arc.SOURCE] == source and previous[Arc.TARGET] == target
    if is_alike and previous[Arc.LAST] + 1 == first:
        previous[Arc.LAST] = last
        return count
    arcs[count, Arc.SOURCE], arcs[count, Arc.TARGET] = source, target
    arcs[count, Arc.FIRST], arcs[count, Arc.LAST] = first, last
    return count + 1


@shared
def _move(parts: Partition, state: int, place: int) -> None:
    other = parts.order[place]
    parts.order[parts.place[state]], parts.place[other] = other, parts.place[state]
    parts.order[place], parts.place[state] = state, place


@shared
def _cut(parts: Partition, block: int, middle: int, blocks: int) -> int:
    """The smaller half becomes a new block, which keeps the whole n log n. Returns the count of blocks."""
    start, end = word(parts.start[block]), word(parts.end[block])
    if middle == end:
        return blocks
    if middle - start <= end - middle:
        parts.start[block], end = middle, middle
    else:
        parts.end[block], start = middle, middle
    parts.start[blocks], parts.end[blocks] = start, end
    for place in range(start, end):
        parts.block[parts.order[place]] = blocks
    return blocks + 1


@shared
def _next_span(graph: Graph, parts: Partition, splitter: int, state: int, arc: int) -> tuple[int, int, int]:
    """From `arc` on, the first characters in a row that lead into the splitter, and the arc behind them."""
    first = last = NONE
    while arc < graph.leaving[state + 1]:
        if parts.in_splitter[graph.arcs[arc, Arc.TARGET]] == splitter + 1:
            if first == NONE:
                first = word(graph.arcs[arc, Arc.FIRST])
            elif graph.arcs[arc, Arc.FIRST] != last + 1:
                break
            last = word(graph.arcs[arc, Arc.LAST])
        arc += 1
    return first, last, arc


@shared
def _enter_alike(graph: Graph, parts: Partition, splitter: int, one: int, other: int) -> bool:
    arc, other_arc = word(graph.leaving[one]), word(graph.leaving[other])
    while True:
        first, last, arc = _next_span(graph, parts, splitter, one, arc)
        other_first, other_last, other_arc = _next_span(graph, parts, splitter, other, other_arc)
        if first != other_first or last != other_last or first == NONE:
            return first == other_first == NONE


@shared
def _refine(graph: Graph, parts: Partition, splitter: int, blocks: int) -> int:
    """Hopcroft's step, on ranges: blocks split by which characters lead into the block `splitter`."""
    touched = 0
    for place in range(parts.start[splitter], parts.end[splitter]):
        parts.in_splitter[parts.order[place]] = splitter + 1
        arc = graph.entering[parts.order[place]]
        while arc != NONE:
            source, arc = graph.arcs[arc, Arc.SOURCE], graph.rivals[arc]
            graph.queue[touched] = source
            touched += word(parts.touched_by[source] != splitter + 1)
            parts.touched_by[source] = splitter + 1
    for index in range(touched):
        block = parts.block[graph.queue[index]]
        _move(parts, word(graph.queue[index]), word(parts.start[block] + parts.marked[block]))
        parts.marked[block] += 1
    for index in range(touched):
        block = parts.block[graph.queue[index]]
        start, end = word(parts.start[block]), word(parts.start[block] + parts.marked[block])
        parts.marked[block] = 0
        while start < end:
            leader, start = word(parts.order[start]), start + 1
            for place in range(start, end):
                if _enter_alike(graph, parts, splitter, leader, word(parts.order[place])):
                    _move(parts, word(parts.order[place]), start)
                    start += 1
            blocks = _cut(parts, word(parts.block[leader]), start, blocks)
    return blocks


@shared
def _partition(graph: Graph, accepts: Words, work: Words) -> Partition:
    """The blocks of states with equal futures. There must be a live state."""
    rows = work[_GRAPH_ROWS:]
    parts = Partition(rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6], rows[7])
    live = accepting = 0
    for state in range(len(accepts)):
        if graph.shortest[state] != NONE:
            parts.order[live], parts.place[state] = state, live
            live += 1
        if accepts[state]:
            _move(parts, state, accepting)
            accepting += 1
    parts.end[0] = live
    blocks = _cut(parts, word(0), accepting, word(1))
    splitter = word(0)
    while splitter < blocks:
        blocks = _refine(graph, parts, splitter, blocks)
        splitter += 1
    return parts


@kernel(
    "UniTuple(int64, 2)(int32[:, ::1], boolean[::1], int32[::1], int32[:, ::1], int32[:, ::1], boolean[::1])"
)
def minimise(
    arcs: Words, accepts: Words, rivals: Words, work: Words, new_arcs: Words, new_accepts: Words
) -> tuple[int, int]:
    """Returns the counts of new states and arcs. Equal languages come out as equal arrays."""
    graph = _graph(arcs, accepts, rivals, work)
    if len(accepts) == 0 or graph.shortest[0] == NONE:
        return 0, 0
    parts = _partition(graph, accepts, work)
    numbers = parts.marked  # by block, and all zero again: 1 + its new number
    graph.queue[0], numbers[parts.block[0]] = 0, 1
    done, states, count = 0, 1, 0
    while done < states:
        state = graph.queue[done]
        new_accepts[done] = accepts[state]
        for arc in range(graph.leaving[state], graph.leaving[state + 1]):
            target = arcs[arc, Arc.TARGET]
            if graph.shortest[target] == NONE:
                continue
            if not numbers[parts.block[target]]:
                graph.queue[states] = target
                states += 1
                numbers[parts.block[target]] = states
            first, last = word(arcs[arc, Arc.FIRST]), word(arcs[arc, Arc.LAST])
            count = append_arc(new_arcs, count, done, first, last, word(numbers[parts.block[target]] - 1))
        done += 1
    return states, count
