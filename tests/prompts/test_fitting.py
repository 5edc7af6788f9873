"""The model sees what the mask demands. tests/engines/ runs all real templates and catalogs."""

import copy
import enum
from typing import Literal

import pydantic
import pytest
from support.shown import guide_under, histories, missing, prompt_text, words_of
from support.templates import stand_in, trl_templates

import maskdecode as md
from maskdecode.tokens.jinja import render

SOURCES = trl_templates()
ASKED = [{"role": "user", "content": "Go."}]
TURNS = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
TURNS += "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"


class Place(pydantic.BaseModel):
    """Where a parcel goes."""

    postcode: str = pydantic.Field(description="Five digits.")
    storey: int | None = None


class Speed(enum.Enum):
    SLOW, FAST = "snail", "rocket"


class Node(pydantic.BaseModel):
    caption: Literal["twig"]
    children: "list[Node]" = []


def ship(to: Place, speed: Speed, stops: list[Place] | None = None):
    """Sends a parcel."""


def grade(level: Literal[4711, 4712] = 4711, mark: Literal["high", 4713] | None = None):
    """Sets a level."""


def draw(tree: Node | Place, by_name: dict[str, Speed], pair: tuple[Speed, Place]):
    """Draws a tree."""


def tool(name, **schema):
    return {"name": name, "description": f"The tool {name}.", "parameters": {"type": "object"} | schema}


def doubling(levels):
    """Written out, it has 2**levels leaves."""
    halves = [{side: {"$ref": f"#/$defs/{n + 1}"} for side in ("left", "right")} for n in range(levels)]
    nodes = {str(n): {"type": "object", "properties": each} for n, each in enumerate(halves)}
    return {"$defs": nodes | {str(levels): {"enum": ["bottom"]}}, "properties": halves[0]}


NAMED = {key: {"type": "string", "description": f"About_{key}."} for key in ("type", "description", "items")}
HARD = [
    ship,
    grade,
    draw,
    tool("named", properties=NAMED | {"inner": {"type": "object", "properties": NAMED}}),
    tool("either", anyOf=[{"properties": {key: {"const": f"{key}_only"}}} for key in ("alpha", "beta")]),
    tool("loose", properties={"anything": True, "rows": {"type": "array"}, "untyped": {"enum": [[4714]]}}),
    tool("nullable", properties={"maybe": {"type": ["object", "null"], "properties": {"within": {}}}}),
    tool("doubling", **doubling(24)),
    {"name": "bare"},
]


@pytest.fixture(params=[name for name in ("gemma4", "gptoss", "qwen3_coder") if name in SOURCES])
def source(request):
    return SOURCES[request.param]


@pytest.mark.parametrize("given", HARD, ids=lambda each: getattr(each, "__name__", None) or each["name"])
def test_each_key_value_and_description_is_shown(source, given):
    guide = guide_under(source, [given])
    before = copy.deepcopy(guide.tools)
    text = prompt_text(guide, ASKED)
    assert missing(words_of(guide.tools), text) == []
    assert len(text) < 100_000 and guide.tools == before


TAGGED = {"oneOf": [{"$ref": "#/$defs/Zebra"}], "discriminator": {"propertyName": "kind"}}
ZEBRA = {"$dynamicAnchor": "it", "type": "object", "properties": {"kind": {"description": "Stripes."}}}


@pytest.mark.parametrize(
    ("member", "word"),
    [
        (TAGGED, "Zebra"),
        ({"$dynamicRef": "#it"}, "Stripes"),
        ({"type": "string", "pattern": "^zebra$"}, "zebra"),
        ({"type": "object", "patternProperties": {"^zebra": {"type": "string"}}}, "zebra"),
        ({"type": "object", "dependentRequired": {"a": ["zebra"]}}, "zebra"),
        ({"type": "object", "dependencies": {"a": {"required": ["zebra"]}}}, "zebra"),
        ({"type": "array", "unevaluatedItems": {"enum": ["zebra"]}}, "zebra"),
    ],
)
def test_what_other_keywords_demand_is_shown(source, member, word):
    definitions = {"$defs": {"Zebra": ZEBRA}} if word != "zebra" else {}
    given = tool("f", properties={"v": member}, **definitions)
    assert word in prompt_text(guide_under(source, [given]), ASKED)


def test_a_long_definition_is_not_copied_for_each_reference(source):
    keys = {f"k{n}": {"$ref": "#/$defs/long"} for n in range(300)}
    given = tool("f", properties=keys, **{"$defs": {"long": {"type": "string", "description": "a " * 2500}}})
    assert len(prompt_text(guide_under(source, [given]), ASKED)) < 100_000


