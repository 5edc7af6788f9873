"""Bytes to characters, through UTF-8 and the escapes of JSON and Python.

A character in progress is a `Pending` stage and the bits read so far. An automaton is asked which code
points that could still become, so a mask never starts a character that cannot be finished.
"""

from maskdecode_kernels.build.jit import constants, shared


@constants
class Byte:
    BACKSPACE, TAB, NEWLINE, FORM_FEED, RETURN = b"\b\t\n\f\r"
    SPACE, QUOTE, APOSTROPHE, COMMA, COLON, SLASH, BACKSLASH, TILDE = b" \"',:/\\~"
    OPEN_BRACE, CLOSE_BRACE, OPEN_BRACKET, CLOSE_BRACKET = b"{}[]"
    ZERO, NINE, A, B, F, N, R, T, U, X, Z = b"09abfnrtuxz"
    NON_ASCII = 0x80


@constants
class Escapes:
    NONE = 0
    JSON = 1
    PYTHON = 2  # JSON's, with \' and \x. A control character needs none.


@constants
class Pending:
    INVALID = -1
    NOTHING = 0  # the code is a whole character
    UTF8 = 0  # plus the 1 to 3 bytes to come
    HEX = 4  # plus the 1 to 4 digits to come
    LOW_HEX = 10  # the same, in the second half of a surrogate pair
    LOW_U = 15
    LOW_BACKSLASH = 16
    BACKSLASH = 17


HIGH_SURROGATES, LOW_SURROGATES, SURROGATES_END = 0xD800, 0xDC00, 0xE000
ASTRAL, LAST_CODE_POINT = 0x10000, 0x10FFFF


@shared
def decode(pending: int, code: int, byte: int, escapes: int) -> tuple[int, int]:
    """The stage and code after one more byte. The caller deals with a closing quote."""
    if pending != Pending.NOTHING or byte >= Byte.NON_ASCII:
        if pending <= Pending.UTF8 + 3:
            return _decode_utf8(pending, code, byte)
        return _decode_escape(pending, code, byte, escapes)
    if escapes and byte == Byte.BACKSLASH:
        return Pending.BACKSLASH, 0
    if escapes == Escapes.JSON and byte < Byte.SPACE:
        return Pending.INVALID, 0
    return Pending.NOTHING, byte


@shared
def _decode_utf8(pending: int, code: int, byte: int) -> tuple[int, int]:
    if pending == Pending.NOTHING:
        if byte < 0xC2 or byte > 0xF4:
            return Pending.INVALID, 0
        to_come = 1 if byte < 0xE0 else 2 if byte < 0xF0 else 3
        return Pending.UTF8 + to_come, byte & (0x3F >> to_come)
    code = code << 6 | byte & 0x3F
    # A second byte rules out overlong forms, surrogates and code points past the last.
    bad_of_three = pending == 2 and (code < 0x20 or 0x360 <= code < 0x380)
    bad_of_four = pending == 3 and not 0x10 <= code < 0x110
    if byte & 0xC0 != 0x80 or bad_of_three or bad_of_four:
        return Pending.INVALID, 0
    return pending - 1, code


