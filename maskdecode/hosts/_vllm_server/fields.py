"""The fields of a stock request, as the flat arguments that the processor reads. It needs no vLLM."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import maskdecode as md
from maskdecode.hosts._request import PREFIX, TURN_ID, Catalog, read_request
from maskdecode.hosts._vllm_server.tools import Definition, compiled, read_choice
from maskdecode.hosts._vllm_server.wire import EXTRA_FIELD

CHARACTERS_A_TOKEN = 10
"""About twice what a tool's definition has, so that only a catalog that cannot fit is refused unread."""

_EXTRAS = (
    "values",
    "exclude",
    "steer",
    "max_calls",
    "max_thinking",
    "format",
    "undeclared_keys",
    "key_order",
)


class Fields(NamedTuple):
    """What a request says about its turn, on any of the APIs."""

    xargs: Mapping[str, Any]
    tools: Sequence[Definition] = ()
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    answer: Any = None  # the schema of the response format
    strict_answer: bool = False
    max_thinking: int | None = None
    removed: Sequence[str] = ()  # by the history
    extra: Any = None  # our own field

    def arguments(self) -> dict[str, Any]:
        """`xargs` with the processor's arguments among them, if there is anything to mask."""
        xargs = {key: value for key, value in self.xargs.items() if key != TURN_ID}
        choice = read_choice(self.tool_choice, self.tools)
        has_schemas = self.tools or self.answer is not None or PREFIX + "tools" in xargs
        has_rules = (
            choice.names or choice.mode == "required" or (self.extra, self.max_thinking) != (None, None)
        )
        if not (has_schemas or has_rules):
            return xargs
        asked: dict[str, Any] = {
            "tools": json.dumps(list(map(compiled, self.tools))),
            "max_calls": 1 if self.parallel_tool_calls is False else choice.max_calls,
            "max_thinking": self.max_thinking,
            "removed": json.dumps(self.removed) if self.removed else None,
        }
        # Arguments that a client sends itself come first. With a catalog of their own, they are all there is.
        if PREFIX + "mode" not in xargs and (self.tools or PREFIX + "tools" not in xargs):
            asked |= {"mode": choice.mode, "names": list(choice.names) or None}
        if self.answer is not None and xargs.get(PREFIX + "mode", choice.mode) in ("auto", "none"):
            asked["answer"] = json.dumps(self.answer)
        asked |= _extras({} if self.extra is None else self.extra)
        return {PREFIX + key: value for key, value in asked.items() if value is not None} | xargs

    def catalog(self) -> Catalog:
        """Of these tools, whatever the choice and the history."""
        asked = read_request(Fields({}, self.tools, extra=self.extra or {}).arguments())
        assert asked
        return asked.catalog

    def check_size(self, window: int) -> None:
        """Some templates take quadratic time over the tools, and vLLM renders one prompt at a time."""
        listed = [tool for tool in self.tools if not tool.get("defer_loading")]
        size = len(json.dumps(listed, ensure_ascii=False))
        if size > CHARACTERS_A_TOKEN * window:
            raise md.LimitError(
                f"The {len(listed):,} tools take {size:,} characters, which is far more than the model's "
                f"context length of {window:,} tokens holds. Send fewer or shorter definitions."
            )

    def check_schemas(self, guide: md.Guide, choice: md.Choice) -> None:
        """Refuses what `compile` only warns of, since a client sees no warning: a malformed keyword, and
        under `strict` any that the mask cannot enforce."""
        is_strict = {tool["name"]: tool.get("strict") for tool in self.tools}
        for gap in guide.unenforced:
            place = f"{gap.keyword!r} at '#{gap.path}' of tool {gap.tool!r} ({gap.reason})"
            if gap.tool in is_strict and gap.kind == "malformed":
                raise md.SchemaError(f"Correct the schema: {place}.")
            if is_strict.get(gap.tool):
                raise _too_strict(place)
        answer = guide.engine.program_for(choice).answer
        for gap in answer.unenforced if answer else ():
            place = f"{gap.keyword!r} at '#{gap.path}' of the response format ({gap.reason})"
            if gap.kind == "malformed":
                raise md.SchemaError(f"Correct the schema: {place}.")
            if self.strict_answer:
                raise _too_strict(place)


def _too_strict(place: str) -> md.SchemaError:
    return md.SchemaError(
        f"The mask cannot enforce {place}. Change the schema, or drop strict to have it checked."
    )


def _extras(extra: Any) -> dict[str, Any]:
    if not isinstance(extra, dict) or not extra.keys() <= set(_EXTRAS):
        raise md.ChoiceError(
            f'The field "{EXTRA_FIELD}" is {extra!r:.80}. Send an object with any of {", ".join(_EXTRAS)}.'
        )
    given = {key: value for key, value in extra.items() if value is not None}
    return {key: json.dumps(value) if key == "values" else value for key, value in given.items()}
