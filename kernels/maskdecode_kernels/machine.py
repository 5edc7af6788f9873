"""The step function: one byte, and then one token, of an assistant turn. The CPU and CUDA drivers share it.

`tables`, `state` and `allowed` are laid out as layout.py says. A step that succeeds leaves a state from
which the turn can be completed. One that fails leaves rubbish, so callers step a copy.
"""

from maskdecode_kernels.characters import LAST_CODE_POINT, Byte, Pending
from maskdecode_kernels.containers import (
    admitting_variants,
    begin_member,
    branch_of,
    closing_variants,
    end_member,
    is_repeated_key,
    note_undeclared_key,
    open_group,
    open_key_classes,
    pop,
    push,
    undeclared_slot,
    wanted_shapes,
)
from maskdecode_kernels.jit import Words, shared, word
from maskdecode_kernels.layout import (
    Branch,
    Frame,
    Group,
    Header,
    Kind,
    Markup,
    Member,
    Need,
    Node,
    Phase,
    Role,
    State,
)
from maskdecode_kernels.lexemes import (
    begin_lexeme,
    can_become,
    follow,
    has_live_leaf,
    leave_lexeme,
    matched_shapes,
    read_byte,
)


@shared
def _enter(state: Words, phase: int) -> bool:
    state[State.PHASE] = phase
    return True


@shared
def _in_xml(tables: Words, state: Words) -> bool:
    return state[State.DEPTH] == 1 and tables[open_group(state) + Group.CLOSER] >= 0


@shared
def _begin_key(tables: Words, state: Words, phase: int) -> None:
    keys = tables[open_group(state) + Group.KEYS]
    begin_lexeme(tables, state, phase, keys, open_key_classes(tables, state))


@shared
def _begin_scalar(tables: Words, state: Words, kind: int, phase: int) -> bool:
    branch = branch_of(tables, state, kind)
    shapes = wanted_shapes(tables, state, branch)
    if shapes:
        begin_lexeme(tables, state, phase, tables[branch + Branch.ADDRESS], shapes)
    return shapes != 0


@shared
def _begin_item(tables: Words, state: Words) -> bool:
    slot = min(state[state[State.FRAME] + Frame.COUNT], tables[open_group(state) + Group.SLOTS])
    variants = admitting_variants(tables, state, slot)
    begin_member(tables, state, slot, variants, True)
    return variants != 0


@shared
def _enter_markup(tables: Words, state: Words, node: int) -> None:
    role = tables[node + Markup.ROLE]
    leave_lexeme(state)
    if role == Role.NAME_FOLLOWS:
        begin_lexeme(tables, state, Phase.NAME, tables[Header.NAMES], 0)
    elif role == Role.ARGUMENTS_FOLLOW and tables[Header.ARGUMENTS_PHASE] != Phase.RAW_KEY:
        state[State.PHASE] = tables[Header.ARGUMENTS_PHASE]
    elif role in (Role.ARGUMENTS_FOLLOW, Role.KEY_FOLLOWS):
        if role == Role.ARGUMENTS_FOLLOW:
            push(tables, state, Kind.OBJECT)
        _begin_key(tables, state, Phase.RAW_KEY)
    else:
        state[State.PHASE] = Phase.MARKUP
        state[State.NODE] = node


@shared
def _end_scalar(tables: Words, state: Words, kind: int) -> bool:
    matched = matched_shapes(tables, state)
    end_member(tables, state, kind, matched)
    leave_lexeme(state)
    return matched != 0 and _enter(state, Phase.AFTER_VALUE)


@shared
def _end_container(tables: Words, state: Words, kind: int) -> bool:
    matched = closing_variants(tables, state)
    if not matched:
        return False
    pop(tables, state)
    end_member(tables, state, kind, matched)
    if state[State.DEPTH] == 0:
        if state[State.CALLS_LEFT] > 0:
            state[State.CALLS_LEFT] -= 1
        markup = Header.AFTER_CALL if state[State.CALLS_LEFT] else Header.AFTER_LAST_CALL
    elif _in_xml(tables, state):
        markup = Header.AFTER_XML_VALUE
    else:
        return _enter(state, Phase.AFTER_VALUE)
    _enter_markup(tables, state, tables[markup])
    return True


