"""Ways to play a text game: with no mask, or in a `Conversation` whose values are the admissible commands."""

from collections.abc import Sequence
from typing import Any

import torch

import maskdecode as md
from bench.agent.bfcl import CLOSING, OPENING
from bench.agent.memo import MemoModel
from maskdecode.agent import Plan, Variation
from maskdecode.agent.attempts import ATTEMPTS
from maskdecode.agent.notices import refusal
from maskdecode.agent.transcript import Template, Transcript
from maskdecode.models.backends.interface import shared_length
from maskdecode.models.decoder import Stats

SYSTEM = "You are playing a text adventure. Finish the task by calling act, with one short command at a time."
MAX_NEW_TOKENS = 48
MAX_PLAN_TOKENS = 128

# Left to itself, Granite writes these arguments as a JSON string, and would lose on the format alone.
_PREFILL = OPENING + '\n{"name": "act", "arguments": {"command":'

# Given examples or bare verbs, a small model copies them. That would hurt the arms with no mask most.
ACT = {
    "name": "act",
    "description": (
        'Send the game the next step of the task. The commands are "go <direction>", "take <thing>", '
        '"take <thing> from <thing>", "drop <thing>", "put <thing> on <thing>", '
        '"insert <thing> into <thing>", "open <thing>", "close <thing>", "lock <thing> with <key>", '
        '"unlock <thing> with <key>" and "eat <thing>".'
    ),
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string"}},
        "required": ["command"],
        "additionalProperties": False,
    },
}


def one_of(commands: list[str], *, steer: bool = False) -> md.Choice:
    return md.specified("act", max_calls=1, values={"act": {"command": commands}}, steer=steer)


class SharedModel(MemoModel):
    """Serves all the players of a game, but reports as reused only what this player has fed it."""

    def rewind(self, ids: Sequence[int]) -> int:
        self.learn(self.ids[-MAX_NEW_TOKENS:])  # the next call will be much like the last
        reused = shared_length(self.ids, list(ids))
        self.keep(reused)
        return reused


class Unmasked:
    """A turn is begun for it, and ends with the call. With `retries`, a validator answers as ours does."""

    def __init__(self, model: MemoModel, guide: md.Guide, *, retries: bool) -> None:
        self._model, self._guide, self._retries = model, guide, retries
        self._transcript = Transcript(Template(guide, SYSTEM, {}))
        self._prefill = guide.tokenizer.encode(_PREFILL, add_special_tokens=False)
        model.learn(self._prefill)
        self._reused = self._prefilled = self._passes = 0

    @property
    def stats(self) -> Stats:
        return Stats(reused=self._reused, prefilled=self._prefilled, passes=self._passes)

    def begin(self, task: str) -> None:
        self._add({"role": "user", "content": task})

    def call(self, admissible: list[str]) -> md.Call | None:
        choice = one_of(admissible) if self._retries else md.required()
        for _ in range(ATTEMPTS if self._retries else 1):
            opened = self._transcript.open_turn()
            output = self._greedy(list(opened.ids))
            self._transcript = opened.close_turn(output)
            calls = self._guide.parse(output, choice).calls
            if not calls:
                self._add({"role": "user", "content": "That is no valid call. Call act again."})
            elif calls[0].errors:
                self.observe(calls[0], refusal(calls[0]))
            else:
                return calls[0]
        return None

    def observe(self, call: md.Call, text: str) -> None:
        self._add({"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text})

    def _add(self, message: dict[str, Any]) -> None:
        self._transcript = self._transcript.add(message)

    def _greedy(self, prompt: list[int]) -> list[int]:
        """A pass for each token, the given ones too, as in a `Decoder` without drafts."""
        reused = self._model.rewind(prompt[:-1])
        self._reused += reused
        self._prefilled += len(prompt) - reused
        output = [self._next_token([], self._model.feed(prompt[reused:]))]
        while len(output) < MAX_NEW_TOKENS and output[-1] not in self._guide.eos_token_ids:
            output.append(self._next_token(output, self._model.feed(output[-1:])))
        self._passes += len(output)
        return output

    def _next_token(self, output: list[int], logits: torch.Tensor) -> int:
        if len(output) < len(self._prefill):
            return self._prefill[len(output)]
        if CLOSING in self._guide.tokenizer.decode(output):
            return self._guide.eos_token_ids[0]
        return int(logits.argmax())


class Masked:
    """With a `plan`, the model writes it in a turn of its own, before the first step."""

    def __init__(
        self,
        model: MemoModel,
        guide: md.Guide,
        *,
        steer: bool,
        plan: Plan | None = None,
        variation: Variation | None = None,
    ) -> None:
        self._steer, self._plan = steer, plan
        self._chat = md.Conversation(
            model.decoder(guide), guide, system=SYSTEM, plan=plan, variation=variation
        )

    @property
    def stats(self) -> Stats:
        return self._chat.stats

    def begin(self, task: str) -> None:
        self._chat.user(task)
        if self._plan:
            choice = md.specified("update_plan", max_calls=1, steer=True)
            (call,) = self._chat.step(choice, max_new_tokens=MAX_PLAN_TOKENS, finish=True).calls
            self.observe(call, self._plan.update_plan(**call.arguments))

    def call(self, admissible: list[str]) -> md.Call | None:
        reply = self._chat.step(one_of(admissible, steer=self._steer), max_new_tokens=MAX_NEW_TOKENS)
        return reply.calls[0] if reply.calls else None

    def observe(self, call: md.Call, text: str) -> None:
        self._chat.observe(call, text)
