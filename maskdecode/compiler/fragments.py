"""One tool's tables, compiled on their own, so that any catalog which holds the tool can reuse them."""

import marshal
from array import array
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from maskdecode.compiler.markup import CompiledMarkup, compile_markup
from maskdecode.compiler.tables import Tables
from maskdecode.compiler.xml import raw_syntax
from maskdecode.formats import Format
from maskdecode.schema.normal import SHARED_VALUES, normalise
from maskdecode.schema.shapes import Unenforced, Value
from maskdecode.schema.validation import Validator
from maskdecode.spec.recent import Recent
from maskdecode.spec.tools import Tool

KEPT_BYTES = 64 << 20
_SHAPE_BYTES = 16  # about what the normal form takes for each byte of its schema


class Settings(NamedTuple):
    """All that tables depend on, beside the tools."""

    wire: Format
    thinks: bool = False  # the vocabulary has think tags
    adds_space: bool = False  # it may put a space after a control token
    undeclared_keys: str = "forbid"
    key_order: str = "any"


@dataclass(frozen=True, eq=False)
class Prelude:
    """What every program with these settings starts with: header, markup, and values such as any string."""

    settings: Settings
    markup: CompiledMarkup
    tables: Tables


@dataclass(frozen=True, eq=False)
class Fragment:
    """A tool's records, with the addresses that they would have right behind the prelude.

    To place them `n` words later, add `n` to each word that `links` lists. They point nowhere else but into
    the prelude.
    """

    schema: bytes  # marshalled, so that nobody who holds the tool can change it
    closes_objects: bool  # against undeclared keys
    root: Value  # the arguments, in normal form
    words: array  # empty if no arguments satisfy the tool; else they end in its Member
    links: array
    widest_frame: int
    unenforced: tuple[Unenforced, ...]

    @cached_property
    def validator(self) -> Validator:
        return Validator(marshal.loads(self.schema), self.root if self.closes_objects else None)


FRAGMENTS: Recent[tuple[Prelude, str, bytes], Fragment] = Recent(KEPT_BYTES)


@lru_cache(maxsize=32)
def prelude_of(settings: Settings) -> Prelude:
    markup = compile_markup(settings.wire, settings.thinks, settings.adds_space)
    tables = Tables("", ordered=settings.key_order == "declared")
    tables.append(markup.words)
    for value in SHARED_VALUES:
        tables.add_value(value)
    return Prelude(settings, markup, tables)


def fragment_of(tool: Tool, prelude: Prelude) -> Fragment:
    # Version 2 writes equal data alike, whatever objects it shares. Unlike ==, it tells 1 from true.
    schema = marshal.dumps(tool.enforced, 2)
    key = prelude, tool.name, schema
    if (fragment := FRAGMENTS.get(key)) is None:
        fragment = _compile(tool, schema, prelude)
        FRAGMENTS.put(key, fragment, 8 * len(fragment.words) + _SHAPE_BYTES * len(schema))
    return fragment


def _compile(tool: Tool, schema: bytes, prelude: Prelude) -> Fragment:
    settings = prelude.settings
    root, unenforced = normalise(
        tool.name, tool.enforced, undeclared_keys=settings.undeclared_keys, key_order=settings.key_order
    )
    written, raw = root, raw_syntax(settings.wire.xml) if settings.wire.xml else None
    if raw:
        written, relaxed = raw.rewrite(tool.name, root)
        unenforced += relaxed
    tables = prelude.tables.behind(tool.name)
    if written.shapes:
        unenforced += tables.add_value(written, raw)
    closes = settings.undeclared_keys == "forbid"
    return Fragment(schema, closes, root, tables.words, tables.links, tables.widest_frame, tuple(unenforced))
