"""The values of `format` that the mask enforces, written as patterns after the grammars of their RFCs.

Three kinds of valid string are left out. Python's own parsers refuse leap seconds and the year 0000, and no
small automaton can check a host name's `xn--` label, which is Punycode.
"""

from functools import cache

from maskdecode.schema.automata import complement, intersect
from maskdecode.schema.regex import compile_pattern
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


def _uri_character(also: str) -> str:
    return f"(?:[{_PLAIN}{also}]|%{_HEX}{_HEX})"


_HOST = rf"(?:\[(?:{_IPV6}|[Vv]{_HEX}+\.[{_PLAIN}:]+)\]|{_uri_character('')}*)"
_AUTHORITY = rf"(?:{_uri_character(':')}*@)?{_HOST}(?::\d*)?"
_PATH = f"{_uri_character(':@/')}*"
_HIERARCHY = f"(?://{_AUTHORITY}(?:/{_PATH})?|/?(?:{_uri_character(':@')}{_PATH})?)"
_QUERY = f"{_uri_character(':@/?')}*"
_URI = rf"[A-Za-z][A-Za-z0-9+.\-]*:{_HIERARCHY}(?:\?{_QUERY})?(?:#{_QUERY})?"

# RFC 1123
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9\-]{0,61}[A-Za-z0-9])?"
_PUNYCODE_LABEL = r"(?:^|\.)[Xx][Nn]--"
_MAX_HOSTNAME_LENGTH = 253

# RFC 5321
_ATOM = r"[\w!#$%&'*+/=?^`{|}~\-]+"
_LOCAL_PART = rf'(?:{_ATOM}(?:\.{_ATOM})*|"(?:[ !#-\[\]-~]|\\[ -~])*")'
_SUBDOMAIN = "[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_EMAIL = rf"{_LOCAL_PART}@(?:{_SUBDOMAIN}(?:\.{_SUBDOMAIN})*|\[(?:{_IPV4}|IPv6:{_IPV6})\])"

_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "email": _EMAIL,
    "uri": _URI,
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
}


def format_shape(name: str) -> Text | None:
    """The strings of that format, or None if it is not one that the mask knows."""
    return _built(name) if name in _PATTERNS else None


@cache
def _built(name: str) -> Text:
    language = compile_pattern(f"^{_PATTERNS[name]}$")
    if name != "hostname":
        return Text(language)
    checkable = complement(compile_pattern(_PUNYCODE_LABEL))
    return Text(intersect(language, checkable), max_length=_MAX_HOSTNAME_LENGTH)
