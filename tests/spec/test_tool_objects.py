"""The real tool objects of frameworks and providers, loaded as they are."""

import asyncio
import datetime
import subprocess
import sys
from typing import Annotated, Any

import pydantic
import pydantic_ai
import pytest
import smolagents
from google.genai import types as gemini
from langchain_core import tools as langchain
from support.schemas import errors, passes

import maskdecode as md
from maskdecode.spec.tools import read_tools

QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def search(query: str) -> str:
    """Searches.

    Args:
        query: What to look for.
    """
    return f"found {query}"


class LangChainSearch(langchain.BaseTool):
    name: str = "search"
    description: str = "Searches."
    tools: list[str] = ["no listing"]  # noqa: RUF012

    def _run(self, query: str, run_manager=None):
        return search(query)


class Visit(pydantic.BaseModel):
    start: pydantic.NaiveDatetime = pydantic.Field(alias="from")

    @pydantic.field_validator("start")
    @classmethod
    def _in_the_day(cls, start):
        assert start.hour > 7, "too early"
        return start


def run(tool, **arguments):
    return tool.function(**tool.convert(arguments))


RUNNABLE = {
    "LangChain's @tool": langchain.tool(search),
    "BaseTool": LangChainSearch(),
    "Tool": langchain.Tool("search", search, "Searches."),
    "StructuredTool with a JSON Schema": langchain.StructuredTool.from_function(search, args_schema=QUERY),
    "smolagents' @tool": smolagents.tool(search),
    "pydantic-ai's Tool": pydantic_ai.Tool(search),
}
DECLARATION = {"name": "search", "description": "Searches."}
GEMINI = {"type": "OBJECT", "properties": {"query": {"type": "STRING"}}, "required": ["query"]}
DESCRIBED = {
    "ToolDefinition": pydantic_ai.ToolDefinition(**DECLARATION, parameters_json_schema=QUERY),
    "functionDeclarations": {"functionDeclarations": [DECLARATION | {"parameters": GEMINI}]},
    "parametersJsonSchema": {"function_declarations": [DECLARATION | {"parametersJsonSchema": QUERY}]},
    "Gemini's request": {"tools": [{"functionDeclarations": [DECLARATION | {"parameters": GEMINI}]}]},
    "Gemini's Tool": gemini.Tool(function_declarations=[DECLARATION | {"parameters": GEMINI}]),
    "Gemini's FunctionDeclaration": gemini.FunctionDeclaration(**DECLARATION, parameters_json_schema=QUERY),
}


@pytest.mark.parametrize("label", RUNNABLE | DESCRIBED)
def test_a_tool_object_loads_with_its_argument(label, tiny_tokenizer):
    entry = (RUNNABLE | DESCRIBED)[label]
    guide = md.compile([entry], tiny_tokenizer, strict=True)
    (tool,) = guide.tools
    assert read_tools(entry) == guide.tools
    assert (tool.name, tool.description[:9]) == ("search", "Searches.")
    calls = {"query": "a"}, {"query": 1}, {}
    assert [passes(guide, arguments, "search") for arguments in calls] == [True, False, False]
    assert run(tool, query="a") == "found a" if label in RUNNABLE else tool.function is None


def visit(start):
    return start


def visit_with_a_model(given: Visit):
    return given.start


@pytest.mark.parametrize(
    "entry",
    [
        langchain.StructuredTool.from_function(visit, name="f", description="?", args_schema=Visit),
        pydantic_ai.Tool(visit_with_a_model, name="f"),
    ],
    ids=["LangChain", "pydantic-ai"],
)
def test_the_types_behind_a_tool_object_judge_its_calls(entry, tiny_tokenizer):
    guide = md.compile([entry], tiny_tokenizer)
    assert list(guide.tools[0].parameters["properties"]) == ["from"]
    assert passes(guide, {"from": "2031-05-06T09:30:00"})
    assert not passes(guide, {"from": "2031-05-06T09:30:00Z"})
    assert "too early" in errors(guide, {"from": "2031-05-06T05:30:00"})[0]
    assert run(guide.tools[0], **{"from": "2031-05-06T09:30:00"}) == datetime.datetime(2031, 5, 6, 9, 30)


