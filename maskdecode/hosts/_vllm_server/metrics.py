"""What an operator sees: counts in the registry that vLLM serves at /metrics, and why a turn was invalid."""

from weakref import WeakSet

from prometheus_client import Counter
from vllm.logger import init_logger

import maskdecode as md
from maskdecode.hosts._vllm_server.report import Report

logger = init_logger("vllm.maskdecode")

_compiles = Counter("maskdecode_compiles", "Catalogs compiled in the front end")
_compile_seconds = Counter("maskdecode_compile_seconds", "CPU time that it spent on catalogs and choices")
_refused = Counter("maskdecode_refused_calls", "Calls that were kept from a client")
_steered = Counter("maskdecode_steered_calls", "Calls that a client got though the mask changed them")
_invalid = Counter("maskdecode_invalid_turns", "Attempts that the mask let through, and the check did not")

_counted: WeakSet[md.Guide] = WeakSet()


def count_compile(guide: md.Guide, seconds: float) -> None:
    _compiles.inc(guide not in _counted)
    _counted.add(guide)
    _compile_seconds.inc(seconds)


def count_turn(request_id: str, report: Report) -> None:
    _refused.inc(len(report.reply.refused))
    _steered.inc(sum(bool(call.steered) for call in report.reply.calls))
    for cause in report.invalid:
        _invalid.inc()
        logger.warning("Invalid turn in request %r: %s.", request_id, cause)
