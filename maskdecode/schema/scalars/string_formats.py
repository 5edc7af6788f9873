"""The values of `format` that the mask enforces, written as patterns after the grammars of their RFCs.

Three kinds of valid string are left out. Python's own parsers refuse leap seconds and the year 0000, and no
small automaton can check a host name's `xn--` label, which is Punycode.
"""

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import TooManyStates, complement, intersect
from maskdecode.automata.regex import UnsupportedPattern, compile_pattern
from maskdecode.schema.shapes import Text

_HEX = "[0-9A-Fa-f]"

# RFC 3339
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"  # 04, 08 ... 96
_DAY_IN_ANY_YEAR = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_DATE = rf"(?:{_YEAR}-{_DAY_IN_ANY_YEAR}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_MINUTE}:[0-5]\d(?:\.\d+)?(?:[Zz]|[+-]{_HOUR_MINUTE})"
_DAYS = r"(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_DURATION = rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d+W)"

# ISO 8601, as pydantic and zod read it. The names are those of ajv-formats and of OpenAPI's registry.
_CLOCK = rf"{_HOUR_MINUTE}(?::[0-5]\d(?:\.\d+)?)?"
_ANY_OFFSET = r"(?:[Zz]|[+-](?:[01]\d|2[0-3]):?[0-5]\d)?"
_AMOUNT = r"\d+(?:[.,]\d+)?"
_OUTLINE_OF_A_TIME = r"^(?:\d{4}-\d\d-\d\d[Tt ])?\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:[Zz]|[+-]\d\d:?\d\d)?$"


def _some_of(units: str) -> str:
    """At least one of the units, in their order."""
    amounts = [_AMOUNT + unit for unit in units]
    rests = ["".join(f"(?:{later})?" for later in amounts[first + 1 :]) for first in range(len(units))]
    return f"(?:{'|'.join(amount + rest for amount, rest in zip(amounts, rests, strict=True))})"


_ISO_PATTERNS = {
    "date-time-local": f"{_DATE}[Tt ]{_CLOCK}",
    "time-local": _CLOCK,
    "iso-date-time": f"{_DATE}[Tt ]{_CLOCK}{_ANY_OFFSET}",
    "iso-time": f"{_CLOCK}{_ANY_OFFSET}",
    "iso-duration": f"[+-]?P(?:{_some_of('YMWD')}(?:T{_some_of('HMS')})?|T{_some_of('HMS')})",
}

