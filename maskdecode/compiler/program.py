"""Links tools' fragments into the tables that the kernels read. Nothing here depends on token ids."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from maskdecode.automata.work import Work
from maskdecode.compiler.fragments import Fragment, Settings, fragment_of, prelude_of
from maskdecode.compiler.lexemes import leaf_lexeme, with_optional_space
from maskdecode.compiler.markup import Body, CompiledMarkup
from maskdecode.compiler.syntax import Syntax
from maskdecode.errors import ChoiceError, ToolError
from maskdecode.formats import Format, written_name
from maskdecode.schema.shapes import Unenforced
from maskdecode.spec.choice import Choice, select
from maskdecode.spec.tools import Tool
from maskdecode_kernels.machine.layout import Frame, Header, Member, Need, State, state_words
from maskdecode_kernels.machine.machine import enter_markup

_TOOL_WORDS = Member.SIZE + Need.SIZE

Absence = Literal["deferred", "removed"]
_ABSENCES: dict[Absence, str] = {"deferred": "is not loaded yet", "removed": "was removed"}

_Spelled = tuple[str, str]
"""A tool's name as the format writes it, and the name itself."""


@dataclass(frozen=True, eq=False)
class Program:
    """What a catalog and a format compile to: plain data, with no tokenizer and no memory address."""

    tools: tuple[Tool, ...] = field(repr=False)
    settings: Settings
    markup: CompiledMarkup = field(repr=False)
    fragments: Mapping[str, Fragment] = field(repr=False)  # by name, in the catalog's order
    spelled: Sequence[_Spelled] = field(repr=False)  # the tools that can be satisfied, sorted
    masked: Mapping[str, Absence] = field(repr=False)  # the tools that no choice allows
    linked: np.ndarray | None = field(default=None, repr=False)  # the tables, unless they wait to be needed
    answer: Fragment | None = field(default=None, repr=False)

    @cached_property
    def tables(self) -> np.ndarray:
        """Read-only int64: prelude, fragments, names, and a Member for each tool."""
        tables = _link_tools(self) if self.linked is None else self.linked
        return vars(self).setdefault("tables", tables)  # kernels hold its address, so threads must agree

    @cached_property
    def leaves(self) -> Mapping[str, int]:
        """By name: the tools that can be satisfied, and their places in Header.NAMES."""
        return {name: leaf for leaf, (_, name) in enumerate(self.spelled)}

    @property
    def listed(self) -> list[Tool]:
        """The tools at the top of a prompt."""
        return [tool for tool in self.tools if tool.name not in self.masked]

    @property
    def format(self) -> Format:
        return self.settings.format

    @property
    def syntax(self) -> Syntax:
        return prelude_of(self.settings).syntax

    @property
    def state_words(self) -> int:
        return int(self.tables[Header.STATE_WORDS])

    @property
    def frame_words(self) -> int:
        return int(self.tables[Header.FRAME_WORDS])

    @property
    def has_bare_answer(self) -> bool:
        return bool(self.tables[Header.ANSWER_IS_BARE])

    @cached_property
    def unenforced(self) -> tuple[Unenforced, ...]:
        return tuple(gap for fragment in self.fragments.values() for gap in fragment.unenforced)

    def allowed(self, choice: Choice) -> tuple[str, ...]:
        """The tools that `choice` lets the model call, in the catalog's order."""
        chosen = [self.tools[index].name for index in select(choice, self.indices)]
        offered = tuple([name for name in chosen if self.fragments[name].words and name not in self.masked])
        if chosen and not offered and choice.mode != "auto":
            if absence := self.absence(chosen[0]):
                raise ChoiceError(
                    f"{choice!r} demands a call, but {absence}, and it allows no other tool that can be "
                    "called. Allow another, or use guide.at(messages) for a history that adds this one."
                )
            raise ChoiceError(
                f"{choice!r} demands a call, but no arguments satisfy {chosen[0]!r}, nor any other tool that "
                "it allows. See `guide.unenforced`."
            )
        return offered

    def absence(self, name: str) -> str | None:
        """Why no choice allows this tool, if it is masked."""
        return f"{name!r} {_ABSENCES[self.masked[name]]}" if name in self.masked else None

    def may_think(self, choice: Choice) -> bool:
        """Whether a turn under `choice` may open a think block. One that its prompt has opened goes on."""
        return self.settings.thinks if choice.max_thinking is None else choice.max_thinking > 0

    def errors(
        self, name: str, arguments: dict[str, Any], passes_mask: Callable[[], bool], work: Work | None
    ) -> list[str]:
        """What the tool's whole schema finds wrong with a call, or else what its Python types do."""
        if absence := self.absence(name):
            return [absence]
        fragment = self.fragments[name]
        found = fragment.validator.errors(arguments, None if fragment.unenforced else passes_mask, work)
        declared = self.tools[self.indices[name]].declared
        return declared.errors(arguments) if declared and not found else found

    def first_state(self, body: Body, *, may_think: bool) -> array:
        """Where a turn begins, with no limit on its thinking or its calls."""
        state = array("q", bytes(8 * self.state_words))
        state[State.FRAME], state[State.TOP] = State.SIZE, State.SIZE + Frame.SIZE
        state[State.SIZE + Frame.ALIVE] = 1
        state[State.THINKING_LEFT] = state[State.CALLS_LEFT] = -1
        enter_markup(self.tables.data, state, self.markup.starts[body, may_think])
        return state

    @cached_property
    def indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.fragments)}


