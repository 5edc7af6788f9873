"""What a string, a key or the markup makes of the tokens below a trie node, whatever stands around it.

Most of those tokens end inside it or are refused there, and that depends on no tool, stack or choice. So it
is worked out once, as a *passage*, and shared by every guide with the same automaton. The others are its
*exits*: those that leave from the same registers are merged into one trie of their ends, so that `",`, `.",`
and `!)",` take the same steps with the whole state.
"""

from typing import NamedTuple

from maskdecode_kernels.build.jit import Words, constants, inlined, shared, word
from maskdecode_kernels.cpu import cache
from maskdecode_kernels.cpu.context import MOST_EXITS, MOST_LEAVING, Section, Size, int32s, int64s, uint8s
from maskdecode_kernels.cpu.memory import clear, copy, tail
from maskdecode_kernels.cpu.runs import Run, may_end_raw, run_from
from maskdecode_kernels.cpu.tries import FIRST_TOKEN, TrieNode, children_end, grow_trie, own_tokens_end
from maskdecode_kernels.machine.characters import Byte, Pending
from maskdecode_kernels.machine.containers import key_hashes
from maskdecode_kernels.machine.layout import (
    SET_SHIFT,
    Guard,
    Header,
    Lexeme,
    Markup,
    Node,
    Phase,
    Role,
    Slice,
    State,
)
from maskdecode_kernels.machine.lexemes import follow, is_closing_quote, matched_shapes, read_byte
from maskdecode_kernels.machine.lookahead import BYTE_CLASSES, expected_classes
from maskdecode_kernels.machine.machine import step

# Fewer tokens than these are stepped through sooner.
FEWEST_FOR_PASSAGE = 12
FEWEST_NEAR_LIMIT = 1 << 13  # for a passage that holds for one length only
FEWEST_FOR_RUN = 32

TOO_MANY = -1  # in the place of a count of exits: the passage is of no use


@constants
class Exit:
    """A passage's notes are a count and that many of these. Each is followed by its trie."""

    START = 0  # `spellings[START:END]` leads from the passage's trie node to the trie's root
    END = 1
    TRIE_WORDS = 2
    SIZE = 3


@constants
class Key:
    """Of a passage. Bounds are relative to the length so far, so that strings with other bounds share it."""

    WORDS = 0
    TRIE = 1  # a Section, negated to be unlike a state's phase
    TRIE_NODE = 2
    DIGEST = 3
    NODE = 4
    PHASE = 5
    SHAPES = 6
    QUOTE = 7
    PENDING = 8
    CODE = 9
    HAS_RIVALS = 10  # whether the key or item that is being read could turn out to be a repeat
    SPACING = 11  # in markup
    SIZE = 12  # three words follow for each Guard


@constants
class Fate:
    """Of a byte. The first two are False and True."""

    REFUSED = 0
    INSIDE = 1
    LEAVES = 2  # it takes the whole state to tell


@constants
class Count:
    """Section.LEAVING starts with this. For each token that leaves, the rest has a Leaver."""

    EXITS = 0
    TOKENS = 1
    BYTES = 2
    SIZE = 3


@constants
class Leaver:
    TOKEN = 0
    PLACE = 1  # in the spellings, from where it is in its exit's trie
    EXIT = 2
    SIZE = 3


class Survey(NamedTuple):
    """A passage in the making."""

    context: Words
    tables: Words
    allowed: Words
    key: Words
    depth: int  # of its trie node
    levels: Words  # the registers after each number of bytes from there


@shared
def _is_roomy(tables: Words, state: Words, height: int) -> bool:
    return state[State.LENGTH] + height <= tables[state[State.LEXEME] + Lexeme.ROOMY]


@shared
def has_passage(tables: Words, state: Words, trie: Words, trie_node: int) -> bool:
    """Whether `state`, which stands at `trie_node`, has one that is worth having."""
    phase, node = state[State.PHASE], state[State.NODE]
    tokens = trie[trie_node + TrieNode.END] - trie[trie_node + TrieNode.FIRST]
    if tokens < FEWEST_FOR_PASSAGE or state[State.OPENING]:
        return False
    if phase == Phase.MARKUP:
        return tables[node + Markup.ROLE] < Role.NAME_FOLLOWS
    return (
        phase > Phase.BARE
        and tables[state[State.LEXEME] + Lexeme.DIGEST] != 0
        and tables[node + Node.FIRST_LEAF] == tables[node + Node.END_LEAF]
        and (phase <= Phase.STRING or tables[node + Node.ACCEPTS] == 0)
        and (tokens >= FEWEST_NEAR_LIMIT or _is_roomy(tables, state, word(trie[trie_node + TrieNode.HEIGHT])))
    )


