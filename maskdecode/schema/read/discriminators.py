"""OpenAPI's `discriminator`: one key names the branch of a union, which may inherit from its parent."""

from contextlib import suppress
from typing import Any, NamedTuple

from maskdecode.schema.read.references import References, Unresolved

Raw = dict[str, Any]
_Placed = tuple[Any, str]  # a schema and its path


class Family(NamedTuple):
    union: str  # the parent's keyword that holds the branches
    tags: dict[int, Raw]  # by branch whose key could hold another's name: the schema that prevents it
    heirs: frozenset[int]  # the ids of the schemas within branches whose `$ref` leads back to the parent
    base: Raw  # what they inherit: the parent without its branches


def read_family(parent: Raw, path: str, references: References) -> Family | None:
    discriminator = parent["discriminator"]
    union = next((keyword for keyword in ("oneOf", "anyOf") if isinstance(parent.get(keyword), list)), None)
    key = discriminator.get("propertyName") if isinstance(discriminator, dict) else discriminator
    if union is None or not isinstance(key, str):
        return None
    mapping = discriminator.get("mapping") if isinstance(discriminator, dict) else None
    names = [_names(branch, mapping) for branch in parent[union]]
    taken = {name for found in names for name in found}
    tags, heirs = {}, set[int]()
    for index, branch in enumerate(parent[union]):
        members, inheriting = _in_place([(branch, f"{path}/{union}/{index}")], parent, references)
        heirs |= inheriting
        declared = [(_tag_schema(member, key), place) for member, place in [(parent, path), *members]]
        rules, _ = _in_place(declared, parent, references)
        if values := _tag_values([rule for rule, _ in rules], names[index], taken):
            tags[index] = {"properties": {key: {"enum": values}}, "required": [key]}
    base = {keyword: value for keyword, value in parent.items() if keyword not in (union, "discriminator")}
    return Family(union, tags, frozenset(heirs), base)


def _in_place(pending: list[_Placed], parent: Raw, references: References) -> tuple[list[_Placed], set[int]]:
    """The schemas that make these up, short of the parent, and the ids of those that refer to it."""
    members: dict[int, _Placed] = {}
    inheriting = set()
    while pending:
        schema, path = pending.pop()
        if not isinstance(schema, dict) or id(schema) in members:
            continue
        members[id(schema)] = schema, path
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
    properties = schema.get("properties")
    declared = properties.get(key) if isinstance(properties, dict) else None
    return declared if isinstance(declared, dict) else {}


def _names(branch: Any, mapping: Any) -> list[str]:
    """The values of the key that pick `branch`: those mapped to it, or else the name of its definition."""
    reference = branch.get("$ref") if isinstance(branch, dict) else None
    if not isinstance(reference, str):
        return []
    name = reference.rpartition("/")[2]
    targets = mapping.items() if isinstance(mapping, dict) else ()
    return [value for value, target in targets if str(target).rpartition("/")[2] == name] or [name]


def _tag_values(rules: list[Raw], names: list[str], taken: set[str]) -> list[Any]:
    """What a branch's key narrows to, if its own `rules` for the key leave it more than its `names`."""
    listed = [rule["const"] for rule in rules if "const" in rule]
    listed += [value for rule in rules if isinstance(rule.get("enum"), list) for value in rule["enum"]]
    if not listed:
        is_limited = any(rule.get("type", "string") != "string" or "pattern" in rule for rule in rules)
        return [] if is_limited else names
    own = [value for value in listed if not isinstance(value, str) or value in names or value not in taken]
    return own if own != listed else []  # branches often share one list of all their tags
