"""Questions of the Berkeley Function Calling Leaderboard, its way to judge answers, and xgrammar's masks."""

import json
import re
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

SETS = ("simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance")
OPENING, CLOSING = "<tool_call>", "</tool_call>"

_STANDARD_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


class RightCall(NamedTuple):
    name: str
    arguments: dict[str, list[Any]]  # the accepted values of each; "" means that it may be left out


class Question(NamedTuple):
    id: str
    messages: list[dict[str, str]]
    tools: list[dict[str, Any]]
    calls: list[RightCall]  # in any order; none if no tool is relevant


def read_questions(
    folder: Path, count: int, sets: Sequence[str] = ("multiple",), skip: int = 0
) -> list[Question]:
    """The first question of each set, then the second of each, and so on."""
    mixed = chain.from_iterable(zip_longest(*(_read_set(folder, name) for name in sets)))
    return list(filter(None, mixed))[skip : skip + count]


def has_right_calls(given: Sequence[Any], accepted: Sequence[RightCall]) -> bool:
    """Whether the calls pair off with the accepted ones."""
    if not given or len(given) != len(accepted):
        return len(given) == len(accepted)
    return any(
        given[0].name == right.name
        and has_right_arguments(given[0].arguments, right.arguments)
        and has_right_calls(given[1:], [*accepted[:index], *accepted[index + 1 :]])
        for index, right in enumerate(accepted)
    )


def example_of(accepted: Any) -> Any:
    """One of the accepted values, with no key that may be left out."""
    if isinstance(accepted, list):
        return list(map(example_of, accepted))
    if isinstance(accepted, dict):
        options = {key: each if isinstance(each, list) else [each] for key, each in accepted.items()}
        return {key: example_of(each[0]) for key, each in options.items() if each and "" not in each}
    return accepted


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


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """As in BFCL's own check, a key that an object does not declare is wrong."""
    if properties := schema.get("properties"):
        inner = {key: closed(each) for key, each in properties.items()}
        schema = {"additionalProperties": False} | schema | {"properties": inner}
    return schema | {"items": closed(schema["items"])} if isinstance(schema.get("items"), dict) else schema


def xgrammar_processors(tokenizer: Any, width: int) -> Any:
    """A function from tools to a fresh xgrammar processor, which by default demands exactly one call."""
    import xgrammar  # here, since the questions are also read where it is not installed
    from xgrammar.contrib.hf import LogitsProcessor

    compiler = xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=width), max_threads=1
    )

    def processor(
        tools: list[dict[str, Any]], mode: Any = "required", parallel: bool = False
    ) -> LogitsProcessor:
        tag = xgrammar.get_model_structural_tag(
            "qwen_3", tools, tool_choice=mode, reasoning=False, parallel_tool_calls=parallel
        )
        return LogitsProcessor(compiler.compile_structural_tag(tag))

    return processor


def _read_set(folder: Path, name: str) -> list[Question]:
    answers = [] if name == "irrelevance" else _read_rows(folder / "possible_answer" / f"{name}.jsonl")
    truth = {
        row["id"]: [RightCall(*next(iter(call.items()))) for call in row["ground_truth"]] for row in answers
    }
    return [
        Question(
            row["id"], row["question"][0], list(map(_openai_tool, row["function"])), truth.get(row["id"], [])
        )
        for row in _read_rows(folder / f"{name}.jsonl")
    ]


def _read_rows(path: Path) -> list[Any]:
    if not path.is_file():
        raise SystemExit(f"{path} is missing. Pass the folder of BFCL's questions and answers.")
    return [json.loads(line) for line in path.read_bytes().splitlines()]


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
