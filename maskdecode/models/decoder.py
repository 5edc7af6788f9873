"""The decoding loop: a KV cache kept between turns, and one forward pass for a whole draft."""

import operator
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any, Unpack

from maskdecode.errors import ContextError, MaskdecodeError, MaskError
from maskdecode.guide import Guide, require_guide
from maskdecode.models.backends.interface import Choose, Scores, shared_length
from maskdecode.models.libraries import open_backend
from maskdecode.models.options import SamplingOptions, TurnOptions
from maskdecode.parser.parsing import Delta
from maskdecode.prompts.chat import encode_rendered
from maskdecode.runtime.cursor import Cursor
from maskdecode.runtime.drafts.speculation import Speculation, lengths_for
from maskdecode.runtime.reports.refusals import Judgement
from maskdecode.runtime.respelling import in_listed_value
from maskdecode.spec.checks import require_callback, token_ids, whole_number
from maskdecode.spec.choice import ChoiceLike, as_choice
from maskdecode.spec.reply import Reply

MAX_NEW_TOKENS = 256


@dataclass(frozen=True)
class Stats:
    """Prompt tokens `reused` from the cache or `prefilled`, new ones `forced` or `sampled`, and `passes`."""

    reused: int = 0
    prefilled: int = 0
    forced: int = 0
    sampled: int = 0
    passes: int = 0

    def __sub__(self, other: "Stats") -> "Stats":
        return Stats(*map(operator.sub, astuple(self), astuple(other)))

    @property
    def hit_rate(self) -> float:
        return self.reused / max(self.reused + self.prefilled, 1)


@dataclass(frozen=True, kw_only=True)
class Turn(Stats):
    """One turn's counts, its new `ids` with the end token, and its `reply`."""

    ids: list[int]
    reply: Reply
    stopped_in_call: bool  # the tokens ran out inside a call, which `reply` therefore lacks
    verdict: Judgement = field(repr=False, compare=False)  # for the library's own layers


class _StreamOptions(TurnOptions, total=False):
    on_delta: Callable[[Delta], object] | None
    guide: Guide | None


