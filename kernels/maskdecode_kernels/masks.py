"""A state's mask on the CPU.

The obvious way steps through every token. A trie shares the steps of common prefixes and drops a subtree
at its first refused byte; `expected_classes` skips most of the bytes that would be refused; a slice supplies
the tokens that stay inside a string or prose; and a cache keeps what the walk added to the slice.
"""

import numpy as np

from maskdecode_kernels import cache
from maskdecode_kernels.context import Section, Size, int32s, int64s, length_of, tables_of
from maskdecode_kernels.jit import Words, shared, word
from maskdecode_kernels.layout import SET_SHIFT, Allowed, Header, Phase, Slice, State
from maskdecode_kernels.lookahead import (
    expected_classes,
    forget_distant_keys,
    forget_distant_limits,
    slice_of,
)
from maskdecode_kernels.machine import may_end, step
from maskdecode_kernels.memory import clear, copy, tail
from maskdecode_kernels.vocabulary import Twig

# A stack item is a trie node, the level of its parent's state, and whether it may overwrite that state.
LEVEL_SHIFT, NODE_SHIFT = 1, 32


@shared
def _bit(token: int) -> int:
    return np.int32(np.int64(1) << (token & 31))  # type: ignore[return-value]


@shared
def _push_children(trie: Words, node: int, classes: int, level: int, stack: Words, height: int) -> int:
    is_last = min(level, 1)  # the first pushed is visited last; level 0 is kept for the next walk
    for child in range(trie[node + Twig.CHILDREN], trie[node + Twig.SIZE + Twig.CHILDREN], Twig.SIZE):
        if classes >> word(trie[child + Twig.CLASS]) & 1:
            stack[height] = child << NODE_SHIFT | level << LEVEL_SHIFT | is_last
            height += 1
            is_last = 0
    return height


@shared
def _walk(
    context: Words, allowed: Words, trie: Words, base: Words, row: Words, touched: Words, count: int
) -> tuple[int, bool]:
    """Add to `row` the trie's tokens that are legal from the state at level 0.

    Appends to `touched` each word that comes to differ from `base`. Returns the new count of those, and
    whether the allowed tools had a say.
    """
    tables, twins = tables_of(allowed), int32s(context, Section.TWINS)
    states, stack = int64s(context, Section.STATES), int64s(context, Section.STACK)
    state_words, met_names = tables[Header.STATE_WORDS], False
    height = _push_children(trie, 0, expected_classes(tables, states), 0, stack, 0)
    while height:
        height -= 1
        node, level = stack[height] >> NODE_SHIFT, (stack[height] & 0xFFFFFFFF) >> LEVEL_SHIFT
        state = tail(states, level * state_words)
        if not stack[height] & 1:
            parent, state = state, tail(state, state_words)
            copy(state, parent, parent[State.TOP])
            level += 1
        met_names |= state[State.PHASE] == Phase.NAME
        if not step(tables, state, allowed, word(trie[node + Twig.BYTE])):
            continue
        token = word(trie[node + Twig.TOKEN])
        while token >= 0:
            index = token >> SET_SHIFT
            touched[count] = index
            count += row[index] == base[index]
            row[index] |= _bit(token)
            token = word(twins[token]) if trie[node + Twig.HAS_TWINS] else -1
        if trie[node + Twig.CHILDREN] < trie[node + Twig.SIZE + Twig.CHILDREN]:
            height = _push_children(trie, node, expected_classes(tables, state), level, stack, height)
    return count, met_names


@shared
def _set_ends(context: Words, row: Words, is_legal: bool) -> None:
    ends = int32s(context, Section.ENDS)
    for index in range(length_of(context, Section.ENDS)):
        token = word(ends[index])
        row[token >> SET_SHIFT] &= ~_bit(token)
        if is_legal:
            row[token >> SET_SHIFT] |= _bit(token)


@shared
def fill_mask(context: Words, allowed: Words, state: Words, row: Words) -> None:
    tables, sizes = tables_of(allowed), int64s(context, Section.SIZES)
    part, budget = slice_of(tables, state)
    stored = sizes[Size.STORED_WORDS]
    base = tail(int32s(context, Section.MASKS + part), min(budget, sizes[Size.LAST_ROWS + part]) * stored)
    copied = 0 if part == Slice.NONE else min(stored, length_of(context, Section.ROW))
    copy(row, base, copied)
    clear(tail(row, copied), length_of(context, Section.ROW) - copied)

    key = int64s(context, Section.STATES)
    copy(key, state, state[State.TOP])
    forget_distant_limits(tables, key, sizes[Size.HORIZONS + part])
    if sizes[Size.QUOTES_END_NO_WORD]:
        forget_distant_keys(tables, key)
    state_hash = cache.hash_state(key, allowed)
    position = cache.find(context, key, allowed, state_hash)
    if position:
        cache.patch(context, position, row)
    else:
        touched, count = cache.begin_entry(context, key, state_hash), 0
        serial = allowed[Allowed.TABLES_SERIAL]
        for trie in (Section.TRIES + part, Section.TAGS):
            count, met_names = _walk(context, allowed, int32s(context, trie), base, row, touched, count)
            if met_names:
                serial = allowed[Allowed.SERIAL]
        cache.end_entry(context, base, row, count, serial)
    _set_ends(context, row, may_end(tables, state))
