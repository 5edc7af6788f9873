"""The oracle's grammar of arguments, read straight from a JSON Schema. See `oracle.py`.

A stack is a tuple of what must still come: a symbol, a set of symbols, or a rule `(function, *arguments)`.
A rule sees the next symbol, without consuming it, and yields the stacks that it may stand for.
"""

import json
import re
from decimal import Decimal
from functools import cache, cached_property
from typing import NamedTuple

MAX_DEPTH, MAX_SPACING = 64, 16


class Syntax(NamedTuple):
    """How the members of an object or array are written. With no fields given, as in JSON."""

    python: bool = False  # strings may be Python's as well
    key: tuple | None = None  # a bare key: what opens it, what closes it, and the bytes that it cannot hold
    string: tuple | None = None  # a raw string: what opens it, and what closes it
    never: tuple = ()  # what else a raw string cannot hold
    end: bytes = b"}"
    element: bytes | None = None  # the tag that closes a value, where each is an element
    label: bytes = b""  # before an element's value that is no string
    misplaced: tuple = ()  # the ways in which a free string's closing tag may run into the next tag
    inner: "Syntax | None" = None  # None: the same at every depth


JSON = Syntax()


def advance(stack, symbol):
    """Every stack that may be left once `symbol` is read."""
    if not stack:
        return
    head, rest = stack[0], stack[1:]
    if isinstance(head, tuple):
        for replacement in head[0](symbol, *head[1:]):
            yield from advance((*replacement, *rest), symbol)
    elif symbol == head or (isinstance(head, frozenset) and symbol in head):
        yield rest


def either(symbol, *stacks):
    return stacks


def span(first, last):
    return frozenset(range(first, last + 1))


def repeated(symbol, symbols, most=None):
    yield ()
    if most != 0 and symbol in symbols:
        yield (symbol, (repeated, symbols, most and most - 1))


def layout(room):
    """The whitespace between two of JSON's tokens."""
    indent = (repeated, frozenset(b" \t"), MAX_SPACING + 4 * (MAX_DEPTH - room))
    return (either, (), (*b" ",), (*b"\n", indent), (*b" \n", indent))


def unfinished_tag(text, tags):
    """The longest end of `text` that begins one of `tags`."""
    ends = (text[at:] for at in range(len(text)))
    return next((end for end in ends if any(tag.startswith(end) for tag in tags)), b"")


SPACE = (either, (), (*b" ",))
GAP = (repeated, frozenset(b" \n"), MAX_SPACING)
QUOTE = ord('"')
HEX = frozenset(b"0123456789abcdefABCDEF")
TAIL = span(0x80, 0xBF)
BEYOND_ASCII = (  # the table of well-formed sequences in RFC 3629
    (span(0xC2, 0xDF), TAIL),
    (0xE0, span(0xA0, 0xBF), TAIL),
    (span(0xE1, 0xEF) - {0xED}, TAIL, TAIL),
    (0xED, span(0x80, 0x9F), TAIL),
    (0xF0, span(0x90, 0xBF), TAIL, TAIL),
    (span(0xF1, 0xF3), TAIL, TAIL, TAIL),
    (0xF4, span(0x80, 0x8F), TAIL, TAIL),
)
D, HIGH, LOW = frozenset(b"dD"), frozenset(b"89abAB"), frozenset(b"cdefCDEF")
BEYOND_PLAIN = (
    *BEYOND_ASCII,
    (*b"\\", frozenset(b'"\\/bfnrt')),
    (*b"\\u", HEX - D, HEX, HEX, HEX),
    (*b"\\u", D, frozenset(b"01234567"), HEX, HEX),
    (*b"\\u", D, HIGH, HEX, HEX, *b"\\u", D, LOW, HEX, HEX),
)
ONLY_PYTHON = (
    b"\\'",
    (*b"\\x", HEX, HEX),
    (*b"\\U000", HEX - {ord("0")}, HEX, HEX, HEX, HEX),
    (*b"\\U0010", HEX, HEX, HEX, HEX),
)


