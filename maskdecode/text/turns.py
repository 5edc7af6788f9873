"""Finds the last assistant turn in a sequence, reading backwards from its end."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from maskdecode.errors import MaskError
from maskdecode.formats import THINK_OPEN, written_name
from maskdecode.tokens.vocabulary import Vocabulary

if TYPE_CHECKING:
    from maskdecode.guide import Guide

# Beside the one that the chat template writes: some tokenizers have no template, and Mistral's add nothing.
_KNOWN_HEADERS = (
    "<|im_start|>assistant\n",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|start_of_role|>assistant<|end_of_role|>",
    "[/INST]",
    "[/TOOL_RESULTS]",
)


class Turn(NamedTuple):
    spelling: bytes  # without the role header and the end token
    ended: bool


def open_turn(guide: Guide, ids: Any) -> list[int]:
    """The ids after the role header of the assistant turn that `ids` ends in; none if no turn is open.

    Without a header, a prompt that ends in the format's prefill counts as that prefill.
    """
    ids, layout = _flat(ids), _layout(guide)
    start, stop = next(layout.stretches(ids))
    turn = layout.behind_header(ids, start, stop)
    return turn if turn is not None else _trailing_prefill(guide, layout, ids, start)


def last_turn(guide: Guide, ids_or_text: Any) -> Turn:
    """The last assistant turn, open or ended. Where there is no role header, the input is bare output."""
    layout = _layout(guide)
    if isinstance(ids_or_text, str):
        return _last_turn_of_text(guide, layout, ids_or_text)
    ids = _flat(ids_or_text)
    for start, stop in layout.stretches(ids):
        if (turn := layout.behind_header(ids, start, stop)) is not None:
            return layout.up_to_end(turn + _listed(ids, stop, len(ids)))
    return layout.bare_output(_listed(ids, 0, len(ids)))


class _Header(NamedTuple):
    """An assistant header, split at its last control token. That token tells it from a message's text."""

    before: bytes
    marker: int | None  # None: the template writes its header as plain text
    after: bytes


class _Layout:
    """How one guide's sequences divide into turns. A boundary is a token that no turn can hold."""

    def __init__(self, guide: Guide) -> None:
        vocabulary = self.vocabulary = guide._vocabulary
        self.tags = guide._tags
        self.ends = frozenset(guide.eos_token_ids)
        self.padding = guide.tokenizer.pad_token_id
        self.boundaries = vocabulary.control - {vocabulary.markup.get(tag) for tag in self.tags} | self.ends
        self.vocab_size = guide.vocab_size
        self.header_texts = _header_texts(guide.tokenizer, vocabulary)
        self.headers = [self._split(text) for text in self.header_texts]

    def _split(self, header: str) -> _Header:
        for found in reversed(list(self.vocabulary.markup_pattern.finditer(header))):
            if (marker := self.vocabulary.markup[found[0]]) in self.boundaries:
                return _Header(header[: found.start()].encode(), marker, header[found.end() :].encode())
        return _Header(b"", None, header.encode())

    def stretches(self, ids: Any) -> Iterator[tuple[int, int]]:
        """The `(start, stop)` of each run of tokens between boundaries, from the last to the first."""
        stop = unread = len(ids)
        window = 16
        while unread:
            offset = max(unread - window, 0)
            tokens = _listed(ids, offset, unread)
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
        for before, marker, after in self.headers:
            if marker is None:
                tokens = _listed(ids, start, stop)
                if (found := self.spell(tokens).rfind(after)) >= 0:
                    return self.skip(tokens, found + len(after))
            elif marker == boundary:
                earlier = self.spell(_listed(ids, max(start - 1 - len(before), 0), start - 1))
                later = self.spell(_listed(ids, start, min(start + len(after) + 1, stop)))
                if not earlier.endswith(before):
                    continue
                # Some tokenizers add a space after each control token, and some strip what follows one.
                spellings = (after, b" " + after, after.lstrip()) if after else (after,)
                if (length := next((len(s) for s in spellings if later.startswith(s)), None)) is not None:
                    return self.skip(_listed(ids, start, stop), length)
        return None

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
        spellings = self.vocabulary.spellings
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocab_size:
                raise MaskError(
                    f"Token id {token} is outside 0 to {self.vocab_size - 1}. Pass ids from the guide's own "
                    "tokenizer; if the model's logits are wider, compile with vocab_size=."
                )
        return b"".join([spellings[token] for token in tokens if token < len(spellings)])

    def up_to_end(self, tokens: list[int]) -> Turn:
        end = next((position for position, token in enumerate(tokens) if token in self.ends), None)
        if end is not None:
            return Turn(self.spell(tokens[:end]), ended=True)
        while tokens and tokens[-1] == self.padding and self.padding in self.boundaries:
            tokens.pop()
        return Turn(self.spell(tokens), ended=False)

    def bare_output(self, tokens: list[int]) -> Turn:
        """The last run of tokens that holds more than padding, beginning and end tokens."""
        runs: list[list[int]] = [[]]
        for token in tokens:
            is_filler = token in self.boundaries or (token == self.padding and len(runs) > 1)
            if runs[-1] or not is_filler:
                runs[-1].append(token)
            if token in self.ends:
                runs.append([])
        last = next((run for run in reversed(runs) if run), None)
        return self.up_to_end(last) if last else Turn(b"", ended=len(runs) > 1)


