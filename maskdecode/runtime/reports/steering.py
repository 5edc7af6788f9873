"""Where the mask overruled the model's meaning, worked out from a finished turn and what each step removed.

A masked token that the model favoured is compared with what was written in its place. If the two differ only
in spacing, in spelling or in the order of keys, nothing was lost. Otherwise their first difference is the
place to report.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, Literal, NamedTuple

from maskdecode.compiler.program import with_any_arguments
from maskdecode.parser.trace import Part, Position, Trace
from maskdecode.runtime.engine import Engine
from maskdecode.runtime.matcher import Matcher
from maskdecode.runtime.reports.token_trace import TokenTrace
from maskdecode.runtime.reports.wording import Wording
from maskdecode.runtime.watch import StepProbabilities
from maskdecode.spec.choice import Choice, auto

FAINT = 0.05
"""A token with less than this of the favourite's probability is no sign of what the model meant."""

_SPACING = b" \t\r\n"
_BEFORE_KEY = _SPACING + b"\"'"
_IN_BARE_WORD = re.compile(rb"[\w.+-]")
_STARTS_VALUE = re.compile(rb'["\[{]|null')
_STARTS_BARE_VALUE = re.compile(rb"-|\d|(?i:true|false|none)\b")
_LAST_WORD = re.compile(rb"\S*\Z")
_RESPELLED = [(b"True", b"true"), (b"False", b"false"), (b"None", b"null"), (b"'", b'"')]
_ESCAPED = [(b"\n", b"\\n"), (b"\t", b"\\t"), (b"\r", b"\\r")]


class _Clash(NamedTuple):
    """What one masked token meant."""

    place: Position
    wanted: bytes
    opens_call: bool = False
    in_value: bool = True  # or else at a key, or between the members of an array or object
    key_start: bytes | None = None


class Bend(NamedTuple):
    """A step at which the mask led the model away from what it meant."""

    position: int  # in the output
    token: int  # that the model wanted there
    call: int  # the one that is being written, or else the next
    site: Literal["opening", "name", "key", "value", "other"]  # at an opening, it wanted no call
    members: tuple[int, ...]  # how many are complete in each open array or object
    wanted: str
    key_start: str | None  # at a key: how the wanted one begins, or None if it wanted no more
    share: float
    is_decisive: bool  # with no mask, the model's likeliest token would have been this one
    is_respelling: bool


