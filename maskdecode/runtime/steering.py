"""Where the mask overruled the model's meaning, worked out from a finished turn and a glance at each step.

A masked token that the model favoured is compared with what was written in its place. If the two differ only
in spacing, in spelling or in the order of keys, nothing was lost. Otherwise their first difference is the
place to report.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from maskdecode.runtime.course import Course, Spot, answer_in, path_in
from maskdecode.runtime.engine import Engine
from maskdecode.runtime.matcher import Matcher
from maskdecode.runtime.wording import Wording
from maskdecode.spec.choice import Choice, auto
from maskdecode.spec.reply import Reply, Steered
from maskdecode.text.turns import open_turn

RIVALS = 8
NEGLIGIBLE = 0.01
"""Most steps lose less than this, and are spared the search for their likeliest masked tokens."""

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


class Glance(NamedTuple):
    """The probabilities of one step. The last two are left out where next to nothing was removed."""

    removed: float
    best_legal: float = 1.0
    rivals: tuple[tuple[int, float], ...] = ()  # the likeliest masked tokens, best first


class _Clash(NamedTuple):
    """What one masked token meant."""

    spot: Spot
    wanted: bytes
    opens_call: bool = False


class _Bend(NamedTuple):
    """A step at which the model was overruled."""

    clash: _Clash
    share: float


class Review:
    """One turn behind `prompt`. `glances` has an entry for each token of `output`, or is empty."""

    def __init__(
        self,
        engine: Engine,
        choice: Choice,
        prompt: Any,
        output: Sequence[int],
        glances: Sequence[Glance | None],
    ) -> None:
        self._engine, self._choice = engine, choice
        self._wording = Wording(engine.codec.wire)
        self._prefill = open_turn(engine.codec, prompt)
        self._tokens = [*self._prefill, *output]
        self.course = Course(engine, choice, self._tokens)
        self.legal_output = self._tokens[len(self._prefill) : self.course.length]
        seen = enumerate(glances[: len(self.legal_output)], len(self._prefill))
        self._glances = {position: glance for position, glance in seen if glance}

    def annotate(self, reply: Reply, first_cut: int | None) -> Reply:
        """`reply` with its steering. `first_cut` is the first token of the output that a budget changed."""
        bends, call_shares = self._bends()
        cut = None if first_cut is None else self.course.spots_of(len(self._prefill) + first_cut)[0].call
        in_values = [bend for bend in bends if bend.clash.spot.part == "arguments"]
        names = self._name_shares()
        calls = [
            replace(
                call,
                steering=names.get(index),
                steered=_merged(
                    [bend for bend in in_values if bend.clash.spot.call == index], call.arguments
                ),
                cut_short=cut is not None and index >= cut,
            )
            for index, call in enumerate(reply.calls)
        ]
        steered = _merged([bend for bend in bends if bend.clash.spot.part != "arguments"], None)
        if not self.course.names:
            steered += _merged(in_values, answer_in(reply.text)[1])
        return replace(
            reply,
            calls=calls,
            truncated=reply.truncated or (cut is not None and not calls),
            steering=_combined(call_shares) if self._glances and not self.course.names else None,
            steered=steered,
        )

    def _name_shares(self) -> dict[int, float]:
        """By call. A name that stood in the prompt was not measured."""
        shares: dict[int, list[float]] = {}
        for position, glance in self._glances.items():
            for call in {spot.call for spot in self.course.spots_of(position) if spot.part == "name"}:
                others = sum(chance for token, chance in glance.rivals if self._keeps_name(position, token))
                shares.setdefault(call, []).append(max(glance.removed - others, 0))
        return {call: _combined(removed) for call, removed in shares.items()}

    def _keeps_name(self, position: int, rival: int) -> bool:
        """Whether `rival` ends the name as it was written, and was masked for what it holds behind that."""
        first, spelling = self.course.offsets[position], self._engine.codec.vocabulary.spell([rival])
        parting = self._parting(first, spelling)
        return parting is not None and self.course.spots[parting[0]].part == "arguments"

    def _bends(self) -> tuple[list[_Bend], list[float]]:
        """The steps that were overruled, and for each step the share that would have opened a call."""
        bends, call_shares = [], []
        for position, glance, unchosen in self._contested_steps():
            rivals = [(self._clash(position, token, unchosen), chance) for token, chance in glance.rivals]
            meant = [(clash, chance) for clash, chance in rivals if clash]
            call_shares.append(sum(chance for clash, chance in meant if clash.opens_call))
            if not meant or meant[0][1] < FAINT * max(glance.best_legal, rivals[0][1]):
                continue
            # A slip in the format counts for neither side, and another spelling for what was written.
            alike = [chance for token, chance in glance.rivals if self._respells(position, token)]
            lost = glance.removed - sum(chance for clash, chance in rivals if not clash)
            lost = max(lost, meant[0][1])
            share = lost / (lost + 1 - glance.removed + sum(alike))
            if meant[0][1] >= max([glance.best_legal, *alike]) or share > 0.5:
                bends.append(_Bend(meant[0][0], share))
        return bends, call_shares

    def _respells(self, position: int, rival: int) -> bool:
        """Whether `rival` is what was written in another spelling, such as False for false."""
        spelling = self._engine.codec.vocabulary.spell([rival])
        return bool(spelling.strip()) and self._parting(self.course.offsets[position], spelling) is None

    def _contested_steps(self) -> Iterator[tuple[int, Glance, Matcher | None]]:
        """Each with a matcher that knows only the format, unless the turn has left that behind."""
        contested = {position for position, glance in self._glances.items() if glance.rivals}
        if not contested:
            return
        start = self._engine.start(auto(max_thinking=self._choice.max_thinking))
        unchosen: Matcher | None = Matcher(self._engine, start, self._prefill)
        for position in range(len(self._prefill), max(contested) + 1):
            if position in contested:
                yield position, self._glances[position], unchosen
            if unchosen and not unchosen.accept(self._tokens[position]):
                unchosen = None

    def _clash(self, position: int, rival: int, unchosen: Matcher | None) -> _Clash | None:
        """None if `rival` means what was written, or is a mere slip in the format."""
        spelling = self._engine.codec.vocabulary.spell([rival])
        first = self.course.offsets[position]
        if rival in self._engine.codec.end_ids and self.course.spots[first].word == "bare":
            spelling = b"\n"  # it ends a number, however the vocabulary spells it
        if (parting := self._parting(first, spelling)) is None:
            return None
        offset, rest = parting
        spot = self.course.spots[offset]
        if spot.word == "bare" and not spot.members:
            return self._clash_in_bare_answer(offset, rest)
        if self.course.begins_answer(offset) and self._is_another_answer(offset, rest):
            return _Clash(spot._replace(part="arguments"), self._wording.plain(b"", rest, None))
        if spot.part == "arguments":
            return self._clash_in_value(offset, rest)
        if spot.part == "name":
            return _Clash(
                spot, self._wording.plain(bytes(self.course.text[spot.since : offset]), rest, spot.word)
            )
        if spot.part == "thinking" or not unchosen:
            return None
        trial = Matcher(self._engine, unchosen.position)
        if not (rival < self._engine.vocab_size and trial.accept(rival)):
            return None
        opens_call = trial.part in ("markup", "name", "arguments")
        if not opens_call and not self.course.names:  # prose for an answer: that is the form, and no meaning
            return None
        begun = (
            _LAST_WORD.search(self.course.text, max(first - 40, 0), first) if spot.part == "text" else None
        )
        return _Clash(spot, (bytes(begun[0]) if begun else b"") + spelling.strip(), opens_call)

    def _is_another_answer(self, offset: int, rest: bytes) -> bool:
        """Prose may begin with a number too. Within a string or a list, the model can still say it."""
        is_bare = self.course.spots[offset + 1].word == "bare"
        return bool(_STARTS_VALUE.match(rest) or (is_bare and _STARTS_BARE_VALUE.match(rest)))

    def _clash_in_bare_answer(self, offset: int, rest: bytes) -> _Clash | None:
        """A number that the model would have gone on from, as in "6 times 7 is", may not be its answer."""
        spot, text = self.course.spots[offset], self.course.text
        begun = bytes(text[spot.since : offset])
        if begun.isalpha() or not (rest.strip() or _IN_BARE_WORD.match(text, offset)):
            return None
        return _Clash(spot, begun + rest.rstrip())

    def _clash_in_value(self, offset: int, rest: bytes) -> _Clash | None:
        spots = self.course.spots
        spot, after = spots[offset], spots[min(offset + 1, len(spots) - 1)]
        if spot.word == "bare" and after.word != "bare" and not _IN_BARE_WORD.match(rest):
            # Both end the number, so they differ over the next member.
            members = (*spot.members[:-1], spot.members[-1] + 1) if spot.members else ()
            spot = spot._replace(members=members, word=None)
        if not spot.members and not spot.word:
            return None  # such as a code fence before the arguments
        begun = bytes(self.course.text[spot.since : offset]) if spot.word else b""
        if spot.word == "key":
            key = (begun + rest).lstrip(_BEFORE_KEY)
            later = (first for first in self._keys.get((spot.call, spot.members[:-1]), []) if first > offset)
            if any(self._parting(first, key) is None for first in later):
                return None
            begun = begun.lstrip(_BEFORE_KEY)
            rest = key[len(begun) :]
        return _Clash(spot, self._wording.plain(begun, rest, spot.word))

    @cached_property
    def _keys(self) -> dict[tuple[int, tuple[int, ...]], list[int]]:
        """By call and object, the offset of each key."""
        keys: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        for end, (spot, after) in enumerate(pairwise(self.course.spots), 1):
            # In tagged arguments the closing tag is read as a key, but no value follows it.
            if spot.word == "key" != after.word and len(after.members) >= len(spot.members):
                first = end - len(self.course.text[spot.since : end].lstrip(_BEFORE_KEY))
                keys.setdefault((spot.call, spot.members[:-1]), []).append(first)
        return keys

    def _parting(self, offset: int, wanted: bytes) -> tuple[int, bytes] | None:
        """Where the text from `offset` on first differs from `wanted` in meaning, and the rest of that."""
        text, spots = self.course.text, self.course.spots
        while wanted:
            in_string = spots[offset].word == "string"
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
        spot = self.course.spots[offset]
        goes_on = _IN_BARE_WORD.match(wanted) or _IN_BARE_WORD.match(self.course.text, offset)
        return spot.word != "bare" or bool(spot.members and not goes_on)


def _combined(shares: Sequence[float]) -> float:
    """What is removed by steps that each remove one of these shares."""
    return 1.0 - math.prod([1 - share for share in shares])


def _merged(bends: Sequence[_Bend], value: Any) -> list[Steered]:
    """One entry for each place in `value`. The first bend there tells what the model had in mind."""
    places: dict[tuple[int, str], list[_Bend]] = {}
    for bend in bends:
        spot = bend.clash.spot
        places.setdefault((spot.call, path_in(value, spot.members)), []).append(bend)
    return [
        Steered(path, _combined([bend.share for bend in at]), at[0].clash.wanted.decode(errors="replace"))
        for (_, path), at in places.items()
    ]
