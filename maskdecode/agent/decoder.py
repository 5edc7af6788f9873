"""The decoding loop: a KV cache kept between turns, and no forward pass for a token that is forced."""

import operator
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from maskdecode.agent.backends import library_of
from maskdecode.agent.backends.interface import Choose, Scores
from maskdecode.agent.constraint import Constraint, Tracer
from maskdecode.errors import ContextError, MaskdecodeError, MaskError
from maskdecode.guide import Guide
from maskdecode.spec.checks import require_callback, token_ids, whole_number
from maskdecode.spec.reply import Reply
from maskdecode.text.chat import encode_rendered
from maskdecode.text.parsing import Delta


@dataclass(frozen=True)
class Stats:
    """Prompt tokens `reused` from the cache or `prefilled`, new ones `forced` or `sampled`, and `passes`."""

    reused: int = 0
    prefilled: int = 0
    forced: int = 0
    sampled: int = 0
    passes: int = 0

    @property
    def hit_rate(self) -> float:
        return self.reused / max(self.reused + self.prefilled, 1)


@dataclass(frozen=True, kw_only=True)
class Turn(Stats):
    """One turn's counts, its new `ids` with the end token, and its `reply`."""

    ids: list[int]
    reply: Reply
    stopped_in_call: bool  # the tokens ran out inside a call, which `reply` therefore lacks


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
        **sampling: Any,
    ) -> None:
        spare_bytes = whole_number("cache_bytes", cache_bytes, least=0)
        backend = library_of(model).open_backend(model, spare_bytes, sampling, seed)
        if not isinstance(guide, Guide):
            raise MaskdecodeError(
                f"A {type(guide).__name__} is not a guide. Pass maskdecode.compile(tools, tokenizer)."
            )
        self.model, self.guide, self.jump_forward = model, guide, jump_forward
        self.stats = Stats()
        self.facts, self.window = backend.facts, backend.facts.window
        self._cached, self._sampling, self._glance = backend.cached, backend.sampling, backend.glance
        self.lock = threading.RLock()  # for threads that take turns at this decoder
        self._current_turn = object()

    def generate(self, prompt: Sequence[int], choice: Any, **options: Any) -> Turn:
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
        choice: Any,
        *,
        max_new_tokens: int = 256,
        finish: bool = False,
        on_text: Callable[[str], object] | None = None,
        on_delta: Callable[[Delta], object] | None = None,
        trace: Tracer | None = None,
        guide: Guide | None = None,
        seed: int | None = None,
        **sampling: Any,
    ) -> Generator[list[int], None, Turn]:
        """Yield new ids as they come, and return the `Turn`.

        `finish` ends the turn validly within `max_new_tokens`. `on_text` gets each new piece of the reply's
        text, and `on_delta` each delta of `guide.stream`. `guide` and `seed` replace the decoder's own for
        this turn; the guide must have the same tokenizer. `trace` is for the library's own layers.

            for ids in decoder.stream(prompt, md.auto()):
                print(tokenizer.decode(ids), end="")
        """
        guide = guide or self.guide
        prompt = self._checked(prompt)
        max_new_tokens = whole_number("max_new_tokens", max_new_tokens)
        require_callback("on_text", on_text)
        require_callback("on_delta", on_delta)
        self.require_room(len(prompt))
        room = min(max_new_tokens, self.window - len(prompt)) if self.window else max_new_tokens
        constraint = Constraint(
            guide, choice, prompt, max_new_tokens if finish else None, self._glance, trace
        )
        choose = self._sampling.turn(prompt, room, constraint.mask, sampling, seed)
        parser = guide.stream(after=prompt, choice=constraint.matcher.position.choice)
        before = self.stats

        output: list[int] = []
        for chunk in self._decode(prompt, room, constraint, choose):
            output += chunk
            _send(parser.feed(chunk), on_text, on_delta)
            yield chunk
        if not constraint.matcher.finished and room < max_new_tokens:
            self.require_room(len(prompt) + len(output))
        _send(parser.finish(), on_text, on_delta)
        reply, stopped_in_call = constraint.conclude(parser.reply)
        counts = map(operator.sub, astuple(self.stats), astuple(before))
        return Turn(*counts, ids=output, reply=reply, stopped_in_call=stopped_in_call)

    def require_settings(self, sampling: Mapping[str, Any]) -> None:
        """Raise now for sampling settings that a turn would refuse."""
        self._sampling.turn([0], 1, lambda scores: scores, sampling, None)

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

    def _decode(
        self, prompt: list[int], room: int, constraint: Constraint, choose: Choose
    ) -> Generator[list[int], None, None]:
        """The last tokens are not fed: they go in with the next turn's prompt, in one pass."""
        self._current_turn = this_turn = object()
        reused = self._cached.rewind(prompt[:-1])
        output: list[int] = []

        def catch_up() -> Scores:
            """Feed all that the model has not seen, and return the logits for the next token."""
            if self._current_turn is not this_turn:
                raise MaskdecodeError("This decoder has begun another turn. Use one decoder per stream.")
            seen = len(self._cached.ids)
            tokens = prompt[seen:] + output[max(seen - len(prompt), 0) :]
            logits = self._cached.feed(tokens, last=constraint.waiting + 1)
            constraint.watch(logits[:-1])
            if seen < len(prompt):
                self._count(Stats(reused=reused, prefilled=len(prompt) - reused))
            self._count(Stats(passes=1))
            return logits[-1]

        while len(output) < room and not constraint.matcher.finished:
            if self.jump_forward and (chunk := constraint.jump(room - len(output))):
                self._count(Stats(forced=len(chunk)))
            else:
                logits = catch_up()
                chunk = [choose(output, logits)]
                constraint.accept(chunk[0])
                constraint.watch(logits[None])
                self._count(Stats(sampled=1))
            output += chunk
            yield chunk
        if constraint.waiting:
            catch_up()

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
