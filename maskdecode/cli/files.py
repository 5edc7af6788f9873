"""Reading catalogs, schemas and policies from files."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from maskdecode.agent.policy import Chooser, Policy
from maskdecode.errors import ChoiceError, LimitError, MaskdecodeError, ToolError
from maskdecode.spec.choice import Choice
from maskdecode.spec.patterns import hint
from maskdecode.spec.per_turn import Answer
from maskdecode.spec.tools import Tool, read_tools


def load_tools(paths: list[str]) -> tuple[Tool, ...]:
    """The tools of all the files, as one catalog. Each error names its file."""
    sources: dict[str, str] = {}
    tools: list[Tool] = []
    for path in paths:
        try:
            found = read_tools(_listing(_read_json(path, "a JSON list of tools")))
        except ToolError as error:
            raise type(error)(f"{path}: {error}") from None
        for tool in found:
            if tool.name in sources:
                raise ToolError(f"{sources[tool.name]} and {path} both define {tool.name!r}. Rename one.")
            sources[tool.name] = path
        tools += found
    return read_tools(tools)


def load_answer(path: str) -> Answer:
    """The JSON Schema in a file. Each error names the file."""
    try:
        schema = _read_json(path, "a JSON Schema")
        if not isinstance(schema, dict | bool):
            raise ToolError(f"the file holds {schema!r:.60}. It should hold a JSON Schema.")
        return Answer.of(schema)
    except MaskdecodeError as error:
        raise type(error)(f"{path}: {error}") from None


def load_text(path: str, expected: str) -> str:
    try:
        return _read_bytes(path).decode("utf-8-sig")
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}. Give the path of a file that holds {expected}.") from None
    except UnicodeDecodeError as error:
        raise ToolError(f"{path}: byte {error.start} is not UTF-8. Save the file as that.") from None


def load_policy(source: str) -> Chooser:
    """From a JSON file, or from Python as `file.py:name`."""
    path, _, name = source.rpartition(":")
    if path.endswith(".py"):
        return _import_policy(Path(path), name)
    if source.endswith(".py"):
        raise ChoiceError(f"Name the Policy or the function in {source}, as in --policy {source}:policy.")
    return _read_policy(source)


def _import_policy(path: Path, name: str) -> Chooser:
    spec = importlib.util.spec_from_file_location("__policy__", path)
    assert spec and spec.loader  # a .py file always has them
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look their module up
    sys.path.append(str(path.resolve().parent))  # the file may import its neighbours, as a script may
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # it is the user's program, and can fail in any way
        raise ChoiceError(f"Cannot import {path}: {type(error).__name__}: {error}") from None
    policy: Chooser | None = getattr(module, name, None)
    if not callable(policy):
        advice = hint(name, [key for key, value in vars(module).items() if callable(value)])
        raise ChoiceError(f"{path} has no Policy, and no function of the events, named {name!r}.{advice}")
    return policy


def _read_policy(path: str) -> Policy:
    """The arguments of `Policy`, with each state as the fields of a `Choice`. Each error names the file."""
    try:
        document = _read_json(path, "a policy")
        states = {name: Choice(**fields) for name, fields in document["states"].items()}
        if len(states) > 1 and document.get("start") is None:  # tools that rewrite JSON reorder its keys
            raise ChoiceError(
                f'say which state comes first, as in "start": {json.dumps(next(iter(states)))}.'
            )
        return Policy(**document | {"states": states})
    except MaskdecodeError as error:
        raise type(error)(f"{path}: {error}") from None
    except (TypeError, KeyError, AttributeError) as error:
        raise ChoiceError(
            f'{path} is no policy ({error}). Write {{"start": "look", "states": {{"look": {{"mode": '
            '"specified", "names": ["read_*"]}, ...}, "transitions": [["look", "success", "work"], ...]}.'
        ) from None


def _read_bytes(path: str) -> bytes:
    return sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()


def _read_json(path: str, expected: str) -> Any:
    try:
        return json.loads(_read_bytes(path), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ToolError(f"{error.strerror}. Give the path of a file that holds {expected}.") from None
    except UnicodeDecodeError as error:
        raise ToolError(f"byte {error.start} is not {error.encoding}. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ToolError(_explain(error, expected)) from None
    except RecursionError:
        raise LimitError("the JSON is nested too deeply to read. Write deep schemas with $ref.") from None
    except ToolError:
        raise
    except ValueError:
        raise LimitError("a number has too many digits to read. Shorten it.") from None


def _explain(error: json.JSONDecodeError, expected: str) -> str:
    if not error.doc.strip():
        return f"the file is empty. It should hold {expected}."
    where = f"line {error.lineno}, column {error.colno}"
    if error.msg == "Extra data":
        return f"more follows the first JSON value, at {where}. The file should hold only {expected}."
    return (
        f"not valid JSON at {where} ({error.msg}), near {error.doc[error.pos : error.pos + 20]!r}. "
        "Write plain JSON: double quotes, no comments and no trailing commas."
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` alone would keep the last of two members, and with it lose a constraint or a whole list."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise ToolError(f"the key {key!r:.60} has two different values in one object. Keep one.")
        members[key] = value
    return members


def _listing(document: Any) -> Any:
    """Takes the tools out of the JSON-RPC envelope that an MCP server sends them in."""
    match document:
        case {"jsonrpc": _, "error": error} if error is not None:
            raise ToolError(f"this is a JSON-RPC error, {error!r:.200}. Save a successful tools/list reply.")
        case {"result": {"tools": _} as result}:
            return result
        case {"mcpServers": _}:
            raise ToolError("this configures MCP servers and holds no tools. Save their tools/list replies.")
        case dict() | list():
            return document
    raise ToolError(f"the file holds {document!r:.60}. It should hold a JSON list of tools.")
