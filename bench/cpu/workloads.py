"""What is replayed: catalogs of tools, and the tokens of valid assistant turns."""

import json
import random
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from bench.cpu import rich, samples
from bench.cpu.samples import Json

Tokenizer = Any

SIZES = {"tools-10": 10, "tools-100": 100, "tools-500": 500}
HARD_STATES = ("bounded-strings", "patterns", "free-json", "free-text", "enum-10000")
USED_ONCE = ("mcp-singly", "open-singly", "generated-singly")
GENERATED_SCHEMAS, MCP_STRIDE = 150, 3
OPENING, CLOSING = "<tool_call>\n", "\n</tool_call>"


@dataclass(frozen=True)
class Turn:
    tokens: list[int]
    timed: slice  # every token is replayed; these count


@dataclass(frozen=True)
class Catalog:
    name: str
    tools: list[Json]  # name, description, parameters
    turns: list[Turn]
    bare_turns: list[Turn]  # the same without call tags and end token
    prose: bool = False  # auto mode, where text may come first; otherwise required mode


def catalogs(workload: str, tokenizer: Tokenizer, data: Path | None) -> list[Catalog]:
    """The catalogs of a workload. "mcp" has one for each server, and those USED_ONCE one for each tool."""
    if workload in SIZES:
        tools, calls = _tools_and_calls(data)
        size = SIZES[workload]
        return [_catalog(tokenizer, workload, tools[:size], [_whole(call) for call in calls[:size]])]
    servers = sorted((data / "mcp").glob("*.json")) if data else []
    if workload == "mcp":
        return _sampled(tokenizer, {path.stem: _mcp_tools(path) for path in servers})
    if workload == "mcp-singly":
        singles = [(f"{path.stem}/{tool['name']}", [tool]) for path in servers for tool in _mcp_tools(path)]
        return _sampled(tokenizer, dict(singles[::MCP_STRIDE]))
    if workload == "open-singly":
        return _sampled(tokenizer, {tool["name"]: [tool] for tool in _open_tools(servers)})
    if workload == "generated-singly":
        return [_generated(tokenizer, f"store_{number}") for number in range(GENERATED_SCHEMAS)]
    return [_hard_state(tokenizer, workload)]


def starter(tokenizer: Tokenizer) -> Catalog:
    """One small tool, which makes an engine do the per-tokenizer work that it puts off until first use."""
    properties = {"text": {"type": "string"}, "times": {"type": "integer"}}
    call = {"name": "echo", "arguments": {"text": "Hello there", "times": 2}}
    return _catalog(tokenizer, "starter", [_tool("echo", properties)], [_whole(call)])


