"""Makes a nondeterministic automaton deterministic, with a state for each subset of its nodes that occurs.

It runs over kinds of character that the automaton cannot tell apart, so `\\p{L}` costs what `a` costs.
Its arcs hold kinds too, until `spell_out` puts the characters back.
"""

from typing import NamedTuple

from maskdecode_kernels.automata.dfa import NONE, Arc, append_arc
from maskdecode_kernels.build.jit import Words, constants, inlined, kernel, shared, word

MOST_STEPS = 200_000_000  # a few tenths of a second
_GATHERING = 4  # the steps to gather a node. Trying it on a kind is one.

# Every automaton begins with these nodes.
NOWHERE = 0
MATCHED = 1
ANY_REST = 2  # it reads anything, and may be left for MATCHED

WORD_SET = 0  # the number of the set that anchors take for word characters


@constants
class NfaRow:
    """Of `nodes`. A node leads to THEN if it passes its TEST, and always to SKIP without reading.

    A test is the number of a set to read from. A negative one reads nothing: negated, it has a bit for each
    pair of Sides between which it passes.
    """

    TEST = 0
    THEN = 1
    SKIP = 2
    REACHED = 3  # these three start as zeros, and are parts of Bags
    PLACE_IN_REACHED = 4
    PLACE_IN_ENTERED = 5
    SIZE = 6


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


@constants
class KindSpan:
    """Code points in a row that are of one kind."""

    FIRST = 0
    LAST = 1
    KIND = 2


class Alphabet(NamedTuple):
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
    return (word(alphabet.sets[kind, number >> 3]) >> (number & 7)) & 1


@inlined
def _side(alphabet: Alphabet, kind: int) -> int:
    return Side.OTHER + _is_in(alphabet, kind, word(WORD_SET))


@shared
def _close(nodes: Words, members: Words, subset: Words, after: int, reached: Bag) -> int:
    """Gather the nodes that are reached without reading, and return how many."""
    sides = subset[Subset.BEFORE] * Side.COUNT + after
    size = 0
    for index in range(subset[Subset.START], subset[Subset.END]):
        size = _add(reached, size, word(members[index]))
    done = 0
    while done < size:
        node, done = reached.items[done], done + 1
        size = _add(reached, size, word(nodes[NfaRow.SKIP, node]))
        if nodes[NfaRow.TEST, node] < 0 and (-nodes[NfaRow.TEST, node] >> sides) & 1:
            size = _add(reached, size, word(nodes[NfaRow.THEN, node]))
    return size


@shared
def _number(subsets: Words, count: int, members: Words, entered: Bag, size: int, side: int) -> int:
    """Of the subset in `entered`, which lies behind the others' members. A new one is `count`."""
    total = side  # a hash that the order of the nodes does not change
    for index in range(size):
        total += (word(entered.items[index]) ** 3) % 1_000_003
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
    """For the kinds of one Side. Returns the count of subsets, and the steps: MOST_STEPS if out of room."""
    reached = Bag(nodes[NfaRow.REACHED], nodes[NfaRow.PLACE_IN_REACHED])
    reach = gathered = _close(nodes, members, subsets[state], side, reached)
    if _has(reached, reach, word(ANY_REST)):  # then the others no longer matter
        reached.items[0], reach = ANY_REST, 1
    for kind in range(len(alphabet.sets)):
        if _side(alphabet, kind) != side:
            continue
        unused = members[subsets[count - 1, Subset.END] :]
        entered, size = Bag(unused, nodes[NfaRow.PLACE_IN_ENTERED]), 0
        if count == len(subsets) or len(entered.items) < reach:
            return count, MOST_STEPS
        for index in range(reach):
            node = reached.items[index]
            if nodes[NfaRow.TEST, node] >= 0 and _is_in(alphabet, kind, word(nodes[NfaRow.TEST, node])):
                size = _add(entered, size, word(nodes[NfaRow.THEN, node]))
        alphabet.targets[kind] = _number(subsets, count, members, entered, size, side) if size else NONE
        if alphabet.targets[kind] == count:  # a new one
            count += 1
    return count, _GATHERING * gathered + (reach + 1) * len(alphabet.sets)


@kernel(
    "UniTuple(int64, 4)(int32[:, ::1], uint8[:, ::1], int32[::1], int32[:, ::1], int32[::1], int32[:, ::1])"
)
def determinise(
    nodes: Words, sets: Words, targets: Words, subsets: Words, members: Words, arcs: Words
) -> tuple[int, int, int, int]:
    """It starts at the last node. `subsets` is zeros.

    Returns the counts of states, arcs and steps, and whether it is whole: room and steps may run out.
    """
    alphabet, last_side = Alphabet(sets, targets), word(Side.OTHER)
    for kind in range(len(sets)):
        last_side = max(last_side, _side(alphabet, kind))
    members[0], subsets[0, Subset.END] = nodes.shape[1] - 1, 1
    state, count, written, steps = word(0), word(1), word(0), 0
    while state < count:
        reached = Bag(nodes[NfaRow.REACHED], nodes[NfaRow.PLACE_IN_REACHED])
        reach = _close(nodes, members, subsets[state], word(Side.NOTHING), reached)
        subsets[state, Subset.ACCEPTS] = _has(reached, reach, word(MATCHED))
        steps += _GATHERING * reach
        for side in range(Side.OTHER, last_side + 1):
            count, taken = _find_targets(nodes, alphabet, subsets, members, state, count, side)
            if taken >= MOST_STEPS:
                return count, written, steps, 0
            steps += taken
        if steps >= MOST_STEPS or written + len(sets) > len(arcs):
            return count, written, steps, 0
        for kind in range(len(sets)):
            if targets[kind] != NONE:
                written = append_arc(arcs, written, state, kind, kind, word(targets[kind]))
        state += 1
    return count, written, steps, 1


@kernel("int64(int32[:, ::1], int32[:, ::1], int32[::1], int32[:, ::1])")
def spell_out(arcs: Words, spans: Words, targets: Words, new_arcs: Words) -> int:
    """From arcs over kinds to arcs over code points. Returns their count, and stops if `new_arcs` is full."""
    arc = count = word(0)
    while arc < len(arcs):
        state = word(arcs[arc, Arc.SOURCE])
        for kind in range(len(targets)):
            targets[kind] = NONE
        while arc < len(arcs) and arcs[arc, Arc.SOURCE] == state:
            for kind in range(arcs[arc, Arc.FIRST], arcs[arc, Arc.LAST] + 1):
                targets[kind] = arcs[arc, Arc.TARGET]
            arc += 1
        for span in range(len(spans)):
            if count == len(new_arcs):
                return count
            target = word(targets[spans[span, KindSpan.KIND]])
            if target != NONE:
                first, last = word(spans[span, KindSpan.FIRST]), word(spans[span, KindSpan.LAST])
                count = append_arc(new_arcs, count, state, first, last, target)
    return count
