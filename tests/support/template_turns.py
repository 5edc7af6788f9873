"""Holds a guide against a chat template's own turns. It shares nothing with the library's probes."""

import json
import warnings
from contextlib import suppress
from os.path import commonprefix

import maskdecode as md
from maskdecode.tokens.jinja import render
from support.samples import array, assert_stream_agrees, record
from support.walks import mask_row

STRING, NUMBER = {"type": "string"}, {"type": "number"}
CLOSED = {"additionalProperties": False}
STOP = record({"city": STRING, "nights": {"type": "integer"}, "paid": {"type": "boolean"}}, "city", **CLOSED)
SCHEMAS = {
    "plan_trip": record({"budget": NUMBER, "direct": {"type": "boolean"}, "stops": array(STOP)}, "stops"),
    "write_file": record(
        {"content": STRING, "meta": record({"tags": array(STRING)}, **CLOSED), "path": STRING}
    ),
    "get_time": record({}),
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}
    for name, parameters in SCHEMAS.items()
]
for parameters in SCHEMAS.values():  # some templates need these
    parameters["properties"] = {
        k: v | {"description": "A value."} for k, v in parameters["properties"].items()
    }
WRITE = (
    "write_file",
    {"content": 'if a < b:\n    c = "é 天"\nend', "meta": {"tags": ["x", "y z"]}, "path": "5"},
)
PLAN = "plan_trip", {"budget": -1.5, "direct": False, "stops": [{"city": "Oslo", "nights": 2, "paid": True}]}
THOUGHT, TEXT = "I need a tool.", "It is noon."
ASKED = [{"role": "user", "content": "Go on."}]

# The ways in which templates want a message
MANNERS = ({}, {"dump": True}, {"kimi": True}, {"reasons": True})


def compiled(vocabulary, **options):
    """A guide, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return md.compile(TOOLS, vocabulary, **options), [str(warning.message) for warning in caught]


class TemplateTurns:
    def __init__(self, vocabulary):
        self.vocabulary = vocabulary
        for self.manner in MANNERS:
            with suppress(Exception):
                turn = self._render([self._message([PLAN], **self.manner)]).rpartition("Go on.")[2]
                self.writes_calls = "plan_trip" in turn and "Oslo" in turn and "'budget'" not in turn
                if self.writes_calls:
                    return
        self.writes_calls = False

    def turn(self, calls, text="", thought="", **options):
        """The ids of the prompt, and of what a model would write behind it. None if the template refuses."""
        try:
            prompt = self._ids(self._render([], add_generation_prompt=True, **options))
            whole = self._ids(self._render([self._message(calls, text, thought, **self.manner)], **options))
        except Exception:
            return None
        # Where a history leaves out some of the prompt, the model's turn starts at the role header.
        length = len(commonprefix([prompt, whole]))  # noqa: RUF071
        lacks_opener = thought and self.vocabulary.spell(whole[length:]).startswith(thought.encode())
        lacks_opener = lacks_opener and b"</" not in self.vocabulary.spell(prompt[length:])
        return prompt if lacks_opener else whole[:length], whole[length:]

    def check(self, guide):
        for thought, on in (("", None), ("", False), (THOUGHT, True)):
            options = {} if on is None else {"enable_thinking": on, "thinking": on}
            self._check_prompt(guide, options)
            for calls in ([WRITE], [PLAN], [PLAN, WRITE], [("get_time", {}), PLAN, PLAN]):
                if not (turn := self.turn(calls, thought=thought, **options)):
                    assert len(calls) > 1, "the template refuses a turn"
                    continue
                written = self.vocabulary.spell(turn[1]).decode()
                if all(name in written for name, _ in calls):
                    self._check_turn(guide, *turn, calls, thought if thought in written else "")
        self._check_behind_a_result(guide)
        prompt, ids = self.turn([], TEXT, enable_thinking=False, thinking=False)
        if (
            self.vocabulary.spell(ids).startswith(TEXT.encode())
            and guide.matcher(after=prompt).part != "text"
        ):
            return  # the template writes a last message into the prompt's think block
        for choice in (md.auto(), md.none()):
            reply = guide.parse(prompt + self._through_masks(guide, choice, prompt, ids))
            assert (reply.text.strip(), reply.calls, reply.truncated) == (TEXT, [], False)

    def _check_prompt(self, guide, options):
        """Whatever a prompt holds behind its role header is no text, and a call can follow it."""
        prompt = self._ids(self._render([], add_generation_prompt=True, **options))
        assert guide.matcher(md.required(), after=prompt).part != "text"
        assert not guide.parse(prompt).text.strip()

    def _check_behind_a_result(self, guide):
        """A new turn starts there, which does not hold the call before it."""
        result = {"role": "tool", "content": "Done.", "name": PLAN[0]}
        for on in (False, True):
            prompt = guide.prompt([*ASKED, self._message([PLAN]), result], enable_thinking=on, thinking=on)
            reply, tail = guide.parse(prompt), self.vocabulary.spell(prompt).rstrip()
            assert (reply.calls, reply.text.strip()) == ([], "")
            if tail.endswith(b"<think>"):
                assert guide.matcher(md.required(), after=prompt).part == "thinking"

    def _check_turn(self, guide, prompt, ids, calls, thought):
        for choice in (md.required(), md.auto()):
            whole = prompt + self._through_masks(guide, choice, prompt, ids)
        reply = guide.parse(whole)
        assert [(call.name, call.arguments, call.errors) for call in reply.calls] == [(*c, []) for c in calls]
        assert (reply.text, reply.thinking.strip(), reply.truncated) == ("", thought, False)
        assert assert_stream_agrees(guide, whole[len(prompt) :], 3, after=prompt) == reply

        name = calls[-1][0]
        misspelled = self._ids(self.vocabulary.spell(ids).decode().replace(name, name + "s"))
        for choice, wrong in ((md.auto(exclude=name), ids), (md.none(), ids), (md.auto(), misspelled)):
            with suppress(md.ChoiceError):
                matcher = guide.matcher(choice, after=prompt)
                assert not all(map(matcher.accept, self._ended(guide, wrong))), f"{choice} passes the call"

    def _through_masks(self, guide, choice, prompt, ids):
        matcher, ids = guide.matcher(choice, after=prompt), self._ended(guide, ids)
        for at, token in enumerate(ids):
            is_legal = int(mask_row(matcher, guide.vocab_size)[token >> 5]) >> (token & 31) & 1
            assert is_legal and matcher.accept(token), (
                f"{choice} masks the last of {self.vocabulary.spell(prompt[-12:] + ids[: at + 1])}"
            )
        return ids

    @staticmethod
    def _ended(guide, ids):
        ids = [*ids, guide.eos_token_ids[0]]
        return ids[: next(at for at, token in enumerate(ids) if token in guide.eos_token_ids) + 1]

    @staticmethod
    def _message(calls, text="", thought="", *, dump=False, kimi=False, reasons=False):
        message = {"role": "assistant", "content": text}
        message |= dict.fromkeys(["reasoning_content", "thinking"] if thought or reasons else [], thought)
        for index, (name, arguments) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(arguments) if dump else arguments}
            identity = f"functions.{name}:{index}" if kimi else f"a1B2c3D4{index}"
            message.setdefault("tool_calls", []).append(
                {"id": identity, "type": "function", "function": function}
            )
        return message

    def _render(self, messages, **options):
        vocabulary = self.vocabulary
        return render(vocabulary.chat_template, ASKED + messages, TOOLS, vocabulary.named_tokens | options)

    def _ids(self, text):
        return self.vocabulary.encode_template(self.vocabulary.markup_pattern.split(text), first=False)