@shared
def _describe(tables: Words, state: Words, height: int, key: Words) -> None:
    """Fill in what a Key says of the state."""
    phase, lexeme, length = state[State.PHASE], state[State.LEXEME], state[State.LENGTH]
    key[Key.WORDS], key[Key.PHASE], key[Key.NODE] = Key.SIZE, phase, state[State.NODE] - lexeme
    key[Key.SHAPES], key[Key.QUOTE] = state[State.SHAPES], state[State.QUOTE]
    key[Key.PENDING], key[Key.CODE] = state[State.PENDING], state[State.CODE]
    key[Key.HAS_RIVALS] = phase == Phase.RAW_KEY or (phase == Phase.STRING and state[State.KEY_HASH] != 0)
    if phase == Phase.KEY:
        key[Key.HAS_RIVALS] = key_hashes(tables, state, state[State.FRAME]) < state[State.TOP]
    if phase == Phase.MARKUP:
        key[Key.DIGEST], key[Key.SPACING] = tables[Header.MARKUP_DIGEST], length
        return
    key[Key.DIGEST], key[Key.SPACING] = tables[lexeme + Lexeme.DIGEST], 0
    is_roomy = _is_roomy(tables, state, height)
    for index in range(tables[lexeme + Lexeme.GUARDS]):
        guard, words = lexeme + Lexeme.SIZE + index * Guard.SIZE, key[Key.WORDS]
        key[words] = -tables[guard + Guard.SHAPE] if is_roomy else tables[guard + Guard.SHAPE]
        key[words + 1] = max(tables[guard + Guard.MIN_LENGTH] - length, 0)
        key[words + 2] = 0 if is_roomy else tables[guard + Guard.MAX_LENGTH] - length
        key[Key.WORDS] = words + 3


@shared
def _step_inside(survey: Survey, level: int, byte: int) -> int:
    """Write the next level, and return the byte's Fate."""
    tables, phase = survey.tables, survey.key[Key.PHASE]
    state = tail(survey.levels, (level + 1) * State.SIZE)
    copy(state, tail(survey.levels, level * State.SIZE), State.SIZE)
    if phase == Phase.MARKUP:
        node = follow(tables, state[State.NODE], byte)
        if node and tables[node + Markup.ROLE] >= Role.NAME_FOLLOWS:
            return Fate.LEAVES
        return word(step(tables, state, survey.allowed, byte))
    if is_closing_quote(state, byte):
        return Fate.LEAVES if matched_shapes(tables, state) else Fate.REFUSED
    if not read_byte(tables, state, survey.allowed, byte):
        return Fate.REFUSED
    is_between = state[State.PENDING] == Pending.NOTHING
    return Fate.LEAVES if is_between and may_end_raw(tables, phase, state[State.NODE]) else Fate.INSIDE


@shared
def _may_repeat_key(survey: Survey, place: int, end: int) -> bool:
    """Whether the key that closes at `place` may be one that the object has, or the token writes again."""
    spellings, quotes = uint8s(survey.context, Section.SPELLINGS), 0
    for position in range(place, end):
        quotes += spellings[position] == spellings[place] or spellings[position] in (
            Byte.QUOTE,
            Byte.APOSTROPHE,
        )
    return survey.key[Key.HAS_RIVALS] != 0 or quotes > 2


@shared
def _exit_for(survey: Survey, level: int, start: int) -> int:
    """The number of the exit with the registers at `level`. Exit 0, at the trie node, suits any token."""
    counts, exits = int32s(survey.context, Section.LEAVING), int64s(survey.context, Section.EXITS)
    exit = tail(exits, counts[Count.EXITS] * State.SIZE)
    copy(exit, tail(survey.levels, level * State.SIZE), State.SIZE)
    exit[Exit.START], exit[Exit.END] = start, start + level
    if survey.key[Key.PHASE] in (Phase.KEY, Phase.STRING):  # the closing quote asks only for the minimum
        exit[State.LENGTH] = min(exit[State.LENGTH], survey.tables[exit[State.LEXEME] + Lexeme.SETTLED])
    for number in range(1, counts[Count.EXITS]):
        difference = 0
        for register in range(State.NODE, State.KEY_HASH):
            difference |= exits[number * State.SIZE + register] ^ exit[register]
        if not difference:
            return number
    if counts[Count.EXITS] == MOST_EXITS:
        return 0
    counts[Count.EXITS] += 1
    return word(counts[Count.EXITS]) - 1