# RFC 3986
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _ipv6() -> str:
    """Eight groups, or at most seven around "::". An IPv4 address may stand for the last two."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"(?:{group}:){{6}}(?:{group}:{group}|{_IPV4})"]
    for before in range(8):
        room = 7 - before
        tails = [""]
        if room >= 1:
            tails.append(f"(?:{group}:){{0,{room - 1}}}{group}")
        if room >= 2:
            tails.append(f"(?:{group}:){{0,{room - 2}}}{_IPV4}")
        forms.append(f"{':'.join([group] * before)}::(?:{'|'.join(tails)})")
    return f"(?:{'|'.join(forms)})"


_IPV6 = _ipv6()
_PLAIN = r"\w.~!$&'()*+,;=\-"  # the characters that delimit no part of a URI
_ESCAPED = f"%{_HEX}{_HEX}"
_SCHEME = r"[A-Za-z][A-Za-z0-9+.\-]*"

# RFC 3987
_INTERNATIONAL = "\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U000e1000-\U000efffd" + "".join(
    f"{chr(plane << 16)}-{chr((plane << 16) + 0xFFFD)}" for plane in range(1, 14)
)
_PRIVATE = "\ue000-\uf8ff\U000f0000-\U000ffffd\U00100000-\U0010fffd"


def _identifier(*, international: bool, relative: bool) -> str:
    """A URI or an IRI. With `relative`, it may leave out its scheme."""

    def character(also: str) -> str:
        return f"(?:[{_PLAIN}{_INTERNATIONAL if international else ''}{also}]|{_ESCAPED})"

    host = rf"(?:\[(?:{_IPV6}|[Vv]{_HEX}+\.[{_PLAIN}:]+)\]|{character('')}*)"
    path = f"{character(':@/')}*"
    from_root = rf"//(?:{character(':')}*@)?{host}(?::\d*)?(?:/{path})?|/(?:{character(':@')}{path})?|"
    forms = [f"(?:{_SCHEME}:){'?' if relative else ''}(?:{from_root})", f"{_SCHEME}:{character(':@')}{path}"]
    if relative:  # a colon in the first segment would end a scheme
        forms.append(f"{character('@')}+(?:/{path})?")
    query = character(":@/?" + (_PRIVATE if international else ""))
    return rf"(?:{'|'.join(forms)})(?:\?{query}*)?(?:#{character(':@/?')}*)?"


# RFC 6570, with the apostrophe of its erratum 6937
_VARIABLE = rf"(?:\w|{_ESCAPED})(?:\.?(?:\w|{_ESCAPED}))*(?::[1-9]\d{{0,3}}|\*)?"
_EXPRESSION = rf"\{{[+#./;?&=,!@|]?{_VARIABLE}(?:,{_VARIABLE})*\}}"
_URI_TEMPLATE = rf"(?:[!#$&-;=?-\[\]_a-z~{_INTERNATIONAL}{_PRIVATE}]|{_ESCAPED}|{_EXPRESSION})*"

# RFC 6901, and draft-bhutton-relative-json-pointer-00
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_RELATIVE_POINTER = rf"(?:0|[1-9]\d*)(?:[+-][1-9]\d*)?(?:#|{_POINTER})"

# RFC 1123
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9\-]{0,61}[A-Za-z0-9])?"
_PUNYCODE_LABEL = r"(?:^|\.)[Xx][Nn]--"
_MAX_HOSTNAME_LENGTH = 253


def _mailbox(also: str) -> str:
    """RFC 5321. RFC 6531 `also` takes any character beyond ASCII as a letter."""
    atom = rf"[\w!#$%&'*+/=?^`{{|}}~\-{also}]+"
    local_part = rf'(?:{atom}(?:\.{atom})*|"(?:[ !#-\[\]-~{also}]|\\[ -~])*")'
    label = f"[A-Za-z0-9{also}]+(?:-+[A-Za-z0-9{also}]+)*"
    return rf"{local_part}@(?:{label}(?:\.{label})*|\[(?:{_IPV4}|IPv6:{_IPV6})\])"


_PATTERNS = {
    "date": _DATE,
    **_ISO_PATTERNS,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "email": _mailbox(""),
    "idn-email": _mailbox("\x80-\U0010ffff"),
    "uri": _identifier(international=False, relative=False),
    "uri-reference": _identifier(international=False, relative=True),
    "iri": _identifier(international=True, relative=False),
    "iri-reference": _identifier(international=True, relative=True),
    "uri-template": _URI_TEMPLATE,
    "json-pointer": _POINTER,
    "relative-json-pointer": _RELATIVE_POINTER,
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
}

UNMASKED = frozenset({"idn-hostname", "regex"})
"""The formats of draft 2020-12 that are listed, and left to `parse`."""


def is_known_format(name: str) -> bool:
    return name in _PATTERNS or name in UNMASKED


@cached
def spells_out_a_time(pattern: str) -> bool:
    """Whether it gives every field of a time or a date-time, and so says itself which may be left out."""
    try:
        return not intersect(compile_pattern(pattern), complement(compile_pattern(_OUTLINE_OF_A_TIME))).states
    except (UnsupportedPattern, TooManyStates):
        return False


@cached
def format_shape(name: str) -> Text | None:
    """The strings of that format, or None if it is not one that the mask knows."""
    if name not in _PATTERNS:
        return None
    language = compile_pattern(f"^{_PATTERNS[name]}$")
    if name != "hostname":
        return Text(language)
    checkable = complement(compile_pattern(_PUNYCODE_LABEL))
    return Text(intersect(language, checkable), max_length=_MAX_HOSTNAME_LENGTH)
