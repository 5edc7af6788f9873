"""OpenAPI's `discriminator`: one key names the branch of a union, which may inherit from its parent."""

from contextlib import suppress
from typing import Any, NamedTuple

from maskdecode.schema.references import References, Unresolved

Raw = dict[str, Any]


class Family(NamedTuple):
    union: str  # the parent's keyword that holds the branches
    tags: dict[int, Raw]  # by branch that lists no value for the key: the schema that gives it its names
    heirs: frozenset[int]  # the ids of the schemas within branches whose `$ref` leads back to the parent
    base: Raw  # what they inherit: the parent without its branches


def read_family(parent: Raw, path: str, references: References) -> Family | None:
    discriminator = parent["discriminator"]
    union = next((keyword for keyword in ("oneOf", "anyOf") if isinstance(parent.get(keyword), list)), None)
    key = discriminator.get("propertyName") if isinstance(discriminator, dict) else discriminator
    if union is None or not isinstance(key, str):
        return None
    mapping = discriminator.get("mapping") if isinstance(discriminator, dict) else None
    tags, heirs = {}, set[int]()
    for index, branch in enumerate(parent[union]):
        members, inheriting = _in_place(branch, f"{path}/{union}/{index}", parent, references)
        heirs |= inheriting
        lists_values = any(_tag_schema(member, key).keys() & {"$ref", "const", "enum"} for member in members)
        if not lists_values and (names := _names(branch, mapping, _tag_schema(parent, key))):
            tags[index] = {"properties": {key: {"enum": names}}, "required": [key]}
    base = {keyword: value for keyword, value in parent.items() if keyword not in (union, "discriminator")}
    return Family(union, tags, frozenset(heirs), base)


def _in_place(branch: Any, path: str, parent: Raw, references: References) -> tuple[list[Raw], set[int]]:
    """The schemas that make up a branch, short of the parent, and the ids of those that refer to it."""
    members: dict[int, Raw] = {}
    inheriting = set()
    pending = [(branch, path)]
    while pending:
        schema, path = pending.pop()
        if not isinstance(schema, dict) or id(schema) in members:
            continue
        members[id(schema)] = schema
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(inner := schema.get(keyword), list):
                pending += [(item, f"{path}/{keyword}/{index}") for index, item in enumerate(inner)]
        if isinstance(reference := schema.get("$ref"), str):
            with suppress(Unresolved):
                target, place = references.resolve(reference, path, dynamic=False)
                if target is parent:
                    inheriting.add(id(schema))
                else:
                    pending.append((target, place))
    return list(members.values()), inheriting


def _tag_schema(schema: Raw, key: str) -> Raw:
    declared = properties.get(key) if isinstance(properties := schema.get("properties"), dict) else None
    return declared if isinstance(declared, dict) else {}


def _names(branch: Any, mapping: Any, inherited: Raw) -> list[str]:
    """The values of the key that pick `branch`: those mapped to it, or else the name of its definition."""
    reference = branch.get("$ref") if isinstance(branch, dict) else None
    if not isinstance(reference, str):
        return []
    name = reference.rpartition("/")[2]
    targets = mapping.items() if isinstance(mapping, dict) else ()
    mapped = [value for value, target in targets if str(target).rpartition("/")[2] == name]
    listed = inherited.get("enum")
    return [value for value in mapped or [name] if not isinstance(listed, list) or value in listed]
