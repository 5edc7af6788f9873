"""From the normal form to the records of layout.py.

Where several object or array shapes are alive at once, a member's value is the union of what each of them
wants there, and each shape's Need picks its own part of that union.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from maskdecode.schema.automata import TooManyStates, accepts
from maskdecode.schema.lexemes import Tracks, leaf_lexeme, value_lexeme
from maskdecode.schema.limits import Budget
from maskdecode.schema.normal import ANY_VALUE
from maskdecode.schema.pruning import NOTHING
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text, Unenforced, Value
from maskdecode.schema.tracks import track_of
from maskdecode.schema.unions import cover
from maskdecode.schema.xml import RawSyntax
from maskdecode_kernels.layout import (
    MAX_SHAPES,
    REMEMBERED_KEYS,
    SET_SHIFT,
    UNBOUNDED,
    Branch,
    Frame,
    Group,
    Kind,
    Member,
    Need,
    Variant,
)

_KINDS = {
    Strings: Kind.STRING,
    Text: Kind.STRING,
    Literals: Kind.BARE,
    Number: Kind.BARE,
    Object: Kind.OBJECT,
    Array: Kind.ARRAY,
}

_Needs = tuple[int, list[tuple[int, int]]]
"""The address of a union of values, and for each of them its shapes in that union and its least depth."""


class Tables:
    """Appends records to `words`. What recurs, within a tool or between tools, is written once."""

    def __init__(self, words: array, *, ordered: bool) -> None:
        self.words, self._ordered = words, ordered
        self.widest_frame = Frame.SIZE
        self._unions: dict[tuple[Sequence[Value], bool], _Needs] = {}
        self._branches: dict[tuple[Any, ...], int] = {}
        self._unwritten: list[Callable[[], None]] = []  # a work list, since the graph may be deep or cyclic

    def add_tool(self, name: str, root: Value, raw: RawSyntax | None) -> tuple[list[int], list[Unenforced]]:
        """The tool's Member, and what was relaxed on the way. With `raw`, `root` has that syntax."""
        self._budget, self._raw, self._relaxed = Budget(name), raw, list[Unenforced]()
        self._raw_root = root.shapes if raw else []
        address, ((shapes, depth),) = self._union((root,), False)
        while self._unwritten:
            self._unwritten.pop()()
        return [address, shapes, depth, -1], list(dict.fromkeys(self._relaxed))

    def append(self, record: Sequence[int]) -> int:
        address = len(self.words)
        self.words.extend(record)
        return address

    def _union(self, values: tuple[Value, ...], is_raw: bool) -> _Needs:
        if (values, is_raw) not in self._unions:
            self._unions[values, is_raw] = self._write_union(values, is_raw)
        return self._unions[values, is_raw]

    def _write_union(self, values: tuple[Value, ...], is_raw: bool) -> _Needs:
        path = next((value.path for value in values if value.path), "")
        stand_ins = {shape: shape for value in values for shape in value.shapes}
        if len(values) > 1:
            self._budget.spend(len(stand_ins) // 4, path)
        while len(crowd := set(stand_ins.values())) > MAX_SHAPES:
            self._relax(stand_ins, {Counter(map(type, crowd)).most_common(1)[0][0]}, path, is_raw)
        try:
            record, bits = self._branches_of(stand_ins, is_raw, path)
        except TooManyStates:
            self._relax(stand_ins, {Text, Number}, path, is_raw)
            record, bits = self._branches_of(stand_ins, is_raw, path)

        needs = []
        for value in values:
            wanted = {stand_ins[shape] for shape in value.shapes}
            depth = min([getattr(shape, "depth", 0) for shape in wanted], default=0)
            needs.append((sum([bits[shape] for shape in wanted]), depth))
        return self.append(record), needs

    def _relax(self, stand_ins: dict[Shape, Shape], classes: set[type], path: str, is_raw: bool) -> None:
        for crowded in classes:
            if shapes := [shape for shape in stand_ins if type(shape) is crowded]:
                wider = cover(shapes, ANY_VALUE)
                if is_raw and self._raw and crowded in (Text, Number):
                    wider = self._raw.terminated(wider) or wider
                stand_ins.update(dict.fromkeys(shapes, wider))
        reason = "the alternatives that meet here are too many to follow at once, so their types stand in"
        self._relaxed.append(Unenforced(self._budget.tool, path, "anyOf", reason))

    def _branches_of(
        self, stand_ins: dict[Shape, Shape], is_raw: bool, path: str
    ) -> tuple[list[int], dict[Shape, int]]:
        """A Value record, and each shape's bit in it."""
        by_kind = defaultdict(list)
        for shape in dict.fromkeys(stand_ins.values()):
            kind = _KINDS[type(shape)]
            by_kind[Kind.STRING if is_raw and kind == Kind.BARE else kind].append(shape)
        record, bits = [0] * (Kind.COUNT * Branch.SIZE), dict[Shape, int]()
        for kind, shapes in by_kind.items():
            key = (is_raw and kind == Kind.STRING, *shapes)
            if key not in self._branches:
                is_scalar = kind in (Kind.STRING, Kind.BARE)
                self._branches[key] = (
                    self._scalars(shapes, is_raw) if is_scalar else self._group(shapes, path)
                )
            branch = self._branches[key], len(bits), (1 << len(shapes)) - 1
            record[kind * Branch.SIZE : (kind + 1) * Branch.SIZE] = branch
            for shape in shapes:
                bits[shape] = 1 << len(bits)
        return record, bits

    def _scalars(self, shapes: list[Any], is_raw: bool) -> int:
        words: dict[str, int] = {}
        tracks = []
        for index, shape in enumerate(shapes):
            if isinstance(shape, Text | Number):
                tracks.append((track_of(shape, "\n" * is_raw), 1 << index))
            else:
                for word in shape.values if isinstance(shape, Strings) else shape.spellings:
                    words[word] = words.get(word, 0) | 1 << index
        return self.append(value_lexeme(words, tuple(tracks)))

    def _group(self, shapes: list[Any], path: str) -> int:
        group = self.append([0] * (Group.SIZE + len(shapes) * Variant.SIZE))
        write = self._write_objects if isinstance(shapes[0], Object) else self._write_arrays
        self._unwritten.append(lambda: write(group, shapes, path))
        return group

    def _write_arrays(self, group: int, shapes: list[Array], path: str) -> None:
        slots = max(len(shape.prefix) for shape in shapes)
        items = [shape.prefix + [shape.rest] * (slots + 1 - len(shape.prefix)) for shape in shapes]
        self._budget.spend(slots * (len(shapes) - 1), path)
        members = []
        for column in zip(*items, strict=True):
            address, needs = self._union(column, False)
            members += [address, *(field for need in needs for field in (*need, -1))]
        counts = [(shape.min_items, shape.max_items) for shape in shapes]
        self._write_group(group, slots, members, counts, shapes)
        self.words[group + Group.COUNT_CAP] = max(self.words[group + Group.COUNT_CAP], slots)

    def _write_objects(self, group: int, shapes: list[Object], path: str) -> None:
        raw = self._raw if shapes[0] in self._raw_root else None
        keys = sorted({key for shape in shapes for key in shape.properties})
        slot_of = {key: slot for slot, key in enumerate(keys)}
        self._budget.spend(len(keys) * (len(shapes) - 1) // 4, path)
        unions = [self._union(tuple([_value_at(shape, key) for shape in shapes]), bool(raw)) for key in keys]
        unions.append(self._union(tuple([shape.extra for shape in shapes]), bool(raw)))

        ranks = [
            {key: rank for rank, key in enumerate(s.properties)} if self._ordered else {} for s in shapes
        ]
        members = []
        for key, (address, needs) in zip([*keys, None], unions, strict=True):
            members.append(address)
            for variant, (wanted, depth) in enumerate(needs):
                for dependent in shapes[variant].dependents.get(key, ()):  # type: ignore[arg-type]
                    depth = max(depth, unions[slot_of[dependent]][1][variant][1])
                members += wanted, depth, ranks[variant].get(key, -1)  # type: ignore[arg-type]
        counts = [(shape.min_properties, shape.max_properties) for shape in shapes]
        self._write_group(group, len(keys), members, counts, shapes)

        words, seen_words = self.words, len(keys) + 31 >> SET_SHIFT
        words[group + Group.KEYS] = self._keys(keys, shapes, raw, path)
        words[group + Group.SEEN_WORDS] = seen_words
        words[group + Group.ORDERED] = self._ordered
        words[group + Group.CLOSER] = slot_of[raw.closer] if raw else -1
        for variant, shape in enumerate(shapes):
            rules = group + Group.SIZE + variant * Variant.SIZE
            words[rules + Variant.REQUIRED] = self.append(
                bit_set([slot_of[k] for k in shape.required], seen_words)
            )
            pairs = [slot_of[k] for key, needed in shape.dependents.items() for n in needed for k in (key, n)]
            words[rules + Variant.DEPENDENCIES] = self.append(pairs)
            words[rules + Variant.DEPENDENCIES_END] = len(words)
        counted_keys = min(max(fewest for fewest, _ in counts), REMEMBERED_KEYS)
        self.widest_frame = max(self.widest_frame, Frame.SIZE + seen_words + counted_keys)

    def _keys(self, keys: list[str], shapes: list[Object], raw: RawSyntax | None, path: str) -> int:
        variants: dict[Text, int] = defaultdict(int)
        for variant, shape in enumerate(shapes):
            if shape.extra.shapes:
                variants[shape.extra_keys] |= 1 << variant
        tracks: Tracks = tuple(
            (track_of(text, raw.key_stops if raw else ""), bits) for text, bits in variants.items()
        )
        try:
            return self.append(leaf_lexeme(keys, tracks))
        except TooManyStates as error:
            raise self._budget.refusal(
                path, f"has key patterns that cannot be run together: {error}"
            ) from None

    def _write_group(
        self,
        group: int,
        slots: int,
        members: list[int],
        counts: list[tuple[int, int | None]],
        shapes: list[Any],
    ) -> None:
        words = self.words
        words[group + Group.SLOTS] = slots
        words[group + Group.MEMBERS] = self.append(members)
        words[group + Group.MEMBER_WORDS] = Member.SIZE + len(shapes) * Need.SIZE
        words[group + Group.COUNT_CAP] = max([max(fewest, most or 0) for fewest, most in counts])
        words[group + Group.CLOSER] = -1
        for variant, (fewest, most) in enumerate(counts):
            rules = group + Group.SIZE + variant * Variant.SIZE
            words[rules + Variant.MIN_COUNT] = fewest
            words[rules + Variant.MAX_COUNT] = UNBOUNDED if most is None else most
            words[rules + Variant.DEPTH] = shapes[variant].depth


def _value_at(shape: Object, key: str) -> Value:
    if key in shape.properties:
        return shape.properties[key]
    names = shape.extra_keys
    fits = names.min_length <= len(key) and (names.max_length is None or len(key) <= names.max_length)
    return shape.extra if shape.extra.shapes and fits and accepts(names.language, key) else NOTHING


def bit_set(members: Sequence[int], length: int) -> list[int]:
    words = [0] * length
    for member in members:
        words[member >> SET_SHIFT] |= 1 << (member & 31)
    return words
