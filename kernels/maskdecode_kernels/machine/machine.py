"""The step function: one byte, and then one token, of an assistant turn. The CPU and CUDA drivers share it.

`tables`, `state` and `allowed` are laid out as layout.py says. A step that succeeds leaves a state from
which the turn can be completed. One that fails leaves rubbish, so callers step a copy.
"""

from maskdecode_kernels.build.jit import Words, constants, shared, word
from maskdecode_kernels.machine.characters import LAST_CODE_POINT, Byte, Pending
from maskdecode_kernels.machine.containers import (
    admitting_variants,
    begin_member,
    branch_of,
    closing_variants,
    end_member,
    is_repeat,
    note_undeclared_key,
    open_group,
    open_key_classes,
    open_style,
    pop,
    push,
    remember,
    undeclared_slot,
    wanted_shapes,
)
from maskdecode_kernels.machine.layout import (
    END_OF_TEXT,
    INDENT,
    MAX_SPACING,
    REMEMBERED_KEYS,
    Branch,
    Frame,
    Group,
    Header,
    Kind,
    Lexeme,
    Markup,
    Node,
    Phase,
    Role,
    State,
    Style,
)
from maskdecode_kernels.machine.lexemes import (
    TOOL_WORDS,
    any_allowed,
    begin_lexeme,
    can_become,
    follow,
    has_live_leaf,
    has_live_name,
    is_closing_quote,
    leave_lexeme,
    live_shapes,
    matched_shapes,
    read_byte,
)
from maskdecode_kernels.machine.repeats import BARE_SEED, STRING_SEED

RAW_ELEMENTS = Style.XML | Style.RAW_SCALARS


@constants
class Outcome:
    """What one part of the machine did with a byte. The first two are False and True."""

    REFUSED = 0
    TAKEN = 1
    PASSED_ON = 2  # the byte showed that this part has ended, and belongs to the next


@shared
def _enter(state: Words, phase: int) -> bool:
    state[State.PHASE] = phase
    return True


@shared
def _passed_on(is_legal: bool) -> int:
    return Outcome.PASSED_ON if is_legal else Outcome.REFUSED


@shared
def begin_key(tables: Words, state: Words, phase: int) -> None:
    keys = tables[open_group(state) + Group.KEYS]
    begin_lexeme(tables, state, phase, keys, open_key_classes(tables, state))


@shared
def _begin_scalar(tables: Words, state: Words, kind: int, phase: int) -> bool:
    branch = branch_of(tables, state, kind)
    shapes = wanted_shapes(tables, state, branch)
    if shapes:
        begin_lexeme(tables, state, phase, tables[branch + Branch.ADDRESS], shapes)
        if state[State.DEPTH] and tables[open_group(state) + Group.DISTINCT]:
            state[State.KEY_HASH] = BARE_SEED if phase == Phase.BARE else STRING_SEED
    return shapes != 0


@shared
def _begin_item(tables: Words, state: Words) -> bool:
    slot = min(state[state[State.FRAME] + Frame.COUNT], tables[open_group(state) + Group.SLOTS])
    variants = admitting_variants(tables, state, slot)
    begin_member(tables, state, slot, variants, True)
    return variants != 0


@shared
def _begin_container(tables: Words, state: Words, bracket: int) -> bool:
    is_object = bracket == Byte.OPEN_BRACE
    if not push(tables, state, Kind.OBJECT if is_object else Kind.ARRAY):
        return False
    leave_lexeme(state)
    return _enter(state, Phase.FIRST_KEY if is_object else Phase.FIRST_ITEM)