class Decoder:
    """Decodes one turn at a time under a choice. It reuses whatever a prompt shares with the last sequence.

    `model` is a causal language model of transformers, or a `llama_cpp.Llama`. `sampling` holds fields of
    transformers' `GenerationConfig`, laid over the model's own. Up to `cache_bytes` of earlier sequences'
    caches are kept as well, so that conversations can take turns.
    """

    def __init__(
        self,
        model: Any,
        guide: Guide,
        *,
        jump_forward: bool = True,
        seed: int | None = None,
        cache_bytes: int = 0,
        **sampling: Unpack[SamplingOptions],
    ) -> None:
        spare_bytes = whole_number("cache_bytes", cache_bytes, least=0)
        backend = open_backend(model, require_guide(guide), spare_bytes, sampling, seed)
        self.model, self.guide, self.jump_forward = model, guide, jump_forward
        self.stats = Stats()
        self.facts, self.window = backend.facts, backend.facts.window
        self._cached, self._sampling = backend.cached, backend.sampling
        self.lock = threading.RLock()  # for threads that take turns at this decoder
        self._current_turn = object()

    def generate(self, prompt: Sequence[int], choice: ChoiceLike, **options: Unpack[_StreamOptions]) -> Turn:
        """The whole turn that follows `prompt`. The options are those of `stream`.

        calls = decoder.generate(guide.prompt(messages, md.auto()), md.required()).reply.calls
        """
        chunks = self.stream(prompt, choice, **options)
        while True:
            try:
                next(chunks)
            except StopIteration as stop:
                turn: Turn = stop.value
                return turn

    def stream(
        self,
        prompt: Sequence[int],
        choice: ChoiceLike,
        *,
        max_new_tokens: int = MAX_NEW_TOKENS,
        finish: bool = False,
        on_text: Callable[[str], object] | None = None,
        on_delta: Callable[[Delta], object] | None = None,
        on_token: Callable[[Cursor], object] | None = None,
        answer_tools: Iterable[str] = (),
        guide: Guide | None = None,
        seed: int | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Generator[list[int], None, Turn]:
        """Yield new ids as they come, and return the `Turn`.

        `finish` ends the turn validly within `max_new_tokens`. `on_text` gets each new piece of the reply's
        text, and `on_delta` each delta of `guide.stream`. `guide` and `seed` replace the decoder's own for
        this turn; the guide must have the same tokenizer. `on_token` and `answer_tools` are for the
        library's own layers.

            for ids in decoder.stream(prompt, md.auto()):
                print(tokenizer.decode(ids), end="")
        """
        guide = guide or self.guide
        prompt = self._checked(prompt)
        max_new_tokens = whole_number("max_new_tokens", max_new_tokens)
        require_callback("on_text", on_text)
        require_callback("on_delta", on_delta)
        self.require_room(len(prompt))
        room, choice = self.room_behind(prompt, max_new_tokens), as_choice(choice)
        budget = max_new_tokens if finish else None
        cursor = Cursor.begin(guide.engine, choice, prompt, budget=budget, answer_tools=answer_tools)
        choose = self._sampling.turn(prompt, room, sampling, seed)
        parser = guide.stream(after=prompt, choice=choice)
        before = self.stats

        self._current_turn = object()
        reused = self._cached.rewind(prompt[:-1])
        self._count(Stats(reused=reused, prefilled=len(prompt) - reused))
        first, sent = cursor, 0
        for cursor in self._write(prompt, first, room, choose):
            # A listed value may yet be spelled anew, so it is sent whole.
            is_open = cursor.length < room and in_listed_value(cursor.matcher())
            settled = [] if is_open else cursor.path(sent + 1)
            sent += len(settled)
            if on_token:
                for each in settled:
                    on_token(each)
            chunk = [each.token for each in settled]
            _send(parser.feed(chunk), on_text, on_delta)
            yield chunk
        if not cursor.finished and room < max_new_tokens:
            self.require_room(len(prompt) + cursor.length)
        _send(parser.finish(), on_text, on_delta)
        verdict = cursor.verdict(parser.reply)
        return Turn(
            *astuple(self.stats - before),
            ids=cursor.output,
            reply=verdict.with_refusals(),
            stopped_in_call=verdict.stopped_in_call,
            verdict=verdict,
        )

    def rewrite(self, prompt: list[int], cursor: Cursor, room: int) -> Generator[None, None, Cursor]:
        """The latest turn from `cursor` on, by the model's likeliest tokens. Yields at each pass."""
        choose = self._sampling.turn(prompt, room, {"do_sample": False}, None)
        for behind in self._write(prompt, cursor, room, choose):
            cursor = behind
            yield
        return cursor

    def favourite(self, sequence: list[int]) -> int:
        """The model's likeliest token behind a part of the latest turn, with no mask."""
        self._cached.keep(shared_length(self._cached.ids, sequence[:-1]))
        self._count(Stats(sampled=1, passes=1))
        return int(self._cached.feed(sequence[len(self._cached.ids) :])[0].argmax())

    def room_behind(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        return min(max_new_tokens, self.window - len(prompt)) if self.window else max_new_tokens

    def require_settings(self, sampling: Mapping[str, Any]) -> None:
        """Raise now for sampling settings that a turn would refuse."""
        self._sampling.turn([0], 1, sampling, None)

    def require_room(self, length: int) -> None:
        """Raise unless a sequence of `length` tokens leaves the model room for one more."""
        if self.window and length >= self.window:
            raise ContextError(
                f"The context window is full: this needs more than {length:,} tokens, and the model holds "
                f"{self.window:,}. Start a new conversation, move long results to a Workspace, or use a "
                "model with a longer window (for a Llama, raise n_ctx)."
            )

    def require_room_for(self, text: str) -> None:
        """Raise for a text that is far past the window, having tokenized little more than would fit."""
        size = 8 * (self.window or len(text))
        while size < len(text):
            self.require_room(len(encode_rendered(self.guide.engine.codec, text[:size], first=False)))
            size *= 2

    def _write(self, prompt: list[int], cursor: Cursor, room: int, choose: Choose) -> Iterator[Cursor]:
        """The cursor behind each pass. The last token is not fed: it goes in with the next pass."""
        this_turn, cached, output = self._current_turn, self._cached, cursor.output
        cached.keep(shared_length(cached.ids, (prompt + output)[:-1]))
        speculation = Speculation(cursor, prompt, lengths_for(self.model))
        while cursor.length < room and not cursor.finished:
            if self._current_turn is not this_turn:
                raise MaskdecodeError("This decoder has begun another turn. Use one decoder per stream.")
            seen, before = len(cached.ids), cursor.length
            unseen = prompt[seen:] + output[max(seen - len(prompt), 0) :]
            limit = min(cached.room_for_draft(len(prompt) + before), room - before - 1)
            draft = speculation.propose(
                cursor, output, limit if self.jump_forward else 0, behind_prompt=len(unseen) > 1
            )
            logits = speculation.run(partial(cached.feed, unseen + draft, len(draft) + 1))
            cursor = _verified(cursor, output, draft, logits, choose)
            cached.keep(len(prompt) + cursor.length - 1)
            speculation.settle(output, cursor.length - before)
            self._count(Stats(forced=cursor.length - before - 1, sampled=1, passes=1))
            if (anew := cursor.before and cursor.before.spelled_anew) and anew.length <= room:
                cursor, output = anew, anew.output
                cached.keep(shared_length(cached.ids, (prompt + output)[:-1]))
            yield cursor

    def _count(self, more: Stats) -> None:
        self.stats = Stats(*map(operator.add, astuple(self.stats), astuple(more)))

    def _checked(self, prompt: Any) -> list[int]:
        ids = token_ids("A prompt", prompt)
        known = self.facts.known_ids
        if not ids or not 0 <= min(ids) <= max(ids) < known:
            raise MaskError(
                f"A prompt needs at least one id, and this model's run from 0 to {known - 1}. "
                "Build it with guide.prompt, and compile the guide with the model's own tokenizer."
            )
        return ids


def _verified(cursor: Cursor, output: list[int], draft: list[int], logits: Scores, choose: Choose) -> Cursor:
    """Adds to `output` as if each token had a pass of its own. The draft decides how far `logits` hold."""
    for row, drafted in zip(logits, [*draft, None], strict=True):
        output.append(token := choose(output, row, cursor))
        before, cursor = cursor, cursor.accept([token])
        if token != drafted or before.spelled_anew:
            break
    return cursor


def _send(
    deltas: Iterable[Delta],
    on_text: Callable[[str], object] | None,
    on_delta: Callable[[Delta], object] | None,
) -> None:
    for delta in deltas:
        if on_delta:
            on_delta(delta)
        if on_text and delta.get("content"):
            on_text(delta["content"])