def test_what_a_framework_injects_is_not_the_models(tiny_tokenizer):
    def with_user(query: str, user: Annotated[str, langchain.InjectedToolArg]):
        """?"""

    def with_context(context: pydantic_ai.RunContext[int], query: str): ...

    for entry in (langchain.tool("f")(with_user), pydantic_ai.Tool(with_context, name="f")):
        guide = md.compile([entry], tiny_tokenizer)
        assert (list(guide.tools[0].parameters["properties"]), guide.tools[0].function) == (["query"], None)
        assert errors(guide, {"query": "a"}) == []


def test_no_error_asks_for_an_injected_argument():
    class Given(Visit):
        user: Annotated[str, langchain.InjectedToolArg]

    entry = langchain.StructuredTool.from_function(visit, name="f", description="?", args_schema=Given)
    (tool,) = read_tools(entry)
    assert list(tool.parameters["properties"]) == ["from"]
    assert tool.declared.errors({"from": "2031-05-06T09:30:00"}) == []
    (error,) = tool.declared.errors({"from": "2031-05-06T05:30:00"})
    assert error.startswith("/from: Assertion failed, too early")


def test_a_tool_that_needs_approval_is_not_run_without_its_framework():
    assert read_tools(pydantic_ai.Tool(search, requires_approval=True))[0].function is None


def test_an_async_langchain_tool():
    @langchain.tool
    async def double(n: int):
        """Doubles."""
        return 2 * n

    assert asyncio.run(run(read_tools(double)[0], n=2)) == 4


def test_an_input_of_any_type_is_no_string(tiny_tokenizer):
    @smolagents.tool
    def f(value: Any, limit: int = 3) -> str:
        """Keeps.

        Args:
            value: Anything.
            limit: How many.
        """

    assert passes(md.compile([f], tiny_tokenizer, strict=True), {"value": [1]})


class Opaque(LangChainSearch):
    def _run(self, *args, **kwargs): ...


def unwritable(lock: asyncio.Lock):
    """?"""


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (Opaque(), "args_schema"),
        (LangChainSearch, "Pass an instance"),
        (langchain.tool(unwritable), "no JSON Schema"),
        (gemini.Tool(function_declarations=[DECLARATION], google_search={}), "'google_search' stands beside"),
        ({"functionDeclarations": DECLARATION}, "list of declarations"),
        ({"type": "namespace", "tools": [DECLARATION]}, 'has no "name"'),
        ({"tools": [{"tools": []}]}, "one flat list"),
    ],
)
def test_an_object_that_cannot_be_read_is_refused(entry, message):
    with pytest.raises(md.ToolError, match=message):
        read_tools([entry])


def test_geminis_spellings_of_keywords(tiny_tokenizer):
    tags = {
        "type": "ARRAY",
        "max_items": 1,
        "items": {"any_of": [{"ref": "#/defs/ref"}, {"type": "INTEGER"}]},
    }
    schema = {
        "type": "OBJECT",
        "properties": {"ref": tags},
        "defs": {"ref": {"type": "STRING", "min_length": 2}},
    }
    declaration = gemini.FunctionDeclaration(name="f", parameters=schema)
    over_rest = {"name": "f", "parameters": schema | {"properties": {"ref": tags | {"max_items": "1"}}}}
    for entry in (declaration, declaration.model_dump(), declaration.model_dump(by_alias=True), over_rest):
        guide = md.compile([entry], tiny_tokenizer, strict=True)
        values = ["ab"], [1], ["a"], [True], [1, 2]
        assert [passes(guide, {"ref": value}) for value in values] == [True, True, False, False, False]


def test_a_namespace_is_part_of_its_tools_names():
    member = {"type": "function", "name": "search", "parameters": QUERY}
    groups = [
        {"type": "namespace", "name": name, "description": "?", "tools": [member]} for name in ("crm", "web")
    ]
    assert [tool.name for tool in read_tools([*groups, member])] == ["crm.search", "web.search", "search"]


def test_one_page_of_an_mcp_listing_is_refused(tiny_tokenizer):
    from mcp.types import ListToolsResult

    page = {"tools": [{"name": "search", "inputSchema": QUERY}], "nextCursor": "2"}
    for listing in (page, ListToolsResult.model_validate(page)):
        with pytest.raises(md.ToolError, match=r"nextCursor.*mcp_tools"):
            md.compile(listing, tiny_tokenizer)


def test_no_framework_is_imported_unasked():
    program = (
        "import sys\n"
        "from maskdecode.spec.tools import read_tools\n"
        "def f(a: int): ...\n"
        "read_tools([f, {'functionDeclarations': [{'name': 'g'}]}])\n"
        "assert not {'google.genai', 'langchain_core', 'pydantic_ai', 'smolagents'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