def compile_program(tools: Sequence[Tool], settings: Settings) -> Program:
    program = with_tools(Program((), settings, prelude_of(settings).markup, {}, (), {}), tools)
    return replace(program, linked=program.tables)


def with_any_arguments(program: Program, names: Iterable[str]) -> Program:
    """Tools of these names, which only the format constrains."""
    anything = {"type": "object", "additionalProperties": True}
    return compile_program(
        [Tool(name, "", anything) for name in dict.fromkeys(names) if name], program.settings
    )


def with_tools(base: Program, tools: Sequence[Tool]) -> Program:
    """`base` with these behind its own, or in the place of those with their names.

    The tables are linked when they are first needed, so a catalog that grows by steps pays for that once.
    """
    prelude, format, markup = prelude_of(base.settings), base.format, base.markup
    fragments = {tool.name: fragment_of(tool.name, tool.marshalled, prelude) for tool in tools}
    catalog, spelled, masked = base.tools + tuple(tools), list(base.spelled), dict(base.masked)
    if any(name in base.fragments for name in fragments):
        catalog = tuple({tool.name: tool for tool in catalog}.values())
        spelled = [each for each in spelled if each[1] not in fragments]
    masked.update({tool.name: "deferred" for tool in tools if tool.defer_loading})
    added = sorted(
        (written_name(name, format.middle) + markup.name_end, name)
        for name, fragment in fragments.items()
        if fragment.words
    )
    rivals = {rival for spelling, _ in added for rival in _rivals(spelling, spelled)} if spelled else set()
    _refuse_ambiguous_names(sorted([*added, *rivals]), format, markup)
    for each in added:
        insort(spelled, each)
    return Program(catalog, base.settings, markup, {**base.fragments, **fragments}, spelled, masked)


def _rivals(spelling: str, spelled: Sequence[_Spelled]) -> Iterator[_Spelled]:
    """Those that `spelling` begins with, and those that begin with it."""
    for end in range(1, len(spelling) + 1):
        at = bisect_left(spelled, (spelling[:end],))
        if at < len(spelled) and spelled[at][0] == spelling[:end]:
            yield spelled[at]
    while at < len(spelled) and spelled[at][0].startswith(spelling):
        yield spelled[at]
        at += 1


