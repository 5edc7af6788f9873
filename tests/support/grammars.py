"""Grammars for tests, each with texts that are valid and texts that are not, and lark as their judge."""

from functools import cache
from typing import NamedTuple

import lark

EDITS = r"""
// Edits to files, in a notation made up for these tests.
start: "=== edits" _NL edit+ "=== done" _NL?
edit: "create " PATH _NL added+   -> create
    | "remove " PATH _NL
    | "change " PATH _NL ["as " PATH _NL] hunk~1..3
hunk: "@ " INT _NL (added | ("-" | " ") LINE? _NL)+
added: "+" LINE? _NL
PATH: /[^\n]+/
LINE: /.+/
%import common.LF -> _NL
%import common (INT)
"""

QUERY = r"""
?start: "select"i columns "from"i CNAME [where]
columns: columns "," CNAME | CNAME | "*"  # left recursion
where: "where"i tests
tests: CNAME "=" value ("and"i tests)?  # right recursion
value: SIGNED_NUMBER | ESCAPED_STRING | "#" ("a".."f")~2
%import common (CNAME, SIGNED_NUMBER, ESCAPED_STRING)
%ignore " "
"""

SUMS = r"""
start: sum
sum: sum ("+" | "-") atom | atom
atom: /[0-9]+/ | "(" sum ")"
"""

LIST_GBNF = r"""
# Indented items
root ::= item{1,3} (
    "\u00e9nd" | "😀"   # a comment
  )?
item ::= indent "- " [^\n\x22\\]+ "\n"
indent ::= | "  " indent
"""
_LIST_LARK = r"""
start: item~1..3 ("énd" | "😀")?
item: "  "* "- " /[^\n"\\]+/ "\n"
"""


class Sample(NamedTuple):
    syntax: str
    definition: str
    in_lark: str
    valid: list[str]
    invalid: list[str]
    nests: bool = False

    def is_valid(self, text):
        try:
            _parser(self.in_lark).parse(text)
        except lark.UnexpectedInput:
            return False
        return True

    @property
    def tool(self):
        format = {"type": "grammar", "syntax": self.syntax, "definition": self.definition}
        return {"type": "custom", "name": "write", "format": format}


@cache
def _parser(definition):
    return lark.Lark(definition, lexer="dynamic_complete")


SAMPLES = {
    "edits": Sample(
        "lark",
        EDITS,
        EDITS,
        [
            f"=== edits\ncreate a b.py\n+\n+{' ' * 20}print(\"é\\n\" + '<tool')\n=== done",
            "=== edits\nremove x\nchange y\nas z\n@ 12\n-old\n new\n@ 3\n+\n=== done\n",
        ],
        ["", "=== edits\n=== done", "=== edits\nremove x\n=== done\n\n", " === edits\nremove x\n=== done"],
    ),
    "query": Sample(
        "lark",
        QUERY,
        QUERY,
        [' SELECT a, b from t where x = -1.5e3 And y="a\\"b" ', "select*from t where x=#af"],
        ["select from", "select a from t where", "select a from t\n"],
    ),
    "list": Sample(
        "gbnf", LIST_GBNF, _LIST_LARK, ["    - a\n- [b]\n😀", "- é\nénd"], [" - a\n", "- a\n" * 4]
    ),
    "sums": Sample("lark", SUMS, SUMS, ["1", "((1+2)-(30))+4"], ["(1", "1)", "(1))", "1+"], nests=True),
}
