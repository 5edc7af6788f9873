"""Reading grammars, and the automata that they give."""

import random
import re
from itertools import product

import lark
import pytest
from support.grammars import SAMPLES, SUMS

from maskdecode.automata.dfa import TooManyStates, accepts
from maskdecode.automata.grammar import compile_grammar
from maskdecode.automata.grammar_syntax import GrammarError
from maskdecode.automata.work import Work, metered
from maskdecode.spec.grammars import GrammarSource

LONGEST = 6
WORDS = ["".join(letters) for length in range(LONGEST + 1) for letters in product("ab", repeat=length)]


def compiled(definition, syntax=None):
    return compile_grammar(GrammarSource(syntax or ("gbnf" if "::=" in definition else "lark"), definition))


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= LONGEST}


def short_texts(rules):
    """By applying the rules until nothing is new. A symbol is a letter or a rule's name, and a sign."""
    texts, before = {"a": {"a"}, "b": {"b"}} | {name: set() for name in rules}, None
    while before != (before := {name: set(found) for name, found in texts.items()}):
        for name, alternatives in rules.items():
            for symbols in alternatives:
                found = {""}
                for symbol, sign in symbols:
                    once = joined(found, texts[symbol])
                    found = once if not sign else found | once
                    while sign == "*" and not (more := joined(found, texts[symbol])) <= found:
                        found |= more
                texts[name] |= found
    return texts["root"]


def test_random_grammars_are_exact_unless_they_nest_and_are_always_checked_in_full():
    rng, names, kinds = random.Random(0), ["root", "x", "y"], []
    for _ in range(60):
        rules = {
            name: [
                [
                    (rng.choice([*"aabb", *names]), rng.choice(["", "", "", "", "?", "*"]))
                    for _ in range(length)
                ]
                for length in rng.choices(range(4), [1, 3, 4, 1], k=2)
            ]
            for name in names
        }
        written = "".join(
            f"{name} ::= " + " | ".join(" ".join(map(spelled, each)) for each in alternatives) + "\n"
            for name, alternatives in rules.items()
        )
        if not (expected := short_texts(rules)):
            continue
        grammar = compiled(written)
        masked = {word for word in WORDS if accepts(grammar.language, word)}
        assert masked >= expected if grammar.nests else masked == expected, written
        assert {word for word in WORDS if not grammar.fault(word)} == expected, written
        kinds.append(bool(grammar.nests))
    assert 10 < sum(kinds) < len(kinds) - 10


def spelled(symbol):
    name, sign = symbol
    return (f'"{name}"' if name in "ab" else name) + sign


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_the_samples_are_judged_as_lark_judges_them(sample):
    grammar = compiled(sample.definition)
    assert bool(grammar.nests) == sample.nests
    for text in sample.valid + sample.invalid:
        assert (grammar.fault(text) is None) == sample.is_valid(text) == (text in sample.valid), text
        assert accepts(grammar.language, text) == (text in sample.valid), text


def test_nesting_is_counted_as_far_as_it_fits_and_checked_beyond():
    grammar = compiled(SUMS)
    assert grammar.nests == "its rule 'sum' nests in itself, and the mask counts its levels up to 32"
    assert not accepts(grammar.language, "(" * 32 + "1" + ")" * 31)
    deep = "(" * 2000 + "1" + ")" * 2000
    assert accepts(grammar.language, deep) and accepts(grammar.language, deep[:-1])
    assert grammar.fault(deep) is None and "more must follow" in grammar.fault(deep[:-1])
    assert grammar.fault("1+2)") == "the text does not fit its grammar: ')' cannot follow '1+2'"


def test_a_fault_says_what_has_to_come():
    grammar = compiled('start: "begin " /[a-z]/ " end"')
    assert grammar.fault("x").endswith("'x' cannot come first, where 'begin ' must")
    assert grammar.fault("begin a").endswith("' end' must follow 'begin a'")
    assert grammar.fault("begin 1").endswith("'1' cannot follow 'begin '")


def test_a_text_with_too_many_readings_is_not_passed_unchecked():
    assert "could not be checked" in compiled('start: start start | "a"').fault("a" * 400)


def test_right_recursion_is_checked_in_linear_time():
    grammar = compile_grammar(GrammarSource("lark", 'start: all\nall: one all?\none: "x;" | "{" all "}"'))
    assert grammar.fault("x;{x;}" * 2_000) is None and grammar.fault("x;{x;}" * 2_000 + "}")


def test_counting_deeper_never_takes_a_tools_work():
    source = GrammarSource("lark", 'start: x~0..2 | "c" | "ab"\nx: "a"? start "bb" | "a"')
    with metered(Work(0)):
        assert "counts its levels up to" in compile_grammar(source).nests


def test_a_nesting_grammar_that_no_automaton_follows_is_still_checked():
    grammar = compiled('start: item* "a" /[ab]{14}/ "."\nitem: "a" | "b" | "(" start ")"')
    assert "takes any text" in grammar.nests
    assert grammar.fault("a" * 15 + ".") is None and grammar.fault("b" * 15 + ".")