@shared
def _end_key(tables: Words, state: Words, allowed: Words) -> bool:
    node, is_new = state[State.NODE], True
    if tables[node + Node.ACCEPTS] == Node.IS_LEAF:
        slot = tables[node + Node.FIRST_LEAF]
        variants = admitting_variants(tables, state, slot)
    else:
        slot, variants = undeclared_slot(tables, state, matched_shapes(tables, state))
        is_new = variants == 0 or note_undeclared_key(tables, state)
    # A repeat that cannot grow into another key goes through, uncounted: refusing it would be a dead end.
    if not variants or (not is_new and can_become(tables, state, allowed, 0, LAST_CODE_POINT)):
        return False
    begin_member(tables, state, slot, variants, is_new)
    leave_lexeme(state)
    return True


@shared
def _insist_on_another_key(tables: Words, state: Words, allowed: Words) -> None:
    """As in `_end_key`, for XML, where the `>` that would end a repeat is part of the lexeme."""
    if can_become(tables, state, allowed, 0, Byte.GREATER - 1) or can_become(
        tables, state, allowed, Byte.GREATER + 1, LAST_CODE_POINT
    ):
        state[State.SHAPES] = 0


@shared
def _end_raw(tables: Words, state: Words, allowed: Words) -> None:
    """The terminator of a name, or of an XML key or value, is complete."""
    phase, leaf = state[State.PHASE], tables[state[State.NODE] + Node.FIRST_LEAF]
    is_leaf = tables[state[State.NODE] + Node.ACCEPTS] == Node.IS_LEAF
    if phase == Phase.NAME:
        state[state[State.FRAME] + Frame.MEMBER] = tables[Header.TOOLS] + leaf * (Member.SIZE + Need.SIZE)
        _enter_markup(tables, state, tables[Header.AFTER_NAME])
    elif phase == Phase.RAW_VALUE:
        _end_scalar(tables, state, Kind.STRING)
        _begin_key(tables, state, Phase.RAW_KEY)
    elif is_leaf and leaf == tables[open_group(state) + Group.CLOSER]:
        _end_container(tables, state, Kind.OBJECT)
    else:
        _end_key(tables, state, allowed)
        state[State.PHASE] = Phase.VALUE
        objects, arrays = branch_of(tables, state, Kind.OBJECT), branch_of(tables, state, Kind.ARRAY)
        if not tables[objects + Branch.SHAPES] | tables[arrays + Branch.SHAPES]:
            _begin_scalar(tables, state, Kind.STRING, Phase.RAW_VALUE)


@shared
def _step_value(tables: Words, state: Words, allowed: Words, byte: int) -> bool:
    if byte == Byte.OPEN_BRACE and push(tables, state, Kind.OBJECT):
        return _enter(state, Phase.FIRST_KEY)
    if byte == Byte.OPEN_BRACKET and push(tables, state, Kind.ARRAY):
        return _enter(state, Phase.FIRST_ITEM)
    if _in_xml(tables, state):
        kind, phase = Kind.STRING, Phase.RAW_VALUE
    elif byte == Byte.QUOTE:
        return _begin_scalar(tables, state, Kind.STRING, Phase.STRING)
    else:
        kind, phase = Kind.BARE, Phase.BARE
    return _begin_scalar(tables, state, kind, phase) and read_byte(tables, state, allowed, byte)


@shared
def _key_follows(tables: Words, state: Words, allowed: Words, phase: int) -> bool:
    _begin_key(tables, state, phase)
    return state[State.SHAPES] != 0 or has_live_leaf(tables, state, allowed, state[State.NODE])


@shared
def _step_after_value(tables: Words, state: Words, allowed: Words, byte: int) -> bool:
    if tables[open_group(state) + Group.KEYS]:
        if byte == Byte.COMMA:
            return _key_follows(tables, state, allowed, Phase.KEY_OR_SPACE)
        return byte == Byte.CLOSE_BRACE and _end_container(tables, state, Kind.OBJECT)
    if byte == Byte.COMMA:
        return _begin_item(tables, state) and _enter(state, Phase.VALUE_OR_SPACE)
    return byte == Byte.CLOSE_BRACKET and _end_container(tables, state, Kind.ARRAY)


