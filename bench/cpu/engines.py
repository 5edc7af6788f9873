"""Each engine behind one small interface, set up in the fastest way that was found for it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from bench.cpu.samples import Json
from bench.cpu.workloads import CLOSING, OPENING, Tokenizer

Grammar = Any
Stepper = tuple[Callable[[], object], Callable[[int], object]]  # fill(), accept(token)
Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Engine(ABC):
    """Made once per tokenizer. Every `fill` writes into `row`, which is allocated here."""

    modules: tuple[str, ...]  # imported before anything is timed
    has_processor = True
    reads_tags = True  # False: it replays `Catalog.bare_turns`

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        self.tokenizer, self.width, self.end = tokenizer, width, tokenizer.eos_token_id
        self.bitmask = torch.zeros(1, -(-width // 32), dtype=torch.int32)
        self.row = self.bitmask[0].numpy()

    def adapt(self, tools: list[Json]) -> list[Json]:
        """Untimed edits that make this engine read the schemas as the others do."""
        return [{**tool, "parameters": closed(tool["parameters"], root=True)} for tool in tools]

    @abstractmethod
    def compile(self, tools: list[Json], prose: bool) -> Grammar: ...

    def narrow(self, grammar: Grammar, tools: list[Json]) -> Grammar:
        """A grammar for some of the tools of `grammar`."""
        return self.compile(tools, prose=False)

    def with_values(self, grammar: Grammar, tools: list[Json], key: str, values: list[str]) -> Grammar:
        """`grammar` is that of `tools`. In the new one, the first tool's `key` must be one of `values`."""
        return self.compile(
            [with_property(tools[0], key, {"type": "string", "enum": values}), *tools[1:]], False
        )

    def answer(self, grammar: Grammar, schema: Json) -> Grammar:
        """A turn that is one JSON value. `schema` has been adapted as the parameters of a tool."""
        raise NotImplementedError

    @abstractmethod
    def start(self, grammar: Grammar) -> Stepper:
        """A new sequence. `accept` returns False for a token that it refuses."""

    def fill_after(self, grammar: Grammar, tokens: list[int]) -> None:
        """Only the mask behind `tokens`."""
        fill, accept = self.start(grammar)
        if any(accept(token) is False for token in tokens):
            raise ValueError("A token on the way to the mask was refused.")
        fill()

    def call_start(self, text: str) -> list[int]:
        """The tokens of a turn whose call begins with `text`."""
        return self.tokenizer.encode(OPENING * self.reads_tags + text, add_special_tokens=False)

    def value_start(self, tool: Json, key: str) -> list[int]:
        """The tokens of a turn up to the text of its first argument."""
        return self.call_start(f'{{"name": "{tool["name"]}", "arguments": {{"{key}": "')

    def processor(self, grammar: Grammar) -> Processor:
        raise NotImplementedError


class Maskdecode(Engine):
    modules = ("maskdecode", "maskdecode.models.backends.transformers.processor")

    def adapt(self, tools: list[Json]) -> list[Json]:
        return tools

    def compile(self, tools: list[Json], prose: bool) -> Grammar:
        import maskdecode as md

        guide = md.compile(tools, self.tokenizer, vocab_size=self.width)
        return guide, (md.auto if prose else md.required)(max_thinking=0)

    def narrow(self, grammar: Grammar, tools: list[Json]) -> Grammar:
        import maskdecode as md

        return grammar[0], md.specified(*[tool["name"] for tool in tools], max_thinking=0)

    def with_values(self, grammar: Grammar, tools: list[Json], key: str, values: list[str]) -> Grammar:
        import maskdecode as md

        return grammar[0], md.required(values={tools[0]["name"]: {key: values}}, max_thinking=0)

    def answer(self, grammar: Grammar, schema: Json) -> Grammar:
        import maskdecode as md

        return grammar[0], md.answer(schema, max_thinking=0)

    def start(self, grammar: Grammar) -> Stepper:
        guide, choice = grammar
        matcher = guide.matcher(choice)
        return partial(matcher.fill, self.row), matcher.accept

    def processor(self, grammar: Grammar) -> Processor:
        guide, choice = grammar
        return guide.processor(choice, watch=False)  # no peer watches