@pytest.mark.parametrize(
    ("syntax", "definition", "valid", "invalid"),
    [
        ("lark", "start: /(.*)/ /^a$/", ["a", "xa"], ["\na"]),
        ("lark", r"start: /a.b/s /[^c]\/é/i", ["a\nbd/É"], ["a\nbC/é", "A\nbd/é"]),
        ("lark", 'start: "a"{2,3} "b"{2} "c"{,1} "d"{1,}', ["aabbd", "aaabbcdd"], ["abbd", "aabbccd"]),
        ("lark", r'start: "\ud83d\ude00\x41\d\"" ""', ['😀A\\d"'], ['😀Ad"']),
        ("lark", '!start: a-b\r\n\r\n  | "c"\r\n?a-b:\r\n', ["", "c"], ["a"]),
        ("gbnf", r"root ::= [a\]\-] [^] . [-x-]", ["]\n\n-", "-éax"], ["béax"]),
        ("regex", r"(?i:a(?-i)b)c|\x{e9}\d", ["Abc", "é٣"], ["ABc", "AbC"]),
        ("regex", r"(?s)a.{2,20000}", ["a\n\n", "a" * 20_001], ["a\n", "a" * 20_002]),
        ("ecmascript", r"\d+?|a", ["12", "a"], ["٣", "1a", "a\n"]),
    ],
)
def test_notation(syntax, definition, valid, invalid):
    grammar = compiled(definition, syntax)
    assert [text for text in valid + invalid if grammar.fault(text) is None] == valid


COMMON = """DIGIT HEXDIGIT INT SIGNED_INT DECIMAL FLOAT SIGNED_FLOAT NUMBER SIGNED_NUMBER ESCAPED_STRING
LETTER LCASE_LETTER UCASE_LETTER WORD CNAME WS_INLINE WS CR LF NEWLINE SH_COMMENT CPP_COMMENT
C_COMMENT SQL_COMMENT"""


@pytest.mark.parametrize("name", COMMON.split())
def test_common_terminals_are_larks(name):
    definition = f"start: {name}\n%import common.{name}"
    (terminal,) = lark.Lark(definition, parser="lalr").terminals
    texts = [
        "1",
        "12",
        "-1",
        "+.5",
        "1.",
        "1e5",
        "-1.5E-3",
        "1e",
        ".",
        "a",
        "G",
        "_a1",
        "ab",
        " \t",
        "\r",
        "\n",
    ]
    texts += ["\r\n\n", '"a\\"b"', '"a"b"', '"\\"', "# a", "// a", "-- a\n", "-- a", "/* * **/", "/**/ */"]
    for text in texts:
        match = re.match(terminal.pattern.to_regexp(), text)
        assert (compiled(definition).fault(text) is None) == bool(match and match[0] == text), text


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("x: y", "'y' is not defined"),
        ('x: ("a"', "'(' is never closed"),
        ('x: "a', "never closed"),
        ('x "a"', "expected ':'"),
        ('x: "a" )', "expected the end of the line"),
        ('start: "b"', "defined twice"),
        ('X.2: "a"', "a priority is not"),
        ("x{a}: a", "a template is not"),
        ('x[lazy]: "a"', "an attribute is not"),
        ("x: <|end|>", "a special token is not"),
        ("x: %json {}", "%json is not"),
        ("%declare X", "%declare is not"),
        ("%import python.NAME", "but 'common'"),
        ("%import common.NAME", "common has no 'NAME'"),
        ("x: /a(?=b)/", "look-around"),
        ("x: /a*?/", "lazy"),
        ("x: /a^b/", "anchor"),
        ("x: /a(/", "unclosed"),
        ("x: /a/x", "flag x"),
        ('x: "a"~3..2', "out of order"),
        ('x: "ab".."c"', "no range"),
        ("x: " + "(" * 99, "nest more than"),
        ("x ::= y", "'y' is not defined"),
        ('x ::= ("a"\ny ::= "b"', "never closed"),
        ("x ::= [a", "never closed"),
        ("x ::= [b-a]", "no range"),
        (r'x ::= "\q"', "no escape"),
        ("x ::= <think>", "not supported"),
    ],
)
def test_a_fault_names_its_line(line, problem):
    start = 'root ::= "a"' if "::=" in line else 'start: "a"'
    with pytest.raises(GrammarError, match=f"^line 3: .*{re.escape(problem)}"):
        compiled(f"{start}\n\n{line}\n")


@pytest.mark.parametrize("definition", ["", 'x: "a"', 'start: "(" start ")"', 'root ::= "a" root'])
def test_a_grammar_of_no_text_is_refused(definition):
    with pytest.raises(GrammarError, match=r"needs a rule named 'start'|no text fits"):
        compiled(definition)


@pytest.mark.parametrize(
    "definition",
    [
        'start: "a"' + " " * 50_000,
        'start: "ab"~999999999',
        "start: /[ab]*a[ab]{20}/",
        "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"',
    ],
    ids=["long", "counted", "intricate", "doubling"],
)
def test_a_grammar_past_a_limit_is_refused(definition):
    with pytest.raises(TooManyStates):
        compiled(definition)


def test_a_chain_of_rules_may_be_longer_than_pythons_stack():
    chain = "".join(f'r{n}: "a" r{n + 1}\n' for n in range(2000))
    assert compiled(f"start: r0\n{chain}r2000:").fault("a" * 2000) is None
