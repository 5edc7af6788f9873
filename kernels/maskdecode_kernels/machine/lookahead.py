"""What a driver can know about a state without stepping, so that it steps through few tokens."""

import numpy as np

from maskdecode_kernels.build.jit import Words, shared
from maskdecode_kernels.machine.characters import Byte, Pending
from maskdecode_kernels.machine.containers import branch_of, key_hashes, open_group, open_style
from maskdecode_kernels.machine.layout import (
    REMEMBERED_KEYS,
    UNBOUNDED,
    Branch,
    Edge,
    Frame,
    Group,
    Guard,
    GuardHint,
    Kind,
    Lexeme,
    Markup,
    Node,
    Phase,
    Role,
    Slice,
    State,
    Style,
)
from maskdecode_kernels.machine.lexemes import edges_end
from maskdecode_kernels.machine.repeats import ENDS_IN_WORD

BREAK_CLASS, UNPRINTED_CLASS = 3, 4  # shared with "#" and "$", which are seldom expected
SOME_KEY, ANOTHER_KEY = 1 << 61, 1 << 60  # hashes that stand in for real ones


@shared
def byte_class(byte: int) -> int:
    """One of 63 classes, so that a set of them is a word. The two cases of a letter share one."""
    if not Byte.SPACE <= byte <= Byte.TILDE:
        return BREAK_CLASS if byte in (Byte.TAB, Byte.NEWLINE, Byte.RETURN) else UNPRINTED_CLASS
    return min(byte - (0x40 if byte >= 0x60 else 0x20), 62)


def _classes(text: bytes) -> int:
    return sum({1 << byte_class(byte) for byte in text})


BYTE_CLASSES = np.array([_classes(bytes([byte])) for byte in range(256)])  # each as a set of one
ALL_CLASSES = (1 << 63) - 1
WHITESPACE = _classes(b" \n\t")
QUOTE, APOSTROPHE, BACKSLASH = _classes(b'"'), _classes(b"'"), _classes(b"\\")
BRACKET = _classes(b"[{")
NEVER_NEEDLESS = _classes(b"\"'\\\n\0")  # what even a listed word may have an escape for
BEFORE_KEY = _classes(b'"}') | WHITESPACE
BEFORE_ITEM = _classes(b'"{[]-0123456789tfn') | WHITESPACE
AFTER_KEY = _classes(b":") | WHITESPACE


@shared
def _edge_classes(tables: Words, node: int) -> int:
    classes = 0
    for edge in range(node + Node.SIZE, edges_end(tables, node), Edge.SIZE):
        first, last = tables[edge + Edge.FIRST], tables[edge + Edge.LAST]
        if first >= Byte.NON_ASCII:
            return classes | 1 << UNPRINTED_CLASS
        low, high = byte_class(first), byte_class(last)
        if last >= Byte.NON_ASCII or high - low != last - first:
            return ALL_CLASSES
        classes |= 1 << high | (1 << high) - (1 << low)
    return classes


@shared
def _after_value_classes(tables: Words, state: Words) -> int:
    if state[State.DEPTH] == 0 or open_style(tables, state) & Style.XML:
        return ALL_CLASSES
    comma, bracket = tables[open_group(state) + Group.COMMA], tables[open_group(state) + Group.BRACKET]
    return 1 << byte_class(comma) | 1 << byte_class(bracket) | WHITESPACE


@shared
def _lexeme_classes(tables: Words, state: Words) -> int:
    phase, node = state[State.PHASE], state[State.NODE]
    if state[State.PENDING] != Pending.NOTHING:
        is_utf8 = state[State.PENDING] <= Pending.HEX and not (phase == Phase.NAME and state[State.RIVAL])
        return 1 << UNPRINTED_CLASS if is_utf8 else ALL_CLASSES
    may_end = tables[node + Node.ACCEPTS] != 0
    if tables[node + Node.FREE] or (phase == Phase.NAME and (may_end or state[State.RIVAL] != 0)):
        return ALL_CLASSES
    classes = _edge_classes(tables, node)
    if phase in (Phase.KEY, Phase.STRING):
        may_escape = classes & NEVER_NEEDLESS or not tables[state[State.LEXEME] + Lexeme.LISTED]
        return classes | (BACKSLASH if may_escape else 0) | (QUOTE | APOSTROPHE if may_end else 0)
    return classes | _after_value_classes(tables, state) if may_end else classes


@shared
def _value_classes(tables: Words, state: Words) -> int:
    """Before a member's value, in JSON."""
    classes, bare = WHITESPACE, branch_of(tables, state, Kind.BARE)
    for kind, opening in ((Kind.STRING, QUOTE), (Kind.OBJECT, BRACKET), (Kind.ARRAY, BRACKET)):
        classes |= opening if tables[branch_of(tables, state, kind) + Branch.SHAPES] else 0
    if tables[bare + Branch.SHAPES]:
        lexeme = tables[bare + Branch.ADDRESS]
        classes |= _edge_classes(tables, lexeme + tables[lexeme + Lexeme.START])
    return classes


@shared
def expected_classes(tables: Words, state: Words) -> int:
    """A set of byte classes that holds every byte which `step` would take, and few others."""
    phase, node = state[State.PHASE], state[State.NODE]
    if state[State.OPENING]:
        return ALL_CLASSES
    if phase >= Phase.BARE:
        return _lexeme_classes(tables, state)
    if phase == Phase.MARKUP:
        return ALL_CLASSES if tables[node + Markup.ROLE] > Role.NAME_FOLLOWS else _edge_classes(tables, node)
    if phase < Phase.MARKUP:
        return 0
    if phase == Phase.AFTER_VALUE:
        return _after_value_classes(tables, state)
    if phase == Phase.COLON:
        return AFTER_KEY
    if open_style(tables, state) & ~Style.COMPACT:
        return ALL_CLASSES
    if phase <= Phase.KEY_START:
        return BEFORE_KEY
    return BEFORE_ITEM if phase == Phase.FIRST_ITEM else _value_classes(tables, state)


