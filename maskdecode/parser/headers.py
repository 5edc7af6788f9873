"""How a sequence divides into turns: role headers, and the tokens that no turn can hold."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from maskdecode.formats import Format
from maskdecode.spec.checks import token_ids
from maskdecode.tokens.vocabulary import Vocabulary

# Beside the one that the chat template writes: some tokenizers have no template, and Mistral's add nothing.
_KNOWN_HEADERS = (
    "<|im_start|>assistant\n",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|header_start|>assistant<|header_end|>\n\n",
    "<|start_of_role|>assistant<|end_of_role|>",
    "[/INST]",
    "[/TOOL_RESULTS]",
)


class WrittenTurn(NamedTuple):
    spelling: bytes  # without the role header and the end token
    ended: bool


class _Header(NamedTuple):
    """An assistant header, split at its last control token. That token tells it from a message's text."""

    before: bytes
    marker: int | None  # None: the template writes its header as plain text
    after: bytes


class TurnLayout:
    """How one model's sequences divide into turns. A boundary is a token that no turn can hold."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        generation_prompt: Callable[[], str],
        format: Format,
        ends: Sequence[int],
        vocab_size: int,
    ) -> None:
        self.vocabulary, self.ends, self.vocab_size = vocabulary, frozenset(ends), vocab_size
        self.padding = vocabulary.pad_id
        tag_ids = {vocabulary.markup.get(tag) for tag in format.tags}
        self.boundaries = (vocabulary.control - tag_ids) | self.ends
        self.header_texts = _header_texts(generation_prompt, vocabulary, format)
        self.headers = [self._split(text) for text in self.header_texts]
        self.has_inner_headers = any(header.marker not in (None, *self.boundaries) for header in self.headers)

    def _split(self, header: str) -> _Header:
        markup = self.vocabulary.markup
        markers = list(self.vocabulary.markup_pattern.finditer(header))
        if not markers:
            return _Header(b"", None, header.encode())
        boundaries = [found for found in markers if markup[found[0]] in self.boundaries]
        last = (boundaries or markers)[-1]
        return _Header(header[: last.start()].encode(), markup[last[0]], header[last.end() :].encode())

    def stretches(self, ids: Any) -> Iterator[tuple[int, int]]:
        """The `(start, stop)` of each run of tokens between boundaries, from the last to the first."""
        stop = unread = len(ids)
        window = 16
        while unread:
            offset = max(unread - window, 0)
            tokens = ids_between(ids, offset, unread)
            if not self.boundaries.isdisjoint(tokens):
                for position in range(unread - 1, offset - 1, -1):
                    if tokens[position - offset] in self.boundaries:
                        yield position + 1, stop
                        stop = position
            unread, window = offset, window * 2
        yield 0, stop

    def behind_header(self, ids: Any, start: int, stop: int) -> list[int] | None:
        """What a stretch holds after its assistant header, or None if it has no such header."""
        boundary = int(ids[start - 1]) if start else None
        for header in self.headers:
            turn = None
            if header.marker is None:
                tokens = ids_between(ids, start, stop)
                if (found := self.spell(tokens).rfind(header.after)) >= 0:
                    turn = self.skip(tokens, found + len(header.after))
            elif header.marker == boundary:
                if (length := self._length_behind(header, ids, start, stop)) is not None:
                    turn = self.skip(ids_between(ids, start, stop), length)
            elif header.marker not in self.boundaries:
                turn = self._behind_inner_header(header, ids, start, stop)
            if turn is not None:
                return turn
        return None

    def _length_behind(self, header: _Header, ids: Any, start: int, stop: int) -> int | None:
        """If the marker before `start` is this header's, how many more bytes that has."""
        before, _, after = header
        earlier = self.spell(ids_between(ids, max(start - 1 - len(before), 0), start - 1))
        later = self.spell(ids_between(ids, start, min(start + len(after) + 1, stop)))
        # Some tokenizers add a space after each control token, and some strip what follows one.
        spellings = (after, b" " + after, after.lstrip()) if after else (after,)
        fitting = (len(spelling) for spelling in spellings if later.startswith(spelling))
        return next(fitting, None) if earlier.endswith(before) else None

    def _behind_inner_header(self, header: _Header, ids: Any, start: int, stop: int) -> list[int] | None:
        """A turn of several messages repeats its header. It starts at the first behind another role's."""
        tokens = ids_between(ids, start, stop)
        first = None
        has_prompt = start > 0
        for at in reversed([at for at, token in enumerate(tokens) if token == header.marker]):
            if (length := self._length_behind(header, ids, start + at + 1, stop)) is not None:
                first = tokens[at + 1 :], length
                has_prompt |= at == 0
            elif header.after.strip() and (at == 0 or tokens[at - 1] in self.vocabulary.control):
                has_prompt = True
                break
        return self.skip(*first) if first and has_prompt else None

    def skip(self, tokens: list[int], length: int) -> list[int]:
        """`tokens` less their first `length` bytes. A token that straddles the cut is spelled anew."""
        for position, token in enumerate(tokens):
            if length == 0:
                return tokens[position:]
            spelling = self.spell([token])
            if length < len(spelling):
                return self.vocabulary.encode_bytes(spelling[length:]) + tokens[position + 1 :]
            length -= len(spelling)
        return []

    def spell(self, tokens: list[int]) -> bytes:
        return self.vocabulary.spell(token_ids("A turn", tokens, self.vocab_size))

    def up_to_end(self, tokens: list[int]) -> WrittenTurn:
        end = next((position for position, token in enumerate(tokens) if token in self.ends), None)
        if end is not None:
            return WrittenTurn(self.spell(tokens[:end]), ended=True)
        while tokens and tokens[-1] == self.padding and self.padding in self.boundaries:
            tokens.pop()
        return WrittenTurn(self.spell(tokens), ended=False)

    def bare_output(self, tokens: list[int]) -> WrittenTurn:
        """The last run of tokens that holds more than padding, beginning and end tokens."""
        runs: list[list[int]] = [[]]
        for token in tokens:
            is_filler = token in self.boundaries or (token == self.padding and len(runs) > 1)
            if runs[-1] or not is_filler:
                runs[-1].append(token)
            if token in self.ends:
                runs.append([])
        last = next((run for run in reversed(runs) if run), None)
        return self.up_to_end(last) if last else WrittenTurn(b"", ended=len(runs) > 1)


def _header_texts(generation_prompt: Callable[[], str], vocabulary: Vocabulary, format: Format) -> list[str]:
    known = [text for text in _KNOWN_HEADERS if vocabulary.markup_pattern.match(text)]
    if format.headers:
        return list(dict.fromkeys([*format.headers, *known]))
    prompt = generation_prompt().lstrip()
    for marker in format.thinking or ():
        prompt = prompt.partition(marker.strip())[0]
    return [prompt, *known] if prompt and not prompt.startswith(tuple(known)) else known


def ids_between(ids: Any, start: int, stop: int) -> list[int]:
    """Reads no more of a long prompt than this."""
    return token_ids("A turn", ids[start:stop])
