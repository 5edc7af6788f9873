"""Holds a guide's masks against the oracle's, token by token."""

import random

import numpy as np
import pytest

import maskdecode as md
from support.oracle import Oracle
from support.samples import tools_of
from support.walks import encode, mask_row, spell, walk


class Comparison:
    def __init__(self, tokenizer, format, schemas, vocab_size=None, **reading):
        self.guide = md.compile(tools_of(schemas), tokenizer, format=format, vocab_size=vocab_size, **reading)
        self.schemas, self.reading = schemas, reading
        self.default_thinking = None if "<think>" in str(tokenizer.chat_template) else 0
        self.rng = random.Random(f"{self.guide.format} {len(tokenizer)} {reading}")

    def choose(self, choice, allowed=None):
        self.choice = choice
        self.oracle = Oracle(
            {name: self.schemas[name] for name in (self.schemas if allowed is None else allowed)},
            self.guide.engine.codec.vocabulary,
            format=self.guide.format,
            mode=choice.mode,
            end_ids=self.guide.eos_token_ids,
            width=self.guide.vocab_size,
            max_calls=choice.max_calls,
            max_thinking=self.default_thinking if choice.max_thinking is None else choice.max_thinking,
            **self.reading,
        )
        return self

    def along_walks(self, count):
        for _ in range(count):
            matcher = self.guide.matcher(self.choice)
            self._along(matcher, walk(self.guide, matcher, self.rng))

    def along(self, text):
        """Along a turn that must be legal."""
        matcher = self.guide.matcher(self.choice)

        def tokens():
            for token in [*encode(self.guide, text), self.guide.eos_token_ids[0]]:
                yield token
                assert matcher.accept(token), text

        self._along(matcher, tokens())

    def _along(self, matcher, tokens):
        self.oracle.restart()
        ids = []
        for token in tokens:
            assert self._same_mask(matcher, ids)[token], f"both refuse the end of {self._show([*ids, token])}"
            self.oracle.accept(token)
            ids.append(token)
        self._same_mask(matcher, ids)

    def _same_mask(self, matcher, ids):
        expected = self.oracle.mask()
        row = mask_row(matcher, self.guide.vocab_size)
        bits = np.unpackbits(row.view(np.uint8), bitorder="little").astype(bool)
        actual, beyond = np.split(bits, [len(expected)])
        assert not beyond.any()
        if not np.array_equal(actual, expected):
            extra, missing = (
                [self._show([token]) for token in np.flatnonzero(tokens)[:10]]
                for tokens in (actual & ~expected, expected & ~actual)
            )
            pytest.fail(f"{self.choice} after {self._show(ids)}: wrongly allows {extra} and blocks {missing}")
        # `accept` does not read the mask, so it could be wrong alone. It must also leave the state as it is.
        token = self.rng.randrange(len(expected))
        assert expected[token] or not matcher.accept(token), f"accept takes {self._show([*ids, token])}"
        return expected

    def _show(self, ids):
        return (
            spell(self.guide, ids)
            if max(ids, default=0) < len(self.guide.engine.codec.vocabulary.spellings)
            else ids
        )
