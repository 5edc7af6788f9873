"""Derives what a template writes around its calls: headers, thinking, text and end tokens."""

import re
from collections.abc import Collection
from typing import Any

from maskdecode.formats.record import Markers
from maskdecode.formats.spelling import MARKER, SPACING, leading_tag
from maskdecode.templates.prober import (
    KEYS,
    RESULT,
    TEXT,
    THINKING_OFF,
    THINKING_ON,
    THOUGHT,
    TOOL,
    Calls,
    Pieces,
    Prober,
    Underivable,
)

_CALL: Calls = [(TOOL, {KEYS[0]: 771})]
_MOST_WORDS_OF_MARKUP = 8
_THINK_MARKER = re.compile(r"</?([\w:]*think[\w:]*)>")


def named_thinking(text: str) -> Markers | None:
    """The pair to which a tag such as <think> in `text` belongs."""
    marker = _THINK_MARKER.search(text)
    return Markers(f"<{marker[1]}>", f"</{marker[1]}>") if marker else None


def _if_tagged(text: str) -> str:
    """Plain text is a header only with a tag in it. Other signs are too common in a turn."""
    return text if MARKER.search(text) else ""


class Surroundings:
    """Everything of a template's turn but the calls themselves."""

    def __init__(self, prober: Prober, tokens: Collection[str], known_ends: Collection[str]) -> None:
        self._prober = prober
        call = prober.turn(_CALL, **THINKING_OFF)
        text = prober.turn(text=TEXT, **THINKING_OFF)
        prompts = [prober.prompt(**options) for options in ({}, THINKING_ON, THINKING_OFF)]
        if not call or TEXT not in text:
            raise Underivable
        self._call_followed = prober.turn(_CALL, followed=True)
        self._text_followed = prober.turn(text=TEXT, followed=True)
        thought = self._thought()
        several = prober.turn([*_CALL, *_CALL])
        rendered = "\0".join(
            [call, text, several, thought, *prompts, self._call_followed, self._text_followed]
        )
        self.tokens = [token for token in tokens if token in rendered]
        self.pieces = pieces = Pieces(self.tokens)

        closed = prober.prompt(opened=False)
        # Some templates open another turn whatever they are asked, and some end every text with instructions.
        is_followed = closed == prompts[0] or len(closed.split()) > _MOST_WORDS_OF_MARKUP
        self._unasked = "".join(pieces.of(closed)[1:]) if is_followed else ""
        added = prompts[0].removeprefix(closed) if prompts[0].startswith(closed) else ""
        if added.strip() and not text.startswith(closed) and added in text:
            prompts = [text[: text.index(added) + len(added)]]

        self._start = pieces.common_start([*prompts, call, text, *filter(None, [thought])])
        self.thinking = self._thinking(thought, prompts, call, text)
        self.closes_alone = self._closes_alone([*prompts, call, text])
        self.headers = self._headers(pieces.common_start([closed, self._start]))
        inside = several.rpartition("771")[0] + call.partition("771")[0] + thought.rpartition("zq")[0]
        ends = self._ends(call, text, known_ends, pieces.tokens(inside.replace(self._start, "", 3)))
        self.ends = tuple(dict.fromkeys(ends))

        # Some templates take a last message to go on in the prompt's think block.
        is_thought = self.thinking and self.body(text).startswith(self.thinking.open)
        self.text_turn = self._text_followed if is_thought else text
        before, _, after = self.body(self.text_turn).partition(TEXT)
        self.text = Markers(before, after.rstrip(SPACING)) if before.strip() else None
        self._no_content: str | None = ""
        self.margin = ""
        self.preamble = self._preamble(self.text, call) if self.text else None

    def whole(self, rendered: str) -> str:
        """A turn without its header and its end token."""
        if not rendered or not rendered.startswith(self._start):
            raise Underivable
        turn = rendered.removeprefix(self._start).removesuffix(self._unasked)
        stops = [turn.index(end) for end in self.ends if end in turn]
        return turn[: min(stops, default=None)]

    def body(self, rendered: str) -> str:
        """The same, without an empty think block."""
        return self._behind_thinking(self.whole(rendered))

    def calls(self, calls: Calls, **options: Any) -> str:
        """A turn's calls, and the whitespace before them."""
        rendered = self._prober.turn(calls, text=self._no_content, **THINKING_OFF, **options)
        return self.body(rendered).removeprefix(self.margin)

    def _thought(self) -> str:
        """A turn with thinking in it, if the template writes one."""
        for calls, text in (((), TEXT), (_CALL, "")):
            rendered = self._prober.turn(calls, text=text, thought=THOUGHT, **THINKING_ON)
            if THOUGHT in rendered:
                return rendered
        return ""

    def _thinking(self, thought: str, prompts: list[str], call: str, text: str) -> Markers | None:
        """This also moves the start of the turn back, where every prompt opens the block."""
        if not thought:
            own = _THINK_MARKER.search(self._start)
            self._start = self._start[: own.start()] if own else self._start
            return named_thinking("".join([*prompts, call])) or self._empty_block(prompts[-1])

        before, _, after = thought.removeprefix(self._start).partition(THOUGHT)
        plain, word = (text, TEXT) if TEXT in after else (call, TOOL)
        after = after.partition(word)[0]
        first = leading_tag(after.lstrip(SPACING), self.tokens)
        if not before.strip():
            with_thinking = prompts[1] if len(prompts) > 1 else prompts[0]
            opened = with_thinking.removeprefix(self._start)
            if opened.strip() in ("", first):
                opened = self._opener_in_header(after) + before
                self._start = self._start.removesuffix(opened.removesuffix(before))
            before = opened
        usual = plain.removeprefix(self._start).partition(word)[0]
        if after.endswith(usual) and not (first and first in usual):
            return Markers(before, after.removesuffix(usual))
        closing = first or after.strip()
        beyond = after.partition(closing)[2].lstrip(SPACING)
        return Markers(before, after.removesuffix(beyond))

    def _empty_block(self, prompt: str) -> Markers | None:
        """With thinking off, a prompt may open the block and close it at once."""
        block = prompt.removeprefix(self._start).strip(SPACING)
        tokens = self.pieces.tokens(block)
        if len(tokens) == 2 and block.startswith(tokens[0]) and block.endswith(tokens[1]):
            return Markers(block.removesuffix(tokens[1]), tokens[1])
        return None

    def _opener_in_header(self, closing: str) -> str:
        """From the marker that has the closer's word, or that stands before it. Else from the last one."""
        pieces = self.pieces.of(self._start)
        words = re.findall(r"[A-Za-z]{4,}", "".join(self.pieces.of(closing.lstrip(SPACING))[:2]))
        named = [at for at, piece in enumerate(pieces) if any(word in piece for word in words[-1:])]
        markers = [at for at, piece in enumerate(pieces) if piece in self.tokens or MARKER.fullmatch(piece)]
        markers = [at for at in markers if at <= named[-1]] if named else markers
        if not markers:
            raise Underivable
        return "".join(pieces[markers[-1] :])

    def _behind_thinking(self, turn: str) -> str:
        if not self.thinking:
            return turn
        opened = turn.lstrip(SPACING).removeprefix(self.thinking.open.strip(SPACING)).lstrip(SPACING)
        closing = self.thinking.close.strip(SPACING)
        if not opened.startswith(closing):
            return turn
        spacing = self.thinking.close.partition(closing)[2]
        return opened.removeprefix(closing).removeprefix(spacing)

    def _closes_alone(self, rendered: list[str]) -> bool:
        """Whether a turn, or a history that leaves out the prompt's opener, may start with the closer."""
        if not self.thinking:
            return False
        opening, closing = (text.strip(SPACING) for text in self.thinking)
        turns = [text.removeprefix(self._start).strip(SPACING) for text in rendered]
        return any(turn == opening or turn.startswith(closing) for turn in turns)

    def _headers(self, closed: str) -> tuple[str, ...]:
        own = self._start.removeprefix(closed).lstrip() or self._from_last_token(self._start)
        behind = self._call_followed.partition(RESULT)[2]
        if self.thinking:
            behind = re.split("|".join(re.escape(text.strip(SPACING)) for text in self.thinking), behind)[0]
        # DeepSeek V3.2 goes on behind its results with no token at all.
        other = "" if own.strip() in behind else self._from_last_token(behind) or _if_tagged(behind)
        return tuple(header for header in (own, other) if header.strip())

    def _from_last_token(self, text: str) -> str:
        tokens = self.pieces.tokens(text)
        return text[text.rindex(tokens[-1]) :] if tokens else ""

    def _ends(self, call: str, text: str, known: Collection[str], inside: list[str]) -> list[str]:
        """A token that stands `inside` a turn cannot end one."""

        def tokens(text: str) -> list[str]:
            return [token for token in self.pieces.tokens(text) if token not in inside]

        def first_token(text: str) -> list[str]:
            return [token for token in tokens(text)[:1] if text.lstrip().startswith(token)]

        behind_text = text.removesuffix(self._unasked).partition(TEXT)[2]
        before_text = self._behind_thinking(text.removeprefix(self._start)).partition(TEXT)[0]
        found = tokens(behind_text)
        if before_text.strip():  # the text is wrapped, so its own closer comes first
            ends = [token for token in found if token in known][:1] or found[-1:]
        else:
            ends = found[:1] + first_token(self._text_followed.partition(TEXT)[2])

        behind_call = call.removesuffix(self._unasked).partition("771")[2]
        of_call = tokens(behind_call)
        if any(token in ends or token in known for token in of_call):
            return ends + [token for token in of_call if token in known][:1]
        if not found:  # the template ends no turn, so the next message's first token does
            onward = self._call_followed.partition("771")[2].partition(RESULT)[0]
            if any(token in ends for token in tokens(onward)):
                return ends
            if onward.startswith(behind_call) and (opens := first_token(onward.removeprefix(behind_call))):
                return ends + opens
        return ends + [token for token in of_call[-1:] if behind_call.rstrip().endswith(token)]

    def _preamble(self, text: Markers, call: str) -> Markers | None:
        """This also finds whether the calls always have an empty text before them."""
        both = self._prober.turn(_CALL, text=TEXT, **THINKING_OFF)
        if not both:
            return None
        before, found, after = self.body(both).partition(TOOL)[0].partition(TEXT)
        is_thought = self.thinking and before.strip() == self.thinking.open.strip()
        if not found or not before.strip() or is_thought:
            return None
        if self.body(call).startswith(before):
            bare = self._prober.turn(_CALL, text=None, **THINKING_OFF)
            if bare:
                self._no_content, call = None, bare
        to_name = self.body(call).partition(TOOL)[0]
        if not to_name.startswith(before):
            return Markers(before, after.removesuffix(to_name))
        preamble = Markers(before, self.pieces.common_start([after, text.close]))
        self._no_content, self.margin = "", "".join(preamble)
        return preamble
