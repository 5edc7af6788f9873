"""Arrays and objects: which member may come next, and whether the innermost one may close."""

from maskdecode_kernels.build.jit import Words, shared
from maskdecode_kernels.machine.layout import (
    MAX_DEPTH,
    REMEMBERED_KEYS,
    SET_SHIFT,
    UNBOUNDED,
    Branch,
    Frame,
    Group,
    Member,
    Need,
    State,
    Variant,
)


@shared
def has(words: Words, start: int, member: int) -> bool:
    """Whether the set at `start` holds `member`."""
    return words[start + (member >> SET_SHIFT)] >> (member & 31) & 1 != 0


@shared
def open_group(state: Words) -> int:
    return state[state[State.FRAME] + Frame.GROUP]


@shared
def open_style(tables: Words, state: Words) -> int:
    return tables[open_group(state) + Group.STYLE] if state[State.DEPTH] else 0


@shared
def _member(tables: Words, group: int, slot: int) -> int:
    return tables[group + Group.MEMBERS] + slot * tables[group + Group.MEMBER_WORDS]


@shared
def _need(member: int, variant: int) -> int:
    return member + Member.SIZE + variant * Need.SIZE


@shared
def _variant(group: int, variant: int) -> int:
    return group + Group.SIZE + variant * Variant.SIZE


@shared
def _fits(tables: Words, state: Words, need: int) -> bool:
    return tables[need + Need.SHAPES] != 0 and state[State.DEPTH] + tables[need + Need.DEPTH] <= MAX_DEPTH


@shared
def _missing_keys(tables: Words, state: Words, rules: int) -> int:
    seen, required = state[State.FRAME] + Frame.SIZE, tables[rules + Variant.REQUIRED]
    missing = 0
    for word in range(tables[open_group(state) + Group.SEEN_WORDS]):
        bits = tables[required + word] & ~state[seen + word]
        while bits:
            bits &= bits - 1
            missing += 1
    return missing


@shared
def _keeps_order(tables: Words, state: Words, variant: int, slot: int) -> bool:
    """Whether writing this key leaves no seen key after it, and skips none that is needed."""
    frame, group = state[State.FRAME], open_group(state)
    rules, slots = _variant(group, variant), tables[group + Group.SLOTS]
    rank = tables[_need(_member(tables, group, slot), variant) + Need.RANK]
    if rank < 0:
        return True
    possible = state[frame + Frame.COUNT] + 1
    for other in range(slots + tables[group + Group.KEY_CLASSES]):
        need = _need(_member(tables, group, other), variant)
        other_rank = tables[need + Need.RANK]
        if other < slots and has(state, frame + Frame.SIZE, other):
            if other_rank > rank:
                return False
        elif 0 <= other_rank < rank:
            if has(tables, tables[rules + Variant.REQUIRED], other):
                return False
        elif other != slot and _fits(tables, state, need):
            possible += UNBOUNDED if other >= slots else 1
    return possible >= tables[rules + Variant.MIN_COUNT]


@shared
def closing_variants(tables: Words, state: Words) -> int:
    """The variants that are complete as they stand."""
    frame, group = state[State.FRAME], open_group(state)
    alive, seen = state[frame + Frame.ALIVE], frame + Frame.SIZE
    closing = variant = 0
    while alive >> variant:
        rules = _variant(group, variant)
        if alive >> variant & 1 and state[frame + Frame.COUNT] >= tables[rules + Variant.MIN_COUNT]:
            complete = _missing_keys(tables, state, rules) == 0
            for pair in range(
                tables[rules + Variant.DEPENDENCIES], tables[rules + Variant.DEPENDENCIES_END], 2
            ):
                if has(state, seen, tables[pair]) and not has(state, seen, tables[pair + 1]):
                    complete = False
            if complete:
                closing |= 1 << variant
        variant += 1
    return closing


