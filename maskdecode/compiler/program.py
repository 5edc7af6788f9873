"""Links tools' fragments into the tables that the kernels read. Nothing here depends on token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from maskdecode.compiler.fragments import Fragment, Prelude, Settings, fragment_of, prelude_of
from maskdecode.compiler.lexemes import leaf_lexeme, with_optional_space
from maskdecode.compiler.markup import CompiledMarkup
from maskdecode.errors import ChoiceError, ToolError
from maskdecode.formats import Format, written_name
from maskdecode.schema.shapes import Unenforced
from maskdecode.spec.choice import Choice, select
from maskdecode.spec.tools import Tool
from maskdecode_kernels.layout import MAX_DEPTH, REMEMBERED_KEYS, Frame, Header, Member, Need, Phase, State

_TOOL_WORDS = Member.SIZE + Need.SIZE


@dataclass(frozen=True, eq=False)
class Program:
    """What a catalog and a format compile to: plain data, with no tokenizer and no memory address."""

    tools: tuple[Tool, ...] = field(repr=False)
    settings: Settings
    markup: CompiledMarkup = field(repr=False)
    tables: np.ndarray = field(repr=False)  # read-only int64: prelude, fragments, names, and a Member each
    fragments: Mapping[str, Fragment] = field(repr=False)  # by name, in the catalog's order
    leaves: Mapping[str, int]  # by name: the tools that can be satisfied, and their places in Header.NAMES

    @property
    def wire(self) -> Format:
        return self.settings.wire

    @property
    def state_words(self) -> int:
        return int(self.tables[Header.STATE_WORDS])

    @cached_property
    def unenforced(self) -> tuple[Unenforced, ...]:
        return tuple(gap for fragment in self.fragments.values() for gap in fragment.unenforced)

    def allowed(self, choice: Choice) -> tuple[str, ...]:
        """The tools that `choice` lets the model call, in the catalog's order."""
        chosen = [self.tools[index].name for index in select(choice, self._indices)]
        offered = tuple([name for name in chosen if name in self.leaves])
        if chosen and not offered and choice.mode != "auto":
            raise ChoiceError(
                f"{choice!r} demands a call, but no arguments satisfy {chosen[0]!r}, nor any other tool that "
                "it allows. See `guide.unenforced`."
            )
        return offered

    def errors(self, name: str, arguments: dict[str, Any]) -> list[str]:
        """What the tool's whole schema finds wrong with a call, or else what its Python types do."""
        found = self.fragments[name].validator.errors(arguments)
        declared = self.tools[self._indices[name]].declared
        return declared.errors(arguments) if declared and not found else found

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.fragments)}


def compile_program(
    tools: Sequence[Tool], settings: Settings, compiled: Mapping[str, Fragment] | None = None
) -> Program:
    """`compiled` has fragments of some of these tools, by name, which the cache may have dropped by now."""
    prelude, compiled = prelude_of(settings), compiled or {}
    fragments = {tool.name: compiled.get(tool.name) or fragment_of(tool, prelude) for tool in tools}
    wire, markup = settings.wire, prelude.markup
    spelled = sorted(
        (written_name(name, wire.middle) + markup.name_end, name)
        for name, fragment in fragments.items()
        if fragment.words
    )
    _refuse_ambiguous_names(spelled, wire)
    names = leaf_lexeme([spelling for spelling, _ in spelled])
    if markup.space_before_name and not any(name.startswith(" ") for _, name in spelled):
        names = with_optional_space(names)

    tables = _link(prelude, [fragments[name] for _, name in spelled], names)
    spaced = Phase.VALUE_OR_SPACE if wire.middle.endswith(" ") else Phase.VALUE
    tables[Header.ARGUMENTS_PHASE] = Phase.RAW_KEY if wire.xml else spaced
    tables.flags.writeable = False
    leaves = {name: leaf for leaf, (_, name) in enumerate(spelled)}
    return Program(tuple(tools), settings, markup, tables, fragments, leaves)


def _link(prelude: Prelude, fragments: list[Fragment], names: Sequence[int]) -> np.ndarray:
    """`fragments` are in the order of the leaves of `names`."""
    origin, members = len(prelude.tables.words), bytes(8 * _TOOL_WORDS * len(fragments))
    parts = [prelude.tables.words, *(fragment.words for fragment in fragments), names, members]
    tables = np.frombuffer(bytearray().join(parts), np.int64)  # type: ignore[arg-type]

    sizes = np.array([len(fragment.words) for fragment in fragments], np.int64)
    ends = origin + np.cumsum(sizes)
    shifts = np.repeat(ends - sizes - origin, [len(fragment.links) for fragment in fragments])
    links = np.frombuffer(b"".join([fragment.links for fragment in fragments]), np.int32)
    tables[origin + shifts + links] += shifts

    tables[Header.TOOLS] = first_member = len(tables) - len(members) // 8
    tables[Header.NAMES] = first_member - len(names)
    tables[first_member:] = tables[ends[:, None] + np.arange(-_TOOL_WORDS, 0)].ravel()
    widest = max([prelude.tables.widest_frame, *(fragment.widest_frame for fragment in fragments)])
    tables[Header.FRAME_WORDS] = widest
    tables[Header.STATE_WORDS] = State.SIZE + Frame.SIZE + MAX_DEPTH * widest + REMEMBERED_KEYS
    return tables


def _refuse_ambiguous_names(spelled: list[tuple[str, str]], wire: Format) -> None:
    for (shorter, name), (longer, other) in pairwise(spelled):
        if longer.startswith(shorter):
            raise ToolError(f"In the {wire.name} format, {other!r} reads as a call to {name!r}. Rename one.")
