"""Values beyond lists: a schema over all arguments, Decimals, and paths inside a folder."""

import json
import posixpath
import random
from decimal import Decimal
from pathlib import Path, PureWindowsPath

import pytest
from support.samples import INTEGER, STRING, array, record, tools_of
from support.syntaxes import SYNTAXES, turn_in
from support.tiny import TAGS, build_tiny_tokenizer
from support.walks import accepts, random_walk

import maskdecode as md

SCHEMAS = {
    "write": record({"path": STRING, "line": INTEGER}, "path"),
    "read": record({"paths": array(STRING)}, "paths"),
    "find": record({"root": {"anyOf": [STRING, array(STRING), {"type": "null"}]}}),
}


def pay(currency: str, amount: Decimal, note: str = "") -> None: ...


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile([*tools_of(SCHEMAS), pay], tiny_tokenizer, strict=True)


def allows(guide, name, rules, **arguments):
    """The mask and the parser must agree."""
    choice = md.required(values={name: rules})
    turn = turn_in(guide.engine.codec.format, (name, arguments))
    passes = accepts(guide, choice, turn)
    assert passes == (guide.parse(turn, choice).calls[0].errors == []), arguments
    return passes


def test_one_schema_spans_the_arguments(guide):
    rules = {
        "": {
            "if": {"properties": {"currency": {"const": "JPY"}}},
            "then": {"properties": {"amount": {"maximum": 5000}}, "required": ["note"]},
            "else": {"properties": {"amount": {"maximum": Decimal("49.99")}}},
        }
    }
    assert allows(guide, "pay", rules, currency="JPY", amount=5000, note="Lunch")
    assert allows(guide, "pay", rules, amount=49.99, currency="EUR")
    assert not allows(guide, "pay", rules, currency="JPY", amount=5000)
    assert not allows(guide, "pay", rules, amount=50, currency="EUR")
    assert not allows(guide, "pay", rules, currency="EUR", amount="5000")


def test_a_bound_at_any_depth_rules_out_a_quoted_number(guide):
    assert not allows(guide, "pay", {"amount": {"allOf": [{"maximum": 5}]}}, currency="EUR", amount="50")


def test_a_schema_over_the_arguments_holds_for_every_tool_of_a_pattern(guide):
    assert guide.allowed(md.auto(values={"*": {"": {"required": ["path"]}}})) == ("write",)


def test_decimals_are_numbers():
    given = {"a": [Decimal("2.50"), Decimal("3.00")], "b": {"multipleOf": Decimal("0.01")}}
    plain = {"a": [2.5, 3], "b": {"multipleOf": 0.01}}
    assert md.auto(values={"f": given}) == md.auto(values={"f": plain})
    for odd in ("NaN", "sNaN", "Infinity", "1e999999999"):
        with pytest.raises(md.ChoiceError, match="not JSON"):
            md.auto(values={"f": {"a": [Decimal(odd)]}})


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"": {"properties": {"lien": {"maximum": 3}}}}, "'lien'.*Did you mean 'line'"),
        ({"": {"not": {"required": ["lien"]}}}, "Did you mean 'line'"),
        ({"": {"dependentRequired": {"path": ["lien"]}}}, "Did you mean 'line'"),
        ({"": {"line": {"maximum": 3}}}, "'line' is no keyword"),
        ({"": {"maximum": 3}}, "would narrow nothing"),
        ({"": {"properties": {"path": {"maximum": 3}}}}, "'/path' in the arguments.*would narrow nothing"),
        ({"": md.under("notes")}, "no path can stand there"),
        ({"line": md.under("notes")}, "no path can stand there"),
        ({"path": md.under("notes") & ["elsewhere"]}, "nothing is left for 'path' of 'write'"),
    ],
)
def test_a_rule_that_misses_its_mark_is_refused(guide, rules, message):
    with pytest.raises(md.ChoiceError, match=message):
        guide.allowed(md.specified("write", values={"write": rules}))


INSIDE = ["notes/a.txt", "./notes/a", "notes/2024/", "notes/.index", "notes/a..b", "notes/..b/é 天's"]
OUTSIDE = [
    *("", "notes", "notes/", "notes/.", "notes2/a", "Notes/a", "/notes/a", "x/notes/a", "../notes/a"),
    *("notes/..", "notes/../a", "notes/a/../../b", "notes/a/..", "notes/.. ", "notes/..'", "notes//etc"),
    *("notes\\a", "notes/..\\a", "notes/a\\..\\..\\b", "notes/..\0", "notes/a\0.txt", "notes/a\nb"),
]