class Schema:
    """One place in a tool's schema. A keyword that the oracle does not know is an error."""

    KEYWORDS = frozenset(
        """type enum const nullable anyOf $ref $defs properties required additionalProperties minProperties
        maxProperties items prefixItems minItems maxItems minLength maxLength minimum maximum
        title description default $schema""".split()  # noqa: SIM905
    )

    def __init__(self, source, root=None, *, undeclared_keys="forbid", key_order="any"):
        self.source = {} if source is True else {"type": []} if source is False else source
        if unknown := self.source.keys() - self.KEYWORDS:
            raise NotImplementedError(f"the oracle does not know {sorted(unknown)}")
        self.root = root or self
        self.undeclared_keys, self.key_order = undeclared_keys, key_order
        self.get = self.source.get
        self.fits, self.member, self.item = cache(self._fits), cache(self._member), cache(self._item)
        self._places = {}

    def at(self, source):
        key = json.dumps(source)
        if key not in self.root._places:
            self.root._places[key] = Schema(source, self.root)
        return self.root._places[key]

    @cached_property
    def alternatives(self):
        """(type, schema) pairs. The type is "listed" where `enum` or `const` gives the values."""
        beside = {key: value for key, value in self.source.items() if key not in ("anyOf", "$ref")}
        if "$ref" in self.source:
            target = self.root.source
            for part in self.source["$ref"].split("/")[1:]:
                target = target[part]
            return self.at(target | beside).alternatives
        if "anyOf" in self.source:
            return [pair for branch in self.source["anyOf"] for pair in self.at(beside | branch).alternatives]
        if "enum" in self.source or "const" in self.source:
            return [("listed", self)]
        types = self.get("type", ["null", "boolean", "number", "string", "array", "object"])
        types = [types] if isinstance(types, str) else types
        return [(name, self) for name in [*types, *["null"] * self.get("nullable", False)]]

    def _member(self, key):
        """The schema of an object's member. The key None stands for any undeclared one."""
        declared = self.get("properties", {})
        is_open = self.root.undeclared_keys == "allow" or not (declared or self is self.root)
        return self.at(declared.get(key, self.get("additionalProperties", is_open)))

    def _item(self, index):
        prefix = self.get("prefixItems", [])
        return self.at(prefix[index] if index < len(prefix) else self.get("items", True))

    def _fits(self, room):
        """Whether some instance has at most `room` levels of nesting."""
        return any(schema.kind_fits(kind, room) for kind, schema in self.alternatives)

    def kind_fits(self, kind, room):
        if kind == "object":
            return room > 0 and all(self.member(key).fits(room - 1) for key in self.get("required", []))
        if kind == "array":
            return room > 0 and all(self.item(at).fits(room - 1) for at in range(self.get("minItems", 0)))
        return True


def value(symbol, schema, room, syntax):
    """With an element's closing tag."""
    alternatives = [(kind, one) for kind, one in schema.alternatives if one.kind_fits(kind, room)]
    inner, label = syntax.inner or syntax, syntax.label
    free = [pair for pair in alternatives if pair[0] == "string" and lengths(pair[1]) == (0, None)]
    is_blurred = syntax.element and not label  # then whatever is written is a string as well
    after_bare = syntax.string[1] if syntax.element else b""
    after_nested = (GAP, *syntax.element) if syntax.element else ()
    for kind, one in free if free and is_blurred else alternatives:
        if kind == "object":
            yield (*label, *b"{", (members, one, room - 1, (), inner), *after_nested)
        elif kind == "array":
            yield (*label, *b"[", (items, one, room - 1, 0, inner), *after_nested)
        elif kind == "string" and syntax.string:
            opening, closing = syntax.string
            stops = (closing, *syntax.never, *syntax.misplaced)
            text = (*opening, (raw_string, stops, b"", *lengths(one)))
            yield (*text, *closing)
            if syntax.misplaced and lengths(one) == (0, None):
                yield (*text, (misplaced_tag, syntax))
        elif kind == "string":
            yield ((any_string, syntax.python, *lengths(one)),)
        elif kind == "integer" and "minimum" in one.source:
            numbers = range(one.source["minimum"], one.source["maximum"] + 1)
            for whole in [*numbers, *["-0"] * (0 in numbers)]:
                yield label + str(whole).encode() + after_bare
        elif kind in ("integer", "number"):
            yield (*label, (number, kind == "integer", ""), *after_bare)
        else:
            listed = {"null": [None], "boolean": [True, False]}.get(kind)
            for constant in listed or one.get("enum", [one.get("const")]):
                if not isinstance(constant, str):
                    for spelling in spellings(constant, one.get("type") == "integer", syntax):
                        yield label + spelling + after_bare
                elif syntax.string:
                    yield constant.encode().join(syntax.string)
                else:
                    yield (quoted(constant, syntax.python),)


