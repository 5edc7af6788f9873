"""Parsing while the model is still writing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from maskdecode.errors import MaskdecodeError
from maskdecode.parser.codec import Codec
from maskdecode.parser.parsing import Delta, TurnParser
from maskdecode.parser.turns import open_turn
from maskdecode.spec.checks import token_ids
from maskdecode.spec.choice import Choice
from maskdecode.spec.reply import Reply


class Stream:
    """One turn, read token by token. `after` is the prompt, whose prefill or think block begins the turn."""

    def __init__(self, codec: Codec, *, after: Any = None, choice: Choice | None = None) -> None:
        self._codec = codec
        self._parser = TurnParser(codec.program, choice)
        self._reply: Reply | None = None
        if after is not None:
            self._read(open_turn(codec, after))

    def feed(self, tokens: int | Iterable[int]) -> list[Delta]:
        """The OpenAI-style deltas that these tokens settle. Tokens behind the turn's end are ignored.

        >>> guide.stream().feed(tokenizer.encode("Noon.<|im_end|>Night."))
        [{'content': 'Noon.'}]
        """
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        ids = tokens if isinstance(tokens, Iterable) else [tokens]
        self._read(token_ids("A stream", ids, self._codec.vocab_size))
        return self._take_deltas()

    def finish(self) -> list[Delta]:
        """Say that no more tokens will come, and get what was held back. An end token does the same.

        >>> stream = guide.stream()
        >>> stream.feed(tokenizer.encode("1 <")), stream.finish()
        ([{'content': '1'}], [{'content': ' <'}])
        """
        if self._reply is None:
            self._reply = self._parser.close(ended=False)
        return self._take_deltas()

    @property
    def reply(self) -> Reply:
        """What `Guide.parse` gives for the same tokens, with the ids that the deltas carried."""
        if self._reply is None:
            raise MaskdecodeError("The turn is still open: feed its end token, or call finish(), first.")
        return self._reply

    def _read(self, ids: list[int]) -> None:
        if self._reply is not None:
            return
        end = next((at for at, token in enumerate(ids) if token in self._codec.end_ids), None)
        self._parser.feed(self._codec.vocabulary.spell(ids[:end]))
        if end is not None:
            self._reply = self._parser.close(ended=True)

    def _take_deltas(self) -> list[Delta]:
        deltas = self._parser.deltas.copy()
        self._parser.deltas.clear()
        return deltas
