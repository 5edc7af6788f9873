"""A state's mask on the CPU.

The obvious way steps through every token. A trie shares the steps of common prefixes and drops a subtree
at its first refused byte; `expected_classes` skips most of the bytes that would be refused; a slice supplies
the tokens that stay inside free text; a passage stands in for a subtree that lies in one string or in the
markup; and a cache keeps what the walk added to the slice.
"""

from typing import NamedTuple

from maskdecode_kernels.build.jit import Words, inlined, shared, word
from maskdecode_kernels.cpu import cache
from maskdecode_kernels.cpu.context import Section, Size, int32s, int64s, length_of, tables_of, uint8s
from maskdecode_kernels.cpu.memory import clear, copy, tail
from maskdecode_kernels.cpu.passages import TOO_MANY, Exit, has_passage, passage_at
from maskdecode_kernels.cpu.tries import ROOT, TrieNode, children_end, own_tokens_end
from maskdecode_kernels.machine.layout import SET_SHIFT, Allowed, Header, Lexeme, Phase, Slice, State
from maskdecode_kernels.machine.lookahead import (
    BYTE_CLASSES,
    counts_down,
    expected_classes,
    forget_declared_keys,
    forget_distant_keys,
    forget_distant_limits,
    slice_of,
)
from maskdecode_kernels.machine.machine import may_end, step

# A stack item is a trie node, the level of its parent's state, and whether it may overwrite that state.
LEVEL_SHIFT, TRIE_NODE_SHIFT = 1, 32
FAR_FROM_LIMIT = -(1 << 32)  # a length


class Walk(NamedTuple):
    context: Words
    tables: Words
    allowed: Words
    draft: cache.Draft


@inlined
def _state_at(walk: Walk, level: int) -> Words:
    return tail(int64s(walk.context, Section.STATES), level * walk.tables[Header.STATE_WORDS])


@inlined
def _push_children(walk: Walk, trie: Words, trie_node: int, level: int, height: int) -> int:
    first, end = word(trie[trie_node + TrieNode.CHILDREN]), children_end(trie, trie_node)
    classes = expected_classes(walk.tables, _state_at(walk, level)) if first < end else 0
    stack, floor = int64s(walk.context, Section.STACK), height
    for child in range(first, end, TrieNode.SIZE):
        stack[height] = child << TRIE_NODE_SHIFT | level << LEVEL_SHIFT
        height += classes & BYTE_CLASSES[trie[child + TrieNode.BYTE]] != 0
    stack[floor] |= min(level, 1)  # the first pushed is visited last; level 0 is kept for the next walk
    return height


@inlined
def _visit(walk: Walk, trie: Words, height: int) -> tuple[int, int]:
    """Step to the node at that height of the stack, and add its tokens. Returns it, or 0, and its level."""
    item = int64s(walk.context, Section.STACK)[height]
    trie_node, level = item >> TRIE_NODE_SHIFT, (item & 0xFFFFFFFF) >> LEVEL_SHIFT
    state = _state_at(walk, level)
    if not item & 1:
        level += 1
        parent, state = state, _state_at(walk, level)
        copy(state, parent, parent[State.TOP])
    if state[State.PHASE] == Phase.NAME:
        int64s(walk.context, Section.SIZES)[Size.MET_NAMES] = 1
    if not step(walk.tables, state, walk.allowed, word(trie[trie_node + TrieNode.BYTE])):
        return 0, level
    for index in range(trie[trie_node + TrieNode.FIRST], own_tokens_end(trie, trie_node)):
        cache.add_token(walk.draft, word(trie[index]))
    return trie_node, level


@shared
def _walk_exit(walk: Walk, exit: Words, level: int, floor: int) -> None:
    parent, state, trie = _state_at(walk, level), _state_at(walk, level + 1), tail(exit, Exit.SIZE)
    copy(state, parent, parent[State.TOP])
    for place in range(exit[Exit.START], exit[Exit.END]):
        step(walk.tables, state, walk.allowed, word(uint8s(walk.context, Section.SPELLINGS)[place]))
    height = _push_children(walk, trie, word(trie[ROOT]), level + 1, floor)
    while height > floor:
        height -= 1
        trie_node, level = _visit(walk, trie, height)
        if trie_node:
            height = _push_children(walk, trie, trie_node, level, height)


@shared
def _take_passage(walk: Walk, section: int, trie_node: int, level: int, height: int) -> bool:
    """Add the legal tokens below `trie_node`, unless so many leave that the passage saves nothing."""
    position = passage_at(walk.context, walk.tables, walk.allowed, _state_at(walk, level), section, trie_node)
    notes = cache.notes_of(walk.context, position)
    if notes[0] == TOO_MANY:
        return False
    cache.patch_draft(walk.context, position, walk.draft)
    exit = tail(notes, 1)
    for _ in range(notes[0]):
        _walk_exit(walk, exit, level, height)
        exit = tail(exit, Exit.SIZE + exit[Exit.TRIE_WORDS])
    return True


