"""What is valid can be written and is read back, or is listed."""

import warnings
from dataclasses import replace

import pytest
from support.samples import assert_stream_agrees, record
from support.walks import accepts

import maskdecode as md
from maskdecode.formats import FORMATS, write_calls

BYTES = md.Vocabulary([*(bytes([byte]) for byte in range(256)), b"</s>"], control=[256])
ELEMENTS = FORMATS["qwen-xml"]
PYTHON = replace(ELEMENTS, xml=replace(ELEMENTS.xml, python=True))


def compiled(schema, format):
    with warnings.catch_warnings(action="ignore"):
        return md.compile([{"name": "f", "parameters": record({"v": schema})}], BYTES, format=format)


def is_read_back(guide, turn, value):
    if not accepts(guide, md.required(), turn):
        return False
    (call,) = assert_stream_agrees(guide, [*turn.encode(), 256], 1).calls
    assert (call.arguments, call.errors) == ({"v": value}, [])
    return True


@pytest.mark.parametrize("name", FORMATS)
def test_a_listed_string_can_be_written_or_is_listed(name):
    format = FORMATS[name]
    markup = write_calls(format, [("f", {"v": "@", "w": "@"}, "a")]).split("@")
    for value in [
        *(f"x{text}y" for text in markup),
        *markup,
        "",
        " x\n",
        "5",
        "[1]",
        "null",
        "a\\b'\"",
        "\U000e0067",
    ]:
        guide = compiled({"enum": [value, "z"]}, format)
        is_listed = [gap.keyword for gap in guide.unenforced] == ["enum"]
        assert is_listed or is_read_back(guide, write_calls(format, [("f", {"v": value}, "a")]), value), value


def test_a_listed_string_that_holds_the_closing_tag_is_named():
    (gap,) = compiled({"enum": ["x\n</parameter>\ny", "z"]}, ELEMENTS).unenforced
    assert (gap.path, gap.keyword) == ("/properties/v", "enum") and "</parameter>" in gap.reason
    (gap,) = compiled({"type": "string", "pattern": "^x\n</parameter>\ny$"}, ELEMENTS).unenforced
    assert gap.keyword in ("pattern", "enum")


@pytest.mark.parametrize("items", [{"type": "string"}, {"enum": ["\U000e0067a\U0010ffff", "b"]}])
def test_pythons_long_escape(items):
    guide, value = compiled({"type": "array", "items": items}, PYTHON), ["\U000e0067a\U0010ffff"]
    turn = write_calls(PYTHON, [("f", {"v": value}, "")])
    assert "\\U000e0067" in turn and is_read_back(guide, turn, value)
    for wrong in ("U00110000", "U0000d800", "U000e006g"):
        assert not accepts(guide, md.required(), turn.replace("U000e0067", wrong))
    assert guide.parse(turn.replace("U000e0067", "U00110000")).calls[0].errors


@pytest.mark.parametrize("name", FORMATS)
def test_a_listed_number_may_end_in_zeros(name):
    guide = compiled({"enum": [2.5, 3]}, FORMATS[name])
    turn = write_calls(FORMATS[name], [("f", {"v": 2.5}, "a")])
    for written in ("2.50", "2.500000", "3.00"):
        assert is_read_back(guide, turn.replace("2.5", written), float(written))
    assert not any(accepts(guide, md.required(), turn.replace("2.5", wrong)) for wrong in ("2.501", "30"))