@shared
def leave_markup(tables: Words, state: Words, role: int) -> None:
    """Begin the arguments, the key or the answer that follows."""
    phase = tables[Header.ARGUMENTS_PHASE]
    if role == Role.ANSWER_FOLLOWS:
        phase, state[State.OPENING] = Phase.VALUE, state[State.NODE]
        state[state[State.FRAME] + Frame.MEMBER] = tables[Header.ANSWER]
    leave_lexeme(state)
    state[State.PHASE] = phase
    if role == Role.ARGUMENTS_FOLLOW and phase in (Phase.FIRST_KEY, Phase.RAW_KEY):
        push(tables, state, Kind.OBJECT)
    if phase == Phase.RAW_KEY:
        begin_key(tables, state, phase)
    if role == Role.ANSWER_FOLLOWS and tables[Header.ANSWER_IS_BARE]:
        _begin_scalar(tables, state, Kind.STRING, Phase.RAW_VALUE)


@shared
def enter_markup(tables: Words, state: Words, node: int) -> None:
    role, has_edges = tables[node + Markup.ROLE], tables[node + Markup.EDGES] != 0
    if role == Role.NAME_FOLLOWS:
        begin_lexeme(tables, state, Phase.NAME, tables[Header.NAMES], 0)
        state[State.RIVAL] = node if has_edges else 0
    elif Role.NAME_FOLLOWS < role < Role.ANSWER_FOLLOWS and not has_edges:
        leave_markup(tables, state, role)
    else:
        leave_lexeme(state)
        state[State.PHASE] = Phase.MARKUP
        state[State.NODE] = node


@shared
def _end_value(tables: Words, state: Words, kind: int, matched: int) -> None:
    is_answer = state[state[State.FRAME] + Frame.MEMBER] == tables[Header.ANSWER]
    end_member(tables, state, kind, matched)
    style = open_style(tables, state)
    if is_answer:
        markup = Header.AFTER_ANSWER
    elif state[State.DEPTH] == 0:
        if state[State.CALLS_LEFT] > 0:
            state[State.CALLS_LEFT] -= 1
        markup = Header.AFTER_CALL if state[State.CALLS_LEFT] else Header.AFTER_LAST_CALL
    elif style & Style.XML:
        is_raw = kind == Kind.STRING and style & Style.RAW_SCALARS != 0
        markup = Header.AFTER_RAW_VALUE if is_raw else Header.AFTER_XML_VALUE
    else:
        leave_lexeme(state)
        state[State.PHASE] = Phase.AFTER_VALUE
        return
    enter_markup(tables, state, tables[markup])


@shared
def _end_distinct_item(tables: Words, state: Words, allowed: Words) -> bool:
    """As with keys, a repeat that cannot grow goes through. Only a string can come to that."""
    if is_repeat(tables, state):
        return not can_become(tables, state, allowed, 0, LAST_CODE_POINT)
    if state[State.REMEMBERED] < REMEMBERED_KEYS:
        remember(state)
    return True


@shared
def _end_scalar(tables: Words, state: Words, allowed: Words) -> bool:
    matched = matched_shapes(tables, state)
    if matched and state[State.KEY_HASH] and not _end_distinct_item(tables, state, allowed):
        return False
    if matched:
        _end_value(tables, state, Kind.BARE if state[State.PHASE] == Phase.BARE else Kind.STRING, matched)
    return matched != 0


@shared
def _end_container(tables: Words, state: Words) -> bool:
    kind = Kind.OBJECT if tables[open_group(state) + Group.KEYS] else Kind.ARRAY
    matched = closing_variants(tables, state)
    if matched:
        pop(tables, state)
        _end_value(tables, state, kind, matched)
    return matched != 0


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
def end_name(tables: Words, state: Words, allowed: Words) -> bool:
    node, member = state[State.NODE], state[State.FRAME] + Frame.MEMBER
    leaf = tables[node + Node.FIRST_LEAF]
    if tables[node + Node.ACCEPTS] != Node.IS_LEAF or not has_live_name(
        tables, state, allowed, leaf, leaf + 1
    ):
        return False
    markup = Header.AFTER_NAME_AGAIN if state[member] else Header.AFTER_NAME
    state[member] = tables[Header.TOOLS] + leaf * TOOL_WORDS
    enter_markup(tables, state, tables[markup])
    return True