_layouts: weakref.WeakKeyDictionary[Guide, _Layout] = weakref.WeakKeyDictionary()


def _layout(guide: Guide) -> _Layout:
    if guide not in _layouts:
        _layouts[guide] = _Layout(guide)
    return _layouts[guide]


def _header_texts(tokenizer: Any, vocabulary: Vocabulary) -> list[str]:
    known = [text for text in _KNOWN_HEADERS if vocabulary.markup_pattern.match(text)]
    own = _generation_prompt(tokenizer).partition(THINK_OPEN)[0].lstrip()
    if any(own.startswith(text) for text in known) or not own:
        return known
    return [own, *known]


def _generation_prompt(tokenizer: Any) -> str:
    """What the chat template adds to open an assistant turn."""
    from jinja2 import TemplateError

    messages = [{"role": "user", "content": "?"}]
    try:
        closed, opened = (
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add)
            for add in (False, True)
        )
    except (TemplateError, ValueError, TypeError):  # no template, or a broken one: `prompt` reports that
        return ""
    # Some templates end a closed conversation with an end token that an open one lacks.
    prefixes = (closed, closed.removesuffix(tokenizer.eos_token or ""))
    return next((opened.removeprefix(prefix) for prefix in prefixes if opened.startswith(prefix)), "")


def _trailing_prefill(guide: Guide, layout: _Layout, ids: Any, start: int) -> list[int]:
    wire = guide._wire
    reach = 64 + max((len(tool.name) for tool in guide.tools), default=0) * 4  # bytes, so also tokens
    tokens = _listed(ids, max(start, len(ids) - reach), len(ids))
    tail = layout.spell(tokens)
    found = tail.rfind(wire.opening.encode())
    if found < 0:
        return []
    written = tail[found + len(wire.opening) :].replace(b" ", b"")  # the format's spaces are optional
    for tool in guide.tools:
        whole = wire.lead + wire.head + written_name(tool.name, wire.middle) + wire.middle
        if whole.encode().replace(b" ", b"").startswith(written):
            return layout.skip(tokens, found)
    return []


def _last_turn_of_text(guide: Guide, layout: _Layout, text: str) -> Turn:
    """Text cannot tell a control token from its spelling, so those that stand inside a call are text."""
    spellings = layout.vocabulary.spellings
    ends = [spellings[token].decode(errors="replace") for token in layout.ends if token < len(spellings)]
    ends = [end for end in ends if end]
    starts = [found + len(header) for header in layout.header_texts if (found := text.rfind(header)) >= 0]
    if starts and not _is_bare(guide, layout, text):
        text = text[max(starts) :]

    ended = False
    if ends and (end := _first_end(text, ends, layout)) is not None:
        text, ended = text[:end], True
    return Turn(text.encode(errors="replace"), ended)


def _is_bare(guide: Guide, layout: _Layout, text: str) -> bool:
    """Whether `text` is output alone. A prompt has a control token before any call."""
    if text.lstrip().startswith((guide._wire.opening, THINK_OPEN)):
        return True
    before, opening, _ = text.partition(guide._wire.opening)
    if not opening or any(header.marker is None for header in layout.headers):
        return False
    vocabulary = layout.vocabulary
    return layout.boundaries.isdisjoint(map(vocabulary.markup.get, vocabulary.markup_pattern.findall(before)))


def _first_end(text: str, ends: list[str], layout: _Layout) -> int | None:
    """Where the first end token is that only padding, or another turn, follows."""
    markup = layout.vocabulary.markup
    for found in re.finditer(rf"(?:{'|'.join(map(re.escape, ends))})\s*", text):
        following = layout.vocabulary.markup_pattern.match(text, found.end())
        if found.end() < len(text) and not (following and markup[following[0]] in layout.boundaries):
            continue
        line = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        in_string = '{"' in line and re.sub(r"\\.", "", line[line.find('{"') :]).count('"') % 2
        if not in_string or found.end() == len(text):
            return found.start()
    return None


def _flat(ids: Any) -> Any:
    """A list, array or tensor of one sequence, unread but for its shape."""
    shape = getattr(ids, "shape", None)
    if shape is not None and len(shape) == 2 and shape[0] == 1:
        return ids[0]
    is_sequence = isinstance(ids, Sequence) and not isinstance(ids, str | bytes | bytearray)
    if len(shape) == 1 if shape is not None else is_sequence:
        return ids
    given = type(ids).__name__ if shape is None else f"shape {tuple(shape)}"
    raise MaskError(f"Expected the token ids of one sequence, not {given}. Pass one row, such as out[0].")


def _listed(ids: Any, start: int, stop: int) -> list[int]:
    part = ids[start:stop]
    tokens = part.tolist() if hasattr(part, "tolist") else list(part)
    if set(map(type, tokens)) <= {int}:
        return tokens
    numbers = [token.tolist() if hasattr(token, "tolist") else token for token in tokens]
    for number in numbers:
        if type(number) is not int:
            raise MaskError(f"A token id is an integer, not {number!r:.60}. Pass one row, such as out[0].")
    return numbers
