"""Makes a nondeterministic automaton deterministic, with a state for each subset of its nodes that occurs.

It runs over kinds of character that the automaton cannot tell apart, so `\\p{L}` costs what `a` costs.
"""

from typing import NamedTuple

from maskdecode_kernels.automata import NONE, append_arc
from maskdecode_kernels.jit import Words, constants, inlined, kernel, shared, word

MOST_STEPS = 200_000_000  # a few tenths of a second

# Every automaton begins with these nodes.
NOWHERE = 0
MATCHED = 1
ANY_REST = 2  # it reads anything, and may be left for MATCHED

WORD_SET = 0  # the number of the set that anchors take for word characters


@constants
class Row:
    """Of `nodes`. A node leads to THEN if it passes its TEST, and always to SKIP without reading."""

    TEST = (
        0  # the number of a set to read from. Negated, a bit for each pair of Sides between which it passes.
    )
    THEN = 1
    SKIP = 2
    SIZE = 6  # the others are zeros, to work in


@constants
class Side:
    """What lies before or after a place in the text. A pair is `before * COUNT + after`."""

    NOTHING = 0
    OTHER = 1
    WORD = 2
    COUNT = 3


@constants
class Subset:
    START = 0  # `members[START:END]` are the nodes that the last character led to
    END = 1
    BEFORE = 2  # that character's Side
    ACCEPTS = 3
    BUCKET = 4  # of a hash table that shares these rows: 1 + the last subset in it
    RIVAL = 5  # 1 + the subset before this one in its bucket
    SIZE = 6


class Alphabet(NamedTuple):
    spans: Words  # in order: first, last and kind
    sets: Words  # by kind: a bit for each set that holds it
    targets: Words  # by kind, from the state that is being written


class Bag(NamedTuple):
    """A set of nodes that needs no clearing. Its size is kept beside it."""

    items: Words
    places: Words  # by node


@inlined
def _has(bag: Bag, size: int, node: int) -> bool:
    return bag.places[node] < size and bag.items[bag.places[node]] == node


@inlined
def _add(bag: Bag, size: int, node: int) -> int:
    if node == NOWHERE or _has(bag, size, node):
        return size
    bag.items[size], bag.places[node] = node, size
    return size + 1


@inlined
def _is_in(alphabet: Alphabet, kind: int, number: int) -> int:
    return word(alphabet.sets[kind, number >> 3]) >> (number & 7) & 1


@shared
def _close(nodes: Words, members: Words, subset: Words, after: int, reached: Bag) -> int:
    """Gather the nodes that are reached without reading, and return how many."""
    size = done = 0
    for index in range(subset[Subset.START], subset[Subset.END]):
        size = _add(reached, size, word(members[index]))
    while done < size:
        node, done = reached.items[done], done + 1
        size = _add(reached, size, word(nodes[Row.SKIP, node]))
        if (
            nodes[Row.TEST, node] < 0
            and -nodes[Row.TEST, node] >> subset[Subset.BEFORE] * Side.COUNT + after & 1
        ):
            size = _add(reached, size, word(nodes[Row.THEN, node]))
    return size


@shared
def _number(subsets: Words, count: int, members: Words, entered: Bag, size: int, side: int) -> int:
    """Of the subset in `entered`, which lies behind the others' members. A new one is `count`."""
    total = side
    for index in range(size):
        total += word(entered.items[index]) ** 3 % 1_000_003
    bucket = subsets[total % len(subsets)]
    known = word(bucket[Subset.BUCKET]) - 1
    while known != NONE:
        index, end = word(subsets[known, Subset.START]), word(subsets[known, Subset.END])
        if end - index == size and subsets[known, Subset.BEFORE] == side:
            while index < end and _has(entered, size, word(members[index])):
                index += 1
            if index == end:
                return known
        known = word(subsets[known, Subset.RIVAL]) - 1
    start, new = subsets[count - 1, Subset.END], subsets[count]
    new[Subset.START], new[Subset.END], new[Subset.BEFORE] = start, start + size, side
    new[Subset.RIVAL], bucket[Subset.BUCKET] = bucket[Subset.BUCKET], count + 1
    return count


@shared
def _find_targets(
    nodes: Words, alphabet: Alphabet, subsets: Words, members: Words, state: int, count: int, side: int
) -> tuple[int, int]:
    """For the kinds of one Side. Returns the count of subsets, and the steps taken."""
    reached = Bag(nodes[3], nodes[4])
    reach = _close(nodes, members, subsets[state], side, reached)
    if _has(reached, reach, word(ANY_REST)):  # then the others no longer matter
        reached.items[0], reach = ANY_REST, 1
    for kind in range(len(alphabet.sets)):
        if Side.OTHER + _is_in(alphabet, kind, word(WORD_SET)) != side:
            continue
        entered, size = Bag(members[subsets[count - 1, Subset.END] :], nodes[5]), 0
        if count == len(subsets) or len(entered.items) < reach:
            return count, MOST_STEPS
        for index in range(reach):
            node = reached.items[index]
            if nodes[Row.TEST, node] >= 0 and _is_in(alphabet, kind, word(nodes[Row.TEST, node])):
                size = _add(entered, size, word(nodes[Row.THEN, node]))
        alphabet.targets[kind] = _number(subsets, count, members, entered, size, side) if size else NONE
        count += word(alphabet.targets[kind] == count)
    return count, (reach + 1) * (len(alphabet.sets) + 4)


@kernel(
    "UniTuple(int64, 3)(int32[:, ::1], int32[:, ::1], uint8[:, ::1], int32[::1], int32[:, ::1], int32[::1],"
    " int32[:, ::1])"
)
def determinise(
    nodes: Words, spans: Words, sets: Words, targets: Words, subsets: Words, members: Words, arcs: Words
) -> tuple[int, int, int]:
    """It starts at the last node. `subsets` is zeros.

    Returns the counts of states and arcs, and whether that is all of them: room and steps may run out.
    """
    alphabet, last_side = Alphabet(spans, sets, targets), word(Side.OTHER)
    for kind in range(len(sets)):
        last_side = max(last_side, Side.OTHER + _is_in(alphabet, kind, word(WORD_SET)))
    members[0], subsets[0, Subset.END] = nodes.shape[1] - 1, 1
    state, count, written, steps = word(0), word(1), word(0), 0
    while state < count:
        reached = Bag(nodes[3], nodes[4])
        reach = _close(nodes, members, subsets[state], word(Side.NOTHING), reached)
        subsets[state, Subset.ACCEPTS] = _has(reached, reach, word(MATCHED))
        for side in range(Side.OTHER, last_side + 1):
            count, taken = _find_targets(nodes, alphabet, subsets, members, state, count, side)
            steps += taken + reach + len(spans)
        if steps >= MOST_STEPS or written + len(spans) > len(arcs):
            return count, written, 0
        for span in range(len(spans)):
            first, last, target = word(spans[span, 0]), word(spans[span, 1]), word(targets[spans[span, 2]])
            if target != NONE:
                written = append_arc(arcs, written, state, first, last, target)
        state += 1
    return count, written, 1