@shared
def _end_raw_key(tables: Words, state: Words, allowed: Words) -> None:
    node, group = state[State.NODE], open_group(state)
    is_leaf, style = tables[node + Node.ACCEPTS] == Node.IS_LEAF, tables[group + Group.STYLE]
    if is_leaf and tables[node + Node.FIRST_LEAF] == tables[group + Group.CLOSER]:
        _end_container(tables, state)
        return
    _end_key(tables, state, allowed)
    state[State.PHASE] = Phase.VALUE
    if style & RAW_ELEMENTS == RAW_ELEMENTS:
        objects, arrays = branch_of(tables, state, Kind.OBJECT), branch_of(tables, state, Kind.ARRAY)
        if style & Style.TYPED or not tables[objects + Branch.SHAPES] | tables[arrays + Branch.SHAPES]:
            _begin_scalar(tables, state, Kind.STRING, Phase.RAW_VALUE)


@shared
def _end_raw_value(tables: Words, state: Words, allowed: Words, last_byte: int) -> bool:
    style = open_style(tables, state)
    if style & Style.TYPED and last_byte in (Byte.OPEN_BRACE, Byte.OPEN_BRACKET):
        return _begin_container(tables, state, last_byte)
    is_legal = _end_scalar(tables, state, allowed)
    next_tag = tables[Header.KEY_START if last_byte == tables[Header.KEY_START] & 0xFF else Header.END_START]
    if style & Style.XML and next_tag & 0xFF == last_byte:
        begin_key(tables, state, Phase.RAW_KEY)
        for shift in range(48, -1, -8):
            if is_legal and next_tag >> shift:
                is_legal = read_byte(tables, state, allowed, next_tag >> shift & 0xFF)
    return is_legal


@shared
def _step_lexeme(tables: Words, state: Words, allowed: Words, byte: int) -> int:
    phase, is_between = state[State.PHASE], state[State.PENDING] == Pending.NOTHING
    if is_closing_quote(state, byte):
        if phase == Phase.STRING:
            return _end_scalar(tables, state, allowed)
        return _end_key(tables, state, allowed) and _enter(state, Phase.COLON)
    rival = follow(tables, state[State.RIVAL], byte) if phase == Phase.NAME and state[State.RIVAL] else 0
    if read_byte(tables, state, allowed, byte):
        if phase == Phase.NAME:
            state[State.RIVAL] = rival
        if phase < Phase.NAME or rival or tables[state[State.NODE] + Node.EDGES]:
            return Outcome.TAKEN
        if phase == Phase.NAME:
            return end_name(tables, state, allowed)
        if phase == Phase.RAW_VALUE:
            return _end_raw_value(tables, state, allowed, byte)
        _end_raw_key(tables, state, allowed)
        return Outcome.TAKEN
    if rival:
        enter_markup(tables, state, rival)
        return Outcome.TAKEN
    # Only the byte after a number shows that it has ended, and so it is with some names and raw values.
    if is_between and phase == Phase.NAME:
        return _passed_on(end_name(tables, state, allowed))
    return _passed_on(
        is_between and phase in (Phase.BARE, Phase.RAW_VALUE) and _end_scalar(tables, state, allowed)
    )


@shared
def _is_quote(style: int, byte: int) -> bool:
    return byte == Byte.QUOTE or (byte == Byte.APOSTROPHE and style & Style.PYTHON != 0)


@shared
def _step_value(tables: Words, state: Words, style: int, byte: int) -> int:
    if byte in (Byte.OPEN_BRACE, Byte.OPEN_BRACKET) and _begin_container(tables, state, byte):
        return Outcome.TAKEN
    if style & Style.RAW_SCALARS:
        return _passed_on(_begin_scalar(tables, state, Kind.STRING, Phase.RAW_VALUE))
    if not _is_quote(style, byte):
        return _passed_on(_begin_scalar(tables, state, Kind.BARE, Phase.BARE))
    is_legal = _begin_scalar(tables, state, Kind.STRING, Phase.STRING)
    state[State.QUOTE] = byte if style & Style.PYTHON else 0
    return is_legal


