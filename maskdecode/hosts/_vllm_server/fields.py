"""The fields of a stock request, as the flat arguments that the processor reads. It needs no vLLM."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jsonschema import SchemaError
from jsonschema.validators import validator_for

import maskdecode as md
from maskdecode.hosts._request import PREFIX, Catalog, Guides

EXTRA_FIELD = "maskdecode"
CARRIED = "carried_for_maskdecode"
"""The key in `vllm_xargs` under which fields that vLLM would refuse or drop pass its validation, as JSON."""

CHARACTERS_A_TOKEN = 10
"""About twice what a tool's definition has, so that only a catalog that cannot fit is refused unread."""

_EXTRAS = ("values", "exclude", "max_calls", "max_thinking", "format", "undeclared_keys", "key_order")


def carry(raw: bytes) -> bytes:
    """A request's body, with the extra field and chat completions' `allowed_tools` out of vLLM's sight."""
    if not any(word.encode() in raw for word in (f'"{EXTRA_FIELD}"', '"allowed_tools"')):
        return raw
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        return raw  # vLLM says what is wrong with it
    if not isinstance(body, dict) or not isinstance(xargs := body.get("vllm_xargs") or {}, dict):
        return raw
    carried = {}
    if (extra := body.pop(EXTRA_FIELD, None)) is not None:
        carried[EXTRA_FIELD] = extra
    match body:
        case {"messages": _, "tool_choice": {"type": "allowed_tools"} as choice}:
            carried["tool_choice"], body["tool_choice"] = choice, "auto"
    if not carried:
        return raw
    return json.dumps(body | {"vllm_xargs": xargs | {CARRIED: json.dumps(carried)}}).encode()


class Fields(NamedTuple):
    """What a request says about its turn, on any of the APIs."""

    xargs: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]] = ()  # each with a name, and perhaps `parameters` and `strict`
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    answer: Any = None  # the schema of the response format
    strict_answer: bool = False
    max_thinking: int | None = None

    def arguments(self, thinks: bool = True) -> dict[str, Any]:
        """`xargs` with the processor's arguments among them, if there is anything to mask.

        A model that never `thinks` may still have the markers, and would put forbidden prose between them.
        """
        xargs = dict(self.xargs)
        if not isinstance(carried := json.loads(xargs.pop(CARRIED, "{}")), dict):
            raise md.ChoiceError(f"{CARRIED} is the server's own. Leave it out of vllm_xargs.")
        choice = md.as_choice(carried.get("tool_choice", self.tool_choice))
        has_schemas = self.tools or self.answer is not None or PREFIX + "tools" in xargs
        if not (has_schemas or carried or choice.mode in ("required", "specified")):
            return xargs
        asked: dict[str, Any] = {
            "tools": json.dumps([_definition(tool) for tool in self.tools]),
            "max_calls": 1 if self.parallel_tool_calls is False else choice.max_calls,
            "max_thinking": self.max_thinking,
        }
        # Arguments that a client sends itself come first. With a catalog of their own, they are all there is.
        if PREFIX + "mode" not in xargs and (self.tools or PREFIX + "tools" not in xargs):
            asked |= {"mode": choice.mode, "names": list(choice.names) or None}
        if self.answer is not None and xargs.get(PREFIX + "mode", choice.mode) in ("auto", "none"):
            asked["answer"] = json.dumps(self.answer)
        forbids_prose = "answer" in asked or asked.get("mode") in ("required", "specified")
        if forbids_prose and not thinks:
            asked["max_thinking"] = 0
        asked |= _extras(carried.get(EXTRA_FIELD, {}))
        return {PREFIX + key: value for key, value in asked.items() if value is not None} | xargs

    def check_size(self, window: int) -> None:
        """Some templates take quadratic time over the tools, and vLLM renders one prompt at a time."""
        size = len(json.dumps(self.tools, ensure_ascii=False))
        if size > CHARACTERS_A_TOKEN * window:
            raise md.LimitError(
                f"The {len(self.tools):,} tools take {size:,} characters, which is far more than the model's "
                f"context length of {window:,} tokens holds. Send fewer or shorter definitions."
            )

    def check_schemas(self, guides: Guides, guide: md.Guide, choice: md.Choice) -> None:
        """Refuses what `compile` only warns of, since a client sees no warning: a malformed keyword, and
        under `strict` any that the mask cannot enforce."""
        is_strict = {tool["name"]: tool.get("strict") for tool in self.tools}
        for gap in guide.unenforced:
            place = f"{gap.keyword!r} at '#{gap.path}' of tool {gap.tool!r} ({gap.reason})"
            if gap.tool in is_strict and gap.kind in ("malformed", "dangling"):
                raise md.SchemaError(f"Correct the schema: {place}.")
            if is_strict.get(gap.tool):
                raise md.SchemaError(
                    f"The mask cannot enforce {place}. Change the schema, or drop strict to have it checked."
                )
        if self.answer is not None:
            try:
                validator_for(self.answer).check_schema(self.answer, format_checker=None)
            except SchemaError as error:
                place = f"{error.json_path} ({error.message:.200})"
                raise md.SchemaError(f"Correct the schema of the response format: {place}.") from None
        if self.strict_answer and choice.answer:
            guides.of(Catalog("[]", (("strict", 1),))).allowed(md.answer(choice.answer))


def _definition(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tool.get(key) for key in ("name", "description", "parameters")}


def _extras(extra: Any) -> dict[str, Any]:
    if not isinstance(extra, dict) or not extra.keys() <= set(_EXTRAS):
        raise md.ChoiceError(
            f'The field "{EXTRA_FIELD}" is {extra!r:.80}. Send an object with any of {", ".join(_EXTRAS)}.'
        )
    given = {key: value for key, value in extra.items() if value is not None}
    return {key: json.dumps(value) if key == "values" else value for key, value in given.items()}
