"""The oracle's grammar of arguments, read straight from a JSON Schema. See `oracle.py`.

A stack is a tuple of what must still come: a symbol, a set of symbols, or a rule `(function, *arguments)`.
A rule sees the next symbol, without consuming it, and yields the stacks that it may stand for.
"""

import json
import re
from decimal import Decimal
from functools import cache, cached_property

MAX_DEPTH = 64
VALUE_END = b"\n</parameter>"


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


SPACE = (either, (), (*b" ",))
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
JSON_CHARACTER = (
    (span(0x20, 0x7F) - set(b'"\\'),),
    *BEYOND_ASCII,
    (*b"\\", frozenset(b'"\\/bfnrt')),
    (*b"\\u", HEX - D, HEX, HEX, HEX),
    (*b"\\u", D, frozenset(b"01234567"), HEX, HEX),
    (*b"\\u", D, HIGH, HEX, HEX, *b"\\u", D, LOW, HEX, HEX),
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


def value(symbol, schema, room, xml=False):
    """With `xml`, a value as it stands between a parameter's tags."""
    for kind, one in schema.alternatives:
        if not one.kind_fits(kind, room):
            continue
        if kind == "object":
            yield (*b"{", (members, one, room - 1, (), False))
        elif kind == "array":
            yield (*b"[", (items, one, room - 1, 0))
        elif kind == "string":
            lengths = one.get("minLength", 0), one.get("maxLength")
            yield ((raw_string, 0, *lengths),) if xml else (QUOTE, (string, *lengths))
        elif kind == "integer" and "minimum" in one.source:
            numbers = range(one.source["minimum"], one.source["maximum"] + 1)
            yield from (str(whole).encode() for whole in [*numbers, *["-0"] * (0 in numbers)])
        elif kind in ("integer", "number"):
            yield ((number, kind == "integer", ""),)
        else:
            listed = {"null": [None], "boolean": [True, False]}.get(kind) or one.get(
                "enum", [one.get("const")]
            )
            for constant in listed:
                yield from spellings(constant, one.get("type") == "integer", xml)


def spellings(constant, integer, xml):
    if isinstance(constant, str):
        yield constant.encode() if xml else quoted(constant)
        return
    if isinstance(constant, list | dict):
        raise NotImplementedError("the oracle does not know listed arrays and objects")
    yield json.dumps(constant).encode()
    if xml:
        yield repr(constant).encode()
    if type(constant) is int and not integer:
        yield f"{constant}.0".encode()


@cache
def quoted(word):
    """A listed string. Only what is not printable ASCII has several spellings."""
    stack = []
    for character in word:
        written = json.dumps(character, ensure_ascii=False)[1:-1].encode()
        if " " <= character <= "~":
            stack += written
            continue
        escaped = []
        for unit in re.findall("....", character.encode("utf-16-be").hex()):
            escaped += [*b"\\u", *(frozenset((digit + digit.upper()).encode()) for digit in unit)]
        stack.append((either, (*written,), (*escaped,)))
    return (QUOTE, *stack, QUOTE)


def one_fewer(fewest, most):
    return max(fewest - 1, 0), most and most - 1


def string(symbol, fewest, most):
    """The rest of a JSON string, with its closing quote."""
    if fewest == 0:
        yield (QUOTE,)
    if most != 0:
        yield ((either, *JSON_CHARACTER), (string, *one_fewer(fewest, most)))


def raw_string(symbol, matched, fewest, most):
    """`matched`: how much of the text that may not occur in it has just been written."""
    if fewest == 0:
        yield ()
    if most == 0:
        return
    if symbol >= 0x80:
        yield ((either, *BEYOND_ASCII), (raw_string, 0, *one_fewer(fewest, most)))
        return
    matched = matched + 1 if symbol == VALUE_END[matched] else int(symbol == VALUE_END[0])
    if matched < len(VALUE_END):
        yield (symbol, (raw_string, matched, *one_fewer(fewest, most)))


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


def items(symbol, schema, room, count):
    if count >= schema.get("minItems", 0):
        yield b"]"
    if count != schema.get("maxItems") and schema.item(count).fits(room):
        comma = (*b",", SPACE) if count else ()
        yield (*comma, (value, schema.item(count), room), (items, schema, room, count + 1))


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


def members(symbol, schema, room, seen, xml):
    """The rest of an object, or with `xml` of a call's parameters."""
    required = schema.get("required", [])
    if set(required) <= set(seen) and len(seen) >= schema.get("minProperties", 0):
        yield b"</function>" if xml else b"}"
    before = b"<parameter=" if xml else (*b",", SPACE) if seen else ()
    if may_follow(schema, room, seen, None):
        spelling = (raw_key,) if xml else (either, (QUOTE, (string, 0, None)))
        yield (*before, (any_key, frozenset({(spelling,)}), b"", schema, room, seen, xml))
        return
    for key in dict.fromkeys([*schema.get("properties", {}), *required]):
        if may_follow(schema, room, seen, key):
            written = key.encode() + b">" if xml else quoted(key)
            yield (*before, *written, (after_key, key, schema, room, seen, xml))


def raw_key(symbol):
    yield b">"
    yield ((either, (span(0, 0x7F) - set(b">\n"),), *BEYOND_ASCII), (raw_key,))


@cache
def spell_key(stacks, symbol):
    return frozenset(left for stack in stacks for left in advance(stack, symbol))


def any_key(symbol, spelling, written, schema, room, seen, xml):
    """A key of an open object. `spelling` holds the stacks of the key alone."""
    left = spell_key(spelling, symbol)
    if () in left:
        key = written.decode() if xml else json.loads(written + b'"')
        if may_follow(schema, room, seen, key):
            yield (symbol, (after_key, key, schema, room, seen, xml))
    elif left:
        yield (symbol, (any_key, left, written + bytes([symbol]), schema, room, seen, xml))


def after_key(symbol, key, schema, room, seen, xml):
    member = (value, schema.member(key), room, xml)
    rest = (members, schema, room, tuple(sorted((*seen, key))), xml)
    yield (*b"\n", member, *VALUE_END, *b"\n", rest) if xml else (*b":", SPACE, member, rest)


def arguments(symbol, schema, xml):
    for kind, one in schema.alternatives:
        if kind == "object":
            yield (*(b"" if xml else b"{"), (members, one, MAX_DEPTH - 1, (), xml))