@shared
def admitting_variants(tables: Words, state: Words, slot: int) -> int:
    """The variants that can be completed if `slot` comes next."""
    frame, group = state[State.FRAME], open_group(state)
    if slot == tables[group + Group.CLOSER]:
        return closing_variants(tables, state)
    is_declared_key = tables[group + Group.KEYS] != 0 and slot < tables[group + Group.SLOTS]
    if is_declared_key and has(state, frame + Frame.SIZE, slot):
        return 0
    alive, member = state[frame + Frame.ALIVE], _member(tables, group, slot)
    admitting = variant = 0
    while alive >> variant:
        admits = alive >> variant & 1 != 0 and _fits(tables, state, _need(member, variant))
        rules = _variant(group, variant)
        if admits and tables[rules + Variant.MAX_COUNT] != UNBOUNDED:
            is_required = is_declared_key and has(tables, tables[rules + Variant.REQUIRED], slot)
            committed = state[frame + Frame.COUNT] + _missing_keys(tables, state, rules)
            admits = is_required or committed < tables[rules + Variant.MAX_COUNT]
        if admits and is_declared_key and tables[group + Group.ORDERED]:
            admits = _keeps_order(tables, state, variant, slot)
        if admits:
            admitting |= 1 << variant
        variant += 1
    return admitting


@shared
def open_key_classes(tables: Words, state: Words) -> int:
    """The shapes of the keys' lexeme under which an undeclared key may come next."""
    group, shapes = open_group(state), 0
    for index in range(tables[group + Group.KEY_CLASSES]):
        variants = admitting_variants(tables, state, tables[group + Group.SLOTS] + index)
        shapes |= variants << index * tables[group + Group.VARIANTS]
    return shapes


@shared
def undeclared_slot(tables: Words, state: Words, matched: int) -> tuple[int, int]:
    """The slot of a key that `matched` those shapes of the lexeme, and the variants that admit it."""
    group = open_group(state)
    slot, width = tables[group + Group.SLOTS], tables[group + Group.VARIANTS]
    while matched >> width:
        slot, matched = slot + 1, matched >> width
    return slot, matched


@shared
def begin_member(tables: Words, state: Words, slot: int, variants: int, is_new: bool) -> None:
    frame, group = state[State.FRAME], open_group(state)
    state[frame + Frame.ALIVE] = variants
    state[frame + Frame.MEMBER] = _member(tables, group, slot)
    if is_new and state[frame + Frame.COUNT] < tables[group + Group.COUNT_CAP]:
        state[frame + Frame.COUNT] += 1
    if tables[group + Group.KEYS] and slot < tables[group + Group.SLOTS]:
        state[frame + Frame.SIZE + (slot >> SET_SHIFT)] |= 1 << (slot & 31)


@shared
def branch_of(tables: Words, state: Words, kind: int) -> int:
    """One kind of shape of the value that is being written."""
    member = state[state[State.FRAME] + Frame.MEMBER]
    return tables[member + Member.VALUE] + kind * Branch.SIZE


@shared
def _unused_shapes(tables: Words, state: Words, need: int) -> int:
    if tables[need + Need.RANK] == Need.ONCE:
        return tables[need + Need.SHAPES] & ~state[state[State.FRAME] + Frame.SIZE]
    return tables[need + Need.SHAPES]


@shared
def wanted_shapes(tables: Words, state: Words, branch: int) -> int:
    """The shapes of `branch` that would satisfy a variant that is alive."""
    frame = state[State.FRAME]
    alive, member = state[frame + Frame.ALIVE], state[frame + Frame.MEMBER]
    wanted = variant = 0
    while alive >> variant:
        if alive >> variant & 1:
            wanted |= _unused_shapes(tables, state, _need(member, variant))
        variant += 1
    return wanted >> tables[branch + Branch.SHIFT] & tables[branch + Branch.SHAPES]


