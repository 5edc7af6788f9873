"""A call that is spelled a little differently is masked, or read as that call. It is never text."""

import json
import re
from itertools import zip_longest

import pytest
from support.samples import STRING, SYNTAXES, record, written
from support.templates import stand_in, trl_templates
from support.walks import accepts, encode

import maskdecode as md
from maskdecode.formats import FORMATS, Format, write_calls

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.errors.MaskdecodeWarning")

STOCK = [{"name": "stock", "parameters": record({"item": STRING, "shelf": STRING}, "item")}]
ARGUMENTS = {"item": "nuts", "shelf": "B"}
CALL = ("stock", ARGUMENTS)
MARKERS = re.compile(r"<[^<>\n]+>|\[[A-Z_]+\]")

# One of each family that has no name
FAMILIES = (
    "deepseekv3",
    "deepseekv4_1_flash",
    "gemma4",
    "glm4moe",
    "gptoss",
    "lfm2_2_5",
    "muse_glimmer",
    "olmo3_instruct",
    "inkling",
)


def guide_for(format, markers=()):
    return md.compile(STOCK, stand_in("", [*format.tags, *markers]), format=format)


def calls_of(guide, text):
    return [(call.name, call.arguments) for call in guide.parse(text).calls if not call.errors]


def near_misses(text):
    """Each marker dropped, swapped with the next or respaced, and each run of whitespace changed."""
    markers = list(MARKERS.finditer(text))
    for found, following in zip_longest(markers, markers[1:]):
        before, after = text[: found.start()], text[found.end() :]
        yield before + after
        yield from (before + spaced + after for spaced in (f" {found[0]}", f"\n{found[0]}", f"{found[0]}\n"))
        if following:
            yield before + text[found.end() : following.end()] + found[0] + text[following.end() :]
    for found in re.finditer(r"\s+", text):
        yield from (text[: found.start()] + other + text[found.end() :] for other in ("", " ", "\n\n"))


def assert_masked_or_read(guide):
    format, wrong = guide.engine.codec.format, []
    for text in dict.fromkeys(near_misses(format.margin + write_calls(format, [(*CALL, "a1B2c3D4e")]))):
        ids = [*encode(guide, text), guide.eos_token_ids[0]]
        if all(map(guide.matcher(md.none()).accept, ids)):
            wrong.append(("passes none()", text))
        if all(map(guide.matcher(md.auto()).accept, ids)):
            calls = [(call.name, call.arguments, call.errors) for call in guide.parse(ids).calls]
            # Where strings are raw, whitespace beside a marker can be part of one.
            read = [
                (name, {key: one.strip() for key, one in given.items()}, bad) for name, given, bad in calls
            ]
            if read != [(*CALL, [])]:
                wrong.append((calls, text))
    assert wrong == []


@pytest.mark.parametrize("format", [*FORMATS.values(), *SYNTAXES], ids=lambda format: format.name)
def test_near_misses_of_a_given_format(format):
    assert_masked_or_read(
        guide_for(format, MARKERS.findall("".join(format.literals())) if format.text else ())
    )


def test_near_misses_where_only_a_newline_ends_the_name():
    functionary = Format("to", "", "", "", "\n", "", ">>>", text=("all\n", ""), preamble=("all\n", ">>>"))
    assert_masked_or_read(guide_for(functionary))


@pytest.mark.parametrize("name", FAMILIES)
def test_near_misses_of_a_format_that_was_read(name):
    if not (templates := trl_templates()):
        pytest.skip("trl is not installed")
    assert_masked_or_read(md.compile(STOCK, stand_in(templates[name])))


@pytest.mark.parametrize("format", ["hermes", "qwen-xml"])
@pytest.mark.parametrize(
    ("layout", "count"), [("{0}\n", 1), ("{0}{0}", 2), ("{0}\n\n{0}\n", 2), ("\n{0}", 1), (" {0}", 1)]
)
def test_whitespace_around_calls_is_free(format, layout, count):
    guide, text = guide_for(FORMATS[format]), layout.format(written(format, [CALL]))
    assert accepts(guide, md.required(), text) and accepts(guide, md.auto(), text)
    assert calls_of(guide, text) == [CALL] * count


def test_whitespace_cannot_run_away():
    guide, call = guide_for(FORMATS["hermes"]), written("hermes", [CALL])
    for text in (call + "\n" * 17, " " * 17 + call, call.replace('"nuts", ', '"nuts",\n' + " " * 21)):
        assert not accepts(guide, md.required(), text)


@pytest.mark.parametrize(
    ("format", "markers", "text"),
    [
        (
            "hermes",
            (),
            f"<tool_call>\n{json.dumps({'name': 'stock', 'arguments': ARGUMENTS}, indent=2)}\n</tool_call>",
        ),
        ("qwen-xml", (), written("qwen-xml", [CALL]).replace("nuts\n", "nuts")),
        ("qwen-xml", (), written("qwen-xml", [CALL]).removeprefix("<tool_call>\n")),
        ("llama3", ["<|python_tag|>"], "<|python_tag|>" + written("llama3", [CALL])),
        (
            "mistral-v13",
            ["[THINK]", "[/THINK]"],
            "[THINK]I should count.[/THINK]" + written("mistral-v13", [CALL]),
        ),
        ("harmony", (), f"to=functions.stock  <|constrain|>\njson<|message|>{json.dumps(ARGUMENTS)}"),
    ],
)
def test_what_models_write_is_a_call(format, markers, text):
    guide = guide_for(FORMATS[format], markers)
    assert accepts(guide, md.required(max_thinking=50), text)
    assert accepts(guide, md.auto(max_thinking=50), text)
    assert calls_of(guide, text) == [CALL] and not guide.parse(text).text
    assert not accepts(guide, md.none(max_thinking=50), text)


def test_llama_4s_end_of_message_ends_a_turn():
    guide = guide_for(FORMATS["llama3"], ["<|eom|>"])
    assert guide.engine.codec.vocabulary.markup["<|eom|>"] in guide.eos_token_ids


def test_what_raw_text_cannot_hold_is_listed_and_no_dead_end(smol_tokenizer):
    parameters = record({"v": {"enum": ["a\u0004", "b"]}}, additionalProperties=STRING)
    guide = md.compile([{"name": "f", "parameters": parameters}], smol_tokenizer, format="qwen-xml")
    assert {gap.keyword for gap in guide.unenforced} == {"enum", "propertyNames"}
    start = encode(guide, "<tool_call>\n<function=f>\n<parameter=v>\na")
    assert not all(map(guide.matcher(md.required()).accept, start))
    assert accepts(guide, md.required(), written("qwen-xml", [("f", {"v": "b"})]))
