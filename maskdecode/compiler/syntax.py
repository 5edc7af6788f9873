"""Arguments that are not JSON, as a rewriting of the normal form: keys and scalars get their delimiters.

The machine then reads them as it reads JSON's, less quotes and escapes. A Group's Style tells it which do.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import filterfalse

from maskdecode.automata.dfa import ANY_TEXT, TooManyStates
from maskdecode.automata.work import SPARED, has_spent, metered
from maskdecode.compiler.delimiters import Delimiters, keyword_delimiters, xml_delimiters
from maskdecode.formats import Format, KeywordArguments, XmlArguments
from maskdecode.schema.normalise.builder import any_value
from maskdecode.schema.normalise.key_classes import KeyClass, one_class
from maskdecode.schema.normalise.objects import few_words
from maskdecode.schema.normalise.pruning import NOTHING, prune
from maskdecode.schema.normalise.unions import cover, value_at
from maskdecode.schema.shapes import Array, Number, Object, Shape, Strings, Text, Unenforced, Value
from maskdecode_kernels.machine.layout import MAX_DEPTH, Style

_TOO_LARGE = "with the format's tags around it, its automaton is too large"
_BLURRED = "a key takes any text in one alternative and JSON in another, which XML cannot tell apart"
_NEVER_OFFERED = "a key or value that it needs cannot be written in the format, so the tool is never offered"

_ENCLOSING_SHARE = 0.6  # of a tool's work: past it, no more tags are put around patterns

_Report = Callable[[str, str], None]
"""Takes a keyword that was relaxed, and the reason."""


class Syntax:
    """`top` delimits a tool's own arguments, and `nested` the members of arrays and objects within them."""

    def __init__(self, top: Delimiters, nested: Delimiters) -> None:
        self.top, self.nested = top, nested

    def rewrite(self, tool: str, root: Value) -> tuple[Value, list[Unenforced]]:
        """The arguments that can be written, and what was relaxed or lost to write them."""
        return _Rewriting(self, tool).run(root) if self.top.style & Style.RAW_KEYS else (root, [])

    def cover(self, shapes: list[Shape], is_raw: bool) -> Shape:
        """One rewritten shape that admits all of these."""
        wider = cover(shapes, any_value() if isinstance(shapes[0], Number) else self._anything)
        if isinstance(wider, Object):
            return replace(wider, extras={self.nested.any_key: self._anything})
        return (self.top.scalar(wider) or wider) if is_raw and isinstance(wider, Text | Number) else wider

    @cached_property
    @metered()
    def _anything(self) -> Value:
        return _Rewriting(self, "").nested_value(any_value()) if self.nested.is_respelled else any_value()


JSON = Syntax(Delimiters(), Delimiters())


def syntax_of(format: Format, missing_bytes: bytes) -> Syntax:
    """`missing_bytes` are those that the vocabulary has no token for."""
    return _syntax(format.xml or format.keywords, Style.COMPACT if format.compact else 0, missing_bytes)


@lru_cache(maxsize=32)
def _syntax(arguments: XmlArguments | KeywordArguments | None, spacing: int, missing_bytes: bytes) -> Syntax:
    if isinstance(arguments, XmlArguments):
        nested = Delimiters(spacing | (Style.PYTHON if arguments.python else 0))
        return Syntax(xml_delimiters(arguments, spacing, missing_bytes), nested)
    if arguments:
        top = keyword_delimiters(arguments, spacing, missing_bytes)
        if arguments.nested:
            return Syntax(top, replace(top, comma=",", bracket="}"))
        return Syntax(top, Delimiters(spacing | Style.PYTHON))
    return Syntax(Delimiters(spacing), Delimiters(spacing)) if spacing else JSON