class XGrammar(Engine):
    modules = ("xgrammar", "xgrammar.contrib.hf")
    dynamic = False

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        import xgrammar

        super().__init__(tokenizer, width)
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=width, stop_token_ids=self.end)
        # One compiler throughout, so that a subset reuses the rules cached for the whole catalog.
        self.compiler = xgrammar.GrammarCompiler(info, max_threads=1, enable_dynamic_compilation=self.dynamic)

    def adapt(self, tools: list[Json]) -> list[Json]:
        return tools  # it closes objects by itself

    def compile(self, tools: list[Json], prose: bool) -> Grammar:
        import xgrammar

        mode = "auto" if prose else "required"
        functions = [{"type": "function", "function": tool} for tool in tools]
        tag = xgrammar.get_model_structural_tag("qwen_3", functions, mode, reasoning="disabled")
        return self.compiler.compile_structural_tag(tag)

    def answer(self, grammar: Grammar, schema: Json) -> Grammar:
        return self.compiler.compile_json_schema(json.dumps(schema), any_whitespace=False)

    def start(self, grammar: Grammar) -> Stepper:
        import xgrammar

        matcher = xgrammar.GrammarMatcher(grammar)
        return partial(matcher.fill_next_token_bitmask, self.bitmask), matcher.accept_token

    def processor(self, grammar: Grammar) -> Processor:
        from xgrammar.contrib.hf import LogitsProcessor

        return LogitsProcessor(grammar)


class DynamicXGrammar(XGrammar):
    dynamic = True