@shared
def _step_key(state: Words, style: int, byte: int) -> int:
    """The key's lexeme has been begun, to see that there is one."""
    state[State.LENGTH] = 0
    if style & Style.RAW_KEYS:
        return _passed_on(_enter(state, Phase.RAW_KEY))
    state[State.QUOTE] = byte if style & Style.PYTHON else 0
    return _is_quote(style, byte) and _enter(state, Phase.KEY)


@shared
def _key_follows(tables: Words, state: Words, allowed: Words, phase: int) -> bool:
    begin_key(tables, state, phase)
    return state[State.SHAPES] != 0 or has_live_leaf(tables, state, allowed, state[State.NODE])


@shared
def _step_comma(tables: Words, state: Words, allowed: Words, style: int) -> bool:
    is_compact = style & Style.COMPACT != 0
    if tables[open_group(state) + Group.KEYS]:
        return _key_follows(tables, state, allowed, Phase.KEY_START if is_compact else Phase.KEY_OR_SPACE)
    state[State.LENGTH] = 0
    return _begin_item(tables, state) and _enter(state, Phase.VALUE if is_compact else Phase.VALUE_OR_SPACE)


@shared
def _step_whitespace(state: Words, byte: int) -> bool:
    """Between JSON's tokens: a space, or a newline and an indent, or both. LENGTH is 2 at a newline."""
    length = state[State.LENGTH]
    if state[State.PHASE] == Phase.KEY_OR_SPACE:
        state[State.PHASE] = Phase.KEY_START
    elif state[State.PHASE] == Phase.VALUE_OR_SPACE:
        state[State.PHASE] = Phase.VALUE
    state[State.LENGTH] = 2 if byte == Byte.NEWLINE else length + 1
    if length < 2:
        return byte == Byte.NEWLINE or (byte == Byte.SPACE and length == 0)
    return byte != Byte.NEWLINE and length - 2 < MAX_SPACING + INDENT * state[State.DEPTH]


@shared
def _step_punctuation(tables: Words, state: Words, allowed: Words, byte: int) -> int:
    phase, style = state[State.PHASE], open_style(tables, state)
    if byte in (Byte.SPACE, Byte.NEWLINE, Byte.TAB) and style & RAW_ELEMENTS != RAW_ELEMENTS:
        # Behind a raw string, a reader could not tell whitespace from more of the string.
        is_legal = phase != Phase.AFTER_VALUE or not style & Style.RAW_SCALARS
        return is_legal and _step_whitespace(state, byte)
    if phase in (Phase.AFTER_VALUE, Phase.FIRST_KEY, Phase.FIRST_ITEM):
        group = open_group(state)
        if byte == tables[group + Group.BRACKET]:
            return _end_container(tables, state)
        if phase == Phase.AFTER_VALUE:
            return byte == tables[group + Group.COMMA] and _step_comma(tables, state, allowed, style)
        if phase == Phase.FIRST_KEY and not _key_follows(tables, state, allowed, phase):
            return Outcome.REFUSED
        if phase == Phase.FIRST_ITEM and not _begin_item(tables, state):
            return Outcome.REFUSED
    if phase <= Phase.KEY_START:
        return _step_key(state, style, byte)
    if phase == Phase.COLON:
        state[State.LENGTH] = 0
        return byte == Byte.COLON and _enter(
            state, Phase.VALUE if style & Style.COMPACT else Phase.VALUE_OR_SPACE
        )
    return _step_value(tables, state, style, byte)


