"""Names, keys, strings and numbers: one automaton over characters, with a live set.

An edge is open while something live lies below it: an allowed tool, a key that may still be written, or
a shape that can still be completed.
"""

from maskdecode_kernels.build.jit import Words, shared
from maskdecode_kernels.machine.characters import (
    LAST_CODE_POINT,
    Byte,
    Escapes,
    Pending,
    decode,
    is_letter_or_digit,
    is_needless_escape,
    paired_span,
    span,
)
from maskdecode_kernels.machine.containers import admitting_variants, is_repeat
from maskdecode_kernels.machine.layout import (
    SET_SHIFT,
    Allowed,
    Edge,
    Frame,
    Guard,
    GuardHint,
    Header,
    Lexeme,
    Member,
    Need,
    Node,
    Phase,
    State,
)
from maskdecode_kernels.machine.repeats import ENDS_IN_WORD, bare_hash_behind, has_new_word, hash_behind

TOOL_WORDS = Member.SIZE + Need.SIZE


@shared
def first_edge_from(tables: Words, node: int, character: int) -> int:
    """The first edge that does not end before `character`, or `edges_end`."""
    low, high = 0, tables[node + Node.EDGES]
    while low < high:
        middle = low + high >> 1
        if tables[node + Node.SIZE + middle * Edge.SIZE + Edge.LAST] < character:
            low = middle + 1
        else:
            high = middle
    return node + Node.SIZE + low * Edge.SIZE


@shared
def edges_end(tables: Words, node: int) -> int:
    return node + Node.SIZE + tables[node + Node.EDGES] * Edge.SIZE


@shared
def follow(tables: Words, node: int, character: int) -> int:
    """Where `character` leads from a Node or Markup, or 0."""
    edge = first_edge_from(tables, node, character)
    if edge == edges_end(tables, node) or tables[edge + Edge.FIRST] > character:
        return 0
    return node + tables[edge + Edge.TARGET]


@shared
def _multiple_lies_ahead(remainder: int, multiple: int, free_digits: int) -> bool:
    remainder %= multiple
    choices = 1
    for _ in range(free_digits):
        if choices >= multiple:
            break
        remainder = remainder * 10 % multiple
        choices *= 10
    return free_digits >= 0 and (remainder == 0 or multiple - remainder < choices)


@shared
def _passing_guards(tables: Words, lexeme: int, node: int, shapes: int, length: int, remainder: int) -> int:
    for index in range(tables[lexeme + Lexeme.GUARDS]):
        guard = lexeme + Lexeme.SIZE + index * Guard.SIZE
        hint = edges_end(tables, node) + index * GuardHint.SIZE
        multiple = tables[guard + Guard.MULTIPLE]
        if multiple > 1:
            passes = tables[hint + GuardHint.TIGHT] != 0 or _multiple_lies_ahead(
                remainder, multiple, tables[hint + GuardHint.FREE_DIGITS]
            )
        else:
            passes = (
                length + tables[hint + GuardHint.SHORTEST] <= tables[guard + Guard.MAX_LENGTH]
                and length + tables[hint + GuardHint.LONGEST] >= tables[guard + Guard.MIN_LENGTH]
            )
        if not passes:
            shapes &= ~tables[guard + Guard.SHAPE]
    return shapes


@shared
def live_shapes(tables: Words, lexeme: int, node: int, shapes: int, length: int, remainder: int) -> int:
    """Those of `shapes` that can be completed from `node`."""
    shapes &= tables[node + Node.REACHES]
    if shapes and tables[lexeme + Lexeme.GUARDS]:
        return _passing_guards(tables, lexeme, node, shapes, length, remainder)
    return shapes


@shared
def any_allowed(allowed: Words, first: int, end: int) -> bool:
    while first < end:
        width = min(end - first, 32 - (first & 31))
        if allowed[Allowed.SIZE + (first >> SET_SHIFT)] >> (first & 31) & (1 << width) - 1:
            return True
        first += width
    return False


@shared
def has_live_name(tables: Words, state: Words, allowed: Words, first: int, end: int) -> bool:
    """Among the leaves from `first` to `end`. Where a format repeats the name, only the same one is live."""
    member = state[state[State.FRAME] + Frame.MEMBER]
    if member:
        return first * TOOL_WORDS <= member - tables[Header.TOOLS] < end * TOOL_WORDS
    return any_allowed(allowed, first, end)


@shared
def has_live_leaf(tables: Words, state: Words, allowed: Words, node: int) -> bool:
    slot, end = tables[node + Node.FIRST_LEAF], tables[node + Node.END_LEAF]
    if state[State.PHASE] == Phase.NAME:
        return has_live_name(tables, state, allowed, slot, end)
    while slot < end and not admitting_variants(tables, state, slot):
        slot += 1
    return slot < end


@shared
def can_become(tables: Words, state: Words, allowed: Words, first: int, last: int) -> bool:
    """Whether an edge is open for some character from `first` to `last`, spelled as is pending."""
    node, lexeme, shapes = state[State.NODE], state[State.LEXEME], state[State.SHAPES]
    is_listed = tables[lexeme + Lexeme.LISTED] != 0
    edge = first_edge_from(tables, node, first)
    while first <= last and edge < edges_end(tables, node) and tables[edge + Edge.FIRST] <= last:
        target = node + tables[edge + Edge.TARGET]
        is_needless = is_needless_escape(state[State.PENDING], tables[edge + Edge.FIRST], state[State.QUOTE])
        if not (is_listed and is_needless) and (
            live_shapes(tables, lexeme, target, shapes, state[State.LENGTH] + 1, state[State.REMAINDER])
            or has_live_leaf(tables, state, allowed, target)
        ):
            return True
        edge += Edge.SIZE
    return False


