"""Tools made from functions and classes: what they show, what they judge, and how they run."""

import copy
import dataclasses
import datetime
import functools
import pickle
import threading
from typing import Annotated, Unpack

import pydantic
import pytest
from support.schemas import errors, passes
from typing_extensions import TypedDict

import maskdecode as md
from maskdecode.spec.declared import read_declared
from maskdecode.spec.tools import read_tools


class Item(pydantic.BaseModel, strict=True):
    name: Annotated[str, pydantic.Field(pattern=r"^\w+$")]
    due: datetime.date | None = None

    @pydantic.field_validator("name")
    @classmethod
    def _in_stock(cls, name):
        if name == "caviar":
            raise ValueError("sold out")
        return {"tea": name, "José": name}[name]


def f(items: list[int | Item], limit: int = pydantic.Field(5)):
    return items, limit


def run(tool, **arguments):
    return tool.function(**tool.convert(arguments))


def test_a_function_gets_its_declared_types_and_real_defaults():
    (tool,) = read_tools(read_tools(f))
    given = [{"name": "tea", "due": "2031-05-06"}]
    assert run(tool, items=given) == ([Item(name="tea", due=datetime.date(2031, 5, 6))], 5)
    assert read_tools(Item)[0].convert({"name": "tea"}) == Item(name="tea")
    assert read_tools(Item)[0].function is None


def test_a_mutable_default_is_the_functions_own():
    notes = []

    def note(text: str, into: list[str] = notes):
        into.append(text)

    (tool,) = read_tools(note)
    run(tool, text="a")
    assert (notes, tool.parameters["properties"]["into"]["default"]) == (["a"], [])


def test_validators_speak_in_errors_and_the_function_is_not_called(tiny_tokenizer):
    def f(item: Item):
        pytest.fail("only parsed")

    guide = md.compile([f], tiny_tokenizer, strict=True)
    assert passes(guide, {"item": {"name": "José"}})
    assert errors(guide, {"item": {"name": "José"}}) == []
    assert errors(guide, {"item": {"name": "caviar"}}) == ["/item/name: Value error, sold out"]
    assert errors(guide, {"item": {"name": "milk"}}) == ["KeyError: 'milk'"]


def test_a_pointer_leaves_out_the_branches_of_a_union():
    found = read_tools(f)[0].declared.errors({"items": [1, {"name": "caviar"}, {}]})
    assert {"/items/1/name: Value error, sold out", "/items/2: 'name' is required"} < set(found)


