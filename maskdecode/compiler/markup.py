"""A format's prose, thinking, tags and separators as one automaton over bytes: the Markup records.

Names and arguments are the kernels' own work, so the automaton hands over where one of those follows, and the
kernels come back to it afterwards.
"""

from array import array
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from maskdecode.compiler.free_text import Pattern, exact_pattern, free_text, loose_pattern
from maskdecode.compiler.lexemes import digest
from maskdecode.compiler.markup_nfa import MarkupWriter, NfaState, either, exact, gap, optional, run
from maskdecode.formats import Format, Markers
from maskdecode.formats.prose import (
    banned_in_text,
    banned_in_thinking,
    closer,
    opener,
    openings,
    padding,
    raw_endings,
    signature,
)
from maskdecode.formats.spelling import HASH, MARKER, NAME, SLOT, SPACING, loose, parts, slot_text
from maskdecode_kernels.machine.layout import Header, Phase, Role

Body = Literal[
    "calls", "text or calls", "text", "answer or calls", "answer", "bare text", "bare text or nothing"
]


class CompiledMarkup(NamedTuple):
    words: array  # a Header, with the format's fields filled in, and then the Markup
    starts: dict[tuple[Body, bool], int]  # by what the turn may hold, and whether it may think first
    tags: tuple[bytes, ...]  # a token that neither holds nor completes one of these ends no prose or thinking
    name_end: str  # the part of the format's `middle` that the trie of names reads
    name_followers: frozenset[int]  # with no `name_end`: the bytes that show that a name has ended
    reserved: tuple[bytes, ...]  # the texts that may stand where a name does, and open a block
    space_before_name: bool


@lru_cache(maxsize=32)
def compile_markup(format: Format, adds_space: bool) -> CompiledMarkup:
    """`format` is fitted to its vocabulary. `adds_space`: that may put a space after a control token."""
    turn, writer = _Turn(format, adds_space), MarkupWriter()
    starts = {key: writer.add(state) for key, state in turn.starts().items()}
    call = _Call(format)
    for field, state in call.returns().items():
        writer.words[field] = writer.add(state)
    writer.words[Header.AFTER_ANSWER] = writer.add(turn.after_answer())
    writer.words[Header.ARGUMENTS_PHASE] = _arguments_phase(format)
    if format.xml and (texts := raw_endings(format.xml).starts):
        writer.words[Header.KEY_START], writer.words[Header.END_START] = map(_packed, texts)

    first, between = format.lead + format.head, (format.separator or "") + format.head
    before_names = first, between, format.middle.rpartition(NAME)[0]
    has_space = any(text.endswith(" ") for text in before_names) or (adds_space and not first)
    words, tags = array("q", writer.words), tuple(sorted(turn.endings))
    words[Header.MARKUP_DIGEST] = digest(memoryview(words))
    return CompiledMarkup(words, starts, tags, call.name_end, call.followers, call.reserved, has_space)


def _arguments_phase(format: Format) -> int:
    if format.xml or format.keywords:
        return Phase.RAW_KEY if format.xml else Phase.FIRST_KEY
    return Phase.VALUE_OR_SPACE if format.middle.endswith(" ") else Phase.VALUE


def _packed(text: str) -> int:
    return int.from_bytes(text.encode(), "big")


def _literal(text: str, then: NfaState, *, is_usual: bool = True) -> NfaState:
    """Text with slots, whose whitespace is free."""
    for position, part in reversed(list(enumerate(parts(text)))):
        if position % 2:
            then = run(*slot_text(part), then)
            continue
        pieces = loose(part)
        for index in reversed(range(len(pieces))):
            if index % 2:
                then = exact(pieces[index], then, is_usual=is_usual)
            elif pieces[index] or 0 < index < len(pieces) - 1:
                then = gap(pieces[index], then, is_usual=is_usual)
    return then


def _spaced(text: str, then: NfaState, *, is_usual: bool = True) -> NfaState:
    """The same, behind any whitespace."""
    body = text.lstrip(SPACING)
    return gap(text.removesuffix(body), _literal(body, then, is_usual=is_usual), is_usual=is_usual)


def _to_name(text: str, *, spaced: bool, is_usual: bool = True) -> NfaState:
    """No gap comes right before a name, where the kernels could not bound it. The trie takes one space."""
    body = text.rstrip(SPACING)
    then = exact(text.removeprefix(body).rstrip(" "), NfaState(role=Role.NAME_FOLLOWS), is_usual=is_usual)
    return (_spaced if spaced and body else _literal)(body, then, is_usual=is_usual)


def _is_marker(text: str, format: Format) -> bool:
    return text in format.tags or MARKER.fullmatch(text) is not None


