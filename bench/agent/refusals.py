"""What runs when a rule forbids the call that the model wants, and what is lost when none does.

Each prompt's outcome is logged as it ends. If the run is stopped, the same command resumes it.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import maskdecode as md
from bench.agent import common, narrowing
from bench.agent.bfcl import CLOSING, OPENING, SETS, Question, read_questions
from bench.agent.lockstep import Lane
from bench.agent.memo import MemoModel
from bench.agent.resuming import Row, add_options, outcomes_of
from maskdecode.agent.attempts import ATTEMPTS
from maskdecode.agent.notices import refusal
from maskdecode.agent.transcript import Template, Transcript
from maskdecode.parser.turns import open_turn

MAX_NEW_TOKENS = 256
MAX_PROSE_TOKENS = 16

Ran = tuple[str, dict[str, Any]] | None


class BriefModel(MemoModel):
    """Ends a turn that has opened no call within a few tokens, since nothing here reads its prose."""

    def __init__(self, model: Any, lane: Lane, guide: md.Guide) -> None:
        super().__init__(model, lane)
        self._guide = guide

    def feed(self, tokens: Sequence[int], last: int = 1) -> torch.Tensor:
        logits = super().feed(tokens, last)
        turn = open_turn(self._guide.engine.codec, self.ids)
        if len(turn) >= MAX_PROSE_TOKENS and OPENING not in self._guide.tokenizer.decode(turn):
            logits[-1, self._guide.eos_token_ids[0]] = logits[-1].max() + 30
        return logits


class Trial:
    """The prompt stays as it is under every rule, so the model goes on wanting its own first call."""

    def __init__(self, question: Question, model: Any, lane: Lane, tokenizer: Any) -> None:
        self._question, self._guide = question, md.compile(question.tools, tokenizer)
        self._model = BriefModel(model, lane, self._guide)
        self._decoder = self._model.decoder(self._guide)
        self._task = question.messages[-1]["content"]

    def outcome(self) -> Row:
        self._model.expect(self._question, self._guide.tokenizer)
        meant = self._unmasked(md.auto(), attempts=1)
        if meant is None:  # it writes no valid call of its own
            return {"id": self._question.id, "allowed": {}, "forbidden": []}
        call = md.Call(*meant, "")
        parameters = next(tool.parameters for tool in self._guide.tools if tool.name == call.name)
        hemmed = narrowing.allowing(call, parameters)["properties"]
        values = {key: _limits(hemmed[key]) for key in call.arguments if _limits(hemmed[key])}
        tight = md.auto(values={call.name: values | {"": {"required": list(call.arguments)}}})
        choices = {"as given": md.auto(), "tight but allowed": tight}
        return {
            "id": self._question.id,
            "allowed": {name: self._masked(choice)[0] == meant for name, choice in choices.items()},
            "forbidden": [self._under(*rule, meant) for rule in self._rules_against(call, parameters)],
        }

    def _rules_against(self, call: md.Call, parameters: Row) -> Iterator[tuple[str, md.Choice]]:
        """One against a value, drawn by the question's id, and one against the tool if there are others."""
        options = [each for each in narrowing.forbidding(call, parameters) if each.kind != "required key"]
        if options:
            kind, key, narrower = options[zlib.crc32(self._question.id.encode()) % len(options)]
            rule = _limits(narrower["properties"][key]) if key in narrower["properties"] else []
            yield kind, md.auto(values={call.name: {key: rule}})
        if len(self._guide.tools) > 1:
            yield "tool", md.auto(exclude=call.name)

    def _under(self, kind: str, choice: md.Choice, meant: Ran) -> Row:
        try:
            ran, reply = self._masked(choice)
        except md.ChoiceError:  # the rule leaves nothing of the tool's own schema
            return {"kind": kind, "skipped": True}
        baseline = self._unmasked(choice, ATTEMPTS)
        print(f"{self._question.id}, {kind}: meant {meant}, ran {ran}, with no mask {baseline}", flush=True)
        return {
            "kind": kind,
            "bent call ran": ran is not None and not reply.refused,
            "second choice ran": ran is not None and bool(reply.refused),
            "second choice ran, with no mask": baseline is not None,
        }

    def _masked(self, choice: md.Choice) -> tuple[Ran, md.Reply]:
        ran: list[Ran] = [None]
        conversation = md.Conversation(self._decoder, self._guide, policy=lambda events: choice)
        reply = conversation.run(
            self._task,
            {tool.name: lambda **arguments: "Done." for tool in self._guide.tools},
            approve=lambda call: not ran.append((call.name, call.arguments)),  # type: ignore[func-returns-value]
            max_steps=1,
        )
        return ran[-1], reply

    def _unmasked(self, choice: md.Choice, attempts: int) -> Ran:
        """A validator and a retry, in the same words. As under a policy, a turn has one call."""
        transcript = Transcript(Template(self._guide, None, {})).add({"role": "user", "content": self._task})
        for _ in range(attempts):
            transcript = transcript.open_turn()
            output = self._greedy(list(transcript.ids))
            if not (calls := self._guide.parse(output, choice).calls):
                return None
            if not calls[0].errors:
                return calls[0].name, calls[0].arguments
            result = {"role": "tool", "tool_call_id": calls[0].id, "name": calls[0].name}
            transcript = transcript.close_turn(output).add(result | {"content": refusal(calls[0])})
        return None

    def _greedy(self, prompt: list[int]) -> list[int]:
        output, ends = prompt[-1:], self._guide.eos_token_ids
        self._model.rewind(prompt[:-1])
        while len(output) <= MAX_NEW_TOKENS and (len(output) == 1 or output[-1] not in ends):
            if CLOSING in self._guide.tokenizer.decode(output):
                return [*output[1:], ends[0]]
            output.append(int(self._model.feed(output[-1:]).argmax()))
        return output[1:]