def test_tools_with_one_name_and_schema_keep_their_own_judges(tiny_tokenizer):
    def refusing(number):
        def f(n: Annotated[int, pydantic.AfterValidator(lambda n: 1 // (n - number))]): ...

        return md.compile([f], tiny_tokenizer)

    one, two = refusing(1), refusing(2)
    assert [bool(errors(guide, {"n": 1})) for guide in (one, two, one.extend([Item]))] == [True, False, True]


def test_the_prompt_shows_pydantics_schema_unless_that_misleads():
    def book(who: Item, at: pydantic.NaiveDatetime, site: pydantic.HttpUrl): ...

    schema = read_tools(book)[0].parameters
    assert schema["$defs"]["Item"]["properties"]["name"] == {"type": "string", "pattern": r"^\w+$"}
    assert [schema["properties"][key]["format"] for key in ("at", "site")] == ["date-time-local", "uri"]


def test_a_tool_stays_a_dataclass_of_three_fields(tiny_tokenizer):
    (tool,) = read_tools(f)
    assert list(dataclasses.asdict(tool)) == ["name", "description", "parameters"]
    assert dataclasses.replace(tool, name="buy").function is f
    narrowed = copy.deepcopy(tool)
    narrowed.parameters["properties"]["limit"]["maximum"] = 9
    guides = [md.compile([each], tiny_tokenizer) for each in (tool, narrowed)]
    assert [passes(guide, {"items": [], "limit": 10}) for guide in guides] == [True, False]
    assert errors(guides[1], {"items": [{"name": "caviar"}]})


def test_a_pickled_guide_keeps_its_judge(tiny_tokenizer):
    guide = pickle.loads(pickle.dumps(md.compile([f], tiny_tokenizer)))
    assert passes(guide, {"items": [{"name": "José"}]})
    assert "/items/0/name: Value error, sold out" in errors(guide, {"items": [{"name": "caviar"}]})
    assert guide.tools[0].function is f


def test_a_judge_that_cannot_be_pickled_is_warned_of(tiny_tokenizer):
    def f(item: Item): ...

    guide = md.compile([f], tiny_tokenizer)
    with pytest.warns(md.MaskdecodeWarning, match="cannot be pickled") as caught:
        sent = pickle.loads(pickle.dumps(guide))
    assert any("without its validators" in str(warning.message) for warning in caught)
    assert passes(sent, {"item": {"name": "José"}})
    assert (sent.tools, sent.tools[0].function) == (guide.tools, None)


def search(lock: threading.Lock, query: "str", key: str, limit: int = 3):
    """Searches."""
    return query, key, limit


@pytest.mark.parametrize("wrap", [lambda bound: bound, lambda bound: functools.update_wrapper(bound, search)])
def test_what_a_partial_binds_is_hidden_from_the_model(wrap):
    (tool,) = read_tools(wrap(functools.partial(functools.partial(search, threading.Lock()), key="secret")))
    assert (tool.name, tool.description) == ("search", "Searches.")
    assert list(tool.parameters["properties"]) == ["query", "limit"]
    assert "secret" not in repr(tool)
    assert run(tool, query="q") == ("q", "secret", 3)


def test_keywords_are_read_and_cannot_undo_a_partial(tiny_tokenizer):
    def f(key: str, **filters): ...

    guide = md.compile([functools.partial(f, key="mine")], tiny_tokenizer)
    assert passes(guide, {"colour": "red"})
    assert errors(guide, {"colour": "red"}) == []
    assert errors(guide, {"key": "yours"})


def test_unpacked_keywords_are_arguments(tiny_tokenizer):
    class Options(TypedDict):
        depth: int

    def f(path: str, **options: Unpack[Options]):
        return options

    guide = md.compile([f], tiny_tokenizer)
    assert [passes(guide, {"path": "a"} | more) for more in ({"depth": 1}, {}, {"x": 1})] == [
        True,
        False,
        False,
    ]
    assert run(guide.tools[0], path="a", depth=1) == {"depth": 1}


def test_aliases_are_the_arguments_names():
    def f(
        start: Annotated[int, pydantic.Field(alias="from")],
        end: Annotated[int, pydantic.Field(validation_alias=pydantic.AliasChoices("to", "until"))],
    ):
        return start, end

    (tool,) = read_tools(f)
    assert tool.parameters["required"] == ["from", "to"]
    assert run(tool, **{"from": 1, "to": 2}) == (1, 2)


def test_a_field_that_is_never_read_is_no_argument():
    @dataclasses.dataclass
    class Job:
        name: str
        started: float = dataclasses.field(init=False, default=0)

    assert list(read_tools(Job)[0].parameters["properties"]) == ["name"]


def test_a_callable_whose_arguments_cannot_be_read_is_refused():
    class Runner(pydantic.BaseModel):
        name: str = "runner"

        def run(self, query: str): ...

    def wrapper(*args, **kwargs): ...

    for entry in (Runner(), wrapper, getattr):
        with pytest.raises(md.ToolError, match=r"cannot be read|has no JSON Schema"):
            read_tools([entry])


@pytest.mark.parametrize(
    ("given", "value", "converted"),
    [
        ({"type": "array"}, [1], [1]),
        (list[Item], [{"name": "tea"}], [Item(name="tea")]),
        (datetime.date | None, "2031-05-06", datetime.date(2031, 5, 6)),
    ],
)
def test_any_value_can_be_declared(given, value, converted):
    declared = pickle.loads(pickle.dumps(read_declared(given, "the answer")))
    assert (declared.errors(value), declared.convert(value)) == ([], converted)