@shared
def _step_punctuation(tables: Words, state: Words, allowed: Words, byte: int) -> bool:
    phase = state[State.PHASE]
    if phase == Phase.AFTER_VALUE:
        return _step_after_value(tables, state, allowed, byte)
    if phase == Phase.COLON:
        return byte == Byte.COLON and _enter(state, Phase.VALUE_OR_SPACE)
    if phase == Phase.FIRST_KEY:
        if byte == Byte.QUOTE:
            return _key_follows(tables, state, allowed, Phase.KEY)
        return byte == Byte.CLOSE_BRACE and _end_container(tables, state, Kind.OBJECT)
    if phase == Phase.KEY_OR_SPACE and byte == Byte.SPACE:
        return _enter(state, Phase.KEY_QUOTE)
    if phase in (Phase.KEY_OR_SPACE, Phase.KEY_QUOTE):
        return byte == Byte.QUOTE and _enter(state, Phase.KEY)
    if phase == Phase.VALUE_OR_SPACE and byte == Byte.SPACE:
        return _enter(state, Phase.VALUE)
    if phase == Phase.FIRST_ITEM:
        if byte == Byte.CLOSE_BRACKET:
            return _end_container(tables, state, Kind.ARRAY)
        if not _begin_item(tables, state):
            return False
    return _step_value(tables, state, allowed, byte)


@shared
def _step_markup(tables: Words, state: Words, byte: int) -> bool:
    node = follow(tables, state[State.NODE], byte)
    if node and tables[node + Markup.ROLE] >= Role.NAME_FOLLOWS:
        _enter_markup(tables, state, node)
    else:
        state[State.NODE] = node
    return node != 0


@shared
def step(tables: Words, state: Words, allowed: Words, byte: int) -> bool:
    """Take one byte, if the turn can be completed after it."""
    phase = state[State.PHASE]
    if phase <= Phase.MARKUP:
        return phase == Phase.MARKUP and _step_markup(tables, state, byte)
    if phase >= Phase.BARE:
        if byte == Byte.QUOTE and state[State.PENDING] == Pending.NOTHING:
            if phase == Phase.STRING:
                return _end_scalar(tables, state, Kind.STRING)
            if phase == Phase.KEY:
                return _end_key(tables, state, allowed) and _enter(state, Phase.COLON)
        if byte == Byte.GREATER and phase == Phase.RAW_KEY and is_repeated_key(tables, state):
            _insist_on_another_key(tables, state, allowed)
        if read_byte(tables, state, allowed, byte):
            if phase >= Phase.NAME and tables[state[State.NODE] + Node.EDGES] == 0:
                _end_raw(tables, state, allowed)
            return True
        # Only the byte after a number shows that it has ended.
        if phase != Phase.BARE or not _end_scalar(tables, state, Kind.BARE):
            return False
    return _step_punctuation(tables, state, allowed, byte)


@shared
def may_end(tables: Words, state: Words) -> bool:
    """Whether an end token is legal. It stays so after the end, or a failure, so that no mask is empty."""
    phase = state[State.PHASE]
    return phase < Phase.MARKUP or (phase == Phase.MARKUP and tables[state[State.NODE] + Markup.MAY_END] != 0)


@shared
def is_thinking(tables: Words, state: Words) -> bool:
    return state[State.PHASE] == Phase.MARKUP and tables[state[State.NODE] + Markup.ROLE] == Role.THINKING


@shared
def advance(tables: Words, state: Words, allowed: Words, spellings: Words, start: int, end: int) -> bool:
    """Take the text token whose bytes are `spellings[start:end]`."""
    was_thinking = is_thinking(tables, state)
    for index in range(start, end):
        if not step(tables, state, allowed, word(spellings[index])):
            return False
    if state[State.THINKING_LEFT] >= 0 and is_thinking(tables, state):
        if was_thinking and state[State.THINKING_LEFT] > 0:
            state[State.THINKING_LEFT] -= 1
        if state[State.THINKING_LEFT] == 0:
            state[State.NODE] = tables[state[State.NODE] + Markup.HURRIED]
    return True


@shared
def end_turn(tables: Words, state: Words) -> bool:
    """Take an end token."""
    return may_end(tables, state) and _enter(state, Phase.ENDED)
