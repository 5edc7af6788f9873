"""Seeded tools, prose and arguments, for the workloads that bring none of their own."""

import random
from typing import Any

import jsonschema

Json = Any

WORDS = (  # noqa: SIM905
    "account address agent amount answer archive balance branch budget calendar channel city client "
    "comment contact country customer date distance document draft event file folder group history image "
    "invoice issue item label language limit message method model note order owner page payment period "
    "price product project query record region report result review route schedule score server session "
    "status summary table task ticket title topic user value version weather window"
).split()
VERBS = ("get", "list", "create", "update", "delete", "search", "send", "compute")
FILLERS = ("the", "of", "a", "to", "and", "for", "with", "is", "in", "café", "2024", "Zürich", "we", "that")
FORMATTED = {
    "date": "2025-03-14",
    "date-time": "2025-03-14T09:26:53Z",
    "email": "reports@example.com",
    "uri": "https://example.com/reports/14",
    "uuid": "3f2b8c1e-5d47-4a9b-8e36-7c0d1f4a2b95",
}
DEEPEST_OPTIONAL = 4


def prose(rng: random.Random, words: int) -> str:
    return " ".join(rng.choice(rng.choice((WORDS, FILLERS))) for _ in range(words))


def element_ids(rng: random.Random, count: int) -> list[str]:
    """As a browser agent has for the elements on a page."""
    return [f"e{number}" for number in rng.sample(range(100 * count), count)]


def free_json(rng: random.Random, depth: int) -> Json:
    """An object with keys that no schema declares."""

    def value() -> Json:
        leaves = [prose(rng, rng.randint(1, 4)), rng.randrange(1000), rng.random() < 0.5, None]
        if depth and rng.random() < 0.4:
            return rng.choice([free_json(rng, depth - 1), rng.sample(leaves, 3)])
        return rng.choice(leaves)

    return {key: value() for key in rng.sample(WORDS, rng.randint(2, 4))}


def catalog(rng: random.Random, size: int) -> list[Json]:
    """Tools shaped like those of a web API: a few parameters each, most of them scalars."""

    def parameter(nested: bool) -> Json:
        kind = rng.choices(
            ["string", "integer", "number", "boolean", "enum", "array", "object"],
            [9, 4, 2, 2, 2, 2, 0 if nested else 1],
        )[0]
        if kind == "object":
            return parameters(nested=True)
        if kind == "enum":
            return {"type": "string", "enum": rng.sample(WORDS, 4)}
        if kind == "array":
            return {"type": "array", "items": {"type": rng.choice(["string", "integer"])}}
        return {"type": kind, "description": prose(rng, 8)}

    def parameters(nested: bool) -> Json:
        keys = list(dict.fromkeys("_".join(rng.sample(WORDS, rng.randint(1, 2))) for _ in range(4)))
        return {
            "type": "object",
            "properties": {key: parameter(nested) for key in keys},
            "required": keys[: rng.randint(1, 3)],
        }

    names = [f"{service}.{verb}_{noun}" for service in WORDS[::6] for verb in VERBS for noun in WORDS]
    return [
        {"name": name, "description": prose(rng, 12), "parameters": parameters(nested=False)}
        for name in rng.sample(names, size)
    ]


def valid_arguments(rng: random.Random, schema: Json, attempts: int = 5) -> Json | None:
    """Arguments in declared key order that `jsonschema` accepts, or None if no attempt finds any."""
    validator = jsonschema.validators.validator_for(schema)(schema)
    for _ in range(attempts):
        try:
            arguments = _guess(rng, schema, schema, depth=0)
        except LookupError:  # a dangling reference
            continue
        if validator.is_valid(arguments):
            return arguments
    return None


def _guess(rng: random.Random, schema: Json, root: Json, depth: int) -> Json:
    if not isinstance(schema, dict):
        return prose(rng, 2)
    if "$ref" in schema:
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step]
        return _guess(rng, target, root, depth + 1)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return rng.choice(schema["enum"])
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if branches and "properties" not in schema:
        return _guess(rng, rng.choice(branches), root, depth + 1)

    kind = schema.get("type", "object" if "properties" in schema or not depth else "string")
    kind = rng.choice(kind) if isinstance(kind, list) else kind
    roomy = depth < DEEPEST_OPTIONAL
    if kind == "object":
        return {
            key: _guess(rng, member, root, depth + 1)
            for key, member in schema.get("properties", {}).items()
            if key in schema.get("required", ()) or (roomy and rng.random() < 0.3)
        }
    if kind == "array":
        length = max(schema.get("minItems", 0), rng.randint(1, 2) if roomy else 0)
        return [_guess(rng, schema.get("items"), root, depth + 1) for _ in range(length)]
    if kind in ("integer", "number"):
        lowest = int(schema.get("minimum", 1))
        lowest = min(max(lowest, 1), int(schema.get("maximum", lowest + 1)))
        return rng.randint(lowest, int(min(schema.get("maximum", lowest + 99), lowest + 99)))
    if kind == "string":
        text = FORMATTED.get(schema.get("format", "")) or prose(rng, rng.randint(1, 5))
        return text[: schema.get("maxLength")]
    return rng.random() < 0.5 if kind == "boolean" else None
