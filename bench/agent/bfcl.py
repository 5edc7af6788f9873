"""The Berkeley Function Calling Leaderboard's `multiple` set: two to four tools, and one right call."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import xgrammar
from xgrammar.contrib.hf import LogitsProcessor

_STANDARD_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


class Question(NamedTuple):
    id: str
    messages: list[dict[str, str]]
    tools: list[dict[str, Any]]
    tool: str
    arguments: dict[str, list[Any]]  # the accepted values of each; "" means that it may be left out


def read_questions(folder: Path, count: int) -> list[Question]:
    paths = folder / "multiple.jsonl", folder / "possible_answer" / "multiple.jsonl"
    for path in paths:
        if not path.is_file():
            raise SystemExit(f"{path} is missing. Pass the folder of BFCL's questions and answers.")
    rows, answers = ([json.loads(line) for line in path.read_bytes().splitlines()] for path in paths)
    truth = {answer["id"]: next(iter(answer["ground_truth"][0].items())) for answer in answers}
    return [
        Question(row["id"], row["question"][0], list(map(_openai_tool, row["function"])), *truth[row["id"]])
        for row in rows[:count]
    ]


def has_right_arguments(given: Any, accepted: dict[str, list[Any]]) -> bool:
    """As in BFCL's own check, strings are compared without case, spaces or punctuation."""
    return (
        isinstance(given, dict)
        and given.keys() <= accepted.keys()
        and all(
            any(_equal(given[key], value) for value in values) if key in given else "" in values
            for key, values in accepted.items()
        )
    )


def xgrammar_processors(tokenizer: Any, width: int) -> Any:
    """A function from tools to a fresh xgrammar processor that demands exactly one call."""
    compiler = xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=width), max_threads=1
    )

    def processor(tools: list[dict[str, Any]]) -> LogitsProcessor:
        tag = xgrammar.get_model_structural_tag(
            "qwen_3", tools, tool_choice="required", reasoning=False, parallel_tool_calls=False
        )
        return LogitsProcessor(compiler.compile_structural_tag(tag))

    return processor


def _equal(given: Any, accepted: Any) -> bool:
    if isinstance(accepted, dict):
        return has_right_arguments(given, {k: v if isinstance(v, list) else [v] for k, v in accepted.items()})
    if isinstance(accepted, list):
        return isinstance(given, list) and len(given) == len(accepted) and all(map(_equal, given, accepted))
    if isinstance(accepted, str) and isinstance(given, str):
        given, accepted = (re.sub(r"[ ,./\-_*^]", "", text).lower() for text in (given, accepted))
    return isinstance(given, bool) == isinstance(accepted, bool) and given == accepted


def _openai_tool(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {**function, "parameters": _standard(function["parameters"])}}


def _standard(schema: dict[str, Any]) -> dict[str, Any]:
    """xgrammar does not read Python's type names, and every method must see the same prompt."""
    schema = dict(schema)
    if schema.get("type") == "any":
        del schema["type"]
    elif "type" in schema:
        schema["type"] = _STANDARD_TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        schema["properties"] = {key: _standard(value) for key, value in schema["properties"].items()}
    if isinstance(schema.get("items"), dict):
        schema["items"] = _standard(schema["items"])
    return schema