@shared
def _note_leavers(survey: Survey, trie: Words, trie_node: int, level: int) -> None:
    """All the tokens of `trie_node`, whose byte leaves from the registers at `level`."""
    counts, offsets = int32s(survey.context, Section.LEAVING), int32s(survey.context, Section.OFFSETS)
    is_hashed = survey.key[Key.PHASE] == Phase.KEY or survey.key[Key.HAS_RIVALS] != 0
    merged = _exit_for(survey, level, offsets[trie[trie[trie_node + TrieNode.FIRST]]] + survey.depth)
    for index in range(trie[trie_node + TrieNode.FIRST], trie[trie_node + TrieNode.END]):
        start, end = offsets[trie[index]] + survey.depth, word(offsets[trie[index] + 1])
        counts[Count.BYTES] = min(counts[Count.BYTES] + end - start, MOST_LEAVING + 1)
        if counts[Count.BYTES] > MOST_LEAVING:
            return
        exit = 0 if is_hashed and _may_repeat_key(survey, start + level, end) else merged
        leaver = tail(counts, Count.SIZE + counts[Count.TOKENS] * Leaver.SIZE)
        leaver[Leaver.TOKEN], leaver[Leaver.EXIT] = trie[index], exit
        leaver[Leaver.PLACE] = start + level if exit else start
        counts[Count.TOKENS] += 1


@inlined
def _next_stray(context: Words, trie: Words, run: Run, index: int, end: int) -> int:
    """Settle the trie's tokens from `index` on, up to the first that must be stepped through."""
    makeups, inside = int64s(context, Section.MAKEUPS), int32s(context, Section.INSIDE)
    while index < end and run.kinds:
        makeup = makeups[index - FIRST_TOKEN]
        if makeup & ~run.kinds <= run.length:
            inside[trie[index] >> SET_SHIFT] |= cache.bit_of(word(trie[index]))
        elif makeup & run.strays:
            break
        index += 1
    return index


@shared
def _sift(survey: Survey, trie: Words, top: int, run: Run) -> None:
    """Set the bits of the tokens below `top` that end inside, and note those that leave."""
    context, path = survey.context, int32s(survey.context, Section.PATH)
    level, index, end = 1, word(trie[top + TrieNode.FIRST]), word(trie[top + TrieNode.END])
    # The trie node at each level, and the child to try next
    path[1], path[2] = top, trie[top + TrieNode.CHILDREN]
    while True:
        index = _next_stray(context, trie, run, index, end)
        if index == end:
            return
        while trie[path[level] + TrieNode.END] <= index:
            level -= 1
        if index < own_tokens_end(trie, word(path[level])):
            int32s(context, Section.INSIDE)[trie[index] >> SET_SHIFT] |= cache.bit_of(word(trie[index]))
            index += 1
            continue
        child = word(path[level + 1])
        while trie[child + TrieNode.END] <= index:
            child += TrieNode.SIZE
        path[level + 1] = child
        fate = _step_inside(survey, level, word(trie[child + TrieNode.BYTE]))
        if fate == Fate.INSIDE:
            level += 1
            path[level + 1] = trie[child + TrieNode.CHILDREN]
            continue
        if fate == Fate.LEAVES:
            _note_leavers(survey, trie, child, level)
        index = word(trie[child + TrieNode.END])


@shared
def _sift_children(survey: Survey, trie: Words, trie_node: int) -> None:
    tables, levels, phase = survey.tables, survey.levels, survey.key[Key.PHASE]
    # Makeups are in the order of the trie of all tokens, and start behind a first byte that is ASCII.
    has_makeups = phase != Phase.MARKUP and survey.key[Key.TRIE] == -(Section.TRIES + Slice.NONE)
    has_makeups &= survey.depth == 0 or (
        survey.depth == 1 and trie[trie_node + TrieNode.BYTE] < Byte.NON_ASCII
    )
    run, run_start = Run(0, 0, 0), (0, 0, 0)
    classes = expected_classes(tables, levels) if phase <= Phase.STRING else -1
    for child in range(trie[trie_node + TrieNode.CHILDREN], children_end(trie, trie_node), TrieNode.SIZE):
        byte = word(trie[child + TrieNode.BYTE])
        fate = _step_inside(survey, 0, byte) if classes & BYTE_CLASSES[byte] else Fate.REFUSED
        if fate == Fate.LEAVES:
            _note_leavers(survey, trie, child, 0)
        if fate != Fate.INSIDE:
            continue
        state = tail(levels, State.SIZE if survey.depth == 0 and byte < Byte.NON_ASCII else 0)
        is_wide = trie[child + TrieNode.END] - trie[child + TrieNode.FIRST] >= FEWEST_FOR_RUN
        has_run = has_makeups and is_wide and state[State.PENDING] == Pending.NOTHING
        start = (state[State.NODE], state[State.SHAPES], state[State.LENGTH])
        if has_run and start != run_start:
            run, run_start = run_from(tables, state, phase), start
        _sift(survey, trie, child, run if has_run else Run(0, 0, 0))


