"""Seeded schemas that are rich in patterns, formats, bounds and unions, each with a valid value.

Patterns are drawn anew each time, and seldom recur. Formats, and some ranges, recur as they do in real tools.
"""

import random
import string

from bench.cpu.samples import FORMATTED, WORDS, Json, prose

Sample = tuple[Json, Json]
"""A schema, and a value that meets it."""

_CLASSES = {
    "[a-z]": string.ascii_lowercase,
    "[A-Z]": string.ascii_uppercase,
    "[0-9]": string.digits,
    "[0-9a-f]": "0123456789abcdef",
    "[A-Za-z0-9]": string.ascii_letters + string.digits,
    "[a-z0-9_-]": string.ascii_lowercase + "_-",
}
_DEEPEST = 2


def record(rng: random.Random, depth: int = 0) -> Sample:
    """An object of a few properties, most of them required."""
    members = {key: _any(rng, depth) for key in rng.sample(WORDS, rng.randint(2, 3 if depth else 7))}
    required = [key for key in members if rng.random() < 0.7]
    schema = {"type": "object", "properties": {key: schema for key, (schema, _) in members.items()}}
    return schema | {"required": required}, {key: value for key, (_, value) in members.items()}


def _any(rng: random.Random, depth: int) -> Sample:
    scalars = [_pattern] * 3 + [_format] * 2 + [_text, _text, _number, _number, _listed, _nullable]
    if depth < _DEEPEST and rng.random() < 0.25:
        return rng.choice([record, _tagged_union, _array])(rng, depth + 1)
    return rng.choice(scalars)(rng)


def _pattern(rng: random.Random) -> Sample:
    sources, texts = [], []
    for _ in range(rng.randint(1, 3)):
        (source, characters), length = rng.choice(list(_CLASSES.items())), rng.randint(2, 8)
        sources.append(source + rng.choice(["+", f"{{{length}}}", f"{{1,{length + rng.randrange(30)}}}"]))
        texts.append("".join(rng.choices(characters, k=length)))
    joint, start = rng.choice(":/@"), rng.choice(["", rng.choice(WORDS) + "="])
    return {"type": "string", "pattern": f"^{start}{joint.join(sources)}$"}, start + joint.join(texts)


def _format(rng: random.Random) -> Sample:
    name, value = rng.choice(list(FORMATTED.items()))
    return {"type": "string", "format": name}, value


def _text(rng: random.Random) -> Sample:
    text = prose(rng, rng.randint(1, 8))
    bounds = rng.choice([{}, {}, {"minLength": 1, "maxLength": len(text) + rng.randrange(200)}])
    return {"type": "string", **bounds}, text


def _number(rng: random.Random) -> Sample:
    lowest, highest = (
        rng.choice([0, 1, -rng.randrange(200)]),
        rng.choice([100, 65535, rng.randint(2, 10_000)]),
    )
    schema = {"type": rng.choice(["integer", "number"]), "minimum": lowest, "maximum": highest}
    return schema, rng.randint(lowest, highest)


def _listed(rng: random.Random) -> Sample:
    words = rng.sample(WORDS, rng.randint(2, 12))
    return {"type": "string", "enum": words}, rng.choice(words)


def _nullable(rng: random.Random) -> Sample:
    schema, value = rng.choice([_pattern, _format, _text, _number])(rng)
    return {"anyOf": [schema, {"type": "null"}]}, rng.choice([value, value, None])


def _array(rng: random.Random, depth: int) -> Sample:
    schema, value = _any(rng, depth)
    return {"type": "array", "items": schema, "maxItems": rng.randint(2, 20)}, [value] * rng.randint(1, 2)


def _tagged_union(rng: random.Random, depth: int) -> Sample:
    branches = []
    for tag in rng.sample(WORDS, rng.randint(2, 4)):
        schema, value = record(rng, depth + 1)
        properties = {"kind": {"const": tag}} | schema["properties"]
        tagged = schema | {"properties": properties, "required": ["kind", *schema["required"]]}
        branches.append((tagged, {"kind": tag} | value))
    return {"anyOf": [schema for schema, _ in branches]}, rng.choice(branches)[1]