def lengths(schema):
    return schema.get("minLength", 0), schema.get("maxLength")


def misplaced_tag(symbol, syntax):
    """It takes the whitespace behind it as well, and so the next tag follows at once."""
    for ending in syntax.misplaced:
        yield (*ending[: ending.rindex(b"<")], (before, ord("<")))


def before(symbol, wanted):
    if symbol == wanted:
        yield ()


def spellings(constant, integer, syntax):
    if isinstance(constant, list | dict):
        raise NotImplementedError("the oracle does not know listed arrays and objects")
    yield json.dumps(constant).encode()
    if syntax != JSON:
        yield repr(constant).encode()
    if type(constant) in (int, float) and not integer:
        padded = (f"{constant:.{places}f}" for places in range(1, 7))
        yield from (text.encode() for text in padded if float(text) == constant)


def quotes(python):
    return b"\"'" if python else b'"'


@cache
def quoted(word, python):
    """A listed string. Only quotes, and what is not printable ASCII, have several spellings."""

    def digits(text):
        return (frozenset((digit + digit.upper()).encode()) for digit in text)

    def ways(character, quote):
        if python and character in "\"'":
            yield from [b"\\" + character.encode(), *[character.encode()] * (ord(character) != quote)]
            return
        yield json.dumps(character, ensure_ascii=False)[1:-1].encode()
        if not " " <= character <= "~":
            units = re.findall("....", character.encode("utf-16-be").hex())
            yield tuple(symbol for unit in units for symbol in (*b"\\u", *digits(unit)))
            if python and character <= "\xff":
                yield from (character.encode(), (*b"\\x", *digits(f"{ord(character):02x}")))
            if python and character > "\uffff":
                yield (*b"\\U", *digits(f"{ord(character):08x}"))

    stacks = ((quote, *((either, *ways(one, quote)) for one in word), quote) for quote in quotes(python))
    return (either, *stacks)


def one_fewer(fewest, most):
    return max(fewest - 1, 0), most and most - 1


def any_string(symbol, python, fewest, most):
    if symbol in tuple(quotes(python)):
        yield (symbol, (string, symbol, python, fewest, most))


@cache
def any_character(quote, python):
    plain = span(0 if python else 0x20, 0x7F) - {quote, *b"\\"}
    return (either, (plain,), *BEYOND_PLAIN, *(ONLY_PYTHON if python else ()))


def string(symbol, quote, python, fewest, most):
    """The rest of a string, with its closing quote."""
    if fewest == 0:
        yield (quote,)
    if most != 0:
        yield (any_character(quote, python), (string, quote, python, *one_fewer(fewest, most)))


def raw_string(symbol, stops, recent, fewest, most):
    """`recent`: as much of one of the `stops`, which may not occur in it, as has just been written."""
    if fewest == 0:
        yield ()
    if most == 0:
        return
    if symbol >= 0x80:
        yield ((either, *BEYOND_ASCII), (raw_string, stops, b"", *one_fewer(fewest, most)))
    elif not (recent := recent + bytes([symbol])).endswith(stops):
        yield (symbol, (raw_string, stops, unfinished_tag(recent, stops), *one_fewer(fewest, most)))


def is_number(text, integer):
    match = re.fullmatch(r"-?((?:0|[1-9][0-9]{0,39})(\.[0-9]{1,40})?)(?:[eE]([-+]?[0-9]{1,3}))?", text)
    if not match or (integer and (match[2] or match[3])):
        return False
    mantissa, exponent = Decimal(match[1]), int(match[3] or 0)
    finite = Decimal(text.lstrip("-")) <= Decimal("1.7976931348623157e308")
    return exponent <= 268 or (1 <= mantissa < 10 and finite)


def number(symbol, integer, written):
    if is_number(written, integer):
        yield ()
    longer = written + chr(symbol)
    if is_number(longer, integer) or is_number(longer + "0", integer):
        yield (symbol, (number, integer, longer))


def spacing(room, syntax, after_value):
    if syntax.element:
        return (GAP,)
    return () if after_value and syntax.string else (layout(room),)


