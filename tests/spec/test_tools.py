import copy
import dataclasses
import functools
import json
from typing import Annotated, Literal

import pydantic
import pytest

from maskdecode.errors import LimitError, ToolError
from maskdecode.spec.tools import MAX_TOOLS, Tool, read_tools

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
HEAD = {"name": "read", "description": "Reads."}
BARE = HEAD | {"parameters": SCHEMA}
MCP = HEAD | {"inputSchema": SCHEMA, "outputSchema": {"type": "object", "properties": {}}}


@pytest.mark.parametrize(
    "tools",
    [
        [BARE],
        BARE,
        (BARE,),
        [{"type": "function", "function": BARE}],
        [{"type": "function", "strict": True} | BARE],
        [HEAD | {"input_schema": SCHEMA, "type": "custom", "cache_control": {"type": "ephemeral"}}],
        [MCP],
        {"tools": [MCP], "nextCursor": None},
        [{"tools": [MCP]}, {"tools": []}],
        [Tool("read", "Reads.", SCHEMA)],
        [{"type": "function", "function": HEAD, "parameters": SCHEMA}],
        [BARE | {"tools": []}],
    ],
)
def test_every_shape_gives_the_same_tool_and_is_left_alone(tools):
    before = copy.deepcopy(tools)
    (tool,) = read_tools(tools)
    assert tool == Tool("read", "Reads.", SCHEMA)
    tool.parameters["properties"]["path"]["type"] = "integer"
    tool.parameters["required"].clear()
    assert tools == before


def test_the_mcp_sdks_objects():
    types = pytest.importorskip("mcp.types")
    result = types.ListToolsResult.model_validate({"tools": [MCP]})
    assert read_tools(result) == read_tools(result.tools) == read_tools([BARE])


def test_a_tool_without_a_schema_takes_no_arguments():
    for tool in read_tools([{"name": "a"}, {"name": "b", "parameters": None, "description": None}]):
        assert (tool.description, tool.parameters) == ("", {"type": "object", "properties": {}})


class Point(pydantic.BaseModel):
    """A place."""

    x: int
    y: float = 0


@dataclasses.dataclass
class Note:
    text: str


@dataclasses.dataclass
class Delegate:
    tools: tuple[str, ...] = ()


class Robot:
    def move(
        self, to: Point, speed: Annotated[int, pydantic.Field(le=9)] = 1, *, gait: "Literal['walk', 'run']"
    ):
        """Moves.

        Slowly.
        """


def test_functions_and_models_in_a_mixed_list():
    move, point, note, bare = read_tools(tool for tool in [Robot().move, Point, Note, BARE])
    assert (move.name, move.description) == ("move", "Moves.\n\nSlowly.")
    assert move.parameters["required"] == ["to", "gait"]
    assert move.parameters["properties"] == {
        "to": {"$ref": "#/$defs/Point"},
        "speed": {"type": "integer", "maximum": 9, "default": 1},
        "gait": {"type": "string", "enum": ["walk", "run"]},
    }
    assert (point.name, point.description, point.parameters["required"]) == ("Point", "A place.", ["x"])
    assert note.parameters["properties"] == {"text": {"type": "string"}}
    assert bare.name == "read"
    assert read_tools({"name": "go", "parameters": Point})[0].parameters["required"] == ["x"]


def test_a_field_named_tools_makes_no_listing():
    assert [tool.name for tool in read_tools([Delegate])] == ["Delegate"]


@pytest.mark.parametrize(
    "schema",
    [{}, {"description": "Any."}, {"additionalProperties": {"type": "string"}}, SCHEMA | {"x": "int"}],
)
def test_a_sparse_schema_is_not_taken_for_a_list_of_arguments(schema):
    assert read_tools({"name": "a", "parameters": schema})[0].parameters == schema


def test_every_real_catalog_is_read_unchanged(data):
    listings = [json.loads(path.read_bytes()) for path in (data / "mcp").glob("*.json")]
    read = [tool.parameters for listing in listings for tool in read_tools(listing)]
    assert read == [tool["inputSchema"] for listing in listings for tool in listing["tools"]]
    assert len(read) == 677


def by_position(a: int, /): ...
def not_json(robot: Robot): ...
def undefined(a: "Missing"): ...  # noqa: F821
def misspelt(a: "json.Missing"): ...
def described(a: "the city's name"): ...  # noqa: F722


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ("tools.json", "Load the JSON first"),
        (None, "not a tool"),
        ([BARE, 3], r"tools\[1\] is 3"),
        ([BARE, {"name": "x"}, MCP], r"tools\[0\] and tools\[2\] are both named 'read'"),
        ({"read": BARE}, "has no \"name\".*'read'"),
        ([{"name": " "}], "non-empty"),
        ([{"name": 7}], "non-empty string"),
        ([{"name": "a\nb"}], r"holds the character '\\n'"),
        ([{"name": "a\ud800"}], "holds the character"),
        ([{"name": "a", "description": ["x"]}], "must be a string"),
        ([{"name": "a", "parameters": json.dumps(SCHEMA)}], "of type str"),
        ([{"name": "a", "paramters": SCHEMA}], "'paramters' but no \"parameters\""),
        ([{"name": "a", "paramters": SCHEMA["properties"]}], "'paramters' but no"),
        ([{"name": "a", "args_schema": Point}], "'args_schema' but no"),
        ([{"function": HEAD, "params": SCHEMA}], "'params' but no"),
        ([{"name": "a", "parameters": SCHEMA["properties"]}], "'path', which is no JSON Schema keyword"),
        ([{"name": "a", "parameters": {"path": "string"}}], "'path', which is no"),
        ([{"name": "a", "inputSchema": {"json": SCHEMA}}], "'json', which is no"),
        ([{"name": "a"} | SCHEMA], "'properties' but no"),
        ([BARE | {"inputSchema": {"type": "object"}}], "different schemas"),
        ([{"type": "web_search"}], "Only function and custom tools"),
        ([{"type": "bash_20250124", "name": "bash"}], "Only function and custom tools"),
        ([{"name": "a", "parameters": {"enum": {1, 2}}}], "not JSON"),
        ([{"name": "a", "parameters": {"properties": {1: {}}}}], "keys are strings"),
        ([by_position], "does not take named arguments"),
        ([not_json], "'not_json'.*Robot"),
        ([undefined], "Missing"),
        ([misspelt], "Missing"),
        ([described], "the city's name"),
        ([Robot.move], "method of an instance"),
        ([lambda a: a], "lambda"),
        ([functools.partial(by_position)], "does not take named arguments"),
    ],
)
def test_a_malformed_tool_is_named(tools, message):
    with pytest.raises(ToolError, match=message):
        read_tools(tools)


def test_limits():
    cycle, doubling = {}, {}
    cycle["items"] = cycle
    for _ in range(60):
        doubling = {"allOf": [doubling] * 100}
    for schema, message in [(cycle, "contains itself"), (doubling, "values")]:
        with pytest.raises(LimitError, match=message):
            read_tools([{"name": "a", "parameters": schema}])
    with pytest.raises(LimitError, match="characters long"):
        read_tools([{"name": "a" * 2000}])
    with pytest.raises(LimitError, match="at most"):
        read_tools({"name": f"t{index}", "parameters": True} for index in range(MAX_TOOLS + 1))
