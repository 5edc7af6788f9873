"""`--tool-parser-plugin`: once this is imported, `--tool-call-parser maskdecode` reads turns with a guide.

vLLM shows a tool parser neither the prompt, nor the tokens, nor the end of a stream. It shows all three to
the `Parser` that it builds around one, and has no registry for those, so this module wraps its factory.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage, ExtractedToolCallInformation, FunctionCall
from vllm.exceptions import GenerationError
from vllm.parser import ParserManager
from vllm.parser.abstract_parser import DelegatingParser
from vllm.tool_parsers import ToolParser, ToolParserManager

from maskdecode.hosts._request import Admitted
from maskdecode.hosts._vllm_server.relay import InvalidTurn, Piece, Relay

NAME = "maskdecode"

faults: ContextVar[list[str]] = ContextVar("faults")
"""Why the current request's turns were invalid. The middleware brings the list, which all its tasks share."""


class GuideParser(DelegatingParser):
    """Reads the turns of masked requests. Others are left to vLLM, and to its `--reasoning-parser`."""

    _prompt: Sequence[int] = ()
    _relay: Relay | None = None

    def adjust_request(self, request: Any) -> Any:
        """vLLM would add a grammar of its own for the tools."""
        return request if request.tools else super().adjust_request(request)

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        super().set_prompt_token_ids(prompt_token_ids)
        self._prompt = prompt_token_ids

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[FunctionCall] | None]:
        if not _is_ours(request):
            return super().parse(model_output, request, enable_auto_tools, model_output_token_ids)
        piece = self._read(request, model_output_token_ids, finished=True, streams=False)
        calls = [FunctionCall(id=call["id"], **call["function"]) for call in piece.calls]
        return piece.thinking or None, piece.text or (None if calls else ""), calls

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        if self._relay is None and not _is_ours(request):
            return super().parse_delta(
                delta_text, delta_token_ids, request, prompt_token_ids, finished=finished
            )
        self._prompt = prompt_token_ids or self._prompt
        piece = self._read(request, delta_token_ids, finished=finished, streams=True)
        reasoning = request.include_reasoning and piece.thinking
        parts = {"reasoning": reasoning, "content": piece.text, "tool_calls": piece.calls}
        written = {key: part for key, part in parts.items() if part}
        return DeltaMessage(**written) if written else None

    def _read(self, request: Any, tokens: Sequence[int], *, finished: bool, streams: bool) -> Piece:
        if self._relay is None:
            stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
            stops = [] if request.include_stop_str_in_output else stops
            admitted = request.vllm_xargs
            self._relay = Relay(admitted.guide, admitted.choice, self._prompt, stops, streams)
        try:
            return self._relay.read(tokens, finished)
        except InvalidTurn as error:
            faults.get([]).append(str(error))
            raise GenerationError(str(error)) from None


class NoCalls(ToolParser):
    """Stands behind the name. A request that is not masked has no tools, so all of its output is text."""

    supports_required_and_named = False

    def extract_tool_calls(self, model_output: str, request: Any) -> ExtractedToolCallInformation:
        return ExtractedToolCallInformation(tools_called=False, tool_calls=[], content=model_output)

    def extract_tool_calls_streaming(self, before: str, now: str, delta_text: str, *_: Any) -> DeltaMessage:
        return DeltaMessage(content=delta_text)


def _is_ours(request: Any) -> bool:
    """vLLM drops the calls of a request without `tools`, so those to its `maskdecode_tools` stay text."""
    arguments = getattr(request, "vllm_xargs", None)
    if not isinstance(arguments, Admitted):
        return False
    keeps_calls = bool(request.tools) and request.tool_choice != "none"
    return keeps_calls or not arguments.guide.allowed(arguments.choice)


def _get_parser(tool_parser_name: str | None = None, **options: Any) -> Any:
    composed = _get_vllms_parser(tool_parser_name, **options)
    return type("Parser", (GuideParser, composed), {}) if tool_parser_name == NAME else composed


ToolParserManager.register_module(NAME, module=NoCalls)
_get_vllms_parser, ParserManager.get_parser = ParserManager.get_parser, _get_parser