@pytest.mark.parametrize("format", SYNTAXES, ids=lambda format: format.name)
def test_under_is_exact_in_every_format(format):
    tokenizer = build_tiny_tokenizer(tags=[*TAGS, "[TOOL_CALLS]", "[ARGS]"], chat_template=None)
    guide = md.compile(tools_of(SCHEMAS), tokenizer, format=format, strict=True)
    one, many = {"path": md.under("notes")}, {"paths": md.under("notes")}
    for path in INSIDE + OUTSIDE:
        assert allows(guide, "write", one, path=path) == (path in INSIDE), path
        assert allows(guide, "read", many, paths=["notes/a", path]) == (path in INSIDE), path

    choice = md.specified("write", max_calls=1, max_thinking=0, values={"write": one})
    for seed in range(5):
        (call,) = guide.parse(random_walk(guide, choice, random.Random(seed)), choice).calls
        assert not call.errors and posixpath.normpath(call.arguments["path"]).startswith("notes/")


@pytest.mark.parametrize(
    ("folder", "inside", "outside"),
    [
        ("./notes//", ["notes/a"], ["notes"]),
        (Path("/srv/notes"), ["/srv/notes/a"], ["srv/notes/a", ".//srv/notes/a", "/srv/notes2/a", "/srv/a"]),
        ("/", ["/a/b"], ["a", "/", "/../a"]),
        (".", ["a", "./a", ".git/a"], ["/a", "..", "./../a", "~/a", "C:/a", "$HOME/a", " ~/a", "'/a"]),
        ("~/notes", ["~/notes/a"], ["./~/notes/a"]),
        ("a.b (c)+[d]", ["a.b (c)+[d]/e"], ["axb (c)+[d]/e", "a.b cd/e"]),
        (PureWindowsPath(r"C:\notes"), ["C:/notes/a"], ["C:/notes/..\\a"]),
    ],
)
def test_folders(guide, folder, inside, outside):
    for path in inside + outside:
        assert allows(guide, "write", {"path": md.under(folder)}, path=path) == (path in inside), path


@pytest.mark.parametrize("folder", ["", None, b"notes", "../notes", "C:\\notes", "a\0", "s3://bucket"])
def test_a_folder_that_is_no_plain_path_is_refused(folder):
    with pytest.raises(md.ChoiceError, match=r"under\(\) takes"):
        md.under(folder)


@pytest.mark.parametrize(
    ("folder", "shown"), [("a.b", "a.b/"), ("/srv/n", "/srv/n/"), ("/", "/"), (".", "./")]
)
def test_the_error_names_the_folder_in_words(guide, folder, shown):
    turn = turn_in(guide.engine.codec.format, ("find", {"root": ["../a"]}))
    (call,) = guide.parse(turn, md.auto(values={"find": {"root": md.under(folder)}})).calls
    assert call.errors == [
        f"/root/0: '../a' is not allowed: only plain paths inside {shown!r} are, with no '..'"
    ]


def test_an_escape_hides_no_step(guide):
    choice = md.required(values={"write": {"path": md.under("notes")}})
    turn = turn_in(guide.engine.codec.format, ("write", {"path": "notes/@/a"}))
    assert not accepts(guide, choice, turn.replace("@", r"\u002e\u002e"))


def test_under_takes_a_path_or_an_array_of_them_but_no_null(guide):
    for root in ("notes/a", ["notes/a"], "a", ["a"], None):
        assert allows(guide, "find", {"root": md.under("notes")}, root=root) == ("notes" in json.dumps(root))


def test_under_joins_a_list_on_either_side(guide):
    read = [Path("notes/a"), "secret", "notes/../secret"]
    for rule in (md.under("notes") & read, read & md.under("notes")):
        for path in ("notes/a", "notes/b", "secret", "notes/../secret"):
            assert allows(guide, "write", {"path": rule}, path=path) == (path == "notes/a")
    assert "write" not in guide.allowed(md.auto(values={"write": {"path": md.under("notes") & []}}))
