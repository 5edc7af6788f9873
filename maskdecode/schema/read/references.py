"""Finds what a `$ref` points at within one tool's schema. Nothing is ever fetched."""

from collections import Counter
from typing import Any
from urllib.parse import unquote, urljoin

from maskdecode.spec.pointers import pointer, steps_of

_ROOT_URI = "https://tool.invalid/parameters"  # only a base for relative `$id`s
_DATA = frozenset({"const", "default", "enum", "example", "examples"})
_MAPS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)
_RECURSIVE = ""  # draft 2019-09's `$recursiveAnchor` is a dynamic anchor without a name


class Unresolved(Exception):
    """A reference has no target here; the message says why."""


class Dangling(Unresolved):
    """It has none anywhere, so the schema is at fault."""


class References:
    """An index of the `$id`s and anchors of a schema. Places are JSON pointers from its root."""

    def __init__(self, root: Any, draft: int) -> None:
        self._root = root
        self._draft = draft
        self._uris = {"": _ROOT_URI}  # by the place of each resource
        self._resources = {_ROOT_URI: ""}
        self._anchors: dict[tuple[str, str], str] = {}  # by resource URI and name
        self._dynamic: set[tuple[str, str]] = set()
        self._scan()
        self._dynamic_counts = Counter(name for _, name in self._dynamic)

    def resolve(self, reference: str, origin: str, *, dynamic: bool) -> tuple[Any, str]:
        """The target of a reference written at `origin`, and its place."""
        uri, fragment = _join(self._base(origin), reference)
        if uri not in self._resources:
            raise Unresolved(f"{reference!r} is outside the tool's schema, and is never fetched")
        if dynamic and (uri, fragment) in self._dynamic and self._dynamic_counts[fragment] > 1:
            # The outermost anchor on the way here wins. Only the root is on every way.
            uri = self._uris[""]
            if (uri, fragment) not in self._dynamic:
                raise Unresolved(f"the target of {reference!r} depends on how it is reached")
        try:
            is_pointer = fragment[:1] in ("", "/")
            path = self._resources[uri] + fragment if is_pointer else self._anchors[uri, fragment]
            return self._follow(path), path
        except (LookupError, ValueError):
            raise Dangling(f"{reference!r} points at nothing") from None

    def _follow(self, path: str) -> Any:
        found = self._root
        for step in steps_of(path):
            if isinstance(found, list) and step.isdecimal():
                found = found[int(step)]
            elif isinstance(found, dict):
                found = found[step]
            else:
                raise LookupError(step)
        return found

    def _base(self, path: str) -> str:
        while path not in self._uris:
            path = path.rpartition("/")[0]
        return self._uris[path]

    def _scan(self) -> None:
        pending = [(self._root, "", _ROOT_URI)]
        while pending:
            schema, path, uri = pending.pop()
            if not isinstance(schema, dict):
                continue
            uri = self._register(schema, path, uri)
            for keyword, value in schema.items():
                if keyword in _DATA or not isinstance(value, dict | list):
                    continue
                below = pointer(path, keyword)
                if isinstance(value, list):
                    pending += [(item, f"{below}/{index}", uri) for index, item in enumerate(value)]
                elif keyword in _MAPS:
                    pending += [(item, pointer(below, name), uri) for name, item in value.items()]
                else:
                    pending.append((value, below, uri))

    def _register(self, schema: dict[str, Any], path: str, uri: str) -> str:
        """Records the names that `schema` gives itself, and returns the base URI inside it."""
        identifier = schema.get("id" if self._draft <= 4 else "$id")
        if isinstance(identifier, str) and not (self._draft <= 7 and "$ref" in schema and path):
            uri, anchor = _join(uri, identifier)
            if anchor:
                self._anchors[uri, anchor] = path
            if uri not in self._resources:
                self._resources[uri] = path
                self._uris[path] = uri
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := schema.get(keyword), str):
                self._anchors[uri, name] = path
                if keyword == "$dynamicAnchor":
                    self._dynamic.add((uri, name))
        if schema.get("$recursiveAnchor") is True:
            self._dynamic.add((uri, _RECURSIVE))
        return uri


def _join(base: str, reference: str) -> tuple[str, str]:
    """The absolute URI and the decoded fragment."""
    address, _, fragment = reference.partition("#")
    try:
        return urljoin(base, address), unquote(fragment)
    except ValueError:  # not a URI, so it can only equal itself
        return address, unquote(fragment)
