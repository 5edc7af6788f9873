"""A stand-in for a model, whose logits favour the next token of a script."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from maskdecode.errors import MaskdecodeError
from maskdecode.formats import Format
from maskdecode.formats.writing import WrittenCall, write_calls
from maskdecode.models.backends.array_sampling import ArraySampling
from maskdecode.models.backends.interface import Backend, Choose, ModelFacts, shared_length
from maskdecode.parser.codec import Codec
from maskdecode.parser.turns import open_turn
from maskdecode.runtime.budget.routes import Routes
from maskdecode.runtime.budget.token_budget import TokenBudget
from maskdecode.runtime.cursor import Cursor
from maskdecode.runtime.matcher import Matcher
from maskdecode.spec.reply import Call
from maskdecode_kernels.machine.layout import UNBOUNDED, Phase, State

WANTED, SECOND_BEST = 60.0, 30.0

_DELIMITER = re.compile(rb"""["',:}\])<>\n]""")
_QUOTED_NUMBER = re.compile(rb'[": ]*"(?=-?[\d.]+")')
_LONGEST_TOKEN = 64  # in bytes
_MOST_SKIPPED = 64  # delimiters
_WORDS = (Phase.NAME, Phase.KEY, Phase.RAW_KEY)

ScriptedCall = Call | Mapping[str, Any]
ScriptedTurn = str | ScriptedCall | Sequence[ScriptedCall]


class ScriptedModel:
    """A model that wants to write these turns, one after another, and the last of them ever after.

    A turn is text as the model would write it, a call, or a list of calls. A call is a `Call`, or a dict with
    a `name` and `arguments`, and is written in the guide's format. Each attempt that is refused uses up a
    turn. It stands wherever a model does in `Conversation`, `Decoder` and the framework models.

    >>> from maskdecode.testing import ScriptedModel
    >>> model = ScriptedModel([{"name": "get_time"}, "It is noon."])
    >>> md.Conversation(model, guide).run("What time is it?", {"get_time": lambda: "12:00"}).text
    'It is noon.'
    """

    def __init__(self, turns: Iterable[ScriptedTurn]) -> None:
        is_list = isinstance(turns, Iterable) and not isinstance(turns, str | Mapping)
        self._turns = list(map(_read_turn, turns)) if is_list else []
        if not self._turns:
            raise MaskdecodeError(f'A script is a list of turns, such as ["Hello."], not {turns!r:.60}.')
        self._taken = 0

    def next_turn(self, format: Format) -> str:
        turn = self._turns[min(self._taken, len(self._turns) - 1)]
        self._taken += 1
        return turn if isinstance(turn, str) else write_calls(format, turn)


def open_script(model: ScriptedModel, codec: Codec, settings: Mapping[str, Any], seed: int | None) -> Backend:
    facts = ModelFacts("scripted", None, codec.vocab_size, codec.vocab_size, end_ids=())
    actor = _Actor(model, codec, ArraySampling(settings, seed))
    return Backend(facts, actor, actor)


class _Line(NamedTuple):
    """A place in the script."""

    offset: int
    is_astray: bool = False  # the mask made it write something else, and it has not found back yet