def _link_tools(program: Program) -> np.ndarray:
    prelude, spelled = prelude_of(program.settings), program.spelled
    names = leaf_lexeme([spelling for spelling, _ in spelled])
    if program.markup.space_before_name and not any(name.startswith(" ") for _, name in spelled):
        names = with_optional_space(names)

    placed = [program.fragments[name] for _, name in spelled]
    origin = len(prelude.tables.words)
    tables, members = _link(prelude.tables.words, origin, placed, names, bytes(8 * _TOOL_WORDS * len(placed)))
    tables[Header.TOOLS] = first_member = len(tables) - _TOOL_WORDS * len(placed)
    tables[Header.NAMES] = first_member - len(names)
    tables[first_member:] = tables[members[:, None] + np.arange(_TOOL_WORDS)].ravel()
    _make_room(tables, prelude.tables.widest_frame, placed)
    tables.flags.writeable = False
    return tables


def with_fragments(base: Program, narrowed: Mapping[str, Fragment], answer: Fragment | None) -> Program:
    """`base` with these in the place of some tools' own. Nothing moves, so no other tool is touched."""
    offered = {name: fragment for name, fragment in narrowed.items() if fragment.words}
    placed = [*offered.values(), *([answer] if answer else [])]
    tables, members = _link(base.tables, len(prelude_of(base.settings).tables.words), placed)
    for name, member in zip(offered, members.tolist(), strict=False):
        place = tables[Header.TOOLS] + base.leaves[name] * _TOOL_WORDS
        tables[place : place + _TOOL_WORDS] = tables[member : member + _TOOL_WORDS]
    if answer:
        tables[Header.ANSWER] = members[-1]
        tables[Header.ANSWER_IS_BARE] = answer.is_bare
    _make_room(tables, base.frame_words, placed)
    tables.flags.writeable = False
    return replace(base, linked=tables, fragments={**base.fragments, **narrowed}, answer=answer)


def with_only_an_answer(base: Program, answer: Fragment) -> Program:
    """For a turn that calls no tool. Its tables leave the tools out, so the catalog's size costs nothing."""
    return with_fragments(replace(base, linked=_tables_of_no_tool(base.settings)), {}, answer)


@lru_cache(maxsize=32)
def _tables_of_no_tool(settings: Settings) -> np.ndarray:
    return compile_program((), settings).tables


def _link(head: Any, origin: int, fragments: list[Fragment], *tail: Any) -> tuple[np.ndarray, np.ndarray]:
    """Joins buffers of words. `fragments` were written for `origin`. Also returns where their Members are."""
    tables = np.frombuffer(
        bytearray().join([head, *(fragment.words for fragment in fragments), *tail]), np.int64
    )
    sizes = np.array([len(fragment.words) for fragment in fragments], np.int64)
    ends = len(head) + np.cumsum(sizes)
    starts = np.repeat(ends - sizes, [len(fragment.links) for fragment in fragments])
    links = np.frombuffer(b"".join([fragment.links for fragment in fragments]), np.int32)
    tables[starts + links] += starts - origin
    return tables, ends - _TOOL_WORDS


def _make_room(tables: np.ndarray, frame_words: int, fragments: list[Fragment]) -> None:
    tables[Header.FRAME_WORDS] = widest = max(
        [frame_words, *(fragment.widest_frame for fragment in fragments)]
    )
    tables[Header.STATE_WORDS] = state_words(widest)


def _refuse_ambiguous_names(spelled: list[_Spelled], format: Format, markup: CompiledMarkup) -> None:
    names = {spelling.encode(): name for spelling, name in spelled}
    if markup.name_end:
        pairs = [(shorter, longer) for shorter, longer in pairwise(names) if longer.startswith(shorter)]
    else:  # a name ends at the first byte of the markup behind it
        starts = (
            (longer[:at], longer)
            for longer in (*names, *markup.reserved)
            for at, byte in enumerate(longer)
            if byte in markup.name_followers
        )
        pairs = [(shorter, longer) for shorter, longer in starts if shorter in names]
    for shorter, longer in pairs:
        name = names[shorter]
        if longer not in names:
            raise ToolError(
                f"In the {format.name} format, a call to {name!r} reads as a message. Rename the tool."
            )
        raise ToolError(
            f"In the {format.name} format, {names[longer]!r} reads as a call to {name!r}. Rename one."
        )