class _Turn:
    """From the start of a turn to its first name, or to its end."""

    def __init__(self, format: Format, adds_space: bool) -> None:
        self._format, self._adds_space = format, adds_space
        self.endings: set[bytes] = set()
        self._end = NfaState(may_end=True)
        self._to_names = [
            _to_name(rest, spaced=_is_marker(trigger, format), is_usual=index == 0)
            for index, (trigger, rest, _) in enumerate(openings(format))
        ]

    def starts(self) -> dict[tuple[Body, bool], NfaState]:
        format, starts = self._format, {}
        first = self.bodies(after_thinking=False)
        later = first if format.prose_first else self.bodies(after_thinking=True)
        for name, body in first.items():
            starts[name, False] = body
            starts[name, True] = either(body, *self._thinking(format.thinking, later[name]))
        return (
            starts | self._bare_starts("bare text", False) | self._bare_starts("bare text or nothing", True)
        )

    def _bare_starts(self, name: Body, may_end: bool) -> dict[tuple[Body, bool], NfaState]:
        """Whitespace may be part of a bare text, so none is free before it."""
        format, block = self._format, self._format.thinking
        text = NfaState(role=Role.ANSWER_FOLLOWS, may_end=may_end)
        first, later = (padding(format, self._adds_space, after_thinking=each) for each in (False, True))
        if format.text:
            body = self._opened(format.text, optional(first, text))
            return {(name, False): body, (name, True): either(body, *self._thinking(block, body))}
        thinking = self._thinking(block, optional(later, text), is_spaced=False)
        return {(name, False): optional(first, text), (name, True): optional(first, either(text, *thinking))}

    def bodies(self, after_thinking: bool) -> dict[Body, NfaState]:
        """What a turn may hold behind its thinking."""
        format, calls = self._format, self._calls()
        answer = gap("", NfaState(role=Role.ANSWER_FOLLOWS))
        if format.text:
            answer = self._opened(format.text, answer)
            return {
                "calls": self._wrapped_calls(calls),
                "text or calls": either(self._indented(calls), *self._blocks(format.text, calls)),
                "text": either(*self._blocks(format.text, None)),
                "answer or calls": either(answer, self._wrapped_calls(calls)),
                "answer": answer,
            }
        # A call that has no tag must start the turn, or else any text that began like it would be one.
        indent = SPACING if after_thinking or format.prose_first else " " if self._adds_space else ""
        answer_or_calls = either(answer, self._indented(calls))
        if indent == " ":
            calls = NfaState({ord(" "): (calls,)}, skips=(calls,), usual=calls.usual)
        return {
            "calls": self._indented(calls) if indent == SPACING else calls,
            "text or calls": self._prose(indent, may_call=True),
            "text": self._prose(indent, may_call=False),
            "answer or calls": answer_or_calls,
            "answer": answer,
        }

    def after_answer(self) -> NfaState:
        end = gap("", self._end)
        if not self._format.text:
            return end
        trigger, rest = closer(self._format, self._format.text)
        return either(end, gap("", exact(trigger, _literal(rest, end))))

    def _calls(self) -> NfaState:
        ways = []
        for index, (opening, then) in enumerate(zip(openings(self._format), self._to_names, strict=True)):
            if opening.anywhere or (index == 0 and self._format.text):
                ways.append(exact(opening.trigger, then, is_usual=index == 0))
            else:
                ways.append(_literal(opening.trigger.replace("#", HASH), then, is_usual=index == 0))
        return either(*ways)

    def _indented(self, calls: NfaState, *, is_usual: bool = True) -> NfaState:
        format = self._format
        if not (format.opening + format.lead + format.head).strip(SPACING):
            return calls
        return gap("" if format.margin.strip() else format.margin, calls, is_usual=is_usual)

    def _wrapped_calls(self, calls: NfaState) -> NfaState:
        """Some templates write an empty text before the calls."""
        format = self._format
        is_written = bool(format.margin.strip())
        ways = [self._indented(calls, is_usual=not is_written)]
        if format.preamble:
            trigger, rest = closer(format, format.preamble)
            closing = exact(trigger, _literal(rest, self._indented(calls)))
            ways.append(self._opened(format.preamble, closing, is_usual=is_written))
        return either(*ways)

    def _opened(self, block: Markers, then: NfaState, *, is_usual: bool = True) -> NfaState:
        indent = block.open.removesuffix(block.open.lstrip(SPACING))
        return gap(indent, exact(opener(block), then, is_usual=is_usual), is_usual=is_usual)

    def _blocks(self, text: Markers, calls: NfaState | None) -> list[NfaState]:
        """Text that ends the turn, and text that calls follow. They may open alike."""
        format = self._format
        exits: dict[str, tuple[Markers, list[tuple[Pattern, NfaState | None]]]] = {}
        for block, then in ((text, gap("", self._end)), (format.preamble, calls and self._indented(calls))):
            if block and then:
                trigger, rest = closer(format, block)
                _, found = exits.setdefault(opener(block), (block, []))
                found += [(exact_pattern(trigger), _literal(rest, then))] if trigger else []
        return [self._opened(block, self._text(found, SPACING)) for block, found in exits.values()]

    def _prose(self, indent: str, may_call: bool) -> NfaState:
        exits = []
        for (trigger, _, anywhere), then in zip(openings(self._format), self._to_names, strict=True):
            at_start = loose_pattern(trigger.replace("#", HASH), anywhere=False, indent=indent)
            exits.append((exact_pattern(trigger) if anywhere else at_start, then if may_call else None))
        return self._text(exits, SPACING)

    def _text(self, exits: list[tuple[Pattern, NfaState | None]], indent: str) -> NfaState:
        patterns = exits + self._bans(banned_in_text(self._format), exits)
        if tagless := signature(self._format):
            indent = "" if tagless.anywhere else indent
            patterns.append((loose_pattern(tagless.text, anywhere=tagless.anywhere, indent=indent), None))
        self.endings.update(pattern.ending for pattern, _ in patterns)
        return free_text(Role.PROSE, patterns)

    def _thinking(self, block: Markers | None, body: NfaState, *, is_spaced: bool = True) -> list[NfaState]:
        if not block:
            return []
        trigger, rest = closer(self._format, block)
        # The body takes the whitespace. Only the model knows how much of it there is.
        rest = rest.rstrip(SPACING)
        hurried = [_literal(rest, body) if rest else NfaState(skips=(body,))]
        for byte in reversed(trigger.encode()):
            hurried.insert(0, NfaState({byte: (hurried[0],)}, usual=byte))
        exits: list[tuple[Pattern, NfaState | None]] = [(exact_pattern(trigger), hurried[-1])]
        patterns = exits + self._bans(banned_in_thinking(self._format), exits)
        self.endings.update(pattern.ending for pattern, _ in patterns)
        thoughts = free_text(Role.THINKING, patterns, hurried)
        ways = [self._opened(block, thoughts) if is_spaced else exact(opener(block), thoughts)]
        if self._format.thinking_closes_alone:
            ways.append(gap("", hurried[0]) if is_spaced else hurried[0])
        return ways

    @staticmethod
    def _bans(
        texts: Iterable[str], exits: list[tuple[Pattern, NfaState | None]]
    ) -> list[tuple[Pattern, None]]:
        """What is part of an exit cannot be banned."""
        ways_out = [pattern.ending for pattern, _ in exits]
        kept = (text for text in sorted(texts) if not any(text.encode() in ending for ending in ways_out))
        return [(exact_pattern(text), None) for text in kept]


