"""From the normal form to the records of layout.py.

Where several object or array shapes are alive at once, a member's value is the union of what each of them
wants there, and each shape's Need picks its own part of that union.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from maskdecode.automata.dfa import Effort, TooManyStates
from maskdecode.automata.work import spend
from maskdecode.compiler.delimiters import Delimiters
from maskdecode.compiler.lexemes import leaf_lexeme, value_lexeme
from maskdecode.compiler.syntax import JSON, Syntax
from maskdecode.compiler.tracks import track_of
from maskdecode.schema.limits import Budget
from maskdecode.schema.normalise.key_classes import KeyClass, one_class, shared_classes
from maskdecode.schema.normalise.unions import value_at
from maskdecode.schema.scalars.numbers import MAX_MULTIPLE
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text, Unenforced, Value
from maskdecode_kernels.machine.layout import (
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
    Style,
    Variant,
    set_words,
)

_KINDS = {
    Strings: Kind.STRING,
    Text: Kind.STRING,
    Literals: Kind.BARE,
    Number: Kind.BARE,
    Object: Kind.OBJECT,
    Array: Kind.ARRAY,
}
_BLURRED_ITEMS = "the items of another alternative blur its own"

_Needs = tuple[int, list[tuple[int, int]]]
"""The address of a union of values, and for each of them its shapes in that union and its least depth."""

_StandIns = dict[Shape, Shape]
"""The shapes of a union, each with the one that the mask follows for it: itself, or a wider one."""


class Tables:
    """Appends one tool's records to `words`, which start at the address `origin`. None is written twice."""

    def __init__(self, tool: str, *, ordered: bool, origin: int = 0) -> None:
        self.words = array("q")
        self.links = array("i")  # the places in `words` that hold an address within them
        self.widest_frame = Frame.SIZE
        self._ordered, self._origin = ordered, origin
        self._budget, self._effort = Budget(tool), Effort()  # the second is of running automata side by side
        self._listed: set[Shape] = set()
        self._unions: dict[tuple[Sequence[Value], bool], _Needs] = {}
        self._branches: dict[tuple[Any, ...], int] = {}
        self._unwritten: list[Callable[[], None]] = []  # a work list, since the graph may be deep or cyclic

    def behind(self, tool: str) -> "Tables":
        """Tables that start where these end, and point to what these hold in place of writing it again."""
        tables = Tables(tool, ordered=self._ordered, origin=self._origin + len(self.words))
        tables._unions, tables._branches = self._unions.copy(), self._branches.copy()
        return tables

    def add_value(self, root: Value, syntax: Syntax = JSON) -> list[Unenforced]:
        """Write `root`, which `syntax` has rewritten, and then a Member for it. Returns what was relaxed."""
        self._syntax, self._root = syntax, root
        self._relaxed: list[Unenforced] = []
        address, ((shapes, depth),) = self._union((root,), False, "")
        while self._unwritten:
            write = self._unwritten.pop()
            write()
        self._append_linked([address, shapes, depth, -1], Member.SIZE + Need.SIZE)
        return list(dict.fromkeys(self._relaxed))

    def append(self, record: Sequence[int]) -> int:
        address = self._origin + len(self.words)
        self.words.extend(record)
        if len(record) > 64:
            spend(len(record) // 8)  # for its memory
        return address

    def _append_linked(self, records: Sequence[int], size: int) -> int:
        """Records of `size` words, each of which starts with an address: Members, or Branches."""
        start, origin = len(self.words), self._origin
        self.links.extend([start + at for at in range(0, len(records), size) if records[at] >= origin])
        return self.append(records)

    def _link(self, place: int, record: Sequence[int]) -> None:
        """Append `record`, and keep its address in `words[place]`."""
        self.links.append(place)
        self.words[place] = self.append(record)

    def _union(self, values: tuple[Value, ...], is_raw: bool, path: str) -> _Needs:
        """`path` is that of the alternatives that want these values."""
        if (values, is_raw) not in self._unions:
            wanted = {value for value in values if value.shapes}
            if len(values) > 1:
                self._budget.spend(2 + (len(values) + sum(len(value.shapes) for value in wanted)) // 4, path)
            if len(wanted) == 1:
                path = wanted.pop().path
            self._unions[values, is_raw] = self._write_union(values, is_raw, path)
        return self._unions[values, is_raw]

    def _write_union(self, values: tuple[Value, ...], is_raw: bool, path: str) -> _Needs:
        stand_ins = {shape: shape for value in values for shape in value.shapes}
        if len(stand_ins) > 1:
            self._fit_registers(stand_ins, is_raw, path)
        by_kind = defaultdict(list)
        for shape in stand_ins:
            kind = _KINDS[type(shape)]
            by_kind[Kind.STRING if is_raw and kind == Kind.BARE else kind].append(shape)

        record = [0] * (Kind.COUNT * Branch.SIZE)
        bits: dict[Shape, int] = {}
        for kind, shapes in by_kind.items():
            try:
                address, followed = self._branch(shapes, stand_ins, is_raw, path, self._effort)
            except TooManyStates as error:
                for crowded in (Text, Number):
                    self._cover([shape for shape in shapes if type(shape) is crowded], stand_ins, is_raw)
                self._report(path, "anyOf", f"where alternatives meet, {error}, so their types stand in")
                address, followed = self._branch(shapes, stand_ins, is_raw, path, None)
            branch = address, len(bits), (1 << len(followed)) - 1
            record[kind * Branch.SIZE : (kind + 1) * Branch.SIZE] = branch
            for shape in followed:
                bits[shape] = 1 << len(bits)

        needs = []
        for value in values:
            wanted = {stand_ins[shape] for shape in value.shapes}
            depth = min([getattr(shape, "depth", 0) for shape in wanted], default=0)
            needs.append((sum([bits[shape] for shape in wanted]), depth))
        return self._append_linked(record, Branch.SIZE), needs

    def _fit_registers(self, stand_ins: _StandIns, is_raw: bool, path: str) -> None:
        """One register holds a bit for each shape, and one the remainder for all their multiples."""
        while len(crowd := dict.fromkeys(stand_ins.values())) > MAX_SHAPES:
            ((crowded, _),) = Counter(map(type, crowd)).most_common(1)  # over ten shapes, which become one
            self._cover([shape for shape in stand_ins if type(shape) is crowded], stand_ins, is_raw)
            self._report(path, "anyOf", f"over {MAX_SHAPES} alternatives meet, so their types stand in")
        modulus = 1
        for shape, followed in stand_ins.items():
            if not isinstance(followed, Number):
                continue
            if (common := math.lcm(modulus, followed.multiple_of)) <= MAX_MULTIPLE:
                modulus = common
            else:
                stand_ins[shape] = Number(followed.language)
                reason = f"its alternatives have no common multiple up to {MAX_MULTIPLE:,}"
                self._report(path, "multipleOf", reason)

    def _cover(self, shapes: list[Shape], stand_ins: _StandIns, is_raw: bool) -> None:
        if shapes:
            stand_ins.update(dict.fromkeys(shapes, self._syntax.cover(shapes, is_raw)))

    def _report(self, path: str, keyword: str, reason: str) -> None:
        self._relaxed.append(Unenforced(self._budget.tool, path, keyword, reason))

    def _branch(
        self, shapes: list[Shape], stand_ins: _StandIns, is_raw: bool, path: str, effort: Effort | None
    ) -> tuple[int, list[Shape]]:
        """The Lexeme or Group for shapes of one kind, and their stand-ins in the order of its bits."""
        followed = list(dict.fromkeys([stand_ins[shape] for shape in shapes]))
        is_scalar = not isinstance(followed[0], Array | Object)
        key = (is_raw and is_scalar, *followed)
        if key not in self._branches:
            if is_scalar:
                self._branches[key] = self._scalars(followed, is_raw, path, effort)
            else:
                self._branches[key] = self._group(followed, path)
        return self._branches[key], followed

    def _scalars(self, shapes: list[Any], is_raw: bool, path: str, effort: Effort | None) -> int:
        words: dict[str, int] = {}
        tracks = []
        for index, shape in enumerate(shapes):
            if isinstance(shape, Text | Number):
                tracks.append((track_of(shape, self._syntax.top.stops if is_raw else ""), 1 << index))
            else:
                listed = shape.values if isinstance(shape, Strings) else shape.spellings
                if shape in self._listed:  # an enum is written again beside each of its rivals
                    self._budget.spend(2 * len(listed), path)
                self._listed.add(shape)
                shared = {word: words[word] | (1 << index) for word in words.keys() & listed} if words else {}
                words |= dict.fromkeys(listed, 1 << index)
                words |= shared
        return self.append(value_lexeme(words, tuple(tracks), effort))

    def _group(self, shapes: list[Any], path: str) -> int:
        self._budget.spend(4 * (len(shapes) - 1), path)  # recursive unions can meet in every combination
        group = len(self.words)
        write = self._write_objects if isinstance(shapes[0], Object) else self._write_arrays
        self._unwritten.append(lambda: write(group, shapes, path))
        return self.append([0] * (Group.SIZE + len(shapes) * Variant.SIZE))

    def _write_arrays(self, group: int, shapes: list[Array], path: str) -> None:
        """Here and below, `group` is an index into `words`."""
        slots = max(len(shape.prefix) for shape in shapes)
        self._budget.spend(slots * (len(shapes) - 1) // 16, path)
        items = [shape.prefix + [shape.rest] * (slots + 1 - len(shape.prefix)) for shape in shapes]
        members, style = [], self._syntax.nested.style
        for column in zip(*items, strict=True):
            address, needs = self._union(column, bool(style & Style.RAW_SCALARS), path)
            members.append(address)
            for shape, (wanted, depth) in zip(shapes, needs, strict=True):
                keeps_apart = shape.unique and not slots and wanted.bit_count() == len(shape.rest.shapes)
                if shape.unique and not keeps_apart and shape.rest.shapes:
                    self._report(path, "uniqueItems", _BLURRED_ITEMS)
                members += wanted, depth, Need.ONCE if keeps_apart else -1
        counts = [(shape.min_items, shape.max_items) for shape in shapes]
        self._write_group(group, slots, members, counts, shapes)
        self._write_style(group, style, ",", "]")
        self.words[group + Group.COUNT_CAP] = max(self.words[group + Group.COUNT_CAP], slots)
        if any(shape.distinct for shape in shapes):
            if len(shapes) > 1:
                self._report(path, "uniqueItems", _BLURRED_ITEMS)
            elif style & Style.RAW_SCALARS:
                self._report(path, "uniqueItems", "items that are written as raw text are not remembered")
            else:
                self.words[group + Group.DISTINCT] = True
        if any(shape.unique for shape in shapes):
            self.words[group + Group.SEEN_WORDS] = 1
            self.widest_frame = max(self.widest_frame, Frame.SIZE + 1)
            for variant in range(len(shapes)):
                self._link(group + Group.SIZE + variant * Variant.SIZE + Variant.REQUIRED, [0])

    def _write_objects(self, group: int, shapes: list[Object], path: str) -> None:
        delimiters = self._syntax.top if shapes[0] in self._root.shapes else self._syntax.nested
        keys = sorted({key for shape in shapes for key in shape.properties})
        slot_of = {key: slot for slot, key in enumerate(keys)}
        self._budget.spend(len(keys) * (len(shapes) - 1) // 16, path)
        columns = [[value_at(shape, key) for shape in shapes] for key in keys]
        lexeme, classes = self._keys(keys, shapes, delimiters, path)
        columns += [[value for _, value in found] for found in classes]
        is_raw = bool(delimiters.style & Style.RAW_SCALARS)
        unions = [self._union(tuple(column), is_raw, path) for column in columns]

        ranks = [
            {key: rank for rank, key in enumerate(s.properties)} if self._ordered else {} for s in shapes
        ]
        members = []
        for key, (address, needs) in zip([*keys, *[None] * len(classes)], unions, strict=True):
            members.append(address)
            for variant, (wanted, depth) in enumerate(needs):
                for dependent in shapes[variant].dependents.get(key, ()):  # type: ignore[arg-type]
                    _, its_needs = unions[slot_of[dependent]]
                    _, its_depth = its_needs[variant]
                    depth = max(depth, its_depth)
                members += wanted, depth, ranks[variant].get(key, -1)  # type: ignore[arg-type]
        counts = [(shape.min_properties, shape.max_properties) for shape in shapes]
        self._write_group(group, len(keys), members, counts, shapes)

        words, seen_words = self.words, set_words(len(keys))
        self._link(group + Group.KEYS, lexeme)
        words[group + Group.KEY_CLASSES] = len(classes)
        words[group + Group.VARIANTS] = len(shapes)
        words[group + Group.SEEN_WORDS] = seen_words
        words[group + Group.ORDERED] = self._ordered
        words[group + Group.CLOSER] = slot_of[delimiters.closer] if delimiters.closer else -1
        self._write_style(group, delimiters.style, delimiters.comma, delimiters.bracket)
        for variant, shape in enumerate(shapes):
            rules = group + Group.SIZE + variant * Variant.SIZE
            self._link(rules + Variant.REQUIRED, bit_set([slot_of[k] for k in shape.required], seen_words))
            pairs = [slot_of[k] for key, needed in shape.dependents.items() for n in needed for k in (key, n)]
            if pairs:
                self._link(rules + Variant.DEPENDENCIES, pairs)
                self._link(rules + Variant.DEPENDENCIES_END, ())
        counted_keys = min(max(fewest for fewest, _ in counts), REMEMBERED_KEYS)
        self.widest_frame = max(self.widest_frame, Frame.SIZE + seen_words + counted_keys)

    def _keys(
        self, keys: list[str], shapes: list[Object], delimiters: Delimiters, path: str
    ) -> tuple[array, list[KeyClass]]:
        """The Lexeme of the declared `keys` and of all others, and the classes that it sorts those into."""

        def lexeme(classes: list[KeyClass], effort: Effort | None) -> array:
            bits: dict[Text, int] = defaultdict(int)
            for bit, (text, _) in enumerate(chain.from_iterable(classes)):
                if text:
                    bits[text] |= 1 << bit
            tracks = tuple((track_of(text, ""), found) for text, found in bits.items())
            return leaf_lexeme(keys, tracks, effort)

        try:
            classes = shared_classes(shapes)
            return lexeme(classes, self._effort), classes
        except TooManyStates as error:
            keyword = "patternProperties" if any(len(s.extras) > 1 for s in shapes) else "propertyNames"
            self._report(path, keyword, f"with the keys beside it, {error}")
            classes = [one_class(shapes, delimiters.any_key)]
            return lexeme(classes, None), classes

    def _write_style(self, group: int, style: int, comma: str, bracket: str) -> None:
        self.words[group + Group.STYLE] = style
        self.words[group + Group.COMMA], self.words[group + Group.BRACKET] = ord(comma), ord(bracket)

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
        words[group + Group.MEMBER_WORDS] = member_words = Member.SIZE + len(shapes) * Need.SIZE
        words[group + Group.MEMBERS] = self._append_linked(members, member_words)
        self.links.append(group + Group.MEMBERS)
        words[group + Group.COUNT_CAP] = max([max(fewest, most or 0) for fewest, most in counts])
        words[group + Group.CLOSER] = -1
        for variant, (fewest, most) in enumerate(counts):
            rules = group + Group.SIZE + variant * Variant.SIZE
            words[rules + Variant.MIN_COUNT] = fewest
            words[rules + Variant.MAX_COUNT] = UNBOUNDED if most is None else most
            words[rules + Variant.DEPTH] = shapes[variant].depth


def bit_set(members: Sequence[int], length: int) -> list[int]:
    words = [0] * length
    for member in members:
        words[member >> SET_SHIFT] |= 1 << (member & 31)
    return words