@shared
def slice_of(tables: Words, state: Words) -> tuple[int, int]:
    """The Slice that applies, and the greatest cost at which its tokens are legal."""
    phase, node = state[State.PHASE], state[State.NODE]
    if phase == Phase.MARKUP and tables[node + Markup.SLICE]:
        return tables[node + Markup.SLICE], UNBOUNDED
    if phase not in (Phase.STRING, Phase.KEY, Phase.RAW_VALUE) or state[State.PENDING] != Pending.NOTHING:
        return Slice.NONE, 0
    if state[State.OPENING]:
        return Slice.NONE, 0
    lexeme, free = state[State.LEXEME], state[State.SHAPES] & tables[node + Node.FREE]
    budget, unlimited = 0, free
    for index in range(tables[lexeme + Lexeme.GUARDS]):
        guard = lexeme + Lexeme.SIZE + index * Guard.SIZE
        if free & tables[guard + Guard.SHAPE] and tables[guard + Guard.MAX_LENGTH] != UNBOUNDED:
            unlimited &= ~tables[guard + Guard.SHAPE]
            shortest = tables[edges_end(tables, node) + index * GuardHint.SIZE + GuardHint.SHORTEST]
            budget = max(budget, tables[guard + Guard.MAX_LENGTH] - state[State.LENGTH] - shortest)
    has_leaves = tables[node + Node.FIRST_LEAF] < tables[node + Node.END_LEAF]
    if unlimited:
        budget = UNBOUNDED
    elif not free or free != state[State.SHAPES] or has_leaves:  # something else may take a longer token
        return Slice.NONE, 0
    return (Slice.RAW if phase == Phase.RAW_VALUE else Slice.STRING), budget


@shared
def counts_down(tables: Words, state: Words) -> bool:
    """Whether it is between the characters of a string whose maximum only refuses what is too long."""
    is_between = state[State.PHASE] == Phase.STRING and state[State.PENDING] == Pending.NOTHING
    return is_between and not state[State.OPENING] and tables[state[State.LEXEME] + Lexeme.COUNTS_DOWN] != 0


@shared
def forget_distant_limits(tables: Words, state: Words, horizon: int) -> None:
    """Reset the counters that cannot matter within `horizon` bytes, so that more states share a mask."""
    state[State.THINKING_LEFT] = 0
    if state[State.PHASE] >= Phase.BARE:
        settled = tables[state[State.LEXEME] + Lexeme.SETTLED]
        if settled <= state[State.LENGTH] <= tables[state[State.LEXEME] + Lexeme.ROOMY] - horizon:
            state[State.LENGTH] = settled


@shared
def forget_declared_keys(tables: Words, state: Words) -> None:
    """Take a key off the trie, so that all open objects share their masks and passages.

    This is for the same vocabularies as `forget_distant_keys`: no token closes a key that it has lengthened
    to a declared one.
    """
    is_between = state[State.PHASE] == Phase.KEY and state[State.PENDING] == Pending.NOTHING
    if not is_between or state[State.QUOTE] or not state[State.SHAPES]:
        return
    other_keys = tables[state[State.LEXEME] + Lexeme.OTHER_KEYS]
    if other_keys and tables[state[State.NODE] + Node.ACCEPTS] != Node.IS_LEAF:
        state[State.NODE] = state[State.LEXEME] + other_keys


@shared
def _drop_blurred_keys(tables: Words, state: Words, frame: int, end: int) -> None:
    """From the frame that reaches to `end`."""
    kept = key_hashes(tables, state, frame)
    for place in range(kept, state[State.TOP]):
        state[kept] = state[place]
        kept += place >= end or state[place] != SOME_KEY
    dropped = state[State.TOP] - kept
    state[State.TOP], state[State.REMEMBERED] = kept, state[State.REMEMBERED] - dropped
    link = State.FRAME
    while state[link] > frame:
        state[link] -= dropped
        link = state[link] + Frame.PARENT


@shared
def forget_distant_keys(tables: Words, state: Words, horizon: int) -> None:
    """Blur the hashes of keys and strings that no single token can repeat, so that more states share a mask.

    This is for a vocabulary in which no letter or digit comes before a quote within a token. There, a key
    that ends in one has been written in full before the token that closes it. `horizon` is the length
    of the longest token with a quote.
    """
    frame, end, is_unlike_all = state[State.FRAME], state[State.TOP], True
    has_room = state[State.REMEMBERED] + horizon <= REMEMBERED_KEYS  # so it cannot matter how many there are
    while state[State.REMEMBERED] and state[frame + Frame.GROUP]:
        for place in range(key_hashes(tables, state, frame), end):
            if state[place] & ENDS_IN_WORD and state[place] != state[State.KEY_HASH]:
                state[place] = SOME_KEY
            elif frame == state[State.FRAME]:
                is_unlike_all = False
        if has_room:
            _drop_blurred_keys(tables, state, frame, end)
        frame, end = state[frame + Frame.PARENT], frame
    if is_unlike_all and state[State.KEY_HASH] & ENDS_IN_WORD:
        state[State.KEY_HASH] = ANOTHER_KEY