@shared
def _step_markup(tables: Words, state: Words, byte: int) -> int:
    node, role = follow(tables, state[State.NODE], byte), tables[state[State.NODE] + Markup.ROLE]
    if not node or (role == Role.ANSWER_FOLLOWS and byte > Byte.SPACE):
        if role > Role.NAME_FOLLOWS:
            leave_markup(tables, state, role)
        return _passed_on(role > Role.NAME_FOLLOWS)
    is_spacing = byte in (Byte.SPACE, Byte.NEWLINE) and not tables[node + Markup.SLICE]
    spacing = state[State.LENGTH] + 1 if is_spacing else 0
    state[State.NODE] = node
    if tables[node + Markup.ROLE] >= Role.NAME_FOLLOWS:
        enter_markup(tables, state, node)
    if state[State.PHASE] == Phase.MARKUP:
        state[State.LENGTH] = spacing
    return spacing <= MAX_SPACING


@shared
def resume_opening(tables: Words, state: Words, node: int) -> None:
    """Give up the answer, and go on from a Markup or a name's Node."""
    state[State.OPENING] = state[State.DEPTH] = state[State.REMEMBERED] = 0
    state[State.FRAME], state[State.TOP] = State.SIZE, State.SIZE + Frame.SIZE
    state[State.SIZE + Frame.ALIVE], state[State.SIZE + Frame.MEMBER] = 1, 0
    if node < tables[Header.NAMES]:
        enter_markup(tables, state, node)
    else:
        begin_lexeme(tables, state, Phase.NAME, tables[Header.NAMES], 0)
        state[State.NODE] = node


@shared
def _step_opening(tables: Words, state: Words, allowed: Words, byte: int, is_answer: bool) -> int:
    """A call or thinking may begin like JSON. It takes over if the answer refuses, or at a whole name."""
    node, names = state[State.OPENING], tables[Header.NAMES]
    onward = follow(tables, node, byte)
    if node < names:
        if onward and not is_answer:
            resume_opening(tables, state, onward)
            return Outcome.TAKEN
        if onward and tables[onward + Markup.ROLE] == Role.NAME_FOLLOWS:
            onward = names + tables[names + Lexeme.START]
    else:
        leaf = tables[onward + Node.FIRST_LEAF]
        onward = onward if onward and any_allowed(allowed, leaf, tables[onward + Node.END_LEAF]) else 0
        is_whole = onward != 0 and tables[onward + Node.ACCEPTS] == Node.IS_LEAF
        if not is_answer or (is_whole and any_allowed(allowed, leaf, leaf + 1)):
            resume_opening(tables, state, node)
            return Outcome.PASSED_ON
    state[State.OPENING] = onward
    return is_answer


@shared
def step(tables: Words, state: Words, allowed: Words, byte: int) -> bool:
    """Take one byte, if the turn can be completed after it."""
    outcome = Outcome.PASSED_ON
    while outcome == Outcome.PASSED_ON:
        phase = state[State.PHASE]
        if phase >= Phase.BARE:
            outcome = _step_lexeme(tables, state, allowed, byte)
        elif phase > Phase.MARKUP:
            outcome = _step_punctuation(tables, state, allowed, byte)
        elif phase == Phase.MARKUP:
            outcome = _step_markup(tables, state, byte)
        else:
            return False
        if state[State.OPENING] and outcome != Outcome.PASSED_ON:
            outcome = _step_opening(tables, state, allowed, byte, outcome == Outcome.TAKEN)
    return outcome == Outcome.TAKEN


@shared
def _is_whole_text(tables: Words, state: Words) -> bool:
    end = follow(tables, state[State.NODE], END_OF_TEXT)
    if not end or state[State.PENDING] != Pending.NOTHING:
        return False
    return live_shapes(tables, state[State.LEXEME], end, state[State.SHAPES], state[State.LENGTH] + 1, 0) != 0


@shared
def may_end(tables: Words, state: Words) -> bool:
    """Whether an end token is legal. It stays so after the end, or a failure, so that no mask is empty."""
    phase = state[State.PHASE]
    if phase == Phase.BARE and state[State.DEPTH] == 0:  # nothing else shows that such an answer has ended
        return matched_shapes(tables, state) != 0
    if phase == Phase.RAW_VALUE and state[State.DEPTH] == 0:
        return _is_whole_text(tables, state)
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
