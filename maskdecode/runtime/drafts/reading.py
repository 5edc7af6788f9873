"""The names, keys and values that an unfinished turn holds, read off its trace as that grows."""

from maskdecode.formats import Format
from maskdecode.parser.trace import Position, Trace
from maskdecode.runtime.drafts.copies import unescaped
from maskdecode.runtime.drafts.guesses import Scalar, Steps, Written
from maskdecode.runtime.reports.wording import Wording


class TurnSoFar:
    def __init__(self, trace: Trace, format: Format) -> None:
        self._trace, self._wording = trace, Wording(format)
        self._names: list[str] = []
        self._scalars: list[Scalar] = []
        self._keys: dict[tuple[int, ...], str] = {}  # of the latest call, by their members
        self._offset = self._length = 0  # behind the last whole word, and of all that was looked at

    def written(self, *, with_open_value: bool = False) -> Written:
        self._catch_up()
        place = self._trace.end
        open_values = (
            [self._scalar(place, len(self._trace.text))] if with_open_value and place.in_scalar else []
        )
        return Written(self._names, self._scalars + open_values)

    def steps(self, members: tuple[int, ...]) -> Steps:
        """A member of an object that has no key yet gets its number, as an item does."""
        self._catch_up()
        return self._steps(members)

    def _steps(self, members: tuple[int, ...]) -> Steps:
        return tuple(self._keys.get(members[: depth + 1], count) for depth, count in enumerate(members))

    def value(self, place: Position, stop: int, *, escapes: bool = True, is_whole: bool = False) -> str:
        """As far as it goes, without its quotes."""
        raw = bytes(self._trace.text[place.word_start : stop])
        if place.word == "string":
            text = self._wording.unquoted(raw, is_whole=is_whole)
        else:
            text = raw.strip().rstrip(b",}])")  # a number ends at the byte behind it
        return (unescaped(text) if escapes else text).decode(errors="ignore")

    def _scalar(self, place: Position, stop: int, *, is_whole: bool = False) -> Scalar:
        steps = self._steps(place.members)
        return Scalar(max(len(self._names) - 1, 0), steps, self.value(place, stop, is_whole=is_whole))

    def _catch_up(self) -> None:
        if self._length == len(self._trace.text):
            return
        self._length = len(self._trace.text)
        for place, stop in self._trace.whole_words(self._offset):
            raw, self._offset = bytes(self._trace.text[place.word_start : stop]), stop
            if place.word == "name":
                self._names.append(self._wording.plain(b"", raw.lstrip(), "name").decode(errors="ignore"))
                self._keys = {}
            elif place.word == "key":
                key = self._wording.plain(b"", raw.lstrip(b" ,\n\"'"), "key")
                self._keys[place.members] = key.decode(errors="ignore").rstrip("'")
            else:
                self._scalars.append(self._scalar(place, stop, is_whole=True))
