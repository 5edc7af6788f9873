"""Real catalogs, the cases that break other engines, and the JSON Schema Test Suite."""

import json
import os
from collections import Counter

import jsonschema
import pytest
from support.schemas import as_argument, compile_quietly, errors, guide_for, passes, walked_calls
from support.walks import mask_row

import maskdecode as md

WALKS_PER_TOOL = int(os.environ.get("MASKDECODE_WALKS", "2"))

# Of the suite's 993 valid and 841 invalid instances. These may only improve.
LEAST_VALID_PASSED = 951
LEAST_INVALID_REFUSED = 714


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.fixture(scope="module")
def mcp_guides(data, tiny_tokenizer):
    catalogs = [json.loads(path.read_bytes()) for path in sorted((data / "mcp").glob("*.json"))]
    return [compile_quietly(catalog, tiny_tokenizer) for catalog in catalogs]


def test_cases(data, qwen_tokenizer):
    def holds(guide, choice, turn):
        """The tokenizer's own encoding, in which a control token's text is that token."""
        pieces = [turn] if isinstance(turn, str) else turn
        ids = [token for piece in pieces for token in qwen_tokenizer.encode(piece, add_special_tokens=False)]
        matcher = guide.matcher(choice)
        for token in [*ids, guide.eos_token_ids[0]]:
            legal = bool(mask_row(matcher, guide.vocab_size)[token >> 5] >> (token & 31) & 1)
            assert matcher.accept(token) == legal
            if not legal:
                return False
        return True

    wrong = []
    for case in read_lines(data / "cases.jsonl"):
        guide = compile_quietly(case["tools"], qwen_tokenizer)
        choice = md.specified(*case["allowed"]) if case["allowed"] else getattr(md, case["mode"])()
        wrong += [(case["kind"], turn) for turn in case["accept"] if not holds(guide, choice, turn)]
        wrong += [(case["kind"], turn) for turn in case["reject"] if holds(guide, choice, turn)]
    assert wrong == []


def test_nearly_every_mcp_tool_is_fully_enforced(mcp_guides):
    offered = sum(len(guide.allowed(md.required())) for guide in mcp_guides)
    relaxed = sum(len({entry.tool for entry in guide.unenforced}) for guide in mcp_guides)
    assert offered == 677
    assert relaxed <= 2


def test_walks_through_mcp_tools_give_valid_calls(mcp_guides):
    for guide in mcp_guides:
        relaxed = {entry.tool for entry in guide.unenforced}
        for number, tool in enumerate(guide.tools):
            draft = jsonschema.validators.validator_for(tool.parameters)
            judge = draft(tool.parameters, format_checker=jsonschema.FormatChecker(["date", "uuid"]))
            seeds = range(number * WALKS_PER_TOOL, (number + 1) * WALKS_PER_TOOL)
            for call in walked_calls(guide, tool.name, seeds):
                if tool.name not in relaxed:
                    assert call.errors == [], (tool.name, call.arguments)
                if not call.errors:
                    judge.validate(call.arguments)


def test_every_bfcl_tool_loads(data, tiny_tokenizer):
    rows = [row for path in sorted((data / "bfcl").glob("*.jsonl")) for row in read_lines(path)]
    functions = [function for row in rows for function in row["function"]]
    # Names recur between questions.
    tools = [{**function, "name": f"{function['name']}.{n}"} for n, function in enumerate(functions)]
    guide = compile_quietly(tools, tiny_tokenizer)
    assert len(guide.tools) == len(functions) > 1_900
    assert list(guide.unenforced) == []


def suite_groups(data):
    folder = data / "json-schema-suite"
    for path in sorted(folder.rglob("*.json")):
        for group in json.loads(path.read_bytes()):
            schema = group["schema"]
            if isinstance(schema, dict):  # an `$id` keeps "#" pointing at the schema once it is wrapped
                schema = {"$id": "https://example.invalid/argument", **schema}
            yield path.relative_to(folder).as_posix(), as_argument(schema), group["tests"]


def departure(file, test):
    """The kind of valid instance that docs/schemas.md says is refused, if this is one."""
    instance = test["data"]
    if file == "format.json":
        return "a format is enforced"
    if file.startswith("format/") and isinstance(instance, str) and (":60" in instance or "xn--" in instance):
        return "leap seconds and punycode"
    if file == "vocabulary.json":
        return "$vocabulary is ignored"
    if isinstance(instance, float) and instance.is_integer():
        return "an integer has no fraction or exponent"
    return None


def test_json_schema_suite(data, tiny_tokenizer):
    counts = Counter()
    wrong = []
    for file, parameters, tests in suite_groups(data):
        guide = guide_for(parameters, tiny_tokenizer, undeclared_keys="allow")
        relaxed = any(entry.keyword != "schema" for entry in guide.unenforced)
        for test in tests:
            arguments = {"v": test["data"]}
            passed = passes(guide, arguments)
            counts[test["valid"], passed] += 1
            if passed and not test["valid"] and not (relaxed and errors(guide, arguments)):
                wrong.append(("passed in silence", file, test["description"]))
            if passed and not relaxed and errors(guide, arguments):
                wrong.append(("flagged by parse", file, test["description"]))
            if test["valid"] and not passed and not departure(file, test):
                wrong.append(("refused", file, test["description"]))
    assert wrong == []
    assert counts[True, True] >= LEAST_VALID_PASSED
    assert counts[False, False] >= LEAST_INVALID_REFUSED