def prompt(tokenizer: Tokenizer, length: int) -> list[int]:
    """A chat prompt of `length` tokens that ends in an open assistant turn."""
    message = {"role": "user", "content": samples.prose(random.Random(0), length)}
    text = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text, add_special_tokens=False)
    return ids[: length // 2] + ids[-(length // 2) :]


def with_a_string_first(tools: list[Json]) -> tuple[list[Json], str]:
    """The tools, starting from one whose first argument is any string, and that argument's key."""
    for place, tool in enumerate(tools):
        for key, schema in islice(tool["parameters"]["properties"].items(), 1):
            if schema.get("type") == "string" and "enum" not in schema:
                return tools[place:] + tools[:place], key
    raise ValueError("No tool takes a string first.")


def _tools_and_calls(data: Path | None) -> tuple[list[Json], list[Json]]:
    if data:
        saved = json.loads((data / "bfcl" / "catalog-500.json").read_bytes())
        return saved["tools"], saved["calls"]
    rng = random.Random(0)
    tools = samples.catalog(rng, max(SIZES.values()))
    return tools, _calls(rng, tools)


def _calls(rng: random.Random, tools: list[Json]) -> list[Json]:
    calls = [{"name": t["name"], "arguments": samples.valid_arguments(rng, t["parameters"])} for t in tools]
    return [call for call in calls if call["arguments"] is not None]


def _mcp_tools(path: Path) -> list[Json]:
    return [
        {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool["inputSchema"]}
        for tool in json.loads(path.read_bytes())["tools"]
    ]


def _open_tools(servers: list[Path]) -> list[Json]:
    """Real tools that have an object among their arguments, with other keys allowed in every object."""

    def opened(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(opened, schema))
        if not isinstance(schema, dict):
            return schema
        copy = {key: opened(value) for key, value in schema.items()}
        is_object = schema.get("type") == "object" and not isinstance(
            schema.get("additionalProperties"), dict
        )
        return copy | {"additionalProperties": True} if is_object else copy

    tools = (tool | {"name": f"{path.stem}_{tool['name']}"} for path in servers for tool in _mcp_tools(path))
    return [opened(tool) for tool in tools if _dump(tool["parameters"]).count('"properties"') > 1]


def _sampled(tokenizer: Tokenizer, catalogs: dict[str, list[Json]]) -> list[Catalog]:
    """Each with seeded calls, unless none was found."""
    return [
        _catalog(tokenizer, name, tools, [_whole(call) for call in calls])
        for name, tools in catalogs.items()
        if (calls := _calls(random.Random(name), tools))
    ]


def _generated(tokenizer: Tokenizer, name: str) -> Catalog:
    schema, arguments = rich.record(random.Random(name))
    tool = {"name": name, "description": "", "parameters": schema}
    return _catalog(tokenizer, name, [tool], [_whole({"name": name, "arguments": arguments})])


def _hard_state(tokenizer: Tokenizer, state: str) -> Catalog:
    rng = random.Random(state)
    if state == "free-text":
        texts = [". ".join(samples.prose(rng, 12).capitalize() for _ in range(8)) + ".\n" for _ in range(10)]
        return _catalog(tokenizer, state, starter(tokenizer).tools, [(t, t) for t in texts], prose=True)

    kinds = _hard_values(rng, state)
    tools = [_tool(f"store_{i}", {"value": schema}) for i, (schema, _) in enumerate(kinds)]
    values = [(f"store_{i}", make()) for _ in range(30 // len(kinds)) for i, (_, make) in enumerate(kinds)]
    texts = [(_dump({"name": name, "arguments": {"value": value}}), _dump(value)) for name, value in values]
    return _catalog(tokenizer, state, tools, texts)


def _hard_values(rng: random.Random, state: str) -> list[tuple[Json, Callable[[], Json]]]:
    """Schemas that put an engine in this kind of state, each with a maker of valid values."""

    def bounded(shortest: int, longest: int) -> tuple[Json, Callable[[], Json]]:
        schema = {"type": "string", "minLength": shortest, "maxLength": longest}
        return schema, lambda: samples.prose(rng, longest)[: rng.randint(longest // 2, longest)]

    def pattern(source: str, make_value: Callable[[], str]) -> tuple[Json, Callable[[], Json]]:
        return {"type": "string", "pattern": source}, make_value

    def words(separator: str, count: int) -> str:
        return separator.join(rng.sample(samples.WORDS, count))

    if state == "bounded-strings":
        return [bounded(1, 32), bounded(10, 100), bounded(0, 280)]
    if state == "patterns":
        return [
            pattern("^[a-z][a-z0-9_-]*$", lambda: words("-", 5)),
            pattern(
                "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
                lambda: str(uuid.UUID(int=rng.getrandbits(128))),
            ),
            pattern(r"^[a-z.]+@[a-z]+\.[a-z]{2,6}$", lambda: words(".", 2) + "@example.com"),
            pattern("^(/[A-Za-z0-9_. -]+)+$", lambda: "/" + words("/", 5)),
            pattern("^[A-Z]{2,5}-[0-9]{1,6}$", lambda: f"OPS-{rng.randrange(10**6)}"),
        ]
    if state == "free-json":
        return [({"type": "object", "additionalProperties": True}, lambda: samples.free_json(rng, 2))]
    members = list(dict.fromkeys(words("_", 3) for _ in range(11_000)))[:10_000]
    return [({"type": "string", "enum": members}, lambda: rng.choice(members))]


def _tool(name: str, properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": "", "parameters": parameters}


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _whole(call: Json) -> tuple[str, None]:
    return _dump(call), None


def _catalog(
    tokenizer: Tokenizer,
    name: str,
    tools: list[Json],
    texts: Sequence[tuple[str, str | None]],
    prose: bool = False,
) -> Catalog:
    """`texts` pairs each call (or piece of prose) with the part of it that counts; None: the whole turn."""
    opening, closing = ("", "") if prose else (OPENING, CLOSING)
    end = closing + tokenizer.eos_token
    turns = [_turn(tokenizer, opening + text + end, part) for text, part in texts]
    return Catalog(name, tools, turns, [_turn(tokenizer, text, part) for text, part in texts], prose)


def _turn(tokenizer: Tokenizer, text: str, part: str | None) -> Turn:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    if part is None:
        return Turn(encoded["input_ids"], slice(None))
    first = text.rindex(part)
    inside = [i for i, (start, _) in enumerate(encoded["offset_mapping"]) if 0 <= start - first < len(part)]
    return Turn(encoded["input_ids"], slice(inside[0], inside[-1] + 1))
