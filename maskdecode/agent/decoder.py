"""The decoding loop: a KV cache kept between turns, and no forward pass for a token that is forced."""

import operator
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch

from maskdecode.agent.cache import CachedModel
from maskdecode.agent.constraint import Constraint
from maskdecode.agent.sampling import Sampler, sampling_config
from maskdecode.errors import ContextError, MaskdecodeError, MaskError
from maskdecode.guide import Guide
from maskdecode.spec.checks import require_callback, token_ids, whole_number
from maskdecode.spec.reply import Reply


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

    `sampling` holds fields of transformers' `GenerationConfig`, laid over the model's own.
    """

    def __init__(
        self,
        model: Any,
        guide: Guide,
        *,
        jump_forward: bool = True,
        seed: int | None = None,
        **sampling: Any,
    ) -> None:
        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            raise MaskdecodeError(
                f"A {type(model).__name__} is not a causal language model. Pass one loaded with "
                "AutoModelForCausalLM.from_pretrained."
            )
        if not isinstance(guide, Guide):
            raise MaskdecodeError(
                f"A {type(guide).__name__} is not a guide. Pass maskdecode.compile(tools, tokenizer)."
            )
        sampling_config(model, sampling)
        self.model, self.guide, self.jump_forward = model, guide, jump_forward
        self.stats = Stats()
        self.window: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._sampling = sampling
        self._cached = CachedModel(model)
        self._generator = None
        if seed is not None:
            seed = whole_number("seed", seed, least=0) % 2**64
            self._generator = torch.Generator(model.device).manual_seed(seed)
        self._current_turn = object()

    def generate(self, prompt: Sequence[int], choice: Any, **options: Any) -> Turn:
        """The whole turn that follows `prompt`. The options are those of `stream`."""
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
        guide: Guide | None = None,
        **sampling: Any,
    ) -> Generator[list[int], None, Turn]:
        """Yield new ids as they come, and return the `Turn`.

        `finish` ends the turn validly within `max_new_tokens`. `on_text` gets each new piece of the reply's
        text. `guide` replaces the decoder's own for this turn, and must have the same tokenizer.
        """
        guide = guide or self.guide
        prompt = self._checked(prompt)
        max_new_tokens = whole_number("max_new_tokens", max_new_tokens)
        require_callback("on_text", on_text)
        self.require_room(len(prompt))
        room = min(max_new_tokens, self.window - len(prompt)) if self.window else max_new_tokens
        constraint = Constraint(guide, choice, prompt, max_new_tokens if finish else None)
        config = sampling_config(self.model, self._sampling | sampling)
        sampler = Sampler(self.model, config, prompt, room, constraint.mask, self._generator)
        parser = guide.stream(after=prompt)
        before = self.stats

        output: list[int] = []
        for chunk in self._decode(prompt, room, constraint, sampler):
            output += chunk
            _send_text(parser.feed(chunk), on_text)
            yield chunk
        if not constraint.matcher.finished and room < max_new_tokens:
            self.require_room(len(prompt) + len(output))
        _send_text(parser.finish(), on_text)
        reply, stopped_in_call = constraint.conclude(parser.reply)
        counts = map(operator.sub, astuple(self.stats), astuple(before))
        return Turn(*counts, ids=output, reply=reply, stopped_in_call=stopped_in_call)

    def require_room(self, length: int) -> None:
        """Raise unless a sequence of `length` tokens leaves the model room for one more."""
        if self.window and length >= self.window:
            raise ContextError(
                f"The context window is full: this needs more than {length:,} tokens, and the model holds "
                f"{self.window:,}. Start a new conversation, move long results to a Workspace, or use a "
                "model with a longer window."
            )

    def _decode(
        self, prompt: list[int], room: int, constraint: Constraint, sampler: Sampler
    ) -> Generator[list[int], None, None]:
        """The last tokens are not fed: they go in with the next turn's prompt, in one pass."""
        self._current_turn = this_turn = object()
        reused = self._cached.rewind(prompt[:-1])
        output: list[int] = []

        def catch_up() -> torch.Tensor:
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
                chunk = [sampler.choose(output, logits)]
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
        known = self.model.get_input_embeddings().num_embeddings
        if not ids or not 0 <= min(ids) <= max(ids) < known:
            raise MaskError(
                f"A prompt needs at least one id, and this model's run from 0 to {known - 1}. "
                "Build it with guide.prompt, and compile the guide with the model's own tokenizer."
            )
        return ids


def _send_text(deltas: Iterable[dict[str, Any]], on_text: Callable[[str], object] | None) -> None:
    for delta in deltas:
        if on_text and delta.get("content"):
            on_text(delta["content"])