def items(symbol, schema, room, count, syntax):
    first = spacing(room, syntax, count)
    if count >= schema.get("minItems", 0):
        yield (*first, *b"]")
    if count != schema.get("maxItems") and schema.item(count).fits(room):
        comma = (*b",", layout(room)) if count else ()
        item = (value, schema.item(count), room, syntax)
        yield (*first, *comma, item, (items, schema, room, count + 1, syntax))


def may_follow(schema, room, seen, key):
    """Whether an object with the keys `seen` may go on with `key` (None: a new, undeclared one)."""
    missing = set(schema.get("required", [])) - {*seen, key}
    if key in seen or not schema.member(key).fits(room):
        return False
    if len(seen) + 1 + len(missing) > schema.get("maxProperties", float("inf")):
        return False
    declared = list(schema.get("properties", {}))
    if schema.root.key_order == "declared" and key in declared:
        at = declared.index(key)
        later = [one for one in declared[at + 1 :] if schema.member(one).fits(room)]
        # The keys that this one skips are lost, and those that are left must still reach minProperties.
        enough = len({*seen, key, *later, *missing}) >= schema.get("minProperties", 0)
        in_order = missing.isdisjoint(declared[:at]) and set(seen).isdisjoint(declared[at:])
        return in_order and (enough or schema.member(None).fits(room))
    return True


def members(symbol, schema, room, seen, syntax):
    """The rest of an object, or of a call's arguments."""
    required, first = schema.get("required", []), spacing(room, syntax, seen)
    if set(required) <= set(seen) and len(seen) >= schema.get("minProperties", 0):
        yield (*first, *syntax.end)
    if seen and not syntax.element:
        first += (*b",", layout(room))
    opening, closing, _ = syntax.key or (b"", b"", b"")
    if may_follow(schema, room, seen, None):
        spelling = (raw_key, syntax, None) if syntax.key else (any_string, syntax.python, 0, None)
        yield (*first, *opening, (any_key, frozenset({(spelling,)}), b"", schema, room, seen, syntax))
        return
    for key in dict.fromkeys([*schema.get("properties", {}), *required]):
        if may_follow(schema, room, seen, key):
            written = opening + key.encode() + closing[:1] if syntax.key else [quoted(key, syntax.python)]
            yield (*first, *written, (after_key, key, schema, room, seen, syntax))


def raw_key(symbol, syntax, was_blank):
    """Up to the first byte that closes it. Outside tags, a key has no whitespace at either end."""
    _, closing, never = syntax.key
    is_blank = symbol in tuple(b" \t\r\n") and not syntax.element
    if not was_blank:
        yield closing[:1]
    if not (is_blank and was_blank is None):
        yield ((either, (span(0, 0x7F) - set(never),), *BEYOND_ASCII), (raw_key, syntax, is_blank))


@cache
def spell_key(stacks, symbol):
    return frozenset(left for stack in stacks for left in advance(stack, symbol))


def unquoted(written):
    """From the opening quote of a JSON or Python string."""

    def in_json(found):
        if found[0].startswith(b"\\U"):
            return chr(int(found[0][2:], 16)).encode()
        return {b"\\'": b"'", b'"': b'\\"', b"\\x": b"\\u00"}.get(found[0], found[0])

    return json.loads(b'"' + re.sub(rb'\\U\w{8}|\\.|"', in_json, written[1:]) + b'"', strict=False)


def any_key(symbol, spelling, written, schema, room, seen, syntax):
    """A key of an open object. `spelling` holds the stacks of the key alone."""
    left = spell_key(spelling, symbol)
    if () in left:
        key = written.decode() if syntax.key else unquoted(written)
        if may_follow(schema, room, seen, key):
            yield (symbol, (after_key, key, schema, room, seen, syntax))
    elif left:
        yield (symbol, (any_key, left, written + bytes([symbol]), schema, room, seen, syntax))


def after_key(symbol, key, schema, room, seen, syntax):
    colon = syntax.key[1][1:] if syntax.key else (layout(room), *b":")
    member = (value, schema.member(key), room, syntax)
    rest = (members, schema, room, tuple(sorted((*seen, key))), syntax)
    yield (*colon, *([] if syntax.element else [layout(room)]), member, rest)


def arguments(symbol, schema, syntax):
    opening = () if syntax.key else (layout(MAX_DEPTH), *b"{")
    for kind, one in schema.alternatives:
        if kind == "object":
            yield (*opening, (members, one, MAX_DEPTH - 1, (), syntax))