class _Actor:
    """Follows the script. Where the mask forbids that, it writes the least that lets it go on."""

    def __init__(self, model: ScriptedModel, codec: Codec, sampling: ArraySampling) -> None:
        self._model, self._codec, self._sampling = model, codec, sampling
        self.ids: list[int] = []
        self._script, self._prompt_length = b"", 0
        self._lines: list[_Line] = []  # behind the prompt, and behind each later token

    def rewind(self, ids: Sequence[int]) -> int:
        self._script = self._model.next_turn(self._codec.format).encode()
        self._prompt_length, self._lines = len(ids) + 1, []
        del self.ids[shared_length(self.ids, list(ids)) :]
        return len(self.ids)

    def room_for_draft(self, length: int) -> int:
        return 0

    def keep(self, length: int) -> None:
        del self.ids[length:]
        del self._lines[max(length - self._prompt_length + 2, 1) :]

    def feed(self, tokens: Sequence[int], last: int = 1) -> np.ndarray:
        self.ids += tokens
        spell = self._codec.vocabulary.spell
        if not self._lines:
            prefill = spell(open_turn(self._codec, self.ids[: self._prompt_length]))
            endings = (prefill[start:] for start in range(len(prefill) + 1))  # behind any empty think block
            self._lines = [_Line(next(len(text) for text in endings if self._script.startswith(text)))]
        for token in self.ids[self._prompt_length + len(self._lines) - 1 :]:
            self._lines.append(self._line_behind(self._lines[-1], spell([token])))
        logits = np.zeros((1, self._codec.vocab_size), np.float32)
        if not self._lines[-1].is_astray:
            logits[0, self._token_at(self._lines[-1].offset)] = WANTED
        return logits

    def turn(self, prompt: Sequence[int], room: int, settings: Mapping[str, Any], seed: int | None) -> Choose:
        draw = self._sampling.turn(prompt, room, settings, seed)

        def choose(output: Sequence[int], logits: np.ndarray, cursor: Cursor) -> int:
            line = self._lines[-1]
            if not line.is_astray and cursor.after(self._token_at(line.offset)).is_legal:
                return draw(output, logits, cursor)
            resumed = self._way_back(cursor, line.offset)
            second = _shortest_way_on(cursor.matcher()) if resumed is None else self._token_at(resumed)
            logits[second] = SECOND_BEST
            token = draw(output, logits, cursor)
            if token == second and resumed is not None:
                self._lines.append(_Line(resumed + len(self._codec.vocabulary.spell([token]))))
            return token

        return choose

    def _token_at(self, offset: int) -> int:
        vocabulary, ahead = self._codec.vocabulary, self._script[offset : offset + _LONGEST_TOKEN]
        if not ahead:
            return self._codec.end_ids[0]
        if ahead[0] & 0xC0 == 0x80:  # within a character
            return vocabulary.encode_bytes(ahead[:1])[0]
        return vocabulary.encode(ahead.decode(errors="ignore"), self._codec.tags)[0]

    def _line_behind(self, line: _Line, written: bytes) -> _Line:
        """Another spelling of the script counts as its own."""
        if self._script.startswith(written, line.offset) and not line.is_astray:
            return _Line(line.offset + len(written))
        if written.strip() == b'"' and self._script[line.offset : line.offset + 1].isalnum():
            return line  # the mask has put a bare word in quotes
        signs = [b"" if sign in b" _-" else re.escape(bytes([sign])) for sign in written]
        spelling = re.compile(b"".join(b"[ _-]?" + sign for sign in signs), re.IGNORECASE)
        found = None if line.is_astray else spelling.match(self._script, line.offset)
        return _Line(found.end()) if found else _Line(line.offset, is_astray=True)

    def _way_back(self, cursor: Cursor, offset: int) -> int | None:
        """The first delimiter from which the script is legal to its end, or through the next name or key."""
        quote = _QUOTED_NUMBER.match(self._script, offset)
        if quote and cursor.after(self._token_at(quote.end())).is_legal:
            return quote.end()
        for found in islice(_DELIMITER.finditer(self._script, offset), _MOST_SKIPPED):
            matcher, place, was_in_word = cursor.matcher(), found.start(), False
            while matcher.accept(token := self._token_at(place)):
                is_in_word = matcher.position.state[State.PHASE] in _WORDS
                if matcher.finished or (was_in_word and not is_in_word):
                    return found.start()
                place, was_in_word = place + len(self._codec.vocabulary.spell([token])), is_in_word
        return None


def _shortest_way_on(matcher: Matcher) -> int:
    return TokenBudget.of(matcher, UNBOUNDED, Routes(matcher.engine, matcher.position)).witness.token


def _read_turn(turn: ScriptedTurn) -> str | list[WrittenCall]:
    if isinstance(turn, str):
        return turn
    calls = turn if isinstance(turn, list | tuple) else [turn]
    return [_read_call(call, f"call{number:05}") for number, call in enumerate(calls)]


def _read_call(call: Any, identity: str) -> WrittenCall:
    match call:
        case Call():
            return call.name, call.arguments, identity
        case {"name": str(name)} if call.keys() <= {"name", "arguments"}:
            return name, call.get("arguments", {}), identity
    raise MaskdecodeError(
        f'A scripted turn is text, or calls such as {{"name": "f", "arguments": {{}}}}, not {call!r:.60}. '
        "Write a typed answer as JSON text."
    )