class Review:
    """One turn. `steps` has an entry for each token of `output`, and `respellings` are positions in it."""

    def __init__(
        self,
        engine: Engine,
        choice: Choice,
        prefill: Sequence[int],
        output: Sequence[int],
        steps: Sequence[StepProbabilities | None],
        respellings: Collection[int],
    ) -> None:
        self._engine, self._choice = engine, choice
        self._is_bare = bool(choice.answer and choice.answer.is_bare)
        self._wording = Wording(engine.codec.format)
        self._prefill, self._respellings = prefill, respellings
        self._tokens = [*prefill, *output]
        self._trace = TokenTrace(engine, choice, self._tokens)
        self.legal_output = self._tokens[len(prefill) : self._trace.length]
        self._steps = [*repeat(None, len(prefill)), *steps[: len(self.legal_output)]]  # as `_tokens`
        self._unchosen_length = len(prefill)
        self.bends, self._call_shares = self._bends()

    @property
    def calls_begun(self) -> int:
        return self._trace.calls

    @property
    def last_part(self) -> Part:
        """Where the turn stops."""
        return self._trace.end.part

    @property
    def call_share(self) -> float | None:
        """In a turn without calls: the share that would have begun one."""
        return combined(self._call_shares) if not self.calls_begun and any(self._steps) else None

    def call_at(self, position: int) -> int:
        """How many calls were complete before this token of the output."""
        return self._trace.at(self._trace.offsets[len(self._prefill) + position]).call

    def is_stray(self, bend: Bend, names: Iterable[str]) -> bool:
        """Whether no arguments at all could go on as the model wanted. `names` are those of the calls."""
        vocabulary = self._engine.codec.vocabulary
        if bend.token in vocabulary.control or bend.token in vocabulary.markup.values():
            return False  # it only skips some of the call's end
        program = with_any_arguments(self._engine.program, names)
        before = self._trace.text[: self._trace.offsets[len(self._prefill) + bend.position]]
        return not Trace.of_turn(program, program.leaves).feed(bytes(before) + vocabulary.spell([bend.token]))

    def name_shares(self) -> dict[int, float]:
        """By call. A name that stood in the prompt was not measured."""
        shares: dict[int, dict[int, float]] = {}  # by call and token
        for place, start, stop in self._trace.spans("name"):
            for position in self._trace.tokens_within(start, stop):
                if position < len(self._steps) and (step := self._steps[position]):
                    others = sum(chance for token, chance in step.rivals if self._keeps_name(position, token))
                    shares.setdefault(place.call, {})[position] = max(step.removed - others, 0)
        return {call: combined(removed.values()) for call, removed in shares.items()}

    def _keeps_name(self, position: int, rival: int) -> bool:
        """Whether `rival` ends the name as it was written, and was masked for what it holds behind that."""
        spelling = self._engine.codec.vocabulary.spell([rival])
        parting = self._parting(self._trace.offsets[position], spelling)
        return parting is not None and self._trace.at(parting[0]).part == "arguments"

    def _bends(self) -> tuple[list[Bend], list[float]]:
        """The steps that were overruled, and for each step the share that would have opened a call."""
        bends, call_shares = [], []
        for position, step in enumerate(self._steps):
            if not (step and step.rivals):
                continue
            rivals = [(self._clash(position, token), chance) for token, chance in step.rivals]
            meant = [(clash, chance) for clash, chance in rivals if clash]
            tokens = [token for (token, _), (clash, _) in zip(step.rivals, rivals, strict=True) if clash]
            call_shares.append(sum(chance for clash, chance in meant if clash.opens_call))
            if not meant or meant[0][1] < FAINT * max(step.best_legal, rivals[0][1]):
                continue
            # A slip in the format counts for neither side, and another spelling for what was written.
            alike = [chance for token, chance in step.rivals if self._respells(position, token)]
            lost = step.removed - sum(chance for clash, chance in rivals if not clash)
            lost = max(lost, meant[0][1])
            share = lost / (lost + 1 - step.removed + sum(alike))
            is_decisive = meant[0][1] > max([step.best_legal, *alike])
            if is_decisive or share > 0.5:
                bends.append(
                    self._bend(position - len(self._prefill), tokens[0], meant[0][0], share, is_decisive)
                )
        return bends, call_shares

    def _bend(self, position: int, token: int, clash: _Clash, share: float, is_decisive: bool) -> Bend:
        place, wanted = clash.place, clash.wanted.decode(errors="replace")
        site: Any = "other" if clash.opens_call else "opening"
        if place.part == "name":
            site = "name"
        elif place.part == "arguments":
            site = "value" if clash.in_value else "key"
        is_respelling = position in self._respellings
        key_start = None if clash.key_start is None else clash.key_start.decode(errors="ignore")
        return Bend(
            position,
            token,
            place.call,
            site,
            place.members,
            wanted,
            key_start,
            share,
            is_decisive,
            is_respelling,
        )

    def _respells(self, position: int, rival: int) -> bool:
        """Whether `rival` is what was written in another spelling, such as False for false."""
        spelling = self._engine.codec.vocabulary.spell([rival])
        return bool(spelling.strip()) and self._parting(self._trace.offsets[position], spelling) is None

    def _unchosen_at(self, position: int) -> Matcher | None:
        """A new matcher that knows only the format, unless the turn has left that behind. Ask in order."""
        unchosen = self._unchosen
        while self._unchosen_length < position:
            if not unchosen.accept(self._tokens[self._unchosen_length]):
                return None
            self._unchosen_length += 1
        return Matcher(self._engine, unchosen.position)

    @cached_property
    def _unchosen(self) -> Matcher:
        start = self._engine.start(auto(max_thinking=self._choice.max_thinking))
        return Matcher(self._engine, start, self._prefill)

    def _clash(self, position: int, rival: int) -> _Clash | None:
        """None if `rival` means what was written, or is a mere slip in the format."""
        spelling = self._engine.codec.vocabulary.spell([rival])
        first = self._trace.offsets[position]
        if rival in self._engine.codec.end_ids and self._trace.at(first).word == "bare":
            spelling = b"\n"  # it ends a number, however the vocabulary spells it
        if (parting := self._parting(first, spelling)) is None:
            return None
        offset, rest = parting
        place = self._trace.at(offset)
        if place.word == "bare" and not place.members:
            return self._clash_in_bare_answer(offset, rest)
        if self._is_bare and (place.part == "arguments" or self._begins_answer(offset)):
            return self._clash_in_bare_text(offset, b"" if rival in self._engine.codec.end_ids else rest)
        if self._begins_answer(offset) and self._is_another_answer(offset, rest):
            return _Clash(place._replace(part="arguments"), self._wording.plain(b"", rest, None))
        if place.part == "arguments":
            return self._clash_in_value(offset, rest)
        if place.part == "name":
            return _Clash(place, self._wording.plain(self._word_before(offset), rest, place.word))
        if place.part == "thinking":
            return None
        opening = self._engine.codec.format.opening.strip().encode()
        if opening and spelling.strip() == opening and not self._trace.calls:  # even if no tool is left
            return _Clash(place, opening, opens_call=True)
        trial = self._unchosen_at(position)
        if not (trial and rival < self._engine.vocab_size and trial.accept(rival)):
            return None
        opens_call = trial.part in ("markup", "name", "arguments")
        if not opens_call and not self._trace.calls:  # prose for an answer: that is the form, and no meaning
            return None
        begun = b""
        if place.part == "text" and (word := _LAST_WORD.search(self._trace.text, max(first - 40, 0), first)):
            begun = bytes(word[0])
        return _Clash(place, begun + spelling.strip(), opens_call)

    def _word_before(self, offset: int) -> bytes:
        """What has been written of the word that is being read there."""
        return bytes(self._trace.text[self._trace.at(offset).word_start : offset])

    def _begins_answer(self, offset: int) -> bool:
        """Whether this byte is the answer's first. The place before it is still in the markup."""
        before, behind = self._trace.at(offset), self._trace.at(offset + 1)
        return not self.calls_begun and before.part == "markup" and behind.part == "arguments"

    def _is_another_answer(self, offset: int, rest: bytes) -> bool:
        """Prose may begin with a number too. Within a string or a list, the model can still say it."""
        is_bare = self._trace.at(offset + 1).word == "bare"
        return bool(_STARTS_VALUE.match(rest) or (is_bare and _STARTS_BARE_VALUE.match(rest)))

    def _clash_in_bare_text(self, offset: int, rest: bytes) -> _Clash:
        """It has no markup, so all of a token is meant."""
        place = self._trace.at(offset)
        begun = self._word_before(offset) if place.word else b""
        return _Clash(place._replace(part="arguments"), begun + rest)

    def _clash_in_bare_answer(self, offset: int, rest: bytes) -> _Clash | None:
        """A number that the model would have gone on from, as in "6 times 7 is", may not be its answer."""
        begun = self._word_before(offset)
        if begun.isalpha() or not (rest.strip() or _IN_BARE_WORD.match(self._trace.text, offset)):
            return None
        return _Clash(self._trace.at(offset), begun + rest.rstrip())

    def _clash_in_value(self, offset: int, rest: bytes) -> _Clash | None:
        place, after = self._trace.at(offset), self._trace.at(offset + 1)
        if place.word == "bare" and after.word != "bare" and not _IN_BARE_WORD.match(rest):
            place = place.behind_scalar()  # both end the number, so they differ over the next member
        if not place.members and not place.word:
            return None  # such as a code fence before the arguments
        begun = self._word_before(offset) if place.word else b""
        if place.word == "key":
            key = (begun + rest).lstrip(_BEFORE_KEY)
            if any(self._parting(first, key) is None for first in self._later_keys(offset)):
                return None
            begun = begun.lstrip(_BEFORE_KEY)
            rest = key[len(begun) :]
        in_value = place.in_scalar or (not place.word and self._follows_key(offset, place.members))
        key_start = None if in_value else self._wording.key_start(begun + rest)
        return _Clash(place, self._wording.plain(begun, rest, place.word), False, in_value, key_start)

    def _follows_key(self, offset: int, members: tuple[int, ...]) -> bool:
        """Whether this member has its key already."""
        while (place := self._trace.at(offset)).members == members and not place.word:
            offset -= 1
        return place.members == members and place.word == "key"

    def _later_keys(self, offset: int) -> Iterator[int]:
        """The offsets of the keys that follow in the same object."""
        trace, here = self._trace, self._trace.at(offset)
        depth = len(here.members)
        for key, _, stop in trace.spans("key", offset):
            if key.call != here.call or key.members[: depth - 1] != here.members[:-1]:
                return
            # In tagged arguments the closing tag is read as a key, but no value follows it.
            has_value = stop <= len(trace.text) and len(trace.at(stop).members) >= depth
            first = stop - len(trace.text[key.word_start : stop].lstrip(_BEFORE_KEY))
            if len(key.members) == depth and has_value and first > offset:
                yield first

    def _parting(self, offset: int, wanted: bytes) -> tuple[int, bytes] | None:
        """Where the text from `offset` on first differs from `wanted` in meaning, and the rest of that."""
        text = self._trace.text
        while wanted:
            in_string = self._trace.at(offset).word == "string"
            alike = [(wanted[:1], wanted[:1]), *(_ESCAPED if in_string else _RESPELLED)]
            if not in_string and self._is_free_to_space(offset, wanted):
                alike += [(bytes([space]), b"") for space in _SPACING]
                alike += [(b"", bytes([space])) for space in _SPACING]
            for meant, written in alike:
                if wanted.startswith(meant) and text.startswith(written, offset):
                    wanted, offset = wanted[len(meant) :], offset + len(written)
                    break
            else:
                return offset, wanted
        return None

    def _is_free_to_space(self, offset: int, wanted: bytes) -> bool:
        """Spacing ends a number, so it counts where one side goes on with it, and in a bare answer."""
        place = self._trace.at(offset)
        goes_on = _IN_BARE_WORD.match(wanted) or _IN_BARE_WORD.match(self._trace.text, offset)
        return place.word != "bare" or bool(place.members and not goes_on)


def combined(shares: Iterable[float]) -> float:
    """What is removed by steps that each remove one of these shares."""
    return 1.0 - math.prod([1 - share for share in shares])