@shared
def _write_exits(context: Words, notes: Words) -> int:
    """Returns their length."""
    counts, exits = int32s(context, Section.LEAVING), int64s(context, Section.EXITS)
    spellings, offsets = uint8s(context, Section.SPELLINGS), int32s(context, Section.OFFSETS)
    places, size = int32s(context, Section.PLACES), 1
    notes[0] = TOO_MANY if counts[Count.BYTES] > MOST_LEAVING else 0
    for number in range(0 if notes[0] == TOO_MANY else counts[Count.EXITS]):
        exit, trie, count = tail(notes, size), tail(notes, size + Exit.SIZE), 0
        for leaver in range(Count.SIZE, Count.SIZE + counts[Count.TOKENS] * Leaver.SIZE, Leaver.SIZE):
            if counts[leaver + Leaver.EXIT] == number:
                trie[FIRST_TOKEN + count] = counts[leaver + Leaver.TOKEN]
                places[FIRST_TOKEN + count] = counts[leaver + Leaver.PLACE]
                count += 1
        if count:
            exit[Exit.START] = exits[number * State.SIZE + Exit.START]
            exit[Exit.END] = exits[number * State.SIZE + Exit.END]
            exit[Exit.TRIE_WORDS] = grow_trie(trie, count, places, spellings, offsets, False)
            notes[0] += 1
            size += Exit.SIZE + word(exit[Exit.TRIE_WORDS])
    return size


@shared
def _survey(context: Words, tables: Words, allowed: Words, state: Words, key: Words) -> cache.Draft:
    trie, trie_node = int32s(context, -key[Key.TRIE]), key[Key.TRIE_NODE]
    inside, words = int32s(context, Section.INSIDE), int64s(context, Section.SIZES)[Size.STORED_WORDS]
    counts, levels = int32s(context, Section.LEAVING), int64s(context, Section.LEVELS)
    counts[Count.EXITS], counts[Count.TOKENS], counts[Count.BYTES] = 1, 0, 0
    clear(int64s(context, Section.EXITS), State.SIZE)
    clear(inside, words)
    copy(levels, state, State.SIZE)
    if state[State.PHASE] == Phase.RAW_KEY:  # which would look for repeats in a frame
        levels[State.PHASE] = Phase.RAW_VALUE
    _sift_children(
        Survey(context, tables, allowed, key, word(trie[trie_node + TrieNode.DEPTH]), levels), trie, trie_node
    )

    touched, count = int32s(context, Section.INSIDE_TOUCHED), 0
    for index in range(words):
        touched[count + 1] = index
        count += inside[index] != 0
    touched[0] = count
    return cache.Draft(inside, int32s(context, Section.MASKS + Slice.NONE), words, touched)


@shared
def passage_at(context: Words, tables: Words, allowed: Words, state: Words, trie: int, trie_node: int) -> int:
    """Its position in the cache. `trie` is a Section, and `state` has a passage at `trie_node`."""
    key = int64s(context, Section.PASSAGE_KEY)
    key[Key.TRIE], key[Key.TRIE_NODE] = -trie, trie_node
    _describe(tables, state, word(int32s(context, trie)[trie_node + TrieNode.HEIGHT]), key)
    key_hash = cache.hash_key(key, cache.EVERYONE)
    position = cache.find(context, key, key_hash, cache.EVERYONE, cache.EVERYONE)
    if not position:
        inside = _survey(context, tables, allowed, state, key)
        position = cache.begin_entry(context, key, key_hash, cache.EVERYONE, inside)
        cache.end_entry(context, position, _write_exits(context, cache.notes_of(context, position)))
    return position