@shared
def end_member(tables: Words, state: Words, kind: int, matched: int) -> None:
    """Keep the variants that are satisfied by a value that had the `matched` shapes of `kind`."""
    frame = state[State.FRAME]
    alive, member = state[frame + Frame.ALIVE], state[frame + Frame.MEMBER]
    matched <<= tables[branch_of(tables, state, kind) + Branch.SHIFT]
    used = variant = 0
    while alive >> variant:
        need = _need(member, variant)
        if not _unused_shapes(tables, state, need) & matched:
            alive &= ~(1 << variant)
        elif tables[need + Need.RANK] == Need.ONCE:
            used |= matched
        variant += 1
    if used:
        state[frame + Frame.SIZE] |= used
    state[frame + Frame.ALIVE] = alive
    state[frame + Frame.MEMBER] = 0


@shared
def push(tables: Words, state: Words, kind: int) -> bool:
    """Open an array or object, unless none is wanted or none could be completed this deep."""
    branch = branch_of(tables, state, kind)
    group, alive = tables[branch + Branch.ADDRESS], wanted_shapes(tables, state, branch)
    variant = 0
    while alive >> variant:
        if state[State.DEPTH] + tables[_variant(group, variant) + Variant.DEPTH] > MAX_DEPTH:
            alive &= ~(1 << variant)
        variant += 1
    if not alive:
        return False
    frame = state[State.TOP]
    state[frame + Frame.PARENT] = state[State.FRAME]
    state[frame + Frame.GROUP] = group
    state[frame + Frame.ALIVE] = alive
    state[frame + Frame.COUNT] = state[frame + Frame.MEMBER] = 0
    state[State.TOP] = frame + Frame.SIZE + tables[group + Group.SEEN_WORDS]
    for word in range(frame + Frame.SIZE, state[State.TOP]):
        state[word] = 0
    state[State.FRAME] = frame
    state[State.DEPTH] += 1
    return True


@shared
def key_hashes(tables: Words, state: Words, frame: int) -> int:
    """Where the hashes of a frame's undeclared keys begin."""
    return frame + Frame.SIZE + tables[state[frame + Frame.GROUP] + Group.SEEN_WORDS]


@shared
def pop(tables: Words, state: Words) -> None:
    frame = state[State.FRAME]
    state[State.REMEMBERED] -= state[State.TOP] - key_hashes(tables, state, frame)
    state[State.TOP] = frame
    state[State.FRAME] = state[frame + Frame.PARENT]
    state[State.DEPTH] -= 1


@shared
def remembers(tables: Words, state: Words, hashed: int) -> bool:
    """Whether the open container has an undeclared key, or an item, with this hash."""
    word = key_hashes(tables, state, state[State.FRAME])
    while word < state[State.TOP] and state[word] != hashed:
        word += 1
    return word < state[State.TOP]


@shared
def is_repeat(tables: Words, state: Words) -> bool:
    """Whether it has the one that has been read so far."""
    return remembers(tables, state, state[State.KEY_HASH])


@shared
def remember(state: Words) -> None:
    state[state[State.TOP]] = state[State.KEY_HASH]
    state[State.TOP] += 1
    state[State.REMEMBERED] += 1


@shared
def note_undeclared_key(tables: Words, state: Words) -> bool:
    """Remember the key just read, if there is room. Returns whether it is new."""
    if is_repeat(tables, state):
        return False
    # A repeat must never count towards minProperties, so those keys have room of their own.
    frame, group = state[State.FRAME], open_group(state)
    alive, counts = state[frame + Frame.ALIVE], False
    variant = 0
    while alive >> variant:
        counts |= state[frame + Frame.COUNT] < tables[_variant(group, variant) + Variant.MIN_COUNT]
        variant += 1
    has_own_room = counts and state[frame + Frame.COUNT] < REMEMBERED_KEYS
    if has_own_room or state[State.REMEMBERED] < REMEMBERED_KEYS:
        remember(state)
    return True