class _Rewriting:
    """Copies one tool's graph, as far as it is spelled otherwise than in JSON."""

    def __init__(self, syntax: Syntax, tool: str) -> None:
        self._top, self._nested, self._tool = syntax.top, syntax.nested, tool
        self._gaps: list[Unenforced] = []
        self._open_object: str | None = None  # the path of one with undeclared keys that cannot be written
        self._copies: dict[tuple[Value, bool], Value] = {}
        self._containers: dict[Shape, Shape] = {}
        self._unwritten: list[tuple[Value, Value]] = []  # a work list, since the graph may be deep or cyclic
        self._blurred: set[Value] = set()
        self._has_one_form = False  # of arguments. Then the loss of a required key is that of the tool.

    def run(self, root: Value) -> tuple[Value, list[Unenforced]]:
        objects = [shape for shape in root.shapes if isinstance(shape, Object)]
        self._has_one_form = len(objects) == 1
        if self._top.blurs_types and len(objects) > 1 and (blurred := _beside_free_text(objects)):
            self._blurred = blurred
            self._reporter("")("anyOf", _BLURRED)
        rewritten = Value([self._object(shape, "", is_top=True) for shape in objects])
        self._finish(rewritten)
        for (_, is_top), value in self._copies.items():
            if is_top:
                value.shapes += self._top.openers(value.shapes)

        if root.shapes and not rewritten.shapes:
            self._reporter("")("schema", _NEVER_OFFERED)
        elif self._open_object is not None and all(gap.keyword != "propertyNames" for gap in self._gaps):
            self._reporter(self._open_object)("propertyNames", self._top.key_limit)
        return rewritten, list(dict.fromkeys(self._gaps))

    def nested_value(self, value: Value) -> Value:
        copy = self._value(value, is_top=False)
        self._finish(Value([]))
        return copy

    def _finish(self, root: Value) -> None:
        while self._unwritten:
            original, copy = self._unwritten.pop()
            copy.shapes += [self._container(s, original.path) for s in original.shapes if _is_container(s)]
        if self._nested.is_respelled:
            prune([root, *(copy for copy in self._copies.values() if copy is not NOTHING)])
        else:
            prune([root])

    def _reporter(self, path: str) -> _Report:
        return lambda keyword, reason: self._gaps.append(Unenforced(self._tool, path, keyword, reason))

    def _value(self, value: Value, *, is_top: bool) -> Value:
        if (value, is_top) not in self._copies:
            delimiters = self._top if is_top else self._nested
            shapes = value.shapes
            # Any JSON is a raw string too, so beside a free string nothing else can be told apart.
            if delimiters.blurs_types and (Text() in shapes or value in self._blurred):
                shapes = [Text()]
            written = [self._scalar(delimiters, s, value.path) for s in shapes if not _is_container(s)]
            copy = Value([shape for shape in written if shape], value.path)
            containers = [s for s in shapes if isinstance(s, Array | Object) and s.depth < MAX_DEPTH]
            if self._nested.is_respelled and containers:
                self._unwritten.append((value, copy))
            else:
                copy.shapes += containers
            self._copies[value, is_top] = copy if copy.shapes or containers else NOTHING
        return self._copies[value, is_top]

    def _scalar(self, delimiters: Delimiters, shape: Shape, path: str) -> Shape | None:
        report = self._reporter(path)
        if isinstance(shape, Text):
            text = _relaxing(delimiters.text, shape, report)
            if text is None:
                report("pattern", "the format can write no string that fits, so none is offered")
            return text
        if isinstance(shape, Strings) and (lost := sorted(filterfalse(delimiters.fits, shape.values))):
            cause = "tokenizer cannot spell" if delimiters.lacks_a_byte_of(lost[0]) else "format cannot write"
            others = f", nor are {len(lost) - 1:,} more" if lost[1:] else ""
            report("enum", f"the {cause} {lost[0]!r:.60}, so that value is never offered{others}")
        written = delimiters.scalar(shape)
        if (
            isinstance(shape, Number)
            and isinstance(written, Number)
            and written.multiple_of < shape.multiple_of
        ):
            report("multipleOf", "the format's tags hold digits")
        return written

    def _container(self, shape: Shape, path: str) -> Shape:
        if shape not in self._containers:
            if isinstance(shape, Array):
                self._containers[shape] = self._array(shape)
            elif isinstance(shape, Object):
                self._containers[shape] = self._object(shape, path, is_top=False)
        return self._containers[shape]

    def _array(self, shape: Array) -> Array:
        *prefix, rest = (self._value(item, is_top=False) for item in (*shape.prefix, shape.rest))
        most = shape.max_items
        if shape.unique and most is not None:
            lost = sum(not _is_container(item) for item in shape.rest.shapes) - len(rest.shapes)
            most = min(most, len(shape.rest.shapes) - max(lost, 0))
        return replace(shape, prefix=prefix, rest=rest, max_items=most)

    def _object(self, shape: Object, path: str, *, is_top: bool) -> Object:
        delimiters = self._top if is_top else self._nested
        report = self._reporter(path)
        spelled, properties = {}, {}
        for number, (key, value) in enumerate(shape.properties.items()):
            written = delimiters.key(key)
            loses_tool = is_top and self._has_one_form and key in shape.required
            if written is None and value.shapes and not loses_tool:
                report("properties", f"the format cannot write the key {key!r:.60}, so it is never offered")
            # A key that cannot be written keeps a slot, under a name that starts no other.
            spelled[key] = f"\0{number}\0" if written is None else written
            properties[spelled[key]] = NOTHING if written is None else self._value(value, is_top=is_top)
        extras = {}
        for keys, value in self._key_classes(delimiters, shape, report):
            if not keys:
                continue
            copy = self._value(value, is_top=is_top)
            if (words := few_words(keys, len(shape.properties))) is None:
                extras[keys] = copy
            else:
                properties |= {word: copy for word in words if word not in properties}
        if self._open_object is None and any(map(delimiters.loses_keys, shape.extras)):
            self._open_object = path
        if delimiters.closer:
            properties[delimiters.closer] = NOTHING
        return replace(
            shape,
            properties=properties,
            extras=extras,
            required=frozenset(map(spelled.__getitem__, shape.required)),
            dependents={
                spelled[key]: frozenset(map(spelled.__getitem__, needed))
                for key, needed in shape.dependents.items()
            },
        )

    @staticmethod
    def _key_classes(delimiters: Delimiters, shape: Object, report: _Report) -> KeyClass:
        if len(shape.extras) < 2:
            return [
                (_relaxing(delimiters.keys, keys, lambda _, why: report("propertyNames", why)), value)
                for keys, value in shape.extras.items()
            ]
        try:
            return [(delimiters.keys(keys), value) for keys, value in shape.extras.items()]
        except TooManyStates:  # a class that was widened alone would take in keys of the others
            report("patternProperties", _TOO_LARGE)
            return one_class([shape], delimiters.any_key)