def _limits(schema: Row) -> Row:
    """What a narrowing adds. BFCL's own schemas have words that are no keywords, which `values` refuses."""
    added = ("enum", "minimum", "maximum", "maxLength", "pattern", "minItems", "maxItems")
    return {keyword: schema[keyword] for keyword in added if keyword in schema}


def summarise(outcomes: list[Row]) -> dict[str, dict[str, Row]]:
    runs = [run for outcome in outcomes for run in outcome["forbidden"] if "skipped" not in run]
    kinds = {
        kind: [run for run in runs if run["kind"] == kind] for kind in sorted({run["kind"] for run in runs})
    }
    counted = ("bent call ran", "second choice ran", "second choice ran, with no mask")
    allowed = [outcome["allowed"] for outcome in outcomes if outcome["allowed"]]
    return {
        "forbidden": {
            kind: {"runs": len(rows)} | {name: sum(row[name] for row in rows) for name in counted}
            for kind, rows in (kinds | {"all": runs}).items()
        },
        "allowed": {
            name: {"valid calls": len(allowed), "lost": sum(not row[name] for row in allowed)}
            for name in ("as given", "tight but allowed")
        },
    }


def main(arguments: list[str] | None = None) -> None:
    parser = add_options(common.options(__doc__, bfcl=True, model=common.GRANITE), prompts=108)
    args = parser.parse_args(arguments)
    questions = read_questions(args.bfcl, args.prompts, SETS[:4], args.skip)

    def trial(model: Any, tokenizer: Any) -> Any:
        return lambda question, lane: Trial(question, model, lane, tokenizer).outcome()

    outcomes = outcomes_of(questions, args, "agent-refusals", trial)
    common.save(args, "agent-refusals", {"summary": summarise(outcomes)})
    (args.out / "agent-refusals.jsonl").write_text("".join(json.dumps(each) + "\n" for each in outcomes))


if __name__ == "__main__":
    main()
