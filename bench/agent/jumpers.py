"""The peers behind one interface, each demanding one Hermes call and naming the tokens that it forces.

They are held to the template's spacing and the declared order of keys, which lets them force the most.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import llguidance.hf
import torch
import xgrammar

from bench.agent.bfcl import CLOSING, OPENING, closed

Tools = list[dict[str, Any]]


class Jumper(NamedTuple):
    """One sequence."""

    fill: Callable[[torch.Tensor], object]  # a bitmask of one row
    accept: Callable[[int], bool]
    forced: Callable[[], list[int]]


class Engines:
    def __init__(self, tokenizer: Any, width: int) -> None:
        self._tokenizer = tokenizer
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=width)
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1)
        self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, n_vocab=width)

    def jumpers(self, tools: Tools) -> Iterator[tuple[str, Jumper]]:
        yield "xgrammar", self._xgrammar(tools)
        yield "llguidance", self._llguidance(tools)

    def _xgrammar(self, tools: Tools) -> Jumper:
        opening, closing = (
            xgrammar.Grammar.from_ebnf(f"root ::= {json.dumps(text)}")
            for text in (f"{OPENING}\n", f"\n{CLOSING}")
        )
        call = xgrammar.Grammar.from_json_schema(_one_call(tools), any_whitespace=False)
        grammar = self._compiler.compile_grammar(xgrammar.Grammar.concat(opening, call, closing))
        matcher = xgrammar.GrammarMatcher(grammar)

        def forced() -> list[int]:
            """It gives text. The last token is held back, since the model might write a longer one."""
            text = matcher.find_jump_forward_string()
            tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
            return [*tokens, self._tokenizer.eos_token_id] if text.endswith(CLOSING) else tokens[:-1]

        return Jumper(matcher.fill_next_token_bitmask, matcher.accept_token, forced)

    def _llguidance(self, tools: Tools) -> Jumper:
        added = self._tokenizer.get_added_vocab()
        opening, closing = (
            f"<[{added[tag]}]>" if tag in added else json.dumps(tag) for tag in (OPENING, CLOSING)
        )
        layout = {
            "whitespace_flexible": False,
            "item_separator": ", ",
            "key_separator": ": ",
            "lenient": True,
        }
        schema = json.dumps(_one_call(tools) | {"x-guidance": layout})
        rules = f'start: {opening} "\\n" call "\\n" {closing}\ncall: %json {schema}'
        matcher = llguidance.LLMatcher(self._vocabulary, llguidance.LLMatcher.grammar_from_lark(rules))

        def fill(bitmask: torch.Tensor) -> None:
            matcher.unsafe_compute_mask_ptr(bitmask.data_ptr(), bitmask.nbytes)

        def forced() -> list[int]:
            return [self._tokenizer.eos_token_id] if matcher.is_stopped() else matcher.compute_ff_tokens()

        return Jumper(fill, matcher.consume_token, forced)


def _one_call(tools: Tools) -> dict[str, Any]:
    members = [
        {"name": {"const": tool["function"]["name"]}, "arguments": tool["function"]["parameters"]}
        for tool in tools
    ]
    return {
        "anyOf": [closed({"type": "object", "properties": each, "required": [*each]}) for each in members]
    }
