"""A conversation as a JSON file. docs/saving.md defines the format, and every version must load for good.

Each field is written out by name here, so that a change to a class never changes the format by accident.
"""

import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskdecode.agent.observations import Variation
from maskdecode.agent.policy import Event
from maskdecode.agent.state import ConversationState
from maskdecode.agent.transcript import Transcript
from maskdecode.errors import MaskdecodeError, MaskdecodeWarning, TokenizerError, ToolError
from maskdecode.guide import Guide, changed
from maskdecode.prompts.tool_changes import ToolChanges, definition_text
from maskdecode.spec.checks import token_ids, whole_number
from maskdecode.spec.declared import Declared
from maskdecode.spec.reply import Call, Steered
from maskdecode.spec.tools import Tool, read_tools

FORMAT, VERSION = "maskdecode.conversation", 1

Document = dict[str, Any]


def write(
    path: str | os.PathLike[str],
    state: ConversationState,
    options: Mapping[str, Any],
) -> None:
    """The file is replaced in one step: whatever happens, it is the old one or the new one."""
    variation = state.variation
    document = {
        "format": FORMAT,
        "version": VERSION,
        "vocabulary": _vocabulary_digest(state.guide),
        "tools": list(map(_definition, state.guide.tools)),
        "added_tools": state.added_tools,
        "replaced_tools": state.replaced_tools,
        "masked_tools": state.guide.engine.program.masked,
        "options": {name: value for name, value in options.items() if _is_json(value)},
        "unsaved_options": [name for name, value in options.items() if not _is_json(value)],
        "variation": variation and {"seed": variation.seed, "draws": variation.draws},
        "messages": state.messages,
        "events": list(map(_event_fields, state.events)),
        "open_calls": list(map(_call_fields, state.open_calls)),
        "notices": state.notices,
        "noted_tools": state.noted_tools,
        "steps": state.steps,
        "ids": state.transcript.ids,
        "ids_end_in": state.transcript.last,
    }
    document = json.loads(json.dumps(document))  # as a reader will see it
    content = json.dumps(document | {"checksum": _checksum(document)}).encode() + b"\n"
    try:
        _replace(Path(os.path.realpath(path)), content)
    except OSError as error:  # it would name the draft, which the caller has never heard of
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _replace(target: Path, content: bytes) -> None:
    """It also clears away the drafts of this file that killed processes have left."""
    prefix = f".maskdecode-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"
    while not _replaced(target, content, prefix):
        pass
    for draft in target.parent.glob(f"{prefix}*.tmp"):
        with suppress(OSError):
            draft.unlink()


def _replaced(target: Path, content: bytes, prefix: str) -> bool:
    """False if another save has ended meanwhile, and has taken this one's draft for a leftover."""
    descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=prefix, suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except FileNotFoundError:
        if os.path.exists(draft):
            raise
        return False
    finally:
        Path(draft).unlink(missing_ok=True)
    return True


def read(path: str | os.PathLike[str]) -> Document:
    """The file's content, once it is known to be whole."""
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise _damaged(path, "it is not JSON") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise MaskdecodeError(f"{path} is not a saved conversation. Pass a file that `save` wrote.")
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise MaskdecodeError(
            f"{path} is in version {version} of the format, and this release reads up to version {VERSION}. "
            "Upgrade maskdecode."
        )
    if document.pop("checksum", None) != _checksum(document):
        raise _damaged(path, "its checksum does not match")
    return document


def matching_guide(path: str | os.PathLike[str], document: Document, guide: Guide) -> Guide:
    """`guide`, with its tools as the conversation has left them, once it is known to be the file's own."""
    if document["vocabulary"] != _vocabulary_digest(guide):
        raise TokenizerError(
            f"{path} was saved with another tokenizer. Compile the guide with that one, or pass the file's "
            '"messages" to a new Conversation.'
        )
    saved = {fields["name"]: _tool(fields) for fields in document["tools"]}
    changes = ToolChanges(guide.engine.program)
    masked = document.get("masked_tools", {})
    removed = [name for name in masked if masked[name] == "removed"]
    lacking = [
        name for name in (*document["added_tools"], *removed) if name not in guide.engine.program.fragments
    ]
    for name in (*lacking, *document.get("replaced_tools", ())):
        changes.define(saved[name])
    guide = changed(guide, list(changes.defined.values()), masked)
    if difference := _catalog_difference(saved.values(), guide.tools):
        raise ToolError(
            f"{path} was saved with another catalog: {difference}. Compile the guide from the same tools, "
            'which the file has under "tools". For more, call add_tools after loading.'
        )
    return guide


