"""Tells the caller what the mask cannot enforce."""

import warnings
from collections.abc import Sequence

from maskdecode.compiler.fragments import ANSWER
from maskdecode.errors import MaskdecodeWarning, SchemaError
from maskdecode.schema.shapes import Unenforced


def report_unenforced(unenforced: Sequence[Unenforced], strict: bool, advice: str) -> None:
    """Warns of the first, on behalf of the caller's caller, or raises."""
    if not unenforced:
        return
    first, others = unenforced[0], len(unenforced) - 1
    more = f", nor {others} more" if others else ""
    owner = "the answer" if first.tool == ANSWER else f"tool {first.tool!r}"
    place = f"{'#' + first.path!r} of {owner}"
    summary = f"The mask cannot enforce {first.keyword!r} at {place} ({first.reason}){more}."
    if strict:
        raise SchemaError(f"{summary} Change the schema, or leave out strict=True to have `parse` check it.")
    warnings.warn(f"{summary} {advice}", MaskdecodeWarning, 3)