class LLGuidance(Engine):
    modules = ("llguidance.hf", "outlines.backends.llguidance")

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        from llguidance.hf import from_tokenizer

        super().__init__(tokenizer, width)
        self.vocabulary = from_tokenizer(tokenizer, n_vocab=width)
        added = tokenizer.get_added_vocab()
        self.has_tags = "<tool_call>" in added
        self.opening, self.closing = (
            f"<[{added[tag]}]>" if self.has_tags else json.dumps(tag)
            for tag in ("<tool_call>", "</tool_call>")
        )

    def adapt(self, tools: list[Json]) -> list[Json]:
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        options = {"x-guidance": layout | {"lenient": True}}
        return [{**tool, "parameters": tool["parameters"] | options} for tool in super().adapt(tools)]

    def compile(self, tools: list[Json], prose: bool) -> Grammar:
        calls = 'call ("\\n" call)*'
        rules = [
            f"start: TEXT? ({calls})?" if prose else f"start: {calls}",
            r"TEXT: /(?s:.+)/" if self.has_tags else "TEXT: /[^<]+/",
            f'call: {self.opening} "\\n{{\\"name\\": \\"" tool "}}\\n" {self.closing}',
            "tool: " + " | ".join(f"tool_{i}" for i in range(len(tools))),
        ]
        for i, tool in enumerate(tools):
            head = json.dumps(tool["name"] + '", "arguments": ')
            rules.append(f"tool_{i}: {head} %json {json.dumps(tool['parameters'])}")
        return self.from_lark("\n".join(rules))

    def from_lark(self, definition: str) -> Grammar:
        from llguidance import LLMatcher

        return self._matcher(LLMatcher.grammar_from_lark(definition))

    def answer(self, grammar: Grammar, schema: Json) -> Grammar:
        from llguidance import LLMatcher

        return self._matcher(LLMatcher.grammar_from_json_schema(schema))

    def _matcher(self, source: str) -> Grammar:
        from llguidance import LLMatcher

        matcher = LLMatcher(self.vocabulary, source, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return SimpleNamespace(source=source, matcher=matcher)

    def _rewound(self, grammar: Grammar) -> Any:
        """One matcher serves all turns, and keeps what it has learnt. A refused token spoils it for good."""
        if not grammar.matcher.reset():
            grammar.matcher = self._matcher(grammar.source).matcher
        return grammar.matcher

    def start(self, grammar: Grammar) -> Stepper:
        matcher = self._rewound(grammar)
        fill = partial(matcher.unsafe_compute_mask_ptr, self.row.ctypes.data, self.row.nbytes)
        return fill, matcher.consume_token

    def processor(self, grammar: Grammar) -> Processor:
        # llguidance ships no transformers processor; outlines ships one for it.
        from outlines.backends.llguidance import LLGuidanceLogitsProcessor

        matcher = self._rewound(grammar)

        class Precompiled(LLGuidanceLogitsProcessor):
            """The original would compile the catalog again for each row."""

            def _setup(self, batch_size: int) -> None:
                super()._setup(batch_size)
                self.ll_matchers = [matcher.deep_copy() for _ in range(batch_size)]

        return Precompiled('start: "unused"', self.vocabulary, "torch")


class GLRMask(Engine):
    """Given a call's JSON alone: inside a grammar for the tags, its masks take about 100 times as long."""

    modules = ("glrmask",)
    has_processor = False
    reads_tags = False

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        import glrmask

        super().__init__(tokenizer, width)
        self.vocabulary = glrmask.Vocab.from_id_to_bytes(spellings(tokenizer))

    def compile(self, tools: list[Json], prose: bool) -> Grammar:
        from glrmask import Grammar, MaskStrategy

        calls = [call_schema(tool, f"#/anyOf/{i}/properties/arguments") for i, tool in enumerate(tools)]
        source = Grammar.from_lark("start: /[^<]+/") if prose else Grammar.from_json_schema({"anyOf": calls})
        return source.compile(self.vocabulary, mask_strategy=MaskStrategy.FAST_MASKS)

    def answer(self, grammar: Grammar, schema: Json) -> Grammar:
        from glrmask import Grammar, MaskStrategy

        return Grammar.from_json_schema(schema).compile(
            self.vocabulary, mask_strategy=MaskStrategy.FAST_MASKS
        )

    def start(self, grammar: Grammar) -> Stepper:
        state = grammar.start()
        return partial(state.fill_mask, self.row), state.commit_token


class Outlines(Engine):
    modules = ("outlines_core", "outlines.backends.outlines_core")

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        from outlines_core import Vocabulary

        super().__init__(tokenizer, width)
        ids: dict[bytes, list[int]] = {}
        for token, spelling in spellings(tokenizer).items():
            ids.setdefault(spelling, []).append(token)
        self.vocabulary = Vocabulary(self.end, ids)

    def compile(self, tools: list[Json], prose: bool) -> Grammar:
        from outlines_core import Index
        from outlines_core.json_schema import build_regex_from_schema

        schemas = (json.dumps(call_schema(tool, "#/properties/arguments")) for tool in tools)
        bodies = "|".join(build_regex_from_schema(schema) for schema in schemas)
        call = f"{OPENING}(?:{bodies}){CLOSING}"  # one call a turn: a second would double its index
        return Index(f"[^<]*(?:{call})?" if prose else call, self.vocabulary)

    def start(self, grammar: Grammar) -> Stepper:
        from outlines_core import Guide

        guide = Guide(grammar)

        def accept(token: int) -> bool:
            if token == self.end:
                return guide.is_finished()
            try:
                guide.advance(token, False)
            except ValueError:
                return False
            return True

        return partial(guide.write_mask_into, self.row.ctypes.data, self.row.size, self.row.itemsize), accept

    def processor(self, grammar: Grammar) -> Processor:
        from outlines.backends.outlines_core import OutlinesCoreLogitsProcessor

        return OutlinesCoreLogitsProcessor(grammar, "torch")


ENGINES: dict[str, type[Engine]] = {
    "maskdecode": Maskdecode,
    "xgrammar": XGrammar,
    "xgrammar-dynamic": DynamicXGrammar,
    "llguidance": LLGuidance,
    "glrmask": GLRMask,
    "outlines": Outlines,
}


def allows(row: np.ndarray, token: int) -> bool:
    return bool(row.item(token >> 5) >> (token & 31) & 1)


def spellings(tokenizer: Tokenizer) -> dict[int, bytes]:
    """The bytes of a byte-level BPE's text tokens and call tags, for the engines that read no tokenizer."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    to_byte = {ord(character): byte for byte, character in bytes_to_unicode().items()}
    control = set(tokenizer.get_added_vocab()) - {OPENING.strip(), CLOSING.strip()}
    return {
        token: text.translate(to_byte).encode("latin-1")
        for text, token in tokenizer.get_vocab().items()
        if text not in control
    }


def closed(schema: Json, root: bool = False) -> Json:
    """The schema with undeclared keys forbidden, as maskdecode and xgrammar read it."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: closed(value) for key, value in schema.items()}
    if schema.get("type") == "object" and (root or schema.get("properties")):
        result.setdefault("additionalProperties", False)
    return result


def with_property(tool: Json, key: str, schema: Json) -> Json:
    parameters = tool["parameters"]
    return tool | {"parameters": parameters | {"properties": parameters["properties"] | {key: schema}}}


def call_schema(tool: Json, pointer: str) -> Json:
    """The schema of a whole call, whose arguments will be found at `pointer`."""
    arguments = {key: value for key, value in tool["parameters"].items() if key not in ("$schema", "$id")}
    moved = json.loads(json.dumps(arguments).replace('"$ref": "#', f'"$ref": "{pointer}'))
    return {
        "type": "object",
        "properties": {"name": {"const": tool["name"]}, "arguments": moved},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