class _Call:
    """From a name to the next name, or to the end of the turn."""

    def __init__(self, format: Format) -> None:
        self._format = format
        before_name = (format.opening + format.lead + format.head).encode()
        openers = [opener(block).encode() for block in format.blocks] if format.text else []
        self.reserved = tuple(
            text.removeprefix(before_name) for text in openers if text.startswith(before_name)
        )
        # The trie can read on into the markup only if every name is followed by the same.
        is_fixed = not (format.other_middles or NAME in format.middle or self.reserved)
        fixed = SLOT.split(format.middle)[0].replace(HASH, "#") if is_fixed else ""
        self.name_end = fixed[:1] + fixed[1:].partition(" ")[0]
        followers = [format.middle, format.middle.partition(NAME)[2], *format.other_middles]
        if format.xml and not format.middle.strip():
            followers += format.xml.key_open.lstrip(SPACING), format.xml.end.lstrip(SPACING), " ", "\n"
        self.followers = frozenset(() if self.name_end else (text.encode()[0] for text in followers if text))

    def returns(self) -> dict[int, NfaState]:
        """By field of the Header: where the kernels come back to the markup."""
        format = self._format
        middle = format.middle.removeprefix(self.name_end.replace("#", HASH))
        first, repeats, second = middle.partition(NAME)
        others = [self._to_arguments(text, is_usual=False) for text in format.other_middles]
        after_name = _to_name(first, spaced=False) if repeats else either(self._to_arguments(first), *others)

        ending = _spaced(format.closing, gap("", NfaState(may_end=True)))
        onward = ending
        if format.separator is not None:
            onward = either(ending, _to_name(format.separator + format.head, spaced=True))
        after_arguments = _literal if parts(format.tail)[0] != format.tail or not format.tail else _spaced
        returns = {
            Header.AFTER_NAME: after_name,
            Header.AFTER_CALL: after_arguments(format.tail, onward),
            Header.AFTER_LAST_CALL: after_arguments(format.tail, ending),
        }
        if repeats:
            returns[Header.AFTER_NAME_AGAIN] = self._to_arguments(second)
        if xml := format.xml:
            tag = xml.value_close.strip(SPACING)
            before, _, after = xml.value_close.partition(tag)
            returns[Header.AFTER_RAW_VALUE] = to_key = gap(after, NfaState(role=Role.KEY_FOLLOWS))
            returns[Header.AFTER_XML_VALUE] = gap(before, exact(tag, to_key))
        return returns

    def _to_arguments(self, text: str, *, is_usual: bool = True) -> NfaState:
        arguments = NfaState(role=Role.ARGUMENTS_FOLLOW)
        if self._format.xml and not text.endswith(tuple(SPACING)):
            arguments = gap("", arguments)
        return _literal(text if self._format.xml else text.rstrip(" "), arguments, is_usual=is_usual)