@shared
def _decode_escape(pending: int, code: int, byte: int, escapes: int) -> tuple[int, int]:
    if pending == Pending.BACKSLASH:
        if byte == Byte.U:
            return Pending.HEX + 4, 0
        if escapes == Escapes.PYTHON and byte == Byte.X:
            return Pending.HEX + 2, 0
        is_apostrophe = escapes == Escapes.PYTHON and byte == Byte.APOSTROPHE
        character = byte if is_apostrophe else _short_escape(byte)
        return (Pending.NOTHING if character else Pending.INVALID), character
    if pending >= Pending.LOW_U:
        wanted = Byte.U if pending == Pending.LOW_U else Byte.BACKSLASH
        return (pending - 1 if byte == wanted else Pending.INVALID), code

    if Byte.ZERO <= byte <= Byte.NINE:
        code = code << 4 | byte - Byte.ZERO
    elif Byte.A <= byte | 0x20 <= Byte.F:
        code = code << 4 | (byte | 0x20) - Byte.A + 10
    else:
        return Pending.INVALID, 0
    pending -= 1

    if pending >= Pending.LOW_HEX:
        first, last = _pair_span(code, pending - Pending.LOW_HEX)
        if first > last:
            return Pending.INVALID, 0
        return (Pending.NOTHING, first) if pending == Pending.LOW_HEX else (pending, code)
    if pending == Pending.HEX + 2 and LOW_SURROGATES <= code << 8 < SURROGATES_END:
        return Pending.INVALID, 0
    if pending == Pending.HEX:
        return (Pending.LOW_BACKSLASH if HIGH_SURROGATES <= code < LOW_SURROGATES else Pending.NOTHING), code
    return pending, code


@shared
def _short_escape(byte: int) -> int:
    if byte in (Byte.QUOTE, Byte.BACKSLASH, Byte.SLASH):
        return byte
    if byte == Byte.N:
        return Byte.NEWLINE
    if byte == Byte.T:
        return Byte.TAB
    if byte == Byte.R:
        return Byte.RETURN
    if byte == Byte.B:
        return Byte.BACKSPACE
    return Byte.FORM_FEED if byte == Byte.F else 0


@shared
def _pair_span(code: int, digits_to_come: int) -> tuple[int, int]:
    """The code points of a surrogate pair whose leading hex digits are `code`."""
    first = code << 4 * digits_to_come
    last = first + (1 << 4 * digits_to_come) - 1
    first_high, last_high = max(first >> 16, HIGH_SURROGATES), min(last >> 16, LOW_SURROGATES - 1)
    first_low, last_low = max(first & 0xFFFF, LOW_SURROGATES), min(last & 0xFFFF, SURROGATES_END - 1)
    return (
        ASTRAL + (first_high - HIGH_SURROGATES << 10) + first_low - LOW_SURROGATES,
        ASTRAL + (last_high - HIGH_SURROGATES << 10) + last_low - LOW_SURROGATES,
    )


@shared
def span(pending: int, code: int) -> tuple[int, int]:
    """The first and last code point that an unfinished character can become, but for `paired_span`."""
    if pending == Pending.BACKSLASH:
        return 0, LAST_CODE_POINT
    if pending > Pending.LOW_HEX:
        return _pair_span(code, min(pending - Pending.LOW_HEX, 4))
    bits = 4 * (pending - Pending.HEX) if pending > Pending.HEX else 6 * pending
    shortest_form = ASTRAL if pending == 3 else 0x800 if pending == 2 else 0
    last = (code + 1 << bits) - 1
    if pending == 2 and last == SURROGATES_END - 1:  # UTF-8 has none of those
        last = HIGH_SURROGATES - 1
    return max(code << bits, shortest_form), last


@shared
def paired_span(pending: int, code: int) -> tuple[int, int]:
    """What an unfinished `\\u` escape can become by turning out to be the first half of a pair."""
    if Pending.HEX < pending <= Pending.HEX + 4:
        return _pair_span(code, pending - Pending.HEX + 4)
    return 1, 0


@shared
def is_letter_or_digit(character: int) -> bool:
    return Byte.ZERO <= character <= Byte.NINE or Byte.A <= character | 0x20 <= Byte.Z


@shared
def is_needless_escape(pending: int, character: int, quote: int) -> bool:
    """Whether a character that is `pending` as an escape has a plainer spelling in printable ASCII."""
    if pending <= Pending.HEX or not Byte.SPACE <= character <= Byte.TILDE:
        return False
    is_quote = character == Byte.QUOTE or (quote != 0 and character == Byte.APOSTROPHE)
    return pending != Pending.BACKSLASH or not (is_quote or character == Byte.BACKSLASH)