@shared
def _walk(walk: Walk, section: int) -> None:
    """Add the tokens of a trie that are legal from the state at level 0."""
    trie = int32s(walk.context, section)
    trie_node, level, height = word(trie[ROOT]), 0, 0
    while True:
        if trie_node and int64s(walk.context, Section.SIZES)[Size.QUOTES_END_NO_WORD]:
            forget_declared_keys(walk.tables, _state_at(walk, level))
        if trie_node and not (
            has_passage(walk.tables, _state_at(walk, level), trie, trie_node)
            and _take_passage(walk, section, trie_node, level, height)
        ):
            height = _push_children(walk, trie, trie_node, level, height)
        if not height:
            return
        height -= 1
        trie_node, level = _visit(walk, trie, height)


@shared
def _add_tried_tokens(walk: Walk, state: Words, part: int) -> None:
    """Those that the slice does not settle."""
    context, allowed, key = walk.context, walk.allowed, _state_at(walk, 0)
    sizes = int64s(context, Section.SIZES)
    copy(key, state, state[State.TOP])
    forget_distant_limits(walk.tables, key, sizes[Size.HORIZONS + part])
    key[State.THINKING_LEFT] = part  # no step reads it, and a string may have a slice at some lengths only
    if sizes[Size.QUOTES_END_NO_WORD]:
        forget_declared_keys(walk.tables, key)
        forget_distant_keys(walk.tables, key, sizes[Size.HORIZONS + Slice.STRING])
    # Only names set choices apart in the hash; in other states a mask seldom depends on the choice.
    for_choice, for_tables = allowed[Allowed.SERIAL], allowed[Allowed.TABLES_SERIAL]
    key_hash = cache.hash_key(key, for_choice if key[State.PHASE] == Phase.NAME else for_tables)
    position = cache.find(context, key, key_hash, for_tables, for_choice)
    if position:
        cache.patch(context, position, walk.draft.row)
        return
    sizes[Size.MET_NAMES] = walk.draft.touched[0] = 0
    for section in (Section.TRIES + part, Section.TAGS):
        _walk(walk, section)
    serial = for_choice if sizes[Size.MET_NAMES] else for_tables
    cache.end_entry(context, cache.begin_entry(context, key, key_hash, serial, walk.draft), 0)


@shared
def _keep_to_pattern(walk: Walk, state: Words) -> None:
    """Take from the slice's tokens those that the pattern refuses at any length."""
    context, draft, unlimited = walk.context, walk.draft, _state_at(walk, 0)
    copy(unlimited, state, state[State.TOP])
    unlimited[State.LENGTH] = FAR_FROM_LIMIT
    section = Section.TRIES + Slice.NONE
    root = word(int32s(context, section)[ROOT])
    position = passage_at(context, walk.tables, walk.allowed, unlimited, section, root)
    inside = cache.as_row(context, position, int32s(context, Section.INSIDE))
    for index in range(draft.words):
        draft.row[index] &= inside[index] | ~draft.base[index]


@shared
def _set_ends(context: Words, row: Words, is_legal: bool) -> None:
    ends = int32s(context, Section.ENDS)
    for index in range(length_of(context, Section.ENDS)):
        token = word(ends[index])
        row[token >> SET_SHIFT] &= ~cache.bit_of(token)
        if is_legal:
            row[token >> SET_SHIFT] |= cache.bit_of(token)


@shared
def fill_mask(context: Words, allowed: Words, state: Words, row: Words) -> None:
    tables, sizes = tables_of(allowed), int64s(context, Section.SIZES)
    part, budget = slice_of(tables, state)
    # Near its maximum, a pattern would need a passage for each length. The slice has them all.
    is_narrowed = part == Slice.NONE and counts_down(tables, state)
    if is_narrowed:
        part, budget = Slice.STRING, tables[state[State.LEXEME] + Lexeme.LENGTH_CAP] - state[State.LENGTH]
    stored = sizes[Size.STORED_WORDS]
    base = tail(int32s(context, Section.MASKS + part), min(budget, sizes[Size.LAST_ROWS + part]) * stored)
    copied = 0 if part == Slice.NONE else stored
    copy(row, base, copied)
    clear(tail(row, copied), length_of(context, Section.ROW) - copied)

    walk = Walk(context, tables, allowed, cache.Draft(row, base, stored, int32s(context, Section.TOUCHED)))
    _add_tried_tokens(walk, state, part)
    if is_narrowed:
        _keep_to_pattern(walk, state)
    _set_ends(context, row, may_end(tables, state))
