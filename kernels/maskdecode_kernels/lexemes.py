"""Names, keys, strings and numbers: one automaton over characters, with a live set.

An edge is open while something live lies below it: an allowed tool, a key that may still be written, or
a shape that can still be completed.
"""

from maskdecode_kernels.characters import (
    Byte,
    Pending,
    decode,
    is_letter_or_digit,
    is_needless_escape,
    paired_span,
    span,
)
from maskdecode_kernels.containers import admitting_variants
from maskdecode_kernels.jit import Words, shared
from maskdecode_kernels.layout import SET_SHIFT, Allowed, Edge, Guard, Lexeme, Node, Outlook, Phase, State

# A multiply-with-carry hash, which stays below 2**62 and so means the same in Python, on a CPU and on a GPU.
HASH_MULTIPLIER, HASH_SPLIT = 4_193_549, 40
ENDS_IN_WORD = 1 << 62  # added to the hash of a JSON key whose last character is an ASCII letter or digit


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
        outlook = edges_end(tables, node) + index * Outlook.SIZE
        multiple = tables[guard + Guard.MULTIPLE]
        if multiple > 1:
            passes = tables[outlook + Outlook.TIGHT] != 0 or _multiple_lies_ahead(
                remainder, multiple, tables[outlook + Outlook.FREE_DIGITS]
            )
        else:
            passes = (
                length + tables[outlook + Outlook.SHORTEST] <= tables[guard + Guard.MAX_LENGTH]
                and length + tables[outlook + Outlook.LONGEST] >= tables[guard + Guard.MIN_LENGTH]
            )
        if not passes:
            shapes &= ~tables[guard + Guard.SHAPE]
    return shapes


@shared
def _live_shapes(tables: Words, state: Words, node: int, length: int, remainder: int) -> int:
    lexeme = state[State.LEXEME]
    shapes = state[State.SHAPES] & tables[node + Node.REACHES]
    if shapes and tables[lexeme + Lexeme.GUARDS]:
        return _passing_guards(tables, lexeme, node, shapes, length, remainder)
    return shapes


@shared
def _any_allowed(allowed: Words, first: int, end: int) -> bool:
    while first < end:
        width = min(end - first, 32 - (first & 31))
        if allowed[Allowed.SIZE + (first >> SET_SHIFT)] >> (first & 31) & (1 << width) - 1:
            return True
        first += width
    return False


@shared
def has_live_leaf(tables: Words, state: Words, allowed: Words, node: int) -> bool:
    slot, end = tables[node + Node.FIRST_LEAF], tables[node + Node.END_LEAF]
    if state[State.PHASE] == Phase.NAME:
        return _any_allowed(allowed, slot, end)
    while slot < end and not admitting_variants(tables, state, slot):
        slot += 1
    return slot < end


@shared
def can_become(tables: Words, state: Words, allowed: Words, first: int, last: int) -> bool:
    """Whether an edge is open for some character from `first` to `last`, spelled as is pending."""
    node, is_listed = state[State.NODE], tables[state[State.LEXEME] + Lexeme.LISTED] != 0
    edge = first_edge_from(tables, node, first)
    while first <= last and edge < edges_end(tables, node) and tables[edge + Edge.FIRST] <= last:
        target = node + tables[edge + Edge.TARGET]
        if not (is_listed and is_needless_escape(state[State.PENDING], tables[edge + Edge.FIRST])) and (
            _live_shapes(tables, state, target, state[State.LENGTH] + 1, state[State.REMAINDER])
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
def _read_character(tables: Words, state: Words, allowed: Words, character: int) -> bool:
    lexeme, source = state[State.LEXEME], state[State.NODE]
    node = follow(tables, source, character)
    if not node or (tables[lexeme + Lexeme.LISTED] and is_needless_escape(state[State.PENDING], character)):
        return False
    length, remainder = state[State.LENGTH] + 1, state[State.REMAINDER]
    if tables[lexeme + Lexeme.MODULUS] > 1 and Byte.ZERO <= character <= Byte.NINE:
        remainder = (remainder * 10 + character - Byte.ZERO) % tables[lexeme + Lexeme.MODULUS]
    shapes = _live_shapes(tables, state, node, length, remainder)
    if not shapes and not has_live_leaf(tables, state, allowed, node):
        return False
    is_raw_key = state[State.PHASE] == Phase.RAW_KEY and character not in (Byte.GREATER, Byte.NEWLINE)
    if shapes and (state[State.PHASE] == Phase.KEY or is_raw_key):
        carry, low = state[State.KEY_HASH] >> HASH_SPLIT, state[State.KEY_HASH] & (1 << HASH_SPLIT) - 1
        state[State.KEY_HASH] = low * HASH_MULTIPLIER + carry + character + 1
        if not is_raw_key and is_letter_or_digit(character):
            state[State.KEY_HASH] |= ENDS_IN_WORD
    state[State.NODE] = node
    state[State.SHAPES] = shapes
    state[State.LENGTH] = min(length, tables[lexeme + Lexeme.LENGTH_CAP])
    state[State.REMAINDER] = remainder
    state[State.PENDING] = state[State.CODE] = 0
    return True


@shared
def read_byte(tables: Words, state: Words, allowed: Words, byte: int) -> bool:
    """Take a byte of the lexeme's own text. A refused ASCII byte between characters changes nothing."""
    escapes = state[State.PHASE] in (Phase.KEY, Phase.STRING)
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
