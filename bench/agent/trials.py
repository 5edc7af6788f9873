"""One BFCL question under every method of the accuracy benchmark."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jsonschema
import torch

import maskdecode as md
from bench.agent import narrowing
from bench.agent.bfcl import CLOSING, OPENING, Question, closed, has_right_calls
from bench.agent.memo import MemoModel
from maskdecode.agent.notices import tool_note

MAX_NEW_TOKENS = 384
MAX_PROSE_TOKENS = 16  # a reply that has opened no call by then is scored as having none
FIRST_CALL_TOKENS = 120
NARROWINGS = 2  # of the schema, for each question

UNMASKED = "no mask"


class Written(NamedTuple):
    ids: list[int]  # the whole turn, with any prefill
    reply: md.Reply


def is_flagged(call: md.Call) -> bool:
    return bool(call.steered) or (call.steering or 0) > 0.5


def _as_written(reply: md.Reply) -> md.Reply:
    """This measures the mask alone, so a refused call counts like any other."""
    return replace(reply, calls=[*reply.calls, *(replace(call, errors=[]) for call in reply.refused)])


class Trial:
    """Every method sees the same prompt, so one prefill serves them all. Those that change it come last."""

    def __init__(
        self, question: Question, model: MemoModel, tokenizer: Any, xgrammar: Callable[..., Any]
    ) -> None:
        self._question, self._model, self._tokenizer, self._xgrammar = question, model, tokenizer, xgrammar
        self._guide = md.compile(question.tools, tokenizer)
        self._prompt = self._guide.prompt(question.messages, md.auto())
        self._schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in question.tools}

    def outcome(self) -> dict[str, Any]:
        """Verdicts only: replies quote BFCL, so they are printed and not kept."""
        self._model.expect(self._question, self._tokenizer)
        turns = dict(self._methods())
        unmasked, ours = turns[UNMASKED], turns["auto: maskdecode"].reply
        methods = {
            name: self._score(name, turn) | self._change(name, turn, unmasked) for name, turn in turns.items()
        }
        outcome = {"id": self._question.id, "methods": methods, "flags": list(self._flags_of(turns))}
        if ours.calls and not ours.calls[0].errors and self._question.calls:
            outcome["flags"] += self._flags_when_narrowed(ours.calls[0])
        if self._question.calls and set(self._schemas) - {call.name for call in self._question.calls}:
            outcome["subsets"] = {name: self._score(name, turn) for name, turn in self._subsets()}
        return outcome

    # Decoding

    def _greedy(
        self, processor: Any, prefill: list[int] | None = None, *, first_call: bool = False
    ) -> Written:
        """Calls `processor` as `generate` does."""
        ids, start = self._prompt + (prefill or []), len(self._prompt)
        self._model.rewind(ids[:-1])
        while ids[-1] not in self._guide.eos_token_ids and not self._is_enough(ids[start:], first_call):
            scores = self._model.feed(ids[-1:])
            ids.append(
                int((processor(torch.tensor([ids]), scores) if processor else scores).numpy().argmax())
            )
        self._model.learn(ids[start - 40 :])
        is_ours = hasattr(processor, "replies")
        return Written(
            ids[start:], _as_written(processor.replies([ids])[0]) if is_ours else self._guide.parse(ids)
        )

    def _decoded(self, guide: md.Guide, prompt: list[int], choice: md.Choice) -> Written:
        ids: list[int] = []
        chunks = self._model.decoder(guide).stream(prompt, choice, max_new_tokens=MAX_NEW_TOKENS)
        try:
            while not self._is_long_prose(ids):
                ids += next(chunks)
        except StopIteration as stop:
            self._model.learn(prompt[-40:] + ids)
            return Written(ids, stop.value.verdict.reply)
        return Written(ids, guide.parse(prompt + ids))

    def _is_enough(self, turn: list[int], first_call: bool) -> bool:
        if first_call and (len(turn) >= FIRST_CALL_TOKENS or CLOSING in self._tokenizer.decode(turn)):
            return True
        return len(turn) >= MAX_NEW_TOKENS or self._is_long_prose(turn)

    def _is_long_prose(self, turn: list[int]) -> bool:
        return len(turn) >= MAX_PROSE_TOKENS and OPENING not in self._tokenizer.decode(turn)

    def _methods(self) -> Iterator[tuple[str, Written]]:
        guide, prompt, tools = self._guide, self._prompt, self._question.tools
        declared = md.compile(tools, self._tokenizer, key_order="declared")
        yield UNMASKED, self._greedy(None)
        yield "auto: maskdecode", self._greedy(guide.processor(md.auto()))
        yield "auto: maskdecode, declared key order", self._greedy(declared.processor(md.auto()))
        yield "auto: xgrammar", self._greedy(self._xgrammar(tools, "auto", parallel=True))
        if not self._question.calls:
            return
        required = md.required()
        prefill = guide.prompt(self._question.messages, required)[len(prompt) :]
        yield "required: prefill, no mask", self._greedy(None, prefill)
        yield "required: maskdecode", self._greedy(guide.processor(required))
        yield "required: xgrammar", self._greedy(self._xgrammar(tools, "required", parallel=True))

    def _subsets(self) -> Iterator[tuple[str, Written]]:
        """Without half of the wrong tools, and then without the right ones."""
        right = {call.name for call in self._question.calls}
        wrong = [name for name in self._schemas if name not in right]
        fewer = [name for name in self._schemas if name not in wrong[::2]]
        note = {"role": "user", "content": tool_note(tuple(fewer), len(self._schemas))}
        noted = self._guide.prompt([*self._question.messages, note], md.auto())
        yield "all tools", self._decoded(self._guide, self._prompt, md.auto())
        yield "wrong tools masked", self._decoded(self._guide, self._prompt, md.auto(*fewer))
        yield "right tools masked", self._decoded(self._guide, self._prompt, md.auto(*wrong, max_calls=1))
        yield "wrong tools masked, with a note", self._decoded(self._guide, noted, md.auto(*fewer))
        yield "wrong tools removed", self._with_only(fewer, md.auto())
        yield "right tools removed", self._with_only(wrong, md.auto(max_calls=1))

    def _with_only(self, names: list[str], choice: md.Choice) -> Written:
        guide = md.compile(
            [tool for tool in self._question.tools if tool["function"]["name"] in names], self._tokenizer
        )
        return self._decoded(guide, guide.prompt(self._question.messages, choice), choice)

    # Judging

    def _is_valid(self, turn: Written) -> bool:
        """By jsonschema, and not by the library's own errors. Text with no call is valid."""
        calls = turn.reply.calls
        if OPENING in self._tokenizer.decode(turn.ids) and (turn.reply.truncated or not calls):
            return False
        return all(
            call.name in self._schemas
            and not any(
                error.startswith(("malformed", "the arguments are not", "the key")) for error in call.errors
            )
            and jsonschema.Draft202012Validator(closed(self._schemas[call.name])).is_valid(call.arguments)
            for call in calls
        )

    def _score(self, name: str, turn: Written) -> dict[str, Any]:
        print(f"{self._question.id}, {name}: {self._tokenizer.decode(turn.ids)!r}")
        calls, right = turn.reply.calls, self._question.calls
        valid = self._is_valid(turn)
        right_tools = valid and sorted(call.name for call in calls) == sorted(call.name for call in right)
        return {
            "calls": bool(calls),
            "valid": valid,
            "right tools": right_tools,
            "right arguments": right_tools and has_right_calls(calls, right),
            "flagged": any(map(is_flagged, calls)),
            "digest": zlib.crc32(self._tokenizer.decode(turn.ids).encode()),
        }

    def _change(self, name: str, turn: Written, unmasked: Written) -> dict[str, bool]:
        """Of the unmasked turns that are valid under this choice, a mask should change none."""
        is_allowed = not name.startswith("required") or bool(unmasked.reply.calls and not unmasked.reply.text)
        if name == UNMASKED or not (is_allowed and self._is_valid(unmasked)):
            return {}
        return {"changed": self._tokenizer.decode(turn.ids) != self._tokenizer.decode(unmasked.ids)}

    def _flags_of(self, turns: dict[str, Written]) -> Iterator[dict[str, Any]]:
        """Under the schemas as given: each call, up to the first that is not the unmasked model's."""
        if not self._is_valid(turns[UNMASKED]):
            return
        calls = turns["auto: maskdecode"].reply.calls
        for call, meant in zip(calls, turns[UNMASKED].reply.calls, strict=False):
            yield self._flag("schema as given", call, meant)
            if _differs(call, meant):
                break

    def _flags_when_narrowed(self, meant: md.Call) -> Iterator[dict[str, Any]]:
        """The prompt stays as it was, so the model still wants `meant`. Only its first call is decoded."""
        parameters = self._schemas[meant.name]
        for call in self._first_call_under(meant.name, narrowing.allowing(meant, parameters)):
            yield self._flag("tight but allowed", call, meant)

        seed = zlib.crc32(self._question.id.encode())
        options = list(narrowing.forbidding(meant, parameters))
        by_kind = [
            found for kind in narrowing.KINDS if (found := [each for each in options if each.kind == kind])
        ]
        for turn in range(min(NARROWINGS, len(by_kind))):
            candidates = by_kind[(seed + turn) % len(by_kind)]
            kind, key, narrower = candidates[seed // 7 % len(candidates)]
            calls = self._first_call_under(meant.name, narrower)
            yield self._flag(kind, calls[0], meant, key) if calls else {"kind": kind, "unfinished": True}

        if others := [name for name in self._schemas if name != meant.name]:
            reply = self._greedy(self._guide.processor(md.auto(*others)), first_call=True).reply
            yield (
                self._flag("tool", reply.calls[0], meant)
                if reply.calls
                else {"kind": "tool", "unfinished": True}
            )
        processor, ids = self._guide.processor(md.none()), list(self._prompt)
        self._model.rewind(ids[:-1])
        ids.append(int(processor(torch.tensor([ids]), self._model.feed(ids[-1:])).argmax()))
        yield {"kind": "no tool", "bent": True, "flagged": bool(processor.replies([ids])[0].steered)}

    def _first_call_under(self, name: str, parameters: dict[str, Any]) -> list[md.Call]:
        tools = [
            {"name": each, "parameters": schema}
            for each, schema in (self._schemas | {name: parameters}).items()
        ]
        processor = md.compile(tools, self._tokenizer).processor(md.auto())
        return self._greedy(processor, first_call=True).reply.calls[:1]

    def _flag(self, kind: str, call: md.Call, meant: md.Call, key: str | None = None) -> dict[str, Any]:
        flag = {"kind": kind, "bent": _differs(call, meant), "flagged": is_flagged(call)}
        print(f"{self._question.id}, {flag}, {key}: {call.name}({call.arguments}) {call.steered}")
        if key is not None and key in call.arguments:
            flag["placed"] = any(entry.path.split("/")[1:2] == [key] for entry in call.steered)
        return flag


def _differs(call: md.Call, other: md.Call) -> bool:
    return (call.name, call.arguments) != (other.name, other.arguments)