@pytest.mark.skipif("mistral_large_4" not in SOURCES, reason="trl is not installed")
def test_an_empty_turn_is_written_where_the_template_refuses_one():
    history = [*ASKED, {"role": "assistant", "content": ""}, {"role": "user", "content": "Well?"}]
    assert "Well?" in prompt_text(guide_under(SOURCES["mistral_large_4"], [tool("f")]), history)


def test_what_a_template_shows_well_is_left_alone(source):
    keys = {"name": {"type": "string", "enum": ["a", "b"], "description": "Which."}, "n": {"type": "integer"}}
    tools = [{"type": "function", "function": tool("pick", properties=keys, required=["name"])}]
    guide = guide_under(source, tools)
    options = guide.tokenizer.named_tokens | {"add_generation_prompt": True}
    assert prompt_text(guide, ASKED) == render(source, ASKED, tools, options)


@pytest.mark.skipif("gptoss" not in SOURCES, reason="trl is not installed")
def test_a_schema_is_rewritten_first_and_only_the_rest_is_told_in_words():
    text = prompt_text(guide_under(SOURCES["gptoss"], [ship, grade]), ASKED)
    assert 'speed: "snail" | "rocket"' in text and "to: {\npostcode:" in text
    assert "- to.postcode: Five digits." in text and '- level: {"enum": [4711, 4712]}' in text
    assert "- speed" not in text and "(default: 4711)" in text


def listing(each_key):
    """A template that writes each of a tool's own keys like this."""
    head = "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }} "
    keys = "{% for key, value in t.function.parameters.properties | items %}"
    return head + keys + each_key + " {% endfor %}{% endfor %}" + TURNS


@pytest.mark.parametrize(
    "source",
    [
        listing("{{ key }}"),
        listing("{% if key != 'to' %}{{ key }} {{ value | tojson }}{% endif %}"),
        listing("{{ key + value.type + value.description }}"),
        listing("{{ key }}").replace("{{ t.function.description }}", ""),
    ],
    ids=["only keys", "drops a key", "fails", "no description"],
)
def test_a_template_that_shows_little_or_fails(source):
    guide = guide_under(source, [ship, draw])
    text = prompt_text(guide, ASKED)
    assert missing(words_of(guide.tools), text) == []
    assert any(shown in text for shown in ('"to"', "- to.postcode (required)"))


def test_a_tool_that_cannot_be_shown_is_named():
    source = "{% if tools and tools[0].function.name == 'ship' %}{{ raise_exception('no') }}{% endif %}"
    with pytest.raises(md.MaskdecodeError, match="The tool 'ship' cannot be shown"):
        guide_under(source + listing("{{ key }}"), [ship]).prompt(ASKED)


def check_histories(source, longest):
    guide = guide_under(
        source, [tool("stock", properties={"item": {"type": "string", "description": "A part."}})]
    )
    for history, words in histories("stock", longest):
        text = prompt_text(guide, history)
        assert [word for word in [*words, "The tool stock."] if word not in text] == [], history


BESIDE_THE_QUESTION = (
    "{% for m in messages %}{% if tools and m.role == 'user' CONDITION %}{{ tools | tojson }}{% endif %}"
    "<|{{ m.role }}|>{{ m.content }}{{ (m.tool_calls or '') | tojson }}<|end|>{% endfor %}"
)


@pytest.mark.parametrize("condition", ["", "and loop.last", "and loop.first"])
def test_tools_are_shown_whoever_speaks(condition):
    check_histories(BESIDE_THE_QUESTION.replace("CONDITION", condition), longest=2)


@pytest.mark.parametrize("name", [name for name in ("gptoss", "llama3_1", "qwen3_6") if name in SOURCES])
def test_a_history_needs_no_question(name):
    check_histories(SOURCES[name], longest=1)


@pytest.mark.parametrize("format", ["auto", "qwen-xml", md.formats.HERMES])
def test_the_token_that_closes_the_templates_turns_ends_one(format):
    vocabulary = stand_in(TURNS)
    guide, end = md.compile([ship], vocabulary, format=format), vocabulary.markup["<|end|>"]
    matcher = guide.matcher(after=guide.prompt(ASKED))
    assert all(map(matcher.accept, [*b"Hi.", end])) and matcher.finished
    assert guide.eos_token_ids == (vocabulary.markup["</s>"], end)
