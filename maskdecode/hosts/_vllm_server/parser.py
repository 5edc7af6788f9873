"""`--tool-parser-plugin`: `--tool-call-parser maskdecode` hands vLLM what `generation` has read of a turn.

vLLM asks a tool parser only under some choices, and never for the thinking. It always asks the `Parser` that
it builds around one, and has no registry for those, so this module wraps its factory.
"""

from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage, ExtractedToolCallInformation, FunctionCall
from vllm.parser import ParserManager
from vllm.parser.abstract_parser import DelegatingParser
from vllm.tool_parsers import ToolParser, ToolParserManager

from maskdecode.hosts._vllm_server.relay import Piece

NAME = "maskdecode"


class ReadText(str):
    """The text of an output, with all that was read beside it. Nothing else of an output reaches a parser."""

    piece: Piece

    @classmethod
    def of(cls, piece: Piece) -> "ReadText":
        text = cls(piece.text)
        text.piece = piece
        return text

    def __radd__(self, earlier: str) -> str:
        """The Responses API adds even a whole output to an empty string."""
        return f"{earlier}{self}" if earlier else self


class GuideParser(DelegatingParser):
    """Requests that are not masked are left to vLLM, and to its `--reasoning-parser`."""

    def adjust_request(self, request: Any) -> Any:
        """vLLM would add a grammar of its own for the tools."""
        return request if request.tools else super().adjust_request(request)

    def parse(self, model_output: str, *arguments: Any, **options: Any) -> Any:
        if not isinstance(model_output, ReadText):
            return super().parse(model_output, *arguments, **options)
        piece = model_output.piece
        calls = [FunctionCall(id=call["id"], **call["function"]) for call in piece.calls]
        return piece.thinking or None, piece.text or (None if calls else ""), calls

    def parse_delta(
        self, delta_text: str, delta_token_ids: list[int], request: Any, *arguments: Any, **options: Any
    ) -> DeltaMessage | None:
        if not isinstance(delta_text, ReadText):
            return super().parse_delta(delta_text, delta_token_ids, request, *arguments, **options)
        piece = delta_text.piece
        reasoning = request.include_reasoning and piece.thinking
        parts = {"reasoning": reasoning, "content": piece.text, "tool_calls": piece.calls}
        written = {key: part for key, part in parts.items() if part}
        return DeltaMessage(**written) if written else None


class NoCalls(ToolParser):
    """Stands behind the name. A request that is not masked has no tools, so all of its output is text."""

    supports_required_and_named = False

    def extract_tool_calls(self, model_output: str, request: Any) -> ExtractedToolCallInformation:
        return ExtractedToolCallInformation(tools_called=False, tool_calls=[], content=model_output)

    def extract_tool_calls_streaming(self, before: str, now: str, delta_text: str, *_: Any) -> DeltaMessage:
        return DeltaMessage(content=delta_text)


def _get_parser(tool_parser_name: str | None = None, **options: Any) -> Any:
    composed = _get_vllms_parser(tool_parser_name, **options)
    return type("Parser", (GuideParser, composed), {}) if tool_parser_name == NAME else composed


ToolParserManager.register_module(NAME, module=NoCalls)
_get_vllms_parser, ParserManager.get_parser = ParserManager.get_parser, _get_parser
