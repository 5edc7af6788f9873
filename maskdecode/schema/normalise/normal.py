"""From a tool's schema to its normal form, and the list of what that form leaves to `parse`.

    dialects    reads each subschema as draft 2020-12
    terms       multiplies references and unions out into conjunctions
    conditions  splits a conjunction into cases, with the help of `negation`
    builder     turns each into shapes, with `scalars` and `objects`
    pruning     drops what cannot be satisfied, and `unsatisfiable` reports it
    unions      keeps each value within the alternatives that the kernels can run

A relaxed keyword only ever widens the form, and is reported only if a call can reach it.
"""

from functools import partial
from typing import Any

from maskdecode.automata.work import has_spent
from maskdecode.errors import LimitError, SchemaError
from maskdecode.schema.diagnostics.unsatisfiable import unsatisfiable
from maskdecode.schema.limits import MAX_STEPS, RELAXING_SHARE, Budget
from maskdecode.schema.normalise.builder import Builder, Form
from maskdecode.schema.normalise.overlaps import Overlap
from maskdecode.schema.read.dialects import Document, Gap
from maskdecode.schema.shapes import Unenforced, Value
from maskdecode_kernels.machine.layout import MAX_DEPTH

NARROWING_PATH = "/(values)"

_MAX_ROUNDS = 3  # of finding overlaps in a `oneOf` and building the form again without them


def normalise(
    tool_name: str,
    parameters: Any,
    *,
    undeclared_keys: str = "forbid",
    key_order: str = "any",
    narrowing: Any = None,
    is_answer: bool = False,
) -> tuple[Value, list[Unenforced]]:
    """The arguments objects that the mask admits (none, if nothing can satisfy the tool), and its gaps.

    `narrowing` and `is_answer` are as in `read_document`.
    """
    document = read_document(tool_name, parameters, narrowing, is_answer)
    form = _best_form(document, closing=undeclared_keys == "forbid", ordered=key_order == "declared")
    if not form.root.shapes:
        reason = f"no arguments object within {MAX_DEPTH} levels satisfies it, so the tool is never offered"
        return form.root, [Unenforced(tool_name, "", "schema", reason)]
    gaps = form.gaps
    if form.has_losses:
        by_place = {gap.path: gap for gap in form.unsatisfiable + _unsatisfiable(document)}
        gaps = gaps + list(by_place.values())
    return form.root, [Unenforced(tool_name, *gap) for gap in dict.fromkeys(gaps)]


def read_document(
    tool_name: str, parameters: Any, narrowing: Any = None, is_answer: bool = False
) -> Document:
    """`narrowing` is one more schema to meet, which declares no keys. An answer need not be an object."""
    if not is_answer and (parameters is None or parameters == {}):
        parameters = {"properties": {}}
    elif isinstance(parameters, bool):
        parameters = {"allOf": [parameters]}
    elif not isinstance(parameters, dict):
        raise SchemaError(
            f"The schema of tool {tool_name!r} is a {type(parameters).__name__}. Give a JSON Schema object, "
            'such as {"type": "object", "properties": {...}}.'
        )
    document = Document(parameters, Budget(tool_name))
    document.is_arguments = not is_answer
    if narrowing is not None:
        document.beside = [Document(parameters, document.budget, passive=True).at(narrowing, NARROWING_PATH)]
    return document


def _best_form(document: Document, *, closing: bool, ordered: bool) -> Form:
    """Conditions only narrow a form, so running out of steps for them refuses no tool."""
    new_builder = partial(Builder, document, closing=closing, ordered=ordered)
    builder = new_builder()
    try:
        form = builder.run()
    except LimitError:
        if not builder.met_conditions:
            raise
        document.budget.left = MAX_STEPS
        return new_builder(relaxing=True).run()
    overlaps = frozenset[Overlap]()
    for _ in range(_MAX_ROUNDS):
        if not form.overlaps or has_spent(RELAXING_SHARE):
            break
        overlaps |= form.overlaps
        document.budget.left = MAX_STEPS
        try:
            form = new_builder(overlaps=overlaps).run()
        except LimitError:
            break
    return form


def _unsatisfiable(written: Document) -> list[Gap]:
    """Read passively, a subschema is empty only by what it says, and not by the undeclared-keys rule."""
    if has_spent(RELAXING_SHARE):
        return []
    document = Document(written.raw, Budget(written.budget.tool), passive=True)
    builder = Builder(document, closing=False, ordered=False)
    try:
        return unsatisfiable(document.at(document.raw, ""), builder.expander, builder.values_of)
    except LimitError:  # the keys that the form itself has lost are still listed
        return []
