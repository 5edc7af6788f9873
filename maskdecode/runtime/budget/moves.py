"""The bytes that bring a turn nearer to its end.

The tables suggest them and the machine has the last word, so a poor suggestion can lengthen a route but
never make it invalid. No move adds what the schema can do without, and so every chain of moves ends.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from maskdecode.compiler.bare_text import END
from maskdecode.formats.spelling import SPACING
from maskdecode.runtime.budget.automata import characters, distances, edges, plainness, way_to_leaf
from maskdecode.runtime.budget.stepper import Snapshot, Stepper, snapshot_of, words_of
from maskdecode_kernels.build.jit import Words
from maskdecode_kernels.machine.characters import Pending
from maskdecode_kernels.machine.containers import (
    admitting_variants,
    has,
    is_repeat,
    open_group,
    open_style,
)
from maskdecode_kernels.machine.layout import (
    REMEMBERED_KEYS,
    UNBOUNDED,
    Frame,
    Group,
    Guard,
    Header,
    Lexeme,
    Markup,
    Member,
    Need,
    Node,
    Phase,
    Role,
    State,
    Style,
    Variant,
)
from maskdecode_kernels.machine.lexemes import matched_shapes
from maskdecode_kernels.machine.machine import begin_key, end_name, leave_markup, resume_opening

Move = tuple[bytes, Snapshot]

ALTERNATIVES = 3
"""How many ways are tried where a pattern, or a choice of optional keys, offers any number."""

SMALL_ENUM = 2_000
"""Up to this many nodes, every value of an enum is tried. Of a larger one, only the shortest are."""

CALL_TOLL = 1_000  # in bytes: markup opens a call only where it cannot end the turn


def _each(text: Iterable[int]) -> list[bytes]:
    return [bytes([byte]) for byte in text]


_SCALAR_STARTS = _each(b'"0123456789-ntf')
_RAW_STARTS = _each(byte for byte in [*b"\n", *range(32, 256), *range(32)] if byte not in b"[{")
_ESCAPES = _each(b"\"'\\/nrtbfu0123456789acde")
_CONTINUATIONS = _each(range(0x80, 0xC0))


class Moves:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self._tables = self.stepper.tables
        self._markup_distances: dict[int, int] = {}
        self._lexeme_distances: dict[tuple[int, int], dict[int, int]] = {}

    def __call__(self, at: Snapshot) -> list[Move]:
        """The moves from a state in which the turn cannot end yet."""
        state = words_of(at)
        moves, opening = self._own(at, state), state[State.OPENING]
        has_begun = state[State.DEPTH] or state[State.PHASE] not in (Phase.VALUE, Phase.RAW_VALUE)
        return moves + self._behind(at, resume_opening, opening) if opening and has_begun else moves

    def _own(self, at: Snapshot, state: Words) -> list[Move]:
        if state[State.PENDING] != Pending.NOTHING:
            rest = self._taken(at, _ESCAPES if state[State.PENDING] > Pending.HEX else _CONTINUATIONS)
            is_listed = self._tables[state[State.LEXEME] + Lexeme.LISTED]
            return list(rest if is_listed else islice(rest, 1))
        tables, style = self._tables, open_style(self._tables, state)
        match state[State.PHASE]:
            case Phase.MARKUP:
                moves = list(self._taken(at, self._markup(state[State.NODE])))
                role = tables[state[State.NODE] + Markup.ROLE]
                return moves + self._past_markup(at, role) if role > Role.NAME_FOLLOWS else moves
            case Phase.NAME:
                rivals = self._markup(state[State.RIVAL]) if state[State.RIVAL] else ()
                moves = list(self._taken(at, [*rivals, *self._listed(state)]))
                is_whole = tables[state[State.NODE] + Node.ACCEPTS] == Node.IS_LEAF
                return moves + self._behind(at, end_name, self.stepper.start.allowed) if is_whole else moves
            case Phase.FIRST_KEY if style & Style.RAW_KEYS:
                return self._first(at, self._signs(state)[0]) or self._behind(at, begin_key, Phase.RAW_KEY)
            case Phase.KEY_OR_SPACE | Phase.KEY_START if style & Style.RAW_KEYS:
                space = self._first(at, b" ") if state[State.PHASE] == Phase.KEY_OR_SPACE else []
                return self._behind(at, begin_key, Phase.RAW_KEY) + space
            case Phase.FIRST_KEY:
                return self._first(at, b"}", b'"')
            case Phase.KEY_OR_SPACE:
                return list(self._taken(at, [b'"', b' "']))
            case Phase.KEY_START:
                return self._first(at, b'"')
            case Phase.KEY | Phase.RAW_KEY:
                return self._key(at, state)
            case Phase.COLON:
                return self._first(at, b":")
            case Phase.FIRST_ITEM:
                return self._first(at, b"]") or self._value(at, state)
            case Phase.VALUE_OR_SPACE | Phase.VALUE:
                return self._value(at, state)
            case Phase.AFTER_VALUE:
                return self._first(at, *self._signs(state))
            case Phase.STRING if matched_shapes(tables, state):
                return self._first(at, _quote(state)) or self._scalar(at, state)
            case Phase.BARE | Phase.RAW_VALUE if matched_shapes(tables, state):
                signs = self._first(at, *self._signs(state))
                return signs if signs or not state[State.KEY_HASH] else self._scalar(at, state)
        return self._scalar(at, state)

    def _signs(self, state: Words) -> list[bytes]:
        """What may follow a value in the open container, its end first."""
        tables, group = self._tables, open_group(state)
        if not state[State.DEPTH]:
            return [b" "]
        if open_style(tables, state) & Style.XML:
            xml = self.stepper.engine.program.format.xml
            return _each(xml.value_close.encode()[:1]) if xml else []
        return _each([tables[group + Group.BRACKET], tables[group + Group.COMMA]])

    def _behind(self, at: Snapshot, hand_over: Callable[..., Any], argument: Any) -> list[Move]:
        """The moves of the part that the machine would hand the next byte over to."""
        state = array("q", at + bytes(8 * self._tables[Header.FRAME_WORDS]))
        if hand_over(self._tables, state, argument) is False:
            return []
        moves = self(snapshot_of(state))
        return [(text, after) for text, after in moves if self.stepper.after_text(at, text)]

    def _past_markup(self, at: Snapshot, role: int) -> list[Move]:
        moves = self._behind(at, leave_markup, role)
        if not self._tables[Header.ANSWER_IS_BARE]:
            return moves
        # Where a bare text begins with whitespace, that is taken for padding until there is no more of it.
        return list(self._taken(at, [text for text, _ in moves])) or self._first(at, *_each(SPACING.encode()))

    def _taken(self, at: Snapshot, texts: Iterable[bytes]) -> Iterator[Move]:
        return ((text, after) for text in texts if (after := self.stepper.after_text(at, text)))

    def _first(self, at: Snapshot, *texts: bytes) -> list[Move]:
        return list(islice(self._taken(at, texts), 1))

    def _markup(self, node: int) -> Iterator[bytes]:
        """The shortest ways on, and the template's whitespace, which may complete a longer token."""
        tables, known = self._tables, self._markup_distances

        def toll(goal: int) -> int | None:
            if tables[goal + Markup.ROLE] == Role.NAME_FOLLOWS:
                return CALL_TOLL
            return (
                0 if tables[goal + Markup.MAY_END] or tables[goal + Markup.ROLE] > Role.NAME_FOLLOWS else None
            )

        if node not in known:
            known |= distances(tables, node, toll)
        for first, last, target in edges(tables, node):
            is_space = first == last == tables[node + Markup.USUAL_BYTE] and chr(first) in SPACING
            is_beside_answer = tables[node + Markup.ROLE] == Role.ANSWER_FOLLOWS and chr(first) not in SPACING
            is_call = is_beside_answer and known.get(target, 0) >= CALL_TOLL  # which may be the shorter turn
            if is_call or known.get(target, UNBOUNDED) < known[node] + is_space:
                yield characters(first, last, 1)[0].encode("latin-1")

    def _value(self, at: Snapshot, state: Words) -> list[Move]:
        """Scalars and empty containers if there are any, and else the shallowest containers."""
        is_raw = open_style(self._tables, state) & Style.RAW_SCALARS
        starts: dict[Snapshot, bytes] = {}
        for text, after in self._taken(at, _RAW_STARTS if is_raw else _SCALAR_STARTS):
            if text not in b" \n\t" or words_of(after)[State.PHASE] != Phase.VALUE:  # no mere layout
                starts.setdefault(after, text)
        moves = [(text, after) for after, text in starts.items()] + list(self._taken(at, [b"[]", b"{}"]))
        if not moves:
            opened = [(*self._shallowest(after), text) for text, after in self._taken(at, [b"[", b"{"])]
            moves = [(text, after) for depth, after, text in opened if depth == min(opened)[0]]
        return moves + self._first(at, b" ") if state[State.PHASE] == Phase.VALUE_OR_SPACE else moves

    def _shallowest(self, at: Snapshot) -> tuple[int, Snapshot]:
        """Keeps only those variants of the open container, so that recursion comes to an end."""
        state = array("q", at)
        depths = {variant: self._tables[rules + Variant.DEPTH] for variant, rules in _variants(state)}
        least = min(depths.values())
        state[state[State.FRAME] + Frame.ALIVE] = sum(1 << v for v, depth in depths.items() if depth == least)
        return least, state.tobytes()

    def _key(self, at: Snapshot, state: Words) -> list[Move]:
        tables, node = self._tables, state[State.NODE]
        below = range(tables[node + Node.FIRST_LEAF], tables[node + Node.END_LEAF])
        group = state[state[State.FRAME] + Frame.GROUP]
        undeclared, closer = tables[group + Group.SLOTS], tables[group + Group.CLOSER]
        width = tables[group + Group.VARIANTS]
        self.stepper.steps += 20 + len(below) * width
        classes = {  # by slot: the shapes of each class of undeclared keys that are still alive
            undeclared + index: shapes
            for index in range(tables[group + Group.KEY_CLASSES])
            if (shapes := state[State.SHAPES] & ((1 << width) - 1) << index * width)
        }
        if closer in below and admitting_variants(tables, state, closer):
            slots = [closer]
        elif not (slots := self._missing_keys(state, below)):
            # A key has been begun, or minProperties wants one.
            depths = {slot: self._depth(state, slot) for slot in [*below, *classes]}
            least = min(depths.values(), default=UNBOUNDED)
            slots = [slot for slot, depth in depths.items() if depth == least < UNBOUNDED][:ALTERNATIVES]
        quote = _quote(state) if state[State.PHASE] == Phase.KEY else b""
        texts = [_written(way_to_leaf(tables, node, s), state) + quote for s in slots if s < undeclared]
        moves = list(self._taken(at, texts))
        aimed = array("q", at)
        aimed[State.SHAPES] = sum(classes.get(slot, 0) for slot in slots)
        return moves + self._undeclared_key(at, words_of(aimed.tobytes())) if aimed[State.SHAPES] else moves

    def _missing_keys(self, state: Words, below: range) -> list[int]:
        """The next two that each variant needs. That lets any key come last, at few orders in all."""
        tables, seen = self._tables, state[State.FRAME] + Frame.SIZE
        slots: list[int] = []
        for variant, rules in _variants(state):
            pairs = range(tables[rules + Variant.DEPENDENCIES], tables[rules + Variant.DEPENDENCIES_END], 2)
            dependents = {tables[pair + 1] for pair in pairs if has(state, seen, tables[pair])}
            missing = (
                slot
                for slot in below
                if (slot in dependents or has(tables, tables[rules + Variant.REQUIRED], slot))
                and admitting_variants(tables, state, slot) >> variant & 1
            )
            slots += islice(missing, 2)
        return list(dict.fromkeys(slots))

    def _depth(self, state: Words, slot: int) -> int:
        """The least nesting of the value in `slot`, if that may come next."""
        tables, group = self._tables, state[state[State.FRAME] + Frame.GROUP]
        needs = tables[group + Group.MEMBERS] + slot * tables[group + Group.MEMBER_WORDS] + Member.SIZE
        admitting = admitting_variants(tables, state, slot)
        depths = [
            tables[needs + v * Need.SIZE + Need.DEPTH] for v, _ in _variants(state) if admitting >> v & 1
        ]
        return min(depths, default=UNBOUNDED)

    def _undeclared_key(self, at: Snapshot, state: Words) -> list[Move]:
        """A key that the object does not have yet. Of one more ways than it has keys, one leads there."""
        tables, frame = self._tables, state[State.FRAME]
        is_taken, is_free = is_repeat(tables, state), tables[state[State.NODE] + Node.FREE]
        may_close = state[State.PHASE] == Phase.KEY and not is_taken and matched_shapes(tables, state)
        if may_close and (closed := self._first(at, _quote(state))):
            return closed
        hashes = frame + Frame.SIZE + tables[state[frame + Frame.GROUP] + Group.SEEN_WORDS]
        keys = state[State.TOP] - hashes
        texts = self._towards_a_match(state, keys + 1, any_way=keys > 0)
        if state[State.PHASE] == Phase.RAW_KEY and keys:
            # Every key leads to states of its own, so a choice at each character would multiply them.
            whole = (self._new_raw_key(at, state, text) for text in texts)
            if move := next(filter(None, whole), None):
                return [move]
        if is_taken and is_free and texts:  # another start for each key saves trying those that are taken
            texts = texts[keys % len(texts) :] + texts[: keys % len(texts)]
        return list(islice(self._taken(at, texts), 1 if is_free else keys + 1))

    def _new_raw_key(self, at: Snapshot, state: Words, start: bytes) -> Move | None:
        """`start`, and the shortest way on to the end of the key, unless that makes it a repeat."""
        text, after = start, self.stepper.after_text(at, start)
        while after and words_of(after)[State.PHASE] == Phase.RAW_KEY:
            aimed = array("q", after)
            aimed[State.SHAPES] &= state[State.SHAPES]
            if not (onward := self._towards_a_match(words_of(aimed.tobytes()), 1)):
                return None
            text, after = text + onward[0], self.stepper.after_text(after, onward[0])
        if not after:
            return None
        is_taken = words_of(after)[State.REMEMBERED] == state[State.REMEMBERED] < REMEMBERED_KEYS
        return None if is_taken else (text, after)

    def _scalar(self, at: Snapshot, state: Words) -> list[Move]:
        tables, lexeme = self._tables, state[State.LEXEME]
        if tables[lexeme + Lexeme.LISTED] and len(self._distances(lexeme, state[State.SHAPES])) <= SMALL_ENUM:
            return list(self._taken(at, self._listed(state)))
        if tables[lexeme + Lexeme.MODULUS] > 1:
            if moves := list(islice(self._taken(at, self._to_multiples(state)), 1)):
                return moves
            return list(islice(self._taken(at, self._towards_a_match(state, 10, any_way=True)), 1))
        ways = 1 if tables[state[State.NODE] + Node.FREE] or tables[lexeme + Lexeme.LISTED] else ALTERNATIVES
        nearest = list(islice(self._taken(at, self._towards_a_match(state, 1)), ways))
        count = 10 if state[State.KEY_HASH] else 1  # of a distinct number, any digit may be the one left
        return nearest or list(islice(self._taken(at, self._towards_a_match(state, count, any_way=True)), 1))

    def _listed(self, state: Words) -> Iterator[bytes]:
        """Each branch of a trie, as far as it runs straight."""
        tables = self._tables
        for code, _, node in edges(tables, state[State.NODE]):
            text = chr(code)
            while tables[node + Node.EDGES] == 1 and not tables[node + Node.ACCEPTS]:
                ((code, _, node),) = edges(tables, node)
                text += chr(code)
            yield _written(text.removesuffix(END), state)

    def _to_multiples(self, state: Words) -> Iterator[bytes]:
        """The shortest runs of digits that end in a multiple, each with what ends the number."""
        tables = self._tables
        closers = self._signs(state)
        for digits in range(21):
            for guard in _guards(tables, state):
                if (multiple := tables[guard + Guard.MULTIPLE]) > 1:
                    least = -state[State.REMAINDER] * 10**digits % multiple
                    if least < 10**digits:
                        run = b"%0*d" % (digits, least) if digits else b""
                        yield from (run + closer for closer in closers)

    def _towards_a_match(self, state: Words, count: int, any_way: bool = False) -> list[bytes]:
        """`count` characters of each edge that is on a shortest way to a match, the plainest first."""
        tables, lexeme = self._tables, state[State.LEXEME]
        unguarded, goals = state[State.SHAPES], []
        for guard in _guards(tables, state):
            unguarded &= ~tables[guard + Guard.SHAPE]
            lacking = tables[guard + Guard.MIN_LENGTH] - state[State.LENGTH] - 1
            goals.append((self._distances(lexeme, tables[guard + Guard.SHAPE]), lacking))
        if unguarded:
            goals.append((self._distances(lexeme, unguarded), 0))

        def estimate(target: int) -> tuple[int, int]:
            ways = [(max(far[target], lacking), far[target]) for far, lacking in goals if target in far]
            return min(ways, default=(UNBOUNDED, 0))

        ranked = sorted(
            (*estimate(target), plainness(character), character)
            for first, last, target in edges(tables, state[State.NODE])
            for character in characters(first, last, count)
            if character != END
        )
        self.stepper.steps += 20 + 4 * len(ranked)
        return [
            _written(character, state)
            for left, _, _, character in ranked
            if left < UNBOUNDED and (any_way or left == ranked[0][0])
        ]

    def _distances(self, lexeme: int, shapes: int) -> dict[int, int]:
        tables = self._tables

        def toll(node: int) -> int | None:
            accepted = tables[node + Node.ACCEPTS]
            return 0 if accepted != Node.IS_LEAF and accepted & shapes else None

        if (lexeme, shapes) not in self._lexeme_distances:
            self._lexeme_distances[lexeme, shapes] = distances(
                tables, lexeme + tables[lexeme + Lexeme.START], toll
            )
        return self._lexeme_distances[lexeme, shapes]


def _variants(state: Words) -> Iterator[tuple[int, int]]:
    """Each variant of the open container that is alive, and the address of its record."""
    frame = state[State.FRAME]
    alive, first = state[frame + Frame.ALIVE], state[frame + Frame.GROUP] + Group.SIZE
    return ((v, first + v * Variant.SIZE) for v in range(alive.bit_length()) if alive >> v & 1)


def _guards(tables: Words, state: Words) -> Iterator[int]:
    """The addresses of the guards whose shapes are alive."""
    lexeme = state[State.LEXEME]
    guards = (lexeme + Lexeme.SIZE + index * Guard.SIZE for index in range(tables[lexeme + Lexeme.GUARDS]))
    return (guard for guard in guards if tables[guard + Guard.SHAPE] & state[State.SHAPES])


def _quote(state: Words) -> bytes:
    return bytes([state[State.QUOTE] or ord('"')])


def _written(text: str, state: Words) -> bytes:
    if state[State.PHASE] not in (Phase.KEY, Phase.STRING):
        return text.encode()
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    return (escaped.replace("'", "\\'") if _quote(state) == b"'" else escaped).encode()
