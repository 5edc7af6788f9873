"""One tool's tables, compiled on their own, so that any catalog which holds the tool can reuse them."""

import marshal
import warnings
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from maskdecode.automata.cache import COMPILED, automata_of
from maskdecode.automata.work import OutOfWork, Work, metered
from maskdecode.compiler.bare_text import as_bare_text
from maskdecode.compiler.markup import CompiledMarkup, compile_markup
from maskdecode.compiler.syntax import JSON, Syntax, syntax_of
from maskdecode.compiler.tables import Tables
from maskdecode.errors import LimitError, MaskdecodeWarning, SchemaError
from maskdecode.formats import Format
from maskdecode.schema.normalise.builder import shared_values
from maskdecode.schema.normalise.normal import normalise
from maskdecode.schema.scalars.admitted import admits
from maskdecode.schema.shapes import Strings, Text, Unenforced, Value
from maskdecode.schema.validation import Validator
from maskdecode.spec.grammars import is_bare

ANSWER = ""  # in the place of a tool's name, which cannot be empty

_SHAPE_BYTES = 16  # about what the normal form takes for each byte of its schema
_STEP_BYTES = 8  # and for each step of work, since unions multiply it
_SECOND_SHARE = 1 / 3


class Settings(NamedTuple):
    """All that tables depend on, beside the tools."""

    format: Format  # fitted to the vocabulary
    adds_space: bool = False  # the vocabulary may put a space after a control token
    missing_bytes: bytes = b""  # those that it has no token for, if the format writes raw text
    undeclared_keys: str = "forbid"
    key_order: str = "any"
    thinks: bool = True  # whether a turn may open a think block if its choice gives no `max_thinking`


@dataclass(frozen=True, eq=False)
class Prelude:
    """What every program with these settings starts with: header, markup, and values such as any string."""

    settings: Settings
    markup: CompiledMarkup
    syntax: Syntax
    tables: Tables


class Source(NamedTuple):
    """What a fragment is compiled from. Schemas are marshalled, so that nobody can change them."""

    name: str  # the tool's, or ANSWER
    schema: bytes
    narrowing: bytes | None = None  # what one turn's values ask as well

    def read(self) -> tuple[Any, Any, bool]:
        """The schema, the narrowing, and whether it is an answer."""
        narrowing = marshal.loads(self.narrowing) if self.narrowing else None
        return marshal.loads(self.schema), narrowing, self.name == ANSWER


@dataclass(frozen=True, eq=False)
class Fragment:
    """A tool's records, with the addresses that they would have right behind the prelude.

    To place them `n` words later, add `n` to each word that `links` lists. They point nowhere else but into
    the prelude.
    """

    source: Source
    closes_objects: bool  # against undeclared keys
    root: Value  # the arguments, in normal form
    words: array  # empty if no arguments satisfy the tool; else they end in its Member
    links: array
    widest_frame: int
    unenforced: tuple[Unenforced, ...]
    is_bare: bool  # an answer that is text as it stands

    @property
    def may_be_empty(self) -> bool:
        return any(isinstance(shape, Strings | Text) and admits(shape, "") for shape in self.root.shapes)

    @cached_property
    def validator(self) -> Validator:
        schema, narrowing, is_answer = self.source.read()
        return Validator(schema, self.root if self.closes_objects else None, narrowing, is_answer)


@lru_cache(maxsize=32)
@metered()
def prelude_of(settings: Settings) -> Prelude:
    markup = compile_markup(settings.format, settings.adds_space)
    syntax = syntax_of(settings.format, settings.missing_bytes)
    tables = Tables("", ordered=settings.key_order == "declared")
    tables.append(markup.words)
    for value in shared_values().values():
        tables.add_value(value, JSON if syntax.top.is_respelled else syntax)
    return Prelude(settings, markup, syntax, tables)


def fragment_of(name: str, schema: bytes, prelude: Prelude) -> Fragment:
    """Of a tool, or of an ANSWER. It is compiled only if the cache lacks it."""
    key = prelude, name, schema
    fragment: Fragment | None = COMPILED.get(key)
    if fragment is None:
        fragment, work = _compile_within_budget(Source(name, schema), prelude)
        form_bytes = _SHAPE_BYTES * len(schema) + _STEP_BYTES * (work.spent - work.cached_steps)
        COMPILED.put(key, fragment, 8 * len(fragment.words) + form_bytes, automata_of(work.paid.values()))
    return fragment


def narrowed_fragment(tool: Fragment, narrowings: list[Any], prelude: Prelude) -> Fragment:
    """It is not cached: values change with each turn, and would push the tools out."""
    source = tool.source._replace(narrowing=marshal.dumps({"allOf": narrowings}))
    fragment, _ = _compile_within_budget(source, prelude)
    return fragment


def _compile_within_budget(source: Source, prelude: Prelude) -> tuple[Fragment, Work]:
    """One pattern may take all the work that is left, so a second try does without patterns."""
    size = len(source.schema) + len(source.narrowing or b"")
    for work in Work(size), Work(size, _SECOND_SHARE, is_sparing=True):
        with metered(work), suppress(OutOfWork):  # so that no traceback keeps what was built alive
            return _compile(source, prelude), work
    raise LimitError(
        f"The schema of {_owner(source.name)} is past the limit of {Work(size).limit:,.0f} steps of work. "
        "Simplify its keys and its combinations of branches, or split the tool."
    )


def _owner(name: str) -> str:
    return "the answer" if name == ANSWER else f"tool {name!r}"


def _compile(source: Source, prelude: Prelude) -> Fragment:
    settings = prelude.settings
    schema, narrowing, is_answer = source.read()
    root, unenforced = normalise(
        source.name,
        schema,
        undeclared_keys=settings.undeclared_keys,
        key_order=settings.key_order,
        narrowing=narrowing,
        is_answer=is_answer,
    )
    syntax = JSON if is_answer else prelude.syntax
    written, relaxed = syntax.rewrite(source.name, root)
    unenforced += relaxed
    if bare := is_answer and is_bare(schema):
        written = as_bare_text(root, settings.format)
    tables = prelude.tables.behind(source.name)
    if written.shapes:
        unenforced += tables.add_value(written, syntax)
    closes = settings.undeclared_keys == "forbid"
    return Fragment(
        source, closes, root, tables.words, tables.links, tables.widest_frame, tuple(unenforced), bare
    )


def report_unenforced(unenforced: Sequence[Unenforced], strict: bool, advice: str) -> None:
    """Warns of the first, on behalf of the caller's caller, or raises."""
    if not unenforced:
        return
    first, others = unenforced[0], len(unenforced) - 1
    more = f", nor {others} more" if others else ""
    place = f"{'#' + first.path!r} of {_owner(first.tool)}"
    summary = f"The mask cannot enforce {first.keyword!r} at {place} ({first.reason}){more}."
    if strict:
        raise SchemaError(f"{summary} Change the schema, or leave out strict=True to have `parse` check it.")
    warnings.warn(f"{summary} {advice}", MaskdecodeWarning, 3)
