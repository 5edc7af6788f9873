"""Compiles tools into the tables that the kernels read. Nothing here depends on a choice or on token ids."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from maskdecode.compiler.lexemes import leaf_lexeme, with_optional_space
from maskdecode.compiler.markup import CompiledMarkup
from maskdecode.compiler.tables import Tables
from maskdecode.compiler.xml import raw_syntax
from maskdecode.errors import ToolError
from maskdecode.formats import Format, written_name
from maskdecode.schema.normal import normalise
from maskdecode.schema.shapes import Unenforced, Value
from maskdecode.spec.tools import Tool
from maskdecode_kernels.layout import MAX_DEPTH, REMEMBERED_KEYS, Frame, Header, Phase, State


class Catalog(NamedTuple):
    tables: np.ndarray
    roots: dict[str, Value]  # by name: each tool's arguments, in normal form
    leaves: dict[str, int]  # by name: the tools that can be satisfied, and their places in the trie of names
    unenforced: tuple[Unenforced, ...]


def compile_catalog(
    tools: Sequence[Tool], wire: Format, markup: CompiledMarkup, undeclared_keys: str, key_order: str
) -> Catalog:
    tables = Tables(markup.words[:], ordered=key_order == "declared")
    raw = raw_syntax(wire.xml) if wire.xml else None
    roots, members, unenforced = {}, {}, []
    for tool in tools:
        root, relaxed = normalise(
            tool.name, tool.parameters, undeclared_keys=undeclared_keys, key_order=key_order
        )
        roots[tool.name] = root
        unenforced += relaxed
        if raw:
            root, relaxed = raw.rewrite(tool.name, root)
            unenforced += relaxed
        if root.shapes:
            members[tool.name], relaxed = tables.add_tool(tool.name, root, raw)
            unenforced += relaxed

    spelled = sorted((written_name(name, wire.middle) + markup.name_end, name) for name in members)
    _refuse_ambiguous_names(spelled, wire)
    names = leaf_lexeme([spelling for spelling, _ in spelled])
    if markup.space_before_name and not any(name.startswith(" ") for name in members):
        names = with_optional_space(names)

    words = tables.words
    words[Header.NAMES] = tables.append(names)
    words[Header.TOOLS] = tables.append([field for _, name in spelled for field in members[name]])
    spaced = Phase.VALUE_OR_SPACE if wire.middle.endswith(" ") else Phase.VALUE
    words[Header.ARGUMENTS_PHASE] = Phase.RAW_KEY if raw else spaced
    words[Header.FRAME_WORDS] = tables.widest_frame
    words[Header.STATE_WORDS] = State.SIZE + Frame.SIZE + MAX_DEPTH * tables.widest_frame + REMEMBERED_KEYS
    leaves = {name: leaf for leaf, (_, name) in enumerate(spelled)}
    return Catalog(np.frombuffer(words, np.int64), roots, leaves, tuple(unenforced))


def _refuse_ambiguous_names(spelled: list[tuple[str, str]], wire: Format) -> None:
    for (shorter, name), (longer, other) in pairwise(spelled):
        if longer.startswith(shorter):
            raise ToolError(f"In the {wire.name} format, {other!r} reads as a call to {name!r}. Rename one.")