def _is_container(shape: Shape) -> bool:
    return isinstance(shape, Array | Object)


def _beside_free_text(objects: list[Object]) -> set[Value]:
    """The values that must become free text, since their `{` or `[` would rule out a rival's free text."""
    keys = {key for shape in objects for key in shape.properties}
    columns = [{value_at(shape, key) for shape in objects} for key in keys]
    columns.append({value for shape in objects for value in shape.extras.values()})
    values = set().union(*columns)
    free = {value for value in values if Text() in value.shapes}
    nested = {value for value in values - free if any(map(_is_container, value.shapes))}
    while found := {value for column in columns if column & free for value in column & nested} - free:
        free |= found
    return free & nested


def _relaxing(enclose: Callable[[Text], Text | None], text: Text, report: _Report) -> Text | None:
    """Tags multiply the states of a pattern, and of lengths that are closer together than a tag is long."""
    if text != Text() and has_spent(_ENCLOSING_SHARE):
        if text.language is not ANY_TEXT:
            report("pattern", SPARED)
        if text.min_length:
            report("minLength", SPARED)
        return enclose(Text(max_length=text.max_length))
    any_length, any_language = replace(text, min_length=0), replace(text, language=ANY_TEXT)
    for keyword, wider in [("", text), ("minLength", any_length), ("pattern", any_language)]:
        with suppress(TooManyStates):
            enclosed = enclose(wider)
            if keyword:
                report(keyword, _TOO_LARGE)
            return enclosed
    report("minLength", _TOO_LARGE)
    report("pattern", _TOO_LARGE)
    return enclose(Text(max_length=text.max_length))
