"""`python -m bench.grammars`: a turn under a patch grammar, beside xgrammar and llguidance.

Each round has a new tokenizer state for every engine, and a grammar that differs from the last round's in its
first line, so that no cache holds any of it. A token costs its mask and its acceptance.
"""

import argparse
import gc
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import AutoTokenizer

import maskdecode as md
from bench.cpu.engines import ENGINES, Engine, Grammar, allows

TOKENIZER = "ibm-granite/granite-4.0-350m"

LARK = r"""
start: "=== edits {tag}" LF edit+ "=== done" LF?
edit: create | remove | change
create: "=== create " path added+
remove: "=== remove " path
change: "=== change " path ("=== rename " path)? hunk+
hunk: "@@" (" " TEXT)? LF (added | removed | kept)+
added: "+" TEXT? LF
removed: "-" TEXT? LF
kept: " " TEXT? LF
path: TEXT LF
TEXT: /[^\n]+/
%import common.LF
"""

GBNF = r"""
root ::= "=== edits {tag}\n" edit+ "=== done" "\n"?
edit ::= create | remove | change
create ::= "=== create " path added+
remove ::= "=== remove " path
change ::= "=== change " path ("=== rename " path)? hunk+
hunk ::= "@@" (" " [^\n]+)? "\n" (added | removed | kept)+
added ::= "+" [^\n]* "\n"
removed ::= "-" [^\n]* "\n"
kept ::= " " [^\n]* "\n"
path ::= [^\n]+ "\n"
"""

_WARM_UP = 'start: "ok " /[0-9]+/', 'root ::= "ok " [0-9]+'


class Figures(NamedTuple):
    """In seconds."""

    first_mask: float  # from the grammar's text
    first_pass: float  # the mean of a token, in the first turn
    warm: float  # the same in the next


def patch(tag: int, files: int) -> str:
    """Seeded edits, whose lines are those of a module of the standard library."""
    rng = random.Random(0)
    with open(argparse.__file__, encoding="utf-8") as source:
        lines = source.read().split("\n")
    written = [f"=== edits {tag}"]
    for number in range(files):
        start = rng.randrange(len(lines) - 20)
        written += [f"=== change src/module_{number}.py", "@@ def main():"]
        written += [rng.choice("+-  ") + line for line in lines[start : start + 20]]
        written += [f"=== create docs/page_{number}.md", "+# Notes", f"=== remove old/{number}.txt"]
    return "\n".join([*written, "=== done"])


def compiler(name: str, engine: Any) -> Callable[[str, str], Grammar]:
    """From the grammar in Lark and in GBNF. Each engine gets the notation that is its own."""
    if name == "maskdecode":
        guide = md.compile([], engine.tokenizer)
        return lambda lark, gbnf: (guide, md.text(grammar=lark, max_thinking=0))
    if name == "llguidance":
        return lambda lark, gbnf: engine.from_lark(lark)
    return lambda lark, gbnf: engine.compiler.compile_grammar(gbnf)


def measure(name: str, engine: Engine, tag: int, files: int) -> Figures:
    compile_grammar = compiler(name, engine)
    engine.fill_after(compile_grammar(*_WARM_UP), [])  # what is done once for a tokenizer is not timed
    tokens = [*engine.tokenizer.encode(patch(tag, files), add_special_tokens=False), engine.end]
    gc.collect()

    began = time.perf_counter()
    grammar = compile_grammar(LARK.format(tag=tag), GBNF.format(tag=tag))
    engine.fill_after(grammar, [])
    first_mask = time.perf_counter() - began
    return Figures(first_mask, _replay(engine, grammar, tokens), _replay(engine, grammar, tokens))


def _replay(engine: Engine, grammar: Grammar, tokens: list[int]) -> float:
    fill, accept = engine.start(grammar)
    seconds = 0.0
    for token in tokens:
        began = time.perf_counter()
        fill()
        is_taken = accept(token)
        seconds += time.perf_counter() - began
        if not (is_taken and allows(engine.row, token)):
            raise ValueError(f"{type(engine).__name__} refuses token {token} of a valid patch.")
    return seconds / len(tokens)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.grammars", description=__doc__)
    parser.add_argument("--tokenizer", default=TOKENIZER, help="a name or a folder (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="medians are reported (default: %(default)s)")
    parser.add_argument("--files", type=int, default=4, help="changed by the patch (default: %(default)s)")
    options = parser.parse_args(argv)

    rounds: dict[str, list[Figures]] = {
        name: [] for name in ("maskdecode", "xgrammar", "xgrammar-dynamic", "llguidance")
    }
    for tag in range(options.rounds):
        tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
        for name, figures in rounds.items():
            figures.append(measure(name, ENGINES[name](tokenizer, len(tokenizer)), tag, options.files))

    print(f"| | {' | '.join(rounds)} | Against the best peer |")
    print("|---" * (len(rounds) + 2) + "|")
    for index, label in enumerate(["To the first mask", "A token, first pass", "A token, warm"]):
        medians = [statistics.median(each[index] for each in figures) for figures in rounds.values()]
        cells = " | ".join(f"{seconds * 1e6:,.1f} µs" for seconds in medians)
        print(f"| {label} | {cells} | {medians[0] / min(medians[1:]):.2f}× |")


if __name__ == "__main__":
    main()
