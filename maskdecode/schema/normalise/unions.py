"""Keeps the union of shapes in a value small: exactly where it can, and by widening where it must."""

from collections.abc import Callable, Hashable, Iterable
from functools import reduce

from maskdecode.automata.dfa import ANY_TEXT, TooManyStates
from maskdecode.automata.nfa import unite
from maskdecode.schema.limits import Budget
from maskdecode.schema.normalise.pruning import NOTHING
from maskdecode.schema.scalars.admitted import admits
from maskdecode.schema.scalars.lengths import text_shape
from maskdecode.schema.scalars.numbers import number_shape
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text, Value
from maskdecode_kernels.machine.layout import MAX_SHAPES

_ANY_STRING = Text()


def simplify(shapes: list[Shape]) -> list[Shape]:
    """The same union, with listed values gathered and repeated or covered shapes left out."""
    if len(shapes) < 2:
        return shapes
    distinct = list({_structure(shape): shape for shape in shapes}.values())
    spellings = frozenset().union(*(shape.spellings for shape in distinct if isinstance(shape, Literals)))
    words = frozenset().union(*(shape.values for shape in distinct if isinstance(shape, Strings)))
    kept: list[Shape] = [shape for shape in distinct if not isinstance(shape, Literals | Strings)]
    if _ANY_STRING in kept:
        kept = [shape for shape in kept if not isinstance(shape, Text) or shape == _ANY_STRING]
    elif words:
        kept.append(Strings(words))
    if spellings:
        kept.append(Literals(spellings))
    return kept


def _structure(shape: Shape) -> Hashable:
    if isinstance(shape, Array):
        return tuple(shape.prefix), shape.rest, shape.min_items, shape.max_items, shape.unique, shape.distinct
    if isinstance(shape, Object):
        keys = tuple(shape.properties.items()), tuple(shape.extras.items()), shape.required
        return keys, tuple(shape.dependents.items()), shape.min_properties, shape.max_properties
    return shape


def value_at(shape: Object, key: str) -> Value:
    """What `shape` wants under a key that another alternative may have declared."""
    if key in shape.properties:
        return shape.properties[key]
    return next((value for keys, value in shape.extras.items() if admits(keys, key)), NOTHING)


def cover(shapes: list, anything: Value) -> Shape:
    """One shape that admits all of `shapes`, which are of one class, and perhaps much more."""
    match shapes[0]:
        case Literals() | Strings():
            return simplify(shapes)[0]
        case Object():
            return Object({}, {_ANY_STRING: anything})
        case Array():
            return Array([], anything)
        case Number():
            return next(shape for shape in anything.shapes if isinstance(shape, Number))
    return _ANY_STRING


class Widener:
    """Merges satisfiable shapes, like with like, into fewer that admit all they did and a little more."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._unions: dict[frozenset[Value], Value] = {}

    def fit(self, value: Value) -> None:
        """Leaves `value` with MAX_SHAPES. The new values below it may have too many in their turn."""
        groups = [[shape] for shape in sorted(value.shapes, key=_likeness)]
        while len(groups) > MAX_SHAPES:
            groups = _pair_up(groups, len(groups) - MAX_SHAPES)
        value.shapes = [group[0] if len(group) == 1 else self._merge(group, value.path) for group in groups]

    def _merge(self, group: list, path: str) -> Shape:
        merge: dict[type, Callable[[list, str], Shape | None]] = {
            Object: self._merge_objects,
            Array: self._merge_arrays,
            Text: lambda texts, _: _merge_texts(texts),
            Number: lambda *_: number_shape(integer=False, lower=None, upper=None),
        }
        return merge[type(group[0])](group, path) or group[0]

    def _merge_objects(self, group: list[Object], path: str) -> Object:
        keys = dict.fromkeys(key for shape in group for key in shape.properties)
        self._budget.spend(len(keys) * len(group) // 10, path)
        classes = {keys for shape in group for keys in shape.extras}
        extra = self._union((value for shape in group for value in shape.extras.values()), path)
        return Object(
            {key: self._union((value_at(shape, key) for shape in group), path) for key in keys},
            {classes.pop() if len(classes) == 1 else _ANY_STRING: extra} if extra.shapes else {},
            frozenset.intersection(*(shape.required for shape in group)),
            min_properties=min(shape.min_properties for shape in group),
            max_properties=_loosest(shape.max_properties for shape in group),
        )

    def _merge_arrays(self, group: list[Array], path: str) -> Array:
        length = max(len(shape.prefix) for shape in group)
        rows = [shape.prefix + [shape.rest] * (length + 1 - len(shape.prefix)) for shape in group]
        *prefix, rest = (self._union(column, path) for column in zip(*rows, strict=True))
        fewest = min(shape.min_items for shape in group)
        return Array(prefix, rest, fewest, _loosest(shape.max_items for shape in group))

    def _union(self, values: Iterable[Value], path: str) -> Value:
        members = list(dict.fromkeys(value for value in values if value.shapes))
        if len(members) < 2:
            return members[0] if members else NOTHING
        key = frozenset(members)
        if key not in self._unions:
            shapes = [shape for value in members for shape in value.shapes]
            self._budget.spend(len(shapes), path)
            self._unions[key] = Value(simplify(shapes), path)
        return self._unions[key]


def _likeness(shape: Shape) -> tuple[str, list[str]]:
    return type(shape).__name__, sorted(shape.properties) if isinstance(shape, Object) else []


def _pair_up(groups: list[list[Shape]], surplus: int) -> list[list[Shape]]:
    """Joins up to `surplus` pairs of neighbours of one kind."""
    joined: list[list[Shape]] = []
    single = False
    for group in groups:
        if single and surplus and type(joined[-1][0]) is type(group[0]):
            joined[-1] = joined[-1] + group
            single, surplus = False, surplus - 1
        else:
            joined.append(group)
            single = True
    return joined


def _merge_texts(group: list[Text]) -> Text | None:
    lengths = min(text.min_length for text in group), _loosest(text.max_length for text in group)
    try:
        return text_shape(reduce(unite, [text.language for text in group]), *lengths)
    except TooManyStates:
        return text_shape(ANY_TEXT, *lengths)


def _loosest(maxima: Iterable[int | None]) -> int | None:
    known = set(maxima)
    return None if None in known else max(most for most in known if most is not None)