def read_options(document: Document, given: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's keywords: those that were saved, with `given` laid over them."""
    options, system = {**document["options"], **given}, document["options"].get("system")
    if "messages" in given or options.get("system") != system:
        raise MaskdecodeError("A saved conversation has its own history: drop messages= and system=.")
    missing = [name for name in document["unsaved_options"] if name not in given]
    if "policy" in missing:
        raise MaskdecodeError(
            "This conversation had a policy, which a file cannot hold. Pass the same policy= to load, or "
            "policy=None to go on with every tool allowed."
        )
    if missing:
        warnings.warn(
            f"This conversation had {'= and '.join(missing)}=, which a file cannot hold, "
            "and goes on without. Pass the same to load, or None to say that this is meant.",
            MaskdecodeWarning,
            stacklevel=3,
        )
    if (drawn := document["variation"]) is not None:
        variation = options.setdefault("variation", Variation(drawn["seed"]))
        if isinstance(variation, Variation) and variation.seed == drawn["seed"]:
            while variation.draws < drawn["draws"]:
                variation.lay_out("", "")
    return options


def read_state(document: Document, empty: ConversationState) -> ConversationState:
    guide = empty.guide
    ids = tuple(token_ids("ids", document["ids"], guide.vocab_size))
    noted = document["noted_tools"]
    state = ConversationState(
        guide,
        Transcript(empty.transcript.template, ids, document["ids_end_in"]),
        messages=tuple(document["messages"]),
        events=tuple(map(_event, document["events"])),
        open_calls=tuple(map(_call, document["open_calls"])),
        steps=whole_number("steps", document["steps"], least=0),
        noted_tools=None if noted is None else tuple(noted),
        notices=tuple(document["notices"]),
        added_tools=tuple(document["added_tools"]),
        replaced_tools=tuple(document.get("replaced_tools", ())),
        variation=empty.variation,
    )
    return state.with_results_held()


def _damaged(path: str | os.PathLike[str], cause: str) -> MaskdecodeError:
    return MaskdecodeError(f"{path} is damaged or was edited: {cause}. Load another copy.")


def _is_json(value: Any) -> bool:
    """Whether `value` can be stored and comes back meaning the same."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return isinstance(value, str | int | float | None)


def _checksum(document: Document) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _vocabulary_digest(guide: Guide) -> str:
    spellings = guide.engine.codec.vocabulary.spellings
    lines = (f"{token} {spelling.hex()}\n" for token, spelling in enumerate(spellings) if spelling)
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _definition(tool: Tool) -> Document:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    if tool.defer_loading:
        fields["defer_loading"] = True
    if tool.declared and tool.enforced != tool.parameters:
        fields["enforced"] = tool.enforced
    return fields


def _tool(fields: Document) -> Tool:
    (tool,) = read_tools([fields])
    if "enforced" not in fields:
        return tool
    return replace(tool, declared=Declared(tool.parameters, fields["enforced"]))


def _catalog_difference(saved: Iterable[Tool], given: Iterable[Tool]) -> str | None:
    old, new = ({tool.name: definition_text(tool) for tool in each} for each in (saved, given))
    for name in old | new:
        if name not in new:
            return f"the guide lacks {name!r}"
        if name not in old:
            return f"the guide also has {name!r}"
        if old[name] != new[name]:
            return f"the definition of {name!r} has changed"
    return None


def _event_fields(event: Event) -> Document:
    fields = {"kind": event.kind, "tool": event.tool, "arguments": event.arguments, "result": event.result}
    return {key: value for key, value in fields.items() if value is not None}


def _event(fields: Document) -> Event:
    return Event(
        fields["kind"], fields.get("tool"), arguments=fields.get("arguments"), result=fields.get("result")
    )


def _call_fields(call: Call) -> Document:
    return {
        "id": call.id,
        "name": call.name,
        "arguments": call.arguments,
        "errors": call.errors,
        "cut_short": call.cut_short,
        "steering": call.steering,
        "steered": [{"path": each.path, "share": each.share, "wanted": each.wanted} for each in call.steered],
    }


def _call(fields: Document) -> Call:
    return Call(
        *(fields[key] for key in ("name", "arguments", "id", "errors", "cut_short", "steering")),
        steered=[Steered(each["path"], each["share"], each["wanted"]) for each in fields["steered"]],
    )
