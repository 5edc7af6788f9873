"""Whatever the masks let through is a valid turn, and parse and stream read it alike."""

import os
import random

import jsonschema
import pytest
from support.samples import FORMATS, OPEN_SCHEMAS, SCHEMAS, assert_stream_agrees, tools_of
from support.walks import random_walk, spell

import maskdecode as md

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.errors.MaskdecodeWarning")

WALKS = 40 * int(os.environ.get("MASKDECODE_EFFORT", "1"))
CHOICES = [md.required(), md.auto(max_thinking=5), md.specified("browser_*", "store", max_calls=2), md.none()]


def standard(schema):
    """With OpenAPI's `nullable` written as JSON Schema has it."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: standard(value) for key, value in schema.items()}
    return schema | {"type": [schema["type"], "null"]} if schema.get("nullable") else schema


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("vocabulary", ["tiny", "smol", "qwen", "mistral"])
def test_walks_end_in_valid_calls(request, vocabulary, format):
    schemas = SCHEMAS | OPEN_SCHEMAS
    guide = md.compile(tools_of(schemas), request.getfixturevalue(f"{vocabulary}_tokenizer"), format=format)
    validators = {name: jsonschema.Draft202012Validator(standard(one)) for name, one in schemas.items()}
    rng = random.Random(f"{vocabulary} {format}")
    called = set()
    for choice in CHOICES * (WALKS // len(CHOICES)):
        ids = random_walk(guide, choice, rng)
        reply, turn = assert_stream_agrees(guide, ids, rng.choice([1, 1, 2, 7])), spell(guide, ids)
        assert not reply.truncated, turn
        assert len(reply.calls) <= (choice.max_calls or len(ids)), turn
        assert choice.mode in ("auto", "none") or (reply.calls and not reply.text), turn
        for call in reply.calls:
            assert call.name in guide.allowed(choice) and not call.errors, turn
            validators[call.name].validate(call.arguments)
            called.add(call.name)
    assert len(called) >= 5
