"""Parsing while the model is still writing."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from maskdecode.errors import MaskdecodeError, MaskError
from maskdecode.spec.reply import Reply
from maskdecode.text.parsing import Delta, TurnParser
from maskdecode.text.turns import open_turn

if TYPE_CHECKING:
    from maskdecode.guide import Guide


class Stream:
    """One turn, read token by token. `after` is the prompt, whose prefill or think block begins the turn."""

    def __init__(self, guide: Guide, *, after: Any = None) -> None:
        self._guide = guide
        self._parser = TurnParser(guide)
        self._reply: Reply | None = None
        if after is not None:
            self._read(open_turn(guide, after))

    def feed(self, tokens: int | Iterable[int]) -> list[Delta]:
        """The OpenAI-style deltas that these tokens settle. Tokens behind the turn's end are ignored."""
        self._read(self._checked(tokens))
        return self._take_deltas()

    def finish(self) -> list[Delta]:
        """Say that no more tokens will come, and get what was held back. An end token does the same."""
        if self._reply is None:
            self._reply = self._parser.close(ended=False)
        return self._take_deltas()

    @property
    def reply(self) -> Reply:
        """What `Guide.parse` gives for the same tokens, with the ids that the deltas carried."""
        if self._reply is None:
            raise MaskdecodeError("The turn is still open: feed its end token, or call finish(), first.")
        return self._reply

    def _checked(self, tokens: Any) -> list[int]:
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        try:
            ids = [operator.index(token) for token in (tokens if isinstance(tokens, Iterable) else [tokens])]
        except TypeError:
            raise MaskError(
                "A stream reads one sequence: feed it a token id or a flat list of ids."
            ) from None
        for token in ids:
            if not 0 <= token < self._guide.vocab_size:
                raise MaskError(
                    f"Token id {token} is out of range: ids run from 0 to {self._guide.vocab_size - 1}."
                )
        return ids

    def _read(self, ids: list[int]) -> None:
        if self._reply is not None:
            return
        spellings = self._guide._vocabulary.spellings
        end = next((at for at, token in enumerate(ids) if token in self._guide.eos_token_ids), None)
        self._parser.feed(b"".join(spellings[token] for token in ids[:end] if token < len(spellings)))
        if end is not None:
            self._reply = self._parser.close(ended=True)

    def _take_deltas(self) -> list[Delta]:
        deltas = self._parser.deltas.copy()
        self._parser.deltas.clear()
        return deltas