@shared
def leave_lexeme(state: Words) -> None:
    for register in range(State.NODE, State.SIZE):
        state[register] = 0


@shared
def begin_lexeme(tables: Words, state: Words, phase: int, lexeme: int, shapes: int) -> None:
    leave_lexeme(state)
    state[State.PHASE] = phase
    state[State.LEXEME] = lexeme
    state[State.NODE] = lexeme + tables[lexeme + Lexeme.START]
    state[State.SHAPES] = shapes & tables[state[State.NODE] + Node.REACHES]


@shared
def _has_other_way(tables: Words, node: int, character: int) -> bool:
    """Whether an undeclared key can go on from `node` with another character."""
    edge, end = node + Node.SIZE, edges_end(tables, node)
    while edge < end and (
        tables[edge + Edge.FIRST] == tables[edge + Edge.LAST] == character
        or not tables[node + tables[edge + Edge.TARGET] + Node.REACHES]
    ):
        edge += Edge.SIZE
    return edge < end


@shared
def _repeats_raw_key(tables: Words, state: Words, allowed: Words, character: int) -> bool:
    """Whether `character` would settle that the key is a repeat, where another character need not.

    What the automaton leaves no choice in is not hashed, so a key has its hash before its closing tag ends.
    """
    if not _has_other_way(tables, state[State.NODE], character):
        return False
    state[State.KEY_HASH] = hash_behind(state[State.KEY_HASH], character)
    if not is_repeat(tables, state):
        return False
    pending = state[State.PENDING]
    first, last = span(pending, state[State.CODE]) if pending else (0, LAST_CODE_POINT)
    return can_become(tables, state, allowed, first, character - 1) or can_become(
        tables, state, allowed, character + 1, last
    )


@shared
def _hash_character(tables: Words, state: Words, character: int, target: int) -> bool:
    """False, with nothing changed, if it makes a bare word that can only end as a repeat."""
    hashed = state[State.KEY_HASH]
    if state[State.PHASE] == Phase.BARE:
        hashed = bare_hash_behind(tables, hashed, character, target)
        if not has_new_word(tables, state, target, hashed):
            return False
    elif state[State.PHASE] != Phase.RAW_KEY:  # which has hashed it, if it counts
        hashed = hash_behind(hashed, character)
        if is_letter_or_digit(character) and not state[State.QUOTE]:
            hashed |= ENDS_IN_WORD
    state[State.KEY_HASH] = hashed
    return True


@shared
def _read_character(tables: Words, state: Words, allowed: Words, character: int) -> bool:
    lexeme, source = state[State.LEXEME], state[State.NODE]
    node = follow(tables, source, character)
    is_needless = is_needless_escape(state[State.PENDING], character, state[State.QUOTE])
    if not node or (tables[lexeme + Lexeme.LISTED] and is_needless):
        return False
    length, remainder = state[State.LENGTH] + 1, state[State.REMAINDER]
    if tables[lexeme + Lexeme.MODULUS] > 1 and Byte.ZERO <= character <= Byte.NINE:
        remainder = (remainder * 10 + character - Byte.ZERO) % tables[lexeme + Lexeme.MODULUS]
    shapes = live_shapes(tables, lexeme, node, state[State.SHAPES], length, remainder)
    if shapes and state[State.PHASE] == Phase.RAW_KEY and _repeats_raw_key(tables, state, allowed, character):
        shapes = 0
    if not shapes and not has_live_leaf(tables, state, allowed, node):
        return False
    is_hashed = state[State.KEY_HASH] != 0 or state[State.PHASE] == Phase.KEY
    if is_hashed and shapes and not _hash_character(tables, state, character, node):
        return False
    state[State.NODE] = node
    state[State.SHAPES] = shapes
    state[State.LENGTH] = min(length, tables[lexeme + Lexeme.LENGTH_CAP])
    state[State.REMAINDER] = remainder
    state[State.PENDING] = state[State.CODE] = 0
    return True


@shared
def is_closing_quote(state: Words, byte: int) -> bool:
    is_quoted = state[State.PHASE] in (Phase.STRING, Phase.KEY)
    return (
        is_quoted and state[State.PENDING] == Pending.NOTHING and byte == max(state[State.QUOTE], Byte.QUOTE)
    )


@shared
def read_byte(tables: Words, state: Words, allowed: Words, byte: int) -> bool:
    """Take a byte of the lexeme's text. A name or value is unchanged by a refused ASCII character."""
    escapes = Escapes.NONE
    if state[State.PHASE] in (Phase.KEY, Phase.STRING):
        escapes = Escapes.PYTHON if state[State.QUOTE] else Escapes.JSON
    pending, code = decode(state[State.PENDING], state[State.CODE], byte, escapes)
    if pending == Pending.NOTHING:
        return _read_character(tables, state, allowed, code)
    if pending == Pending.INVALID:
        return False
    state[State.PENDING], state[State.CODE] = pending, code
    first, last = span(pending, code)
    if can_become(tables, state, allowed, first, last):
        return True
    first, last = paired_span(pending, code)
    return can_become(tables, state, allowed, first, last)


@shared
def matched_shapes(tables: Words, state: Words) -> int:
    """The shapes that the lexeme has if it ends here."""
    lexeme = state[State.LEXEME]
    shapes = state[State.SHAPES] & tables[state[State.NODE] + Node.ACCEPTS]
    for index in range(tables[lexeme + Lexeme.GUARDS]):
        guard = lexeme + Lexeme.SIZE + index * Guard.SIZE
        too_short = state[State.LENGTH] < tables[guard + Guard.MIN_LENGTH]
        multiple = tables[guard + Guard.MULTIPLE]
        if too_short or (multiple > 1 and state[State.REMAINDER] % multiple):
            shapes &= ~tables[guard + Guard.SHAPE]
    return shapes
