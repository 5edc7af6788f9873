"""Tells an answer from a call, as the mask does. In some formats both may begin with the same text."""

from maskdecode.compiler.program import Program
from maskdecode.formats import written_name
from maskdecode.spec.choice import Choice
from maskdecode.text.scanner import Scanner, Waiting
from maskdecode_kernels.layout import Markup, Role
from maskdecode_kernels.lexemes import follow

_JSON_STARTS = frozenset('{["-0123456789tfn')


def sees_answer(source: Scanner, program: Program, choice: Choice) -> Waiting[bool]:
    """Whether what comes next begins like JSON, and is not a call's opening and an allowed name."""
    if (yield from source.look(0)) not in _JSON_STARTS:
        return False
    tables, node, opening = program.tables.data, program.markup.starts["answer or calls", False], ""
    while node and tables[node + Markup.ROLE] != Role.NAME_FOLLOWS:
        if not (character := (yield from source.look(len(opening)))):
            return True
        opening += character
        for byte in character.encode():
            node = node and follow(tables, node, byte)
    for name in program.allowed(choice) if node else ():
        spelling = written_name(name, program.wire.middle) + program.markup.name_end
        for space in ("", " ") if program.markup.space_before_name else ("",):
            if (yield from source.sees(opening + space + spelling)):
                return False
    return True
